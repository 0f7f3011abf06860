"""Summing point features into voxels in plain JAX."""

import jax
from jax import Array


def scatter_sum(features: Array, cells: Array, cell_count: int) -> Array:
    """(B, N, C) float32, (B, N) int32 -> (B, cell_count, C): the sum of the features in each cell."""
    return jax.vmap(lambda rows, where: jax.ops.segment_sum(rows, where, cell_count))(features, cells)
