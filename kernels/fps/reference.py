"""Farthest point sampling in plain JAX. A point's gap is its squared distance to the nearest chosen point."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..common import squared_distance

TAKEN = -2.0
"""The gap of a chosen point, which loses even to a duplicate of itself."""
_MISSING = -1.0


def with_first_gaps(points: Array, start: Array) -> Array:
    """(B, N, 3), (B,) -> (B, N, 4). The start has the widest gap, and points that are not finite come after all."""
    finite, is_start = jnp.isfinite(points).all(-1), jnp.arange(points.shape[1]) == start[:, None]
    gap = jnp.where(finite, jnp.where(is_start, np.float32(np.inf), np.finfo(np.float32).max), _MISSING)
    return jnp.concatenate([jnp.where(finite[..., None], points, 0), gap[..., None]], -1)


def farthest_point_sample(points: Array, count: int) -> Array:
    """(B, N, 4) points with their gaps -> (B, count) int32. Takes the widest gap, and the lowest index on ties."""
    size = points.shape[1]
    index = jnp.arange(size, dtype=jnp.int32)

    def one_cloud(cloud: Array) -> Array:
        def step(gap: Array, _: None) -> tuple[Array, Array]:
            last = jnp.min(jnp.where(gap == gap.max(), index, size - 1))
            return jnp.where(
                index == last, TAKEN, jnp.minimum(gap, squared_distance([*cloud], [*cloud[:, last]]))
            ), last

        return lax.scan(step, cloud[3], length=count)[1]

    return jax.vmap(one_cloud)(points.swapaxes(1, 2))
