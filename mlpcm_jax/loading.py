"""Finds a model by name, file, workdir or Hub path, and opens it as its kind."""

import pkgutil
from pathlib import Path
from typing import Any

from etils import epath

from mlpcm_jax.io import model_file
from mlpcm_jax.lila import config as lila_config
from mlpcm_jax.mlpcm import stage_config
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.extras import require_extra
from mlpcm_jax.runtime.storage import AnyPath, location
from mlpcm_jax.surface import config as surface_config
from mlpcm_jax.trained import SHIPPED, Trained

STAGES = (*stage_config.STAGES, *lila_config.STAGES, *surface_config.STAGES)
# By name, as meshing imports SciPy and Numba, which would add a third of a second to every command.
_KINDS = {
    "mlpcm": "mlpcm_jax.mlpcm.model:Model",
    "lila": "mlpcm_jax.lila.model:LilaModel",
    "places": "mlpcm_jax.lila.places:PlacesModel",
    "surface": "mlpcm_jax.surface.model:SurfaceModel",
}


def _stage_files(path: epath.Path) -> list[epath.Path]:
    return [file for stage in STAGES if (file := path / f"{stage}.safetensors").exists()] if path.is_dir() else []


def is_model(source: str) -> bool:
    """Whether `load` is meant for `source`, as opposed to its being a folder or file of shapes."""
    path = location(source)
    if path.is_dir():
        return bool(_stage_files(path))
    return source.startswith("hf://") or path.suffix == ".safetensors" or (SHIPPED / f"{source}.safetensors").exists()


def _download(source: str) -> Path:
    """The cached copy of hf://owner/repository[@revision][/file]."""
    require_extra("hub", source)
    import huggingface_hub

    parts = source.removeprefix("hf://").strip("/").split("/", 2)
    require(len(parts) >= 2, f"{source} must have the form hf://owner/repository[@revision][/file.safetensors]")
    name, _, revision = parts[1].partition("@")
    file = parts[2] if len(parts) == 3 else "model.safetensors"
    try:
        return Path(huggingface_hub.hf_hub_download(f"{parts[0]}/{name}", file, revision=revision or None))
    except Exception as error:  # The client raises its own errors, and those of its HTTP library.
        raise OSError(f"cannot get {file} of {source}: {' '.join(str(error).split())[:300]}") from None


def _read(source: AnyPath) -> model_file.Contents:
    if isinstance(source, str) and source.startswith("hf://"):
        source = _download(source)
    path, named = location(source), {file.stem: file for file in sorted(SHIPPED.glob("*.safetensors"))}
    files = _stage_files(path)
    # The user's own workdir comes first. A folder of shapes that has a shipped model's name is no model.
    if isinstance(source, str) and source in named and not (files or (path / "config.json").exists()):
        return model_file.read(named[source])
    if not path.exists():
        raise FileNotFoundError(f"{source} is not a file, a workdir or a shipped model ({', '.join(named)})")
    if not path.is_dir():
        return model_file.read(path)
    if not files:
        raise FileNotFoundError(f"{path} holds no finished training stage")
    contents = model_file.read(files[-1])
    for earlier in files[:-1]:
        require(
            model_file.extends(contents.weights, model_file.read(earlier).weights),
            f"{files[-1]} was not trained on the present {earlier.name}; train it again, or load one file by name",
        )
    return contents


def load(source: AnyPath, backbone: Any = None) -> Any:
    """Opens the last finished stage of a workdir, a shipped model by name, a .safetensors file or an hf:// path.

    The result is a `Model`, or for LiLa-Net a `LilaModel`. A model that was trained with the user's own `backbone`
    needs that module again.
    """
    contents = _read(source)
    require(contents.kind in _KINDS, f"{source} is a {contents.kind} model, which this release lacks; upgrade")
    try:
        return pkgutil.resolve_name(_KINDS[contents.kind]).of(contents, backbone)
    except ValueError as error:
        raise ValueError(f"cannot load {source}: {error}") from None


def shipped_names(kind: type[Trained]) -> list[str]:
    return [file.stem for file in sorted(SHIPPED.glob("*.safetensors")) if model_file.read(file).kind == kind.kind]


def shipped[Kind: Trained](kind: type[Kind], name: str) -> Kind:
    """Whatever the current folder holds."""
    return load_as(kind, SHIPPED / f"{name}.safetensors")


def load_as[Kind: Trained](kind: type[Kind], source: AnyPath, backbone: Any = None) -> Kind:
    """`load`, for a caller that can use only one kind of model."""
    model = load(source, backbone)
    require(isinstance(model, kind), f"{source} is {model.description}, and this needs {kind.description}")
    return model
