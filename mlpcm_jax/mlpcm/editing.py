"""Editing, in normalised units. Each edit chooses upper latents, and redraws points from part of the way to noise."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mlpcm_jax import ops
from mlpcm_jax.diffusion.schedule import STEPS
from mlpcm_jax.geometry.subsets import downsample
from mlpcm_jax.io.model_file import Weights
from mlpcm_jax.mlpcm import fitting, sampling
from mlpcm_jax.mlpcm.config import ModelConfig
from mlpcm_jax.mlpcm.sampling import Sampler
from mlpcm_jax.ops.transport import assignments
from mlpcm_jax.runtime import devices
from mlpcm_jax.runtime.batched import run_batches
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.terminal import progress_bar

_EDIT_STREAM = 2000  # Folded into a shape's keys.
_BLEND_TIME = 60.0  # Halfway between two shapes: enough noise to pull points that are in transit onto a surface.
_SCATTER_TIME = 15.0  # For new points: about the distance between neighbours.
_LONG_EDIT = 256  # Passes of the network, above which an edit shows its progress.

_COVERED = 0.15  # In normalised units. A completion's point this near the part is dropped.


def edit_keys(seed: Any, numbers: Any) -> Array:
    """As `sampling.shape_keys`. With the keys that made a shape, an edit would add the noise that it came from."""
    return jax.vmap(jax.vmap(lambda key: jax.random.fold_in(key, _EDIT_STREAM)))(sampling.shape_keys(seed, numbers))


@functools.partial(jax.jit, static_argnames=("config", "sampler", "steps", "vary_upper"))
def _redraw(
    config: ModelConfig,
    weights: Weights,
    sampler: Sampler,
    steps: int,
    vary_upper: bool,
    seed: Array,
    ends: tuple[Array, Sequence[Array], Array | None],
    numbers: Array,
    fractions: Array,
    times: Array,
) -> Array:
    """(B, N, 3): shapes `fractions` (B,) of the way between `ends`, which are two Z⁰, upper latents and classes."""
    upper_keys, point_keys = edit_keys(seed, numbers)
    points, values, condition = jax.tree.map(
        lambda pair: pair[0] + fractions[:, None, None] * (pair[1] - pair[0]), ends
    )
    if vary_upper:
        upper = sampling.sample_upper(config, weights, upper_keys, condition, start=(values, jnp.sqrt(STEPS * times)))
    else:
        upper = sampling.descend(config, weights, values, len(numbers))
    coarse, latest = sampling.coarse_start(config, upper, len(numbers), config.sampling.points), config.start_time
    start = jnp.where((times < latest)[:, None, None], points, coarse), jnp.minimum(times, latest)
    return sampling.sample_points(config, weights, point_keys, upper, sampler, steps, condition, start=start)


@dataclass(frozen=True)
class Editor:
    """`seed` is (2,) uint32 throughout, and N is the model's `sampling.points`."""

    config: ModelConfig
    weights: Weights
    sampler: Sampler
    steps: int
    classes: np.ndarray | None
    """(1, size) for the shape, or (2, size) for two."""

    def vary(self, cloud: np.ndarray, strength: float, count: int, seed: np.ndarray) -> np.ndarray:
        """(P, 3) -> (count, N, 3). Noise time grows with the strength for upper latents, and its square for points."""
        ends = self._encode(self._native(cloud))
        return self._redraw(seed, ends, np.arange(count), 0, STEPS * strength**2, vary_upper=True)

    def interpolate(self, a: np.ndarray, b: np.ndarray, fractions: np.ndarray, seed: np.ndarray) -> np.ndarray:
        """(P, 3), (Q, 3), (F,) -> (F, N, 3). Points take the shortest paths, and all frames share one noise."""
        a, b = self._native(a), self._native(b)
        ends = self._encode(a, b[assignments(a, b, squared=True)])
        return self._redraw(
            seed, ends, np.zeros(len(fractions)), fractions, _BLEND_TIME * (4 * fractions * (1 - fractions)) ** 2
        )

    def upsample(self, cloud: np.ndarray, count: int, seed: np.ndarray) -> np.ndarray:
        """(P, 3) -> (count, 3). New points come N at a time, so the network sees clouds of the size that it knows."""
        rounds = max(1, -(-(count - len(cloud)) // self.config.sampling.points))
        more = self._redraw(seed, self._encode(self._native(cloud)), np.arange(rounds), 0, _SCATTER_TIME)
        # Shuffled so that a last, partial round is spread over the shape whatever order the cloud is in.
        more[-1] = np.random.default_rng(0).permutation(more[-1])
        return np.concatenate([cloud, *more])[:count]

    def complete(self, part: np.ndarray, seed: np.ndarray) -> np.ndarray:
        """(P, 3) -> (new, 3): the points of a fitted shape that are not near the part."""
        require(self.config.latents.code_size, "a model without upper latents cannot complete a shape")
        keys = edit_keys(seed, np.arange(fitting.CANDIDATES))[0]
        values, matrix, shift = jax.device_get(
            fitting.fit(self.config, self.weights, keys, downsample(part, fitting.POINTS), self.classes)
        )
        nothing = np.zeros((1, self.config.sampling.points, 3 + self.config.latents.extra_channels), np.float32)
        fitted = self._redraw(seed, (nothing, values), np.zeros(1), 0, STEPS)[0] @ matrix + shift
        return fitted[np.asarray(ops.knn(fitted, part, 1)[0][:, 0]) > _COVERED**2]

    def _native(self, cloud: np.ndarray) -> np.ndarray:
        return downsample(cloud, self.config.sampling.points)

    def _encode(self, *clouds: np.ndarray) -> tuple[np.ndarray, Sequence[np.ndarray]]:
        # Networks read evenly spaced rows, which in a file's own order could all lie along one edge.
        order = np.random.default_rng(0).permutation(len(clouds[0]))
        pair = np.stack([clouds[0], clouds[-1]])[:, order]
        points, upper = jax.device_get(sampling.encode(self.config, self.weights, pair))
        return points[:, np.argsort(order)], list(upper.values)

    def _redraw(
        self,
        seed: np.ndarray,
        ends: tuple[np.ndarray, Sequence[np.ndarray]],
        numbers: np.ndarray,
        fractions: np.ndarray | float,
        times: np.ndarray | float,
        vary_upper: bool = False,
    ) -> np.ndarray:
        rows = [numbers.astype(np.int32), *(np.full(len(numbers), value, np.float32) for value in (fractions, times))]
        pairs = jax.tree.map(
            lambda array: array[[0, -1]], (*ends, None if self.classes is None else self.classes[:, None])
        )
        graph = functools.partial(_redraw, self.config, self.weights, self.sampler, self.steps, vary_upper, seed, pairs)
        batches = run_batches(lambda chosen: graph(*(devices.split(row[chosen]) for row in rows)), len(numbers))
        with progress_bar(shown=len(numbers) > _LONG_EDIT) as bar:
            return np.stack([*bar.track(itertools.chain.from_iterable(batches), len(numbers), description="editing")])
