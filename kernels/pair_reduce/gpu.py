"""Sums or minima over all pairs on Mosaic GPU."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from mlpcm_jax.kernels.common import term_count
from mlpcm_jax.kernels.gpu_stream import LANES, stream
from mlpcm_jax.kernels.pair_reduce.reference import Reduction, Terms


def pair_reduce(
    queries: Array, points: Array, terms: Terms, reduction: Reduction, interpret: bool = False
) -> list[Array]:
    """(B, M, C), (B, N, D) -> a (B, M) array for each of `terms`, reduced over the N points."""
    adding = reduction == "sum"
    combine = jnp.add if adding else jnp.minimum

    def update(state: list[Array], query: list[Array], chunk: list[tuple[Array, list[Array]]]) -> list[Array]:
        for _, point in chunk:
            state = [combine(kept, term) for kept, term in zip(state, terms(query, point), strict=True)]
        return state

    start = [np.float32(0 if adding else np.inf)] * term_count(terms, queries, points)
    # Eight queries a lane share each load of a point.
    padding = 0 if adding else None
    return stream(queries, points, start, update, block=8 * LANES, chunk=8, interpret=interpret, padding=padding)
