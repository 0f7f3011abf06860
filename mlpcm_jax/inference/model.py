"""The sampling API: a trained model that takes and returns NumPy arrays in the data's own units."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from mlpcm_jax import devices, schema
from mlpcm_jax.data.normalization import Frame, moment_frame
from mlpcm_jax.data.synsets import class_name
from mlpcm_jax.diffusion import consistency, schedule
from mlpcm_jax.inference import generation
from mlpcm_jax.inference.batched import checked_clouds, map_rows, run_batches
from mlpcm_jax.inference.editing import Editor
from mlpcm_jax.inference.generation import Sampler
from mlpcm_jax.inference.model_file import Trained
from mlpcm_jax.models.config import ModelConfig
from mlpcm_jax.models.hierarchy import Upper

_DEFAULT_STEPS = {"consistency": 4, "ddpm": schedule.STEPS, "ddim": 50, "heun": 25}
# In units of the training shapes' spread: how far a cloud may differ from them and still be in their frame.
_OFF_CENTRE, _OFF_SIZE, _FARTHEST = 1.2, 1.4, 6


class Latents(NamedTuple):
    """The encoding of clouds (..., N, 3)."""

    points: np.ndarray
    """Z⁰, (..., N, 3 + D_h), in normalised units."""
    upper: Upper
    frame: Frame
    """What takes the decoded points back to the input's units."""


class Model(Trained[ModelConfig]):
    """A VAE, with its priors and few-step student if those stages have been trained."""

    @property
    def classes(self) -> tuple[str, ...]:
        """What `label` may name. A model of one class has none."""
        return self.config.classes if "class_prior" in self.weights else ()

    def sample(
        self,
        count: int,
        seed: int = 0,
        steps: int | None = None,
        sampler: Sampler | None = None,
        *,
        label: str | None = None,
        points: int | None = None,
    ) -> np.ndarray:
        """(count, N, 3) new shapes. Shape i depends, to rounding, on `seed` and i alone.

        `sampler` is "consistency" (the student: 1 to 8 `steps`, by default 4), or "ddim", "heun" or "ddpm" (the
        teacher: by default 50, 25 and 1,000). Unset, it is the student, or DDIM in a model that has none yet.
        `label` names one of `classes`. More `points` add to the same shape's, and fewer are the first of them.
        """
        batches = self.sample_batches(count, seed, steps, sampler, label=label, points=points)
        size = (count, points or self.config.sampling.points, 3)
        shapes: np.ndarray = np.empty(size, self.normalization.typical.output_type)
        done = 0
        for batch in batches:
            shapes[done : done + len(batch)] = batch
            done += len(batch)
        return shapes

    def sample_batches(
        self,
        count: int,
        seed: int = 0,
        steps: int | None = None,
        sampler: Sampler | None = None,
        *,
        label: str | None = None,
        points: int | None = None,
    ) -> Iterator[np.ndarray]:
        """The shapes of `sample`, a (B, N, 3) batch at a time, for counts that do not fit in memory."""
        count, words = schema.whole("count", count, 0), generation.seed_words(seed)
        sampler, steps = self._sampler(sampler, steps)
        place, native = self._place(label), self.config.sampling.points
        points = native if points is None else schema.whole("points", points, 1)

        def generate(numbers: np.ndarray) -> jax.Array:
            return generation.generate(self.config, self.weights, words, devices.split(numbers), sampler, steps, place)

        batches = run_batches(generate, count)
        if points > native:
            editor = self._editor()
            batches = (np.stack([editor.upsample(cloud, points, words) for cloud in batch]) for batch in batches)
        return (self.normalization.typical.undo(batch[:, :points]) for batch in batches)

    def encode(self, points: ArrayLike) -> Latents:
        """(..., N, 3) in the data's units -> the posterior means."""
        clouds = self._checked("points", points, 3)
        frame = self.normalization.frame(clouds)
        normalized = frame.apply(clouds)
        size = np.sqrt(np.mean(normalized**2, (-2, -1), np.float64))
        if self.normalization.kind == "global" and ((size < 1 / 4) | (size > 4)).any():
            warnings.warn(f"these points are not in the model's units: {self._units()}", stacklevel=2)
        graph = functools.partial(generation.encode, self.config, self.weights)
        latent_points, upper = map_rows(graph, clouds.shape[:-2], normalized)
        return Latents(latent_points, upper, frame)

    def decode(self, latents: Latents) -> np.ndarray:
        """The result of `encode` -> (..., N, 3) in the data's units."""
        if not isinstance(latents, Latents):
            raise TypeError(f"decode takes the Latents that encode returns, not {type(latents).__name__}")
        config = self.config.latents
        clouds = self._checked("latents.points", latents.points, 3 + config.extra_channels * config.point_level)
        graph = functools.partial(generation.decode, self.config, self.weights)
        return latents.frame.undo(map_rows(graph, clouds.shape[:-2], clouds))

    def vary(self, points: ArrayLike, strength: float = 0.3, count: int = 1, seed: int = 0) -> np.ndarray:
        """(P, 3) -> (count, N, 3) shapes like it, in its units. `strength` runs from 0, itself, to 1, any shape."""
        schema.require(0 <= strength <= 1, f"strength must be from 0 to 1, not {strength}")
        cloud, frame = self._own_frame("points", points)
        count, words = schema.whole("count", count, 1), generation.seed_words(seed)
        return frame.undo(self._editor().vary(frame.apply(cloud), strength, count, words))

    def interpolate(self, first: ArrayLike, last: ArrayLike, count: int = 8, seed: int = 0) -> np.ndarray:
        """(P, 3), (Q, 3) -> (count, N, 3) from one shape to the other. Row i is the same moving point throughout."""
        (a, a_frame), (b, b_frame) = self._own_frame("first", first), self._own_frame("last", last)
        shares, words = np.linspace(0, 1, schema.whole("count", count, 2)), generation.seed_words(seed)
        frame = Frame(*(x + shares[:, None, None] * (y - x) for x, y in zip(a_frame, b_frame, strict=True)))
        return frame.undo(self._editor().interpolate(a_frame.apply(a), b_frame.apply(b), shares, words))

    def complete(self, partial: ArrayLike, seed: int = 0) -> np.ndarray:
        """(P, 3) -> (P + new, 3): the given points, unchanged, and then those of the part that they lack.

        A part does not show how large the whole is, so it must lie where it would in a training shape.
        """
        cloud, frame = self._one_cloud("partial", partial), self.normalization.typical
        normalized = frame.apply(cloud)
        schema.require(
            np.abs(normalized).max() < _FARTHEST and np.ptp(normalized, axis=0).max() > 1 / _FARTHEST,
            f"a partial cloud must be in the model's units, and placed as in a whole shape: {self._units()}",
        )
        return np.concatenate([cloud, frame.undo(self._editor().complete(normalized, generation.seed_words(seed)))])

    def upsample(self, points: ArrayLike, count: int, seed: int = 0) -> np.ndarray:
        """(P, 3) -> (count, 3): the given points, unchanged, and then more on the same shape."""
        cloud, frame = self._own_frame("points", points)
        count, words = schema.whole("count", count, len(cloud)), generation.seed_words(seed)
        more = self._editor().upsample(frame.apply(cloud), count, words)[len(cloud) :]
        return np.concatenate([cloud, frame.undo(more)])

    def export(
        self,
        count: int = 1,
        steps: int | None = None,
        sampler: Sampler | None = None,
        *,
        label: str | None = None,
        platforms: Sequence[str] | None = None,
    ) -> bytes:
        """A serialised `jax.export` program, weights included: a uint32 seed -> `sample(count, seed)` as float32.

        `platforms` are among "cpu", "cuda" and "tpu", and default to the attached one.
        """
        numbers, (sampler, steps) = np.arange(schema.whole("count", count, 1)), self._sampler(sampler, steps)
        frame, place, weights = self.normalization.typical, self._place(label), jax.device_get(self.weights)
        schema.require(frame.output_type is np.float32, "this model's data lies too far out for a float32 program")
        # A kernel is a custom call with no promise to load in another release of JAX.
        config = dataclasses.replace(self.config, implementation="xla")

        def program(seed: jax.Array) -> jax.Array:
            shapes = generation.generate(config, weights, jnp.stack([0 * seed, seed]), numbers, sampler, steps, place)
            return shapes * frame.scale.astype(np.float32) + frame.centre.astype(np.float32)

        exported = jax.export.export(jax.jit(program), platforms=platforms)(jax.ShapeDtypeStruct((), np.uint32))
        return bytes(exported.serialize())

    def _sampler(self, sampler: Sampler | None, steps: int | None) -> tuple[Sampler, int]:
        sampler = sampler or ("consistency" if "student" in self.weights else "ddim")
        schema.require(sampler in get_args(Sampler), f"sampler must be one of {get_args(Sampler)}, not {sampler!r}")
        missing = generation.networks(self.config, sampler) - self.weights.keys()
        stage = "distill" if missing == {"student"} else "prior"
        schema.require(not missing, f"this model cannot sample with {sampler} until its {stage} stage is trained")
        most = consistency.MAX_STEPS if sampler == "consistency" else schedule.STEPS
        steps = _DEFAULT_STEPS[sampler] if steps is None else steps
        return sampler, schema.whole(f"steps of the {sampler} sampler", steps, 1, most)

    def _place(self, label: str | None) -> Any:
        if label is None:
            return None
        schema.require(self.classes, f"this model has no classes to choose from, so it cannot sample {label!r}")
        name = label if label in self.classes else class_name(label)
        schema.require(name in self.classes, f"the classes of this model are {', '.join(self.classes)}, not {label!r}")
        return np.int32(self.classes.index(name))

    def _editor(self) -> Editor:
        schema.require(self.config.latents.point_level, "a model without point-level latents cannot edit or add points")
        return Editor(self.config, self.weights, *self._sampler(None, None))

    def _units(self) -> str:
        centre = np.round(self.normalization.centre, 3).tolist()
        return f"its shapes spread {self.normalization.scale:.3g} around {centre}"

    def _checked(self, name: str, clouds: ArrayLike, channels: int) -> np.ndarray:
        array, fewest = checked_clouds(name, clouds, channels), self.config.vae.fewest_points
        schema.require(array.shape[-2] >= fewest, f"this model needs {fewest} points a cloud, not {array.shape[-2]}")
        return array

    def _one_cloud(self, name: str, points: ArrayLike) -> np.ndarray:
        cloud = checked_clouds(name, points)
        schema.require(cloud.ndim == 2, f"{name} must be one cloud of shape (N, 3), but has shape {cloud.shape}")
        schema.require(np.ptp(cloud, axis=0).any(), f"{name} is a single point")
        return cloud

    def _own_frame(self, name: str, points: ArrayLike) -> tuple[np.ndarray, Frame]:
        """One whole shape, and the model's frame, or if it is in other units a frame that fits it to the model's."""
        cloud = self._one_cloud(name, points)
        frame, own = self.normalization.frame(cloud), moment_frame(cloud)
        near = np.linalg.norm(own.centre - frame.centre) < _OFF_CENTRE * frame.scale
        usual = near and 1 / _OFF_SIZE < own.scale / frame.scale < _OFF_SIZE
        return cloud, frame if usual or self.normalization.kind != "global" else own
