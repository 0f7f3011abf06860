"""Finds a model by name, file, workdir or Hub path, and opens it as its kind."""

from pathlib import Path
from typing import Any

from etils import epath

from mlpcm_jax.inference import model_file
from mlpcm_jax.inference.lila import LilaModel
from mlpcm_jax.inference.model import Model
from mlpcm_jax.io.storage import AnyPath, location
from mlpcm_jax.models.lila import LilaConfig
from mlpcm_jax.schema import require

STAGES = ("vae", "prior", "distill", "classes", "refine", "autoencoder")
_SHIPPED = Path(__file__).parent.parent / "shipped"


def weights_path(workdir: epath.Path, stage: str) -> epath.Path:
    return workdir / f"{stage}.safetensors"


def build(contents: model_file.Contents) -> Model | LilaModel:
    config, normalization, weights = contents
    if isinstance(config, LilaConfig):
        return LilaModel(config, normalization, weights)
    return Model(config, normalization, weights)


def is_model(source: str) -> bool:
    """Whether `load` is meant for `source`, as opposed to its being a folder or file of shapes."""
    path = location(source)
    if path.is_dir():
        return any(weights_path(path, stage).exists() for stage in STAGES)
    return source.startswith("hf://") or path.suffix == ".safetensors" or (_SHIPPED / f"{source}.safetensors").exists()


def _download(source: str) -> Path:
    """The cached copy of hf://owner/repository[@revision][/file]."""
    try:
        import huggingface_hub
    except ImportError:
        raise ValueError(f"{source} needs huggingface-hub: install mlpcm-jax with its hub extra") from None
    parts = source.removeprefix("hf://").strip("/").split("/", 2)
    require(len(parts) >= 2, f"{source} must have the form hf://owner/repository[@revision][/file.safetensors]")
    name, _, revision = parts[1].partition("@")
    file = parts[2] if len(parts) == 3 else "model.safetensors"
    try:
        return Path(huggingface_hub.hf_hub_download(f"{parts[0]}/{name}", file, revision=revision or None))
    except Exception as error:  # The client raises its own errors, and those of its HTTP library.
        raise OSError(f"cannot get {file} of {source}: {' '.join(str(error).split())[:300]}") from None


def load(source: AnyPath) -> Any:
    """Opens a shipped model by name, a .safetensors file, an hf:// path, or the last finished stage of a workdir.

    The result is a `Model`, or for LiLa-Net a `LilaModel`.
    """
    if isinstance(source, str) and source.startswith("hf://"):
        source = _download(source)
    shipped = {file.stem: file for file in sorted(_SHIPPED.glob("*.safetensors"))}
    path = location(shipped.get(source, source) if isinstance(source, str) else source)
    if not path.exists():
        raise FileNotFoundError(f"{source} is not a file, a workdir or a shipped model ({', '.join(shipped)})")
    if not path.is_dir():
        return build(model_file.read(path))
    files = [file for stage in STAGES if (file := weights_path(path, stage)).exists()]
    if not files:
        raise FileNotFoundError(f"{path} holds no finished training stage")
    contents = model_file.read(files[-1])
    for earlier in files[:-1]:
        require(
            model_file.extends(contents.weights, model_file.read(earlier).weights),
            f"{files[-1]} was not trained on the present {earlier.name}; train it again, or load one file by name",
        )
    return build(contents)


def load_as[Kind: (Model, LilaModel)](kind: type[Kind], source: AnyPath) -> Kind:
    """`load`, for a command that can use only one kind of model."""
    model = load(source)
    names = {Model: "a shape generator (MLPCM)", LilaModel: "a LiDAR autoencoder (LiLa-Net)"}
    require(isinstance(model, kind), f"{source} is {names[type(model)]}, and this needs {names[kind]}")
    return model
