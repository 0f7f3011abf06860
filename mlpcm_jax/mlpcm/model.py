"""The sampling API: a trained model that takes and returns NumPy arrays in the data's own units."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypedDict, Unpack, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from mlpcm_jax.data.conditions import Condition
from mlpcm_jax.diffusion import consistency, schedule
from mlpcm_jax.geometry.frames import Frame, Pose, moment_frame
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


class PoseOptions(TypedDict, total=False):
    """What an edit takes beside its own arguments: those of `find_pose`, or its result as `pose`."""

    up: str | None
    front: str | None
    label: str | None
    pose: Pose | None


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

        def in_units(first: int = 0) -> Iterator[np.ndarray]:
            for batch in batches:
                numbers, first = np.arange(first, first + len(batch), dtype=np.int32), first + len(batch)
                frame = self._frames(words, numbers, None if rows is None else rows[numbers])
                yield Frame(*map(np.asarray, frame)).undo(batch[:, :points])

        return in_units()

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
        seed = jax.random.key_data(key)[-2:]
        frame = self._frames(seed, numbers, steering[0])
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

    def find_pose(
        self,
        points: ArrayLike,
        *,
        partial: bool = False,
        up: str | None = None,
        front: str | None = None,
        label: str | None = None,
    ) -> Pose:
        """How a cloud (P, 3) stands, in any units and place, as judged by the model's own shapes. Every edit does this.

        `up` and `front`, such as "z" or "-y", say so in the cloud's axes, and `label` names its class. A cloud that is
        like none of the model's shapes is refused, unless both axes are named. A `partial` one is a view or a part.
        """
        cloud, frame = self._one_cloud("points", points), self.normalization.typical
        if label is not None:
            label = self.classes[self._condition.of_label(label).argmax()]
        return self._poser.find(cloud, frame, partial, up, front, label)

    def vary(
        self, points: ArrayLike, strength: float = 0.3, count: int = 1, seed: int = 0, **pose: Unpack[PoseOptions]
    ) -> np.ndarray:
        """(P, 3) -> (count, N, 3) shapes like it, standing as it does. `strength` runs from 0, itself, to 1, any."""
        require(0 <= strength <= 1, f"strength must be from 0 to 1, not {strength}")
        count, words = whole_number("count", count, 1, limits.EDITED_SHAPES), sampling.seed_words(seed)
        cloud, found = self._posed("points", points, pose)
        return found.undo(self._editor(found).vary(found.apply(cloud), strength, count, words))

    def interpolate(
        self, first: ArrayLike, last: ArrayLike, count: int = 8, seed: int = 0, **pose: Unpack[PoseOptions]
    ) -> np.ndarray:
        """(P, 3), (Q, 3) -> (count, N, 3) from one shape to the other, all standing as the first does.

        Row i is the same moving point throughout. `up`, `front` and `label` describe both shapes, and `pose` the first.
        """
        count, words = whole_number("count", count, 2, limits.EDITED_SHAPES), sampling.seed_words(seed)
        (a, start), (b, end) = self._posed("first", first, pose), self._posed("last", last, pose | {"pose": None})
        editor = self._editor(start, end)
        return start.undo(editor.interpolate(start.apply(a), end.apply(b), np.linspace(0, 1, count), words))

    def complete(self, partial: ArrayLike, seed: int = 0, **pose: Unpack[PoseOptions]) -> np.ndarray:
        """(P, 3) -> (P + new, 3): the given points, unchanged, and then those that the view or part lacks."""
        words, (cloud, found) = sampling.seed_words(seed), self._posed("partial", partial, pose, partial=True)
        return np.concatenate([cloud, found.undo(self._editor(found).complete(found.apply(cloud), words))])

    def upsample(self, points: ArrayLike, count: int, seed: int = 0, **pose: Unpack[PoseOptions]) -> np.ndarray:
        """(P, 3) -> (count, 3): the given points, unchanged, and then more on the same shape."""
        given, words = len(self._one_cloud("points", points)), sampling.seed_words(seed)
        count = whole_number("count", count, given, max(given, limits.SHAPE_POINTS))
        cloud, found = self._posed("points", points, pose)
        return np.concatenate(
            [cloud, found.undo(self._editor(found).upsample(found.apply(cloud), count, words)[given:])]
        )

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

    def _editor(self, *poses: Pose) -> Editor:
        """For shapes of the classes of one pose, or of two between which it interpolates."""
        require(self.config.latents.point_level, "a model without point-level latents cannot edit or add points")
        labels = [self._condition.of_label(pose.label) for pose in poses if pose.label]
        return Editor(self.config, self.weights, *self._sampler(None, None), np.stack(labels) if labels else None)

    @functools.cached_property
    def _poser(self) -> Any:
        from mlpcm_jax.mlpcm.typical import poser  # SciPy is slow to import, and sampling does without it.

        self._sampler(None, None)
        return poser(self.config, self.weights, self.classes, self.normalization.upright)

    def _posed(self, name: str, points: ArrayLike, options: Any, partial: bool = False) -> tuple[np.ndarray, Pose]:
        cloud, others = self._one_cloud(name, points), {key: x for key, x in options.items() if key != "pose"}
        try:
            return cloud, options.get("pose") or self.find_pose(cloud, partial=partial, **others)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None

    def _frames(self, seed: Any, numbers: Any, rows: Any) -> Frame:
        """Those of the sampled shapes, whose condition is `rows` (B, size) or None. Each class has its own size."""
        if self.normalization.classes and self.classes and rows is None:
            rows = sampling.drawn_classes(self.config, seed, numbers)
        return self.normalization.of_classes(rows if self.classes else None)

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
