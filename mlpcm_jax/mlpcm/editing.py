"""Editing, in normalised units. Each edit chooses upper latents, and redraws points from part of the way to noise."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mlpcm_jax import ops
from mlpcm_jax.diffusion.schedule import STEPS
from mlpcm_jax.geometry.subsets import downsample
from mlpcm_jax.io.model_file import Weights
from mlpcm_jax.mlpcm import sampling
from mlpcm_jax.mlpcm.config import ModelConfig
from mlpcm_jax.mlpcm.networks.hierarchy import UpperLatents
from mlpcm_jax.mlpcm.sampling import Sampler, run_vae
from mlpcm_jax.ops.transport import assignments
from mlpcm_jax.runtime import devices
from mlpcm_jax.runtime.batched import run_batches
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.terminal import progress_bar

_BLEND_TIME = 60.0  # Halfway between two shapes: enough noise to pull points that are in transit onto a surface.
_SCATTER_TIME = 15.0  # For new points: about the distance between neighbours.
_LONG_EDIT = 256  # Passes of the network, above which an edit shows its progress.

# Completion draws upper latents from the prior, and fits the most promising to the part.
_CANDIDATES = 128  # Drawn.
_FITTED = 12  # Of those, fitted.
_FITTING_POINTS = 256  # Of the part.
_FITTING_STEPS = 40
_FITTING_RATE = 0.1
_PRIOR_WEIGHT = 0.03  # Of the squared distance from the latents that were drawn.
# Distances, in normalised units.
_BOX_MARGIN = 0.15  # By which the part's box is shrunk, to judge what a fit adds inside it.
_COVERED = 0.5  # Inside that box, a new point this near the part is dropped.
_TOUCHING = 0.06  # And outside it.


def _descend(config: ModelConfig, weights: Weights, values: Sequence[Array], batch: int) -> UpperLatents:
    return run_vae(config, weights, "descend", batch, lambda level, _: values[level])


@functools.partial(jax.jit, static_argnames=("config", "sampler", "steps", "vary_upper"))
def _redraw(
    config: ModelConfig,
    weights: Weights,
    sampler: Sampler,
    steps: int,
    vary_upper: bool,
    seed: Array,
    ends: tuple[Array, Sequence[Array]],
    numbers: Array,
    fractions: Array,
    times: Array,
) -> Array:
    """(B, N, 3): shapes `fractions` (B,) of the way between `ends`, which are two Z⁰ and their upper latents."""
    upper_keys, point_keys = sampling.shape_keys(seed, numbers)
    points, values = jax.tree.map(lambda pair: pair[0] + fractions[:, None, None] * (pair[1] - pair[0]), ends)
    if vary_upper:
        upper = sampling.sample_upper(config, weights, upper_keys, start=(values, jnp.sqrt(STEPS * times)))
    else:
        upper = _descend(config, weights, values, len(numbers))
    coarse, latest = sampling.coarse_start(config, upper, len(numbers), config.sampling.points)
    start = jnp.where((times < latest)[:, None, None], points, coarse), jnp.minimum(times, latest)
    return sampling.sample_points(config, weights, point_keys, upper, sampler, steps, start=start)


@functools.partial(jax.jit, static_argnames="config")
def _fit_upper(config: ModelConfig, weights: Weights, seed: Array, part: Array) -> Sequence[Array]:
    """The upper latents, each (1, N_l, C_l), of a likely shape that has `part` (P, 3) in it."""
    import optax  # Slow to import, and sampling does without it.

    low, high = part.min(0) + _BOX_MARGIN, part.max(0) - _BOX_MARGIN

    def coarse_clouds(values: Sequence[Array]) -> Array:
        return _descend(config, weights, values, len(values[0])).positions[-1]

    def misfit(values: Sequence[Array]) -> Array:
        """The coarse cloud must cover the part, and within the part's box add nothing to it."""
        coarse = coarse_clouds(values)
        missed, added = (jnp.sqrt(ops.knn(*pair, 1)[0][..., 0] + 1e-4) for pair in ((part, coarse), (coarse, part)))
        inside = ((coarse > low) & (coarse < high)).all(-1)
        return missed.mean(1) + (added * inside).sum(1) / (inside.sum(1) + 1)

    drawn = sampling.sample_upper(config, weights, sampling.shape_keys(seed, jnp.arange(_CANDIDATES))[0]).values
    best = jnp.argsort(misfit(drawn))[:_FITTED]
    starts = [level[best] for level in drawn]
    optimizer = optax.adam(optax.linear_schedule(_FITTING_RATE, 0, _FITTING_STEPS))

    def cost(values: Sequence[Array]) -> Array:
        return misfit(values) + _PRIOR_WEIGHT * sum(
            ((a - b) ** 2).mean((1, 2)) for a, b in zip(values, starts, strict=True)
        )

    def step(_: Array, state: tuple) -> tuple:
        updates, moments = optimizer.update(jax.grad(lambda values: cost(values).sum())(state[0]), state[1])
        return optax.apply_updates(state[0], updates), moments

    fitted = lax.fori_loop(0, _FITTING_STEPS, step, (starts, optimizer.init(starts)))[0]
    # Of the better half, the one most like the rest is the safest guess at what is missing.
    fitted = [level[jnp.argsort(cost(fitted))[: _FITTED // 2]] for level in fitted]
    shapes = coarse_clouds(fitted)
    central = ops.chamfer(shapes[:, None], shapes).sum(1).argmin()
    return [level[central][None] for level in fitted]


@dataclass(frozen=True)
class Editor:
    """`seed` is (2,) uint32 throughout, and N is the model's `sampling.points`."""

    config: ModelConfig
    weights: Weights
    sampler: Sampler
    steps: int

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
        values = jax.device_get(_fit_upper(self.config, self.weights, seed, downsample(part, _FITTING_POINTS)))
        nothing = np.zeros((1, self.config.sampling.points, 3 + self.config.latents.extra_channels), np.float32)
        fitted = self._redraw(seed, (nothing, values), np.zeros(1), 0, STEPS)[0]
        # Beyond the part's box only what touches it goes, which leaves no seam.
        within = ((fitted > part.min(0)) & (fitted < part.max(0))).all(1)
        return fitted[np.asarray(ops.knn(fitted, part, 1)[0][:, 0]) > np.where(within, _COVERED, _TOUCHING) ** 2]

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
        pairs = jax.tree.map(lambda array: array[[0, -1]], ends)
        graph = functools.partial(_redraw, self.config, self.weights, self.sampler, self.steps, vary_upper, seed, pairs)
        batches = run_batches(lambda chosen: graph(*(devices.split(row[chosen]) for row in rows)), len(numbers))
        with progress_bar(shown=len(numbers) > _LONG_EDIT) as bar:
            return np.stack([*bar.track(itertools.chain.from_iterable(batches), len(numbers), description="editing")])
