"""Summing point features into voxels on a TPU, which cannot scatter: a one-hot matrix product on the MXU."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ..common import pad_axis, round_up
from ..tpu_tiles import LANES, SUBLANES, launch, tile_size

# The sides of a block.
_MOST_CELLS = 512
_MOST_POINTS = 1024
_MOST_CHANNELS = 256


def _kernel(features_ref: Any, cells_ref: Any, out_ref: Any) -> None:
    @pl.when(pl.program_id(3) == 0)
    def _() -> None:
        out_ref[...] = jnp.zeros(out_ref.shape, jnp.float32)

    rows, points = out_ref.shape[0], cells_ref.shape[1]
    cell = lax.broadcasted_iota(jnp.int32, (rows, points), 0) + pl.program_id(1) * rows
    one_hot = (cell == cells_ref[...]).astype(jnp.float32)
    # The default precision would round the features to bfloat16.
    out_ref[...] += jnp.dot(one_hot, features_ref[...], precision=lax.Precision.HIGHEST)


def scatter_sum(features: Array, cells: Array, cell_count: int, interpret: Any = False) -> Array:
    """(B, N, C) float32, (B, N) int32 -> (B, cell_count, C). A non-finite feature spoils its whole channel."""
    batch, size, channels = features.shape
    rows, points = tile_size(cell_count, _MOST_CELLS, SUBLANES), tile_size(size, _MOST_POINTS, LANES)
    width = min(channels, _MOST_CHANNELS)
    features = pad_axis(pad_axis(features, 1, points), 2, width)
    shape = (batch, round_up(cell_count, rows), features.shape[2])
    return launch(
        _kernel,
        ("parallel", "parallel", "parallel", "arbitrary"),
        grid=(batch, shape[1] // rows, shape[2] // width, features.shape[1] // points),
        in_specs=[
            pl.BlockSpec((None, points, width), lambda b, i, c, j: (b, j, c)),
            pl.BlockSpec((None, 1, points), lambda b, i, c, j: (b, 0, j)),
        ],
        out_specs=pl.BlockSpec((None, rows, width), lambda b, i, c, j: (b, i, c)),
        out_shape=jax.ShapeDtypeStruct(shape, jnp.float32),
        interpret=interpret,
    )(features, pad_axis(cells, 1, points)[:, None])[:, :cell_count, :channels]
