"""Farthest point sampling in plain JAX."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from mlpcm_jax.kernels.common import squared_distance


def farthest_point_sample(points: Array, count: int) -> Array:
    """(B, N, 3) -> (B, count) int32. Starts at 0, takes the lowest index on ties and never repeats."""
    size = points.shape[1]
    index = jnp.arange(size, dtype=jnp.int32)

    def one_cloud(cloud: Array) -> Array:
        def step(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
            gap, last = carry
            # A chosen point gets a negative gap, so it loses even to a duplicate of itself. fmin skips NaN.
            gap = jnp.where(index == last, -1, jnp.fmin(gap, squared_distance([*cloud], [*cloud[:, last]])))
            return (gap, jnp.min(jnp.where(gap == gap.max(), index, size - 1))), last

        return lax.scan(step, (jnp.full_like(cloud[0], jnp.inf), jnp.zeros_like(cloud[0, 0], jnp.int32)), length=count)[
            1
        ]

    return jax.vmap(one_cloud)(points.swapaxes(1, 2))
