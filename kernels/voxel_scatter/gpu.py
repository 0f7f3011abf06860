"""Summing point features into voxels on Mosaic GPU, by one atomic vector add a point."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..common import pad_axis, round_up
from ..gpu_lanes import LANES, launch, load

_POINTS_A_BLOCK = 16


def scatter_sum(features: Array, cells: Array, cell_count: int, interpret: bool = False) -> Array:
    """(B, N, C) float32, (B, N) int32 -> (B, cell_count, C). The order of each sum is not fixed."""
    batch, _, channels = features.shape
    # A vector is a multiple of 128 wide. Narrower cells share a row of the grid, and a point adds 0 to the others.
    width = round_up(channels, LANES) if channels > LANES else 1 << (channels - 1).bit_length()
    sharing = max(1, LANES // width)
    own = (cells % sharing)[..., None, None] == jnp.arange(sharing)[:, None]
    vectors = jnp.where(own, pad_axis(features, 2, width)[:, :, None], 0).reshape(-1, sharing * width)
    rows_a_cloud = pl.cdiv(cell_count, sharing)
    rows = (cells // sharing + rows_a_cloud * jnp.arange(batch, dtype=jnp.int32)[:, None]).reshape(-1)
    vectors, rows = pad_axis(vectors, 0, _POINTS_A_BLOCK), pad_axis(rows, 0, _POINTS_A_BLOCK)
    grid = jax.new_ref(jnp.zeros((batch * rows_a_cloud, sharing * width), features.dtype))

    def body(vectors_ref: Any, rows_ref: Any) -> None:
        first = lax.axis_index("block") * _POINTS_A_BLOCK
        for i in range(_POINTS_A_BLOCK):
            row, vector = grid.at[rows_ref[first + i]], load(vectors_ref.at[first + i])
            if interpret:  # The interpreter has no atomics, and needs none: it runs one block at a time.
                row[...] = load(row) + vector
            else:
                plgpu.atomic_add(row, vector)

    launch(body, interpret, grid=(len(rows) // _POINTS_A_BLOCK,), grid_names=("block",))(vectors, rows)
    return jax.freeze(grid).reshape(batch, -1, width)[:, :cell_count, :channels]
