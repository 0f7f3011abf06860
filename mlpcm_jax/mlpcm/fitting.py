"""Fits upper latents, and a small change of pose, so that their coarse cloud has a given part in it."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from mlpcm_jax import ops
from mlpcm_jax.io.model_file import Weights
from mlpcm_jax.mlpcm import sampling
from mlpcm_jax.mlpcm.config import ModelConfig

CANDIDATES = 64  # Drawn from the prior.
POINTS = 256  # Of the part.
_COARSE_POINTS = 512  # Of each candidate.
_FITTED = 12  # Of the candidates.
_STEPS = 40
_RATE = 0.1
_POSE_UNIT = 0.1  # Of the turn, the log of the size and the shift, beside a latent's unit.
_PRIOR_WEIGHT = 0.03  # Of the squared distance from where a fit began.
_ADDED_WEIGHT = 0.5  # Of what a fit adds within the part's box, which a cut forbids and a view may hide.
_BOX_MARGIN = 0.15  # By which that box is shrunk, in normalised units.


def _moves(pose: Array) -> tuple[Array, Array]:
    """(B, 1, 7) -> matrices (B, 3, 3) of a size and a small turn, and shifts (B, 1, 3)."""
    size, turn, shift = jnp.split(_POSE_UNIT * pose, (1, 4), -1)
    return jnp.exp(size) * (jnp.eye(3) + jnp.cross(jnp.eye(3), 0.3 * turn)), shift


@functools.partial(jax.jit, static_argnames="config")
def fit(
    config: ModelConfig, weights: Weights, keys: Array, part: Array, classes: Array | None
) -> tuple[Sequence[Array], Array, Array]:
    """For `part` (P, 3): each level's latents (1, N_l, C_l), and the matrix and shift that take their shape onto it."""
    import optax  # Slow to import, and sampling does without it.

    low, high = part.min(0), part.max(0)

    def coarse_clouds(guess: Sequence[Array]) -> Array:
        matrix, shift = _moves(guess[-1])
        coarse = sampling.descend(config, weights, guess, len(matrix)).positions[-1]
        return jnp.matmul(coarse[:, :: max(1, coarse.shape[1] // _COARSE_POINTS)], matrix, precision="highest") + shift

    def misfit(guess: Sequence[Array]) -> Array:
        coarse = coarse_clouds(guess)
        missed, added = (jnp.sqrt(ops.knn(*pair, 1)[0][..., 0] + 1e-4) for pair in ((part, coarse), (coarse, part)))
        inside = ((coarse > low + _BOX_MARGIN) & (coarse < high - _BOX_MARGIN)).all(-1)
        return missed.mean(1) + _ADDED_WEIGHT * (added * inside).sum(1) / (inside.sum(1) + 1)

    condition = None if classes is None else jnp.broadcast_to(classes[0], (len(keys), 1, classes.shape[1]))
    drawn = [*sampling.sample_upper(config, weights, keys, condition).values, jnp.zeros((len(keys), 1, 7))]
    best = jnp.argsort(misfit(drawn))[:_FITTED]
    starts = [level[best] for level in drawn]
    optimizer = optax.adam(optax.linear_schedule(_RATE, 0, _STEPS))

    def cost(guess: Sequence[Array]) -> Array:
        return misfit(guess) + _PRIOR_WEIGHT * sum(
            ((a - b) ** 2).mean((1, 2)) for a, b in zip(guess, starts, strict=True)
        )

    def step(_: Array, state: tuple) -> tuple:
        updates, moments = optimizer.update(jax.grad(lambda guess: cost(guess).sum())(state[0]), state[1])
        return optax.apply_updates(state[0], updates), moments

    fitted = lax.fori_loop(0, _STEPS, step, (starts, optimizer.init(starts)))[0]
    # Of the better half, the one most like the rest is the safest guess at what is missing.
    fitted = [level[jnp.argsort(cost(fitted))[: _FITTED // 2]] for level in fitted]
    shapes = coarse_clouds(fitted)
    *values, pose = (level[ops.chamfer(shapes[:, None], shapes).sum(1).argmin()][None] for level in fitted)
    matrix, shift = _moves(pose)
    return values, matrix[0], shift[0]
