"""The sampling API: a trained model that takes and returns NumPy arrays in the data's own units."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from mlpcm_jax.data.conditions import Condition
from mlpcm_jax.diffusion import consistency, schedule
from mlpcm_jax.geometry.frames import Frame, moment_frame
from mlpcm_jax.io.model_file import Contents, Weights
from mlpcm_jax.mlpcm import sampling
from mlpcm_jax.mlpcm.config import ModelConfig
from mlpcm_jax.mlpcm.editing import Editor
from mlpcm_jax.mlpcm.networks import custom
from mlpcm_jax.mlpcm.networks.hierarchy import UpperLatents
from mlpcm_jax.mlpcm.sampling import Sampler
from mlpcm_jax.runtime import devices, limits
from mlpcm_jax.runtime.batched import map_rows, run_batches
from mlpcm_jax.runtime.checks import checked_clouds, require, whole_number
from mlpcm_jax.trained import Trained

_DEFAULT_STEPS = {"consistency": 4, "ddpm": schedule.STEPS, "ddim": 50, "heun": 25}
# How far a cloud may differ from the training shapes and still be in their frame, in units of their spread.
_OFF_CENTRE = 1.2
_OFF_SIZE = 1.4  # As a ratio.
_FARTHEST = 6  # Of any point of a part.


def _check_result(count: int, points: int) -> None:
    require(
        count * points <= limits.RESULT_POINTS,
        f"{count:,} shapes of {points:,} points pass the limit of {limits.RESULT_POINTS:,} points in one array; "
        "sample_batches yields any number",
    )


class Latents(NamedTuple):
    """The encoding of clouds (..., N, 3)."""

    points: np.ndarray
    """Z⁰, (..., N, 3 + D_h), in normalised units."""
    upper: UpperLatents
    frame: Frame
    """What takes the decoded points back to the input's units."""


class Model(Trained[ModelConfig]):
    """A VAE, with its priors and few-step student if those stages have been trained."""

    kind, description, config_type = "mlpcm", "a shape generator (MLPCM)", ModelConfig

    @classmethod
    def _with_backbone(cls, config: ModelConfig, contents: Contents, backbone: Any) -> ModelConfig:
        return custom.restored(config, backbone, contents.weights.get("teacher"))

    @property
    def classes(self) -> tuple[str, ...]:
        """What `label` may name. A model of one class has none."""
        return self._condition.classes

    def sample(
        self,
        count: int,
        seed: int = 0,
        steps: int | None = None,
        sampler: Sampler | None = None,
        *,
        label: str | None = None,
        condition: ArrayLike | None = None,
        guidance: float = 1.0,
        points: int | None = None,
    ) -> np.ndarray:
        """(count, N, 3) new shapes. Shape i depends, to rounding, on `seed` and i alone.

        `sampler` is "consistency" (the student: 1 to 8 `steps`, by default 4), or "ddim", "heun" or "ddpm" (the
        teacher: by default 50, 25 and 1,000). Unset, it is the student, or DDIM in a model that has none yet.
        `label` names one of `classes`. `condition` is a vector (C,) for all shapes or (count, C) for each, of the kind
        that the model was trained with; for classes, their weights. `guidance` above 1 follows either more strictly,
        and 0 ignores it. More `points` add to the same shape's, and fewer are the first of them.
        """
        batches = self.sample_batches(
            count, seed, steps, sampler, label=label, condition=condition, guidance=guidance, points=points
        )
        size = (count, points or self.config.sampling.points, 3)
        _check_result(*size[:2])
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
        condition: ArrayLike | None = None,
        guidance: float = 1.0,
        points: int | None = None,
    ) -> Iterator[np.ndarray]:
        """The shapes of `sample`, a (B, N, 3) batch at a time, for counts that do not fit in memory."""
        count, words = whole_number("count", count, 0), sampling.seed_words(seed)
        sampler, steps = self._sampler(sampler, steps)
        if condition is not None:
            condition = np.asarray(condition, np.float64)
            require(np.isfinite(condition).all(), "condition has values that are not finite")
        (rows, weight), native = self._steering(count, label, condition, guidance), self.config.sampling.points
        points = native if points is None else whole_number("points", points, 1, limits.SHAPE_POINTS)

        def generate(numbers: np.ndarray) -> Array:
            own = None if rows is None else devices.split(rows[numbers])
            return sampling.generate(
                self.config, self.weights, words, devices.split(numbers), sampler, steps, own, weight
            )

        batches = run_batches(generate, count)
        if points > native:
            editor = self._editor()
            batches = (editor.upsample(cloud, points, words)[None] for batch in batches for cloud in batch)
        return (self.normalization.typical.undo(batch[:, :points]) for batch in batches)

    def sample_fn(
        self,
        weights: Weights,
        key: Array,
        count: int = 1,
        steps: int | None = None,
        sampler: Sampler | None = None,
        *,
        label: str | None = None,
        condition: Any = None,
        guidance: Any = 1.0,
    ) -> Array:
        """`sample` as a pure function, for `jit`, `grad` and `vmap`. Pass `self.weights`, or others like them.

        `jax.random.key(seed)` gives that seed's shapes. `count`, `steps`, `sampler` and `label` are static.
        """
        numbers, (sampler, steps) = np.arange(whole_number("count", count, 1)), self._sampler(sampler, steps)
        steering = self._steering(count, label, None if condition is None else jnp.asarray(condition), guidance)
        seed, frame = jax.random.key_data(key)[-2:], self.normalization.typical
        shapes = sampling.generate(self._unfused, weights, seed, numbers, sampler, steps, *steering)
        return shapes * frame.scale.astype(np.float32) + frame.centre.astype(np.float32)

    def encode_fn(self, weights: Weights, points: Any) -> Latents:
        """`encode` as a pure function, for `jit`, `grad` and `vmap`."""
        frame, leading = self._frame(points), points.shape[:-2]
        encoded = sampling.encode(self._unfused, weights, frame.apply(points).reshape(-1, *points.shape[-2:]))
        latent_points, upper = jax.tree.map(lambda rows: rows.reshape(*leading, *rows.shape[1:]), encoded)
        return Latents(latent_points, upper, frame)

    def decode_fn(self, weights: Weights, latents: Latents) -> Array:
        """`decode` as a pure function, for `jit`, `grad` and `vmap`."""
        shapes = sampling.decode(self._unfused, weights, latents.points.reshape(-1, *latents.points.shape[-2:]))
        return shapes.reshape(*latents.points.shape[:-1], 3) * latents.frame.scale + latents.frame.centre

    def encode(self, points: ArrayLike) -> Latents:
        """(..., N, 3) in any units -> the posterior means."""
        clouds = self._checked("points", points, 3)
        frame = self._frame(clouds)
        normalized = frame.apply(clouds)
        graph = functools.partial(sampling.encode, self.config, self.weights)
        latent_points, upper = map_rows(graph, clouds.shape[:-2], clouds.shape[-2], normalized)
        return Latents(latent_points, upper, frame)

    def decode(self, latents: Latents) -> np.ndarray:
        """The result of `encode` -> (..., N, 3) in the data's units."""
        if not isinstance(latents, Latents):
            raise TypeError(f"decode takes the Latents that encode returns, not {type(latents).__name__}")
        config = self.config.latents
        clouds = self._checked("latents.points", latents.points, 3 + config.extra_channels * config.point_level)
        graph = functools.partial(sampling.decode, self.config, self.weights)
        return latents.frame.undo(map_rows(graph, clouds.shape[:-2], clouds.shape[-2], clouds))

    def vary(self, points: ArrayLike, strength: float = 0.3, count: int = 1, seed: int = 0) -> np.ndarray:
        """(P, 3) -> (count, N, 3) shapes like it, in its units. `strength` runs from 0, itself, to 1, any shape."""
        require(0 <= strength <= 1, f"strength must be from 0 to 1, not {strength}")
        cloud, frame = self._own_frame("points", points)
        count, words = whole_number("count", count, 1, limits.EDITED_SHAPES), sampling.seed_words(seed)
        return frame.undo(self._editor().vary(frame.apply(cloud), strength, count, words))

    def interpolate(self, first: ArrayLike, last: ArrayLike, count: int = 8, seed: int = 0) -> np.ndarray:
        """(P, 3), (Q, 3) -> (count, N, 3) from one shape to the other. Row i is the same moving point throughout."""
        (a, a_frame), (b, b_frame) = self._own_frame("first", first), self._own_frame("last", last)
        fractions, words = (
            np.linspace(0, 1, whole_number("count", count, 2, limits.EDITED_SHAPES)),
            sampling.seed_words(seed),
        )
        frame = Frame(*(x + fractions[:, None, None] * (y - x) for x, y in zip(a_frame, b_frame, strict=True)))
        return frame.undo(self._editor().interpolate(a_frame.apply(a), b_frame.apply(b), fractions, words))

    def complete(self, partial: ArrayLike, seed: int = 0) -> np.ndarray:
        """(P, 3) -> (P + new, 3): the given points, unchanged, and then those of the part that they lack.

        A part does not show how large the whole is, so it must lie where it would in a training shape.
        """
        cloud, frame = self._one_cloud("partial", partial), self.normalization.typical
        normalized = frame.apply(cloud)
        require(
            np.abs(normalized).max() < _FARTHEST and np.ptp(normalized, axis=0).max() > 1 / _FARTHEST,
            f"a partial cloud must be in the model's units, and placed as in a complete shape: {self._units()}",
        )
        return np.concatenate([cloud, frame.undo(self._editor().complete(normalized, sampling.seed_words(seed)))])

    def upsample(self, points: ArrayLike, count: int, seed: int = 0) -> np.ndarray:
        """(P, 3) -> (count, 3): the given points, unchanged, and then more on the same shape."""
        cloud, frame = self._own_frame("points", points)
        count, words = (
            whole_number("count", count, len(cloud), max(len(cloud), limits.SHAPE_POINTS)),
            sampling.seed_words(seed),
        )
        more = self._editor().upsample(frame.apply(cloud), count, words)[len(cloud) :]
        return np.concatenate([cloud, frame.undo(more)])

    def export(
        self,
        count: int = 1,
        steps: int | None = None,
        sampler: Sampler | None = None,
        *,
        label: str | None = None,
        condition: ArrayLike | None = None,
        guidance: float = 1.0,
        platforms: Sequence[str] | None = None,
    ) -> bytes:
        """A serialised `jax.export` program, weights included: a uint32 seed -> `sample(count, seed)` as float32.

        `platforms` are among "cpu", "cuda" and "tpu", and default to the attached one.
        """
        whole_number("count", count, 1, limits.EXPORTED_SHAPES)
        far_out = self.normalization.typical.output_type is not np.float32
        require(not far_out, "this model's data lies too far out for a float32 program")
        # A kernel is a custom call with no promise to load in another release of JAX.
        plain = Model(dataclasses.replace(self.config, implementation="xla"), self.normalization, self.weights)
        weights = jax.device_get(self.weights)

        def program(seed: Array) -> Array:
            key = jax.random.wrap_key_data(jnp.stack([0 * seed, seed]), impl="threefry2x32")
            return plain.sample_fn(
                weights, key, count, steps, sampler, label=label, condition=condition, guidance=guidance
            )

        exported = jax.export.export(jax.jit(program), platforms=platforms)(jax.ShapeDtypeStruct((), np.uint32))
        return bytes(exported.serialize())

    def _sampler(self, sampler: Sampler | None, steps: int | None) -> tuple[Sampler, int]:
        sampler = sampler or ("consistency" if "student" in self.weights else "ddim")
        require(sampler in get_args(Sampler), f"sampler must be one of {get_args(Sampler)}, not {sampler!r}")
        missing = sampling.networks(self.config, sampler) - self.weights.keys()
        stage = "distill" if missing == {"student"} else "prior"
        require(not missing, f"this model cannot sample with {sampler} until its {stage} stage is trained")
        most = consistency.MAX_STEPS if sampler == "consistency" else schedule.STEPS
        steps = _DEFAULT_STEPS[sampler] if steps is None else steps
        return sampler, whole_number(f"steps of the {sampler} sampler", steps, 1, most)

    @property
    def _unfused(self) -> ModelConfig:
        return dataclasses.replace(self.config, fused=False)

    @property
    def _condition(self) -> Condition:
        """That of the data, once a network that reads it has been trained."""
        is_read = "class_prior" in self.weights or (self.config.condition_size and self.weights.keys() - {"vae"})
        return self.config.condition if is_read else Condition()

    def _steering(self, count: int, label: str | None, vectors: Any, guidance: Any) -> tuple[Any, Any]:
        """The `condition` (count, size) and `guidance` of `sampling.generate`."""
        require(label is None or vectors is None, "give a label or a condition, not both")
        rows = None if label is None else self._condition.of_label(label)
        if vectors is not None:
            rows = self._condition.of_vectors(vectors)
            require(
                rows.shape[:-1] in ((), (1,), (count,)), f"condition must be one vector or {count}, not {vectors.shape}"
            )
        if not isinstance(guidance, Array):
            require(np.isfinite(guidance) and guidance >= 0, f"guidance must be at least 0, not {guidance}")
            guidance = None if guidance == 1 else np.float32(guidance)
        require(guidance is None or rows is not None, "guidance needs a label or a condition to follow")
        return None if rows is None else rows.__array_namespace__().broadcast_to(
            rows, (count, rows.shape[-1])
        ), guidance

    def _editor(self) -> Editor:
        require(self.config.latents.point_level, "a model without point-level latents cannot edit or add points")
        return Editor(self.config, self.weights, *self._sampler(None, None))

    def _units(self) -> str:
        centre = np.round(self.normalization.centre, 3).tolist()
        return f"its shapes spread {self.normalization.scale:.3g} around {centre}"

    def _checked(self, name: str, clouds: ArrayLike, channels: int) -> np.ndarray:
        array, fewest = checked_clouds(name, clouds, channels), self.config.vae.fewest_points
        require(array.shape[-2] >= fewest, f"this model needs {fewest} points a cloud, not {array.shape[-2]}")
        return array

    def _one_cloud(self, name: str, points: ArrayLike) -> np.ndarray:
        cloud = checked_clouds(name, points)
        require(cloud.ndim == 2, f"{name} must be one cloud of shape (N, 3), but has shape {cloud.shape}")
        require(np.ptp(cloud, axis=0).any(), f"{name} is a single point")
        return cloud

    def _frame(self, clouds: Any) -> Frame:
        """The model's frame for clouds (..., N, 3), or for one in other units a frame that fits it to the model's."""
        frame = self.normalization.frame(clouds)
        if self.normalization.kind != "global":
            return frame
        own, where = moment_frame(clouds), clouds.__array_namespace__().where
        near = ((own.centre - frame.centre) ** 2).sum(-1, keepdims=True) < (_OFF_CENTRE * frame.scale) ** 2
        usual = near & (own.scale < _OFF_SIZE * frame.scale) & (frame.scale < _OFF_SIZE * own.scale)
        return Frame(where(usual, frame.centre, own.centre), where(usual, frame.scale, own.scale))

    def _own_frame(self, name: str, points: ArrayLike) -> tuple[np.ndarray, Frame]:
        cloud = self._one_cloud(name, points)
        return cloud, self._frame(cloud)
