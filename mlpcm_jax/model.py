"""The sampling API: a trained model that takes and returns NumPy arrays in the data's own units."""

import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, get_args

import jax
import numpy as np
from etils import epath
from numpy.typing import ArrayLike

from mlpcm_jax import devices, generation, model_file, schema
from mlpcm_jax.data.normalization import Frame, Normalization
from mlpcm_jax.diffusion import consistency, schedule
from mlpcm_jax.generation import Sampler, Weights
from mlpcm_jax.io.storage import AnyPath, location
from mlpcm_jax.models.config import ModelConfig
from mlpcm_jax.models.hierarchy import Upper

STAGES = ("vae", "prior", "distill")
_SHIPPED = Path(__file__).parent / "shipped"
_DEFAULT_STEPS = {"consistency": 4, "ddpm": schedule.STEPS, "ddim": 50, "heun": 25}


class Latents(NamedTuple):
    """The encoding of clouds (..., N, 3)."""

    points: np.ndarray
    """Z⁰, (..., N, 3 + D_h), in normalised units."""
    upper: Upper
    frame: Frame
    """What takes the decoded points back to the input's units."""


def _batches(count: int) -> Iterator[tuple[np.ndarray, int]]:
    """Covers `count` items with batches of a few fixed sizes: (item numbers, how many are not padding).

    One size serves a call, which bounds memory and compiles once. The sizes are for each device, and a CPU gains
    nothing from large ones.
    """
    sizes = (2,) if jax.default_backend() == "cpu" else (1, 8, 32, 128)
    size = next((size for size in sizes if size * jax.device_count() >= count), sizes[-1]) * jax.device_count()
    for first in range(0, count, size):
        yield np.minimum(np.arange(first, first + size), count - 1), min(size, count - first)


def _run_batches(function: Callable[[np.ndarray], Any], count: int) -> Iterator[Any]:
    """`function(item numbers)` for each batch, on the host and without padding. The device works one batch ahead."""

    def fetch(result: Any, used: int) -> Any:
        return jax.tree.map(lambda rows: devices.fetch(rows)[:used], result)

    pending = None
    for numbers, used in _batches(count):
        started = function(numbers), used
        if pending is not None:
            yield fetch(*pending)
        pending = started
    if pending is not None:
        yield fetch(*pending)


def _whole(name: str, value: Any, least: int, most: int) -> int:
    schema.require(
        isinstance(value, int | np.integer) and least <= int(value) <= most,
        f"{name} must be a whole number from {least} to {most}, not {value!r}",
    )
    return int(value)


class Model:
    """A VAE, with its priors and few-step student if those stages have been trained."""

    def __init__(self, config: ModelConfig, normalization: Normalization, weights: Weights) -> None:
        self.config, self.normalization = config, normalization
        self.weights = devices.replicate(weights)

    def sample(self, count: int, seed: int = 0, steps: int | None = None, sampler: Sampler | None = None) -> np.ndarray:
        """(count, N, 3) new shapes. Shape i depends, to rounding, on `seed` and i alone.

        `sampler` is "consistency" (the student: 1 to 8 `steps`, by default 4), or "ddim", "heun" or "ddpm" (the
        teacher: by default 50, 25 and 1,000). Unset, it is the student, or DDIM in a model that has none yet.
        """
        batches = self.sample_batches(count, seed, steps, sampler)
        shapes: np.ndarray = np.empty((count, self.config.sampling.points, 3), self.normalization.typical.output_type)
        done = 0
        for batch in batches:
            shapes[done : done + len(batch)] = batch
            done += len(batch)
        return shapes

    def sample_batches(
        self, count: int, seed: int = 0, steps: int | None = None, sampler: Sampler | None = None
    ) -> Iterator[np.ndarray]:
        """The shapes of `sample`, a (B, N, 3) batch at a time, for counts that do not fit in memory."""
        count, seed = _whole("count", count, 0, 2**31 - 1), _whole("seed", seed, 0, 2**64 - 1)
        sampler = sampler or ("consistency" if "student" in self.weights else "ddim")
        schema.require(sampler in get_args(Sampler), f"sampler must be one of {get_args(Sampler)}, not {sampler!r}")
        missing = generation.networks(self.config, sampler) - self.weights.keys()
        stage = "distill" if missing == {"student"} else "prior"
        schema.require(not missing, f"this model cannot sample with {sampler} until its {stage} stage is trained")
        most = consistency.MAX_STEPS if sampler == "consistency" else schedule.STEPS
        steps = _whole(f"steps of the {sampler} sampler", _DEFAULT_STEPS[sampler] if steps is None else steps, 1, most)
        words = np.array(divmod(seed, 2**32), np.uint32)

        def generate(numbers: np.ndarray) -> jax.Array:
            return generation.generate(
                self.config, self.weights, words, devices.split(numbers.astype(np.int32)), sampler, steps
            )

        return map(self.normalization.typical.undo, _run_batches(generate, count))

    def encode(self, points: ArrayLike) -> Latents:
        """(..., N, 3) in the data's units -> the posterior means."""
        clouds = np.asarray(points)
        self._check("points", clouds, 3)
        frame = self.normalization.frame(clouds)
        normalized = frame.apply(clouds)
        size = np.sqrt(np.mean(normalized**2, (-2, -1), np.float64))
        if self.normalization.kind == "global" and ((size < 1 / 4) | (size > 4)).any():
            warnings.warn(
                f"these points are not in the model's units: its shapes spread {self.normalization.scale:.3g} "
                f"around {np.round(self.normalization.centre, 3).tolist()}",
                stacklevel=2,
            )
        latent_points, upper = self._map(generation.encode, normalized)
        return Latents(latent_points, upper, frame)

    def decode(self, latents: Latents) -> np.ndarray:
        """The result of `encode` -> (..., N, 3) in the data's units."""
        if not isinstance(latents, Latents):
            raise TypeError(f"decode takes the Latents that encode returns, not {type(latents).__name__}")
        config = self.config.latents
        self._check("latents.points", latents.points, 3 + config.extra_channels if config.point_level else 3)
        return latents.frame.undo(self._map(generation.decode, latents.points))

    def save(self, path: AnyPath) -> None:
        """Writes one safetensors file that `load` reads."""
        model_file.write(location(path), model_file.Contents(self.config, self.normalization, self.weights))

    def _check(self, name: str, clouds: np.ndarray, channels: int) -> None:
        schema.require(
            clouds.ndim >= 2 and clouds.shape[-1] == channels and clouds.size > 0,
            f"{name} must have shape (..., N, {channels}) and not be empty, but has shape {clouds.shape}",
        )
        schema.require(np.isfinite(clouds).all(), f"{name} has values that are not finite")
        fewest = self.config.vae.fewest_points
        schema.require(clouds.shape[-2] >= fewest, f"this model needs {fewest} points a cloud, not {clouds.shape[-2]}")

    def _map(self, graph: Callable[..., Any], clouds: np.ndarray) -> Any:
        flat = clouds.reshape(-1, *clouds.shape[-2:])
        parts = _run_batches(lambda numbers: graph(self.config, self.weights, devices.split(flat[numbers])), len(flat))
        return jax.tree.map(lambda *rows: np.concatenate(rows).reshape(clouds.shape[:-2] + rows[0].shape[1:]), *parts)


def weights_path(workdir: epath.Path, stage: str) -> epath.Path:
    return workdir / f"{stage}.safetensors"


def is_model(source: str) -> bool:
    """Whether `load` is meant for `source`, as opposed to its being a folder or file of shapes."""
    path = location(source)
    if path.is_dir():
        return any(weights_path(path, stage).exists() for stage in STAGES)
    return path.suffix == ".safetensors" or (_SHIPPED / f"{source}.safetensors").exists()


def load(source: AnyPath) -> Model:
    """Opens a shipped model by name, a .safetensors file, or the last finished stage of a workdir."""
    shipped = {file.stem: file for file in _SHIPPED.glob("*.safetensors")}
    path = location(shipped.get(source, source) if isinstance(source, str) else source)
    if not path.exists():
        raise FileNotFoundError(f"{source} is not a file, a workdir or a shipped model ({', '.join(shipped)})")
    if not path.is_dir():
        return Model(*model_file.read(path))
    files = [file for stage in STAGES if (file := weights_path(path, stage)).exists()]
    if not files:
        raise FileNotFoundError(f"{path} holds no finished training stage")
    contents = model_file.read(files[-1])
    for earlier in files[:-1]:
        schema.require(
            model_file.extends(contents.weights, model_file.read(earlier).weights),
            f"{files[-1]} was not trained on the present {earlier.name}; train it again, or load one file by name",
        )
    return Model(*contents)
