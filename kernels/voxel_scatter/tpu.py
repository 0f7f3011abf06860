"""Summing point features into voxels on a TPU, which cannot scatter: one-hot matrix products on the MXU.

Points are sorted by their cell, so a block of cells multiplies only the few runs of points that fall in it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from .. import ordering
from ..common import pad_axis, round_up
from ..tpu_tiles import LANES, SUBLANES, launch, tile_size

# The sides of a block.
_MOST_CELLS = 512
_MOST_POINTS = 2048
_MOST_CHANNELS = 256


def _kernel(features_ref: Any, cells_ref: Any, out_ref: Any) -> None:
    @pl.when(pl.program_id(3) == 0)
    def _() -> None:
        out_ref[...] = jnp.zeros(out_ref.shape, jnp.float32)

    rows = out_ref.shape[0]
    first = pl.program_id(1) * rows

    def points_before(cell: Array) -> Array:
        return (cells_ref[...] < cell).astype(jnp.float32).sum().astype(jnp.int32)

    def add_run(run: Array, _: None) -> None:
        one_hot = lax.broadcasted_iota(jnp.int32, (rows, LANES), 0) + first == cells_ref[pl.ds(run, 1), :]
        features = features_ref[pl.ds(pl.multiple_of(run * LANES, LANES), LANES), :]
        # The default precision would round the features to bfloat16.
        out_ref[...] += jnp.dot(one_hot.astype(jnp.float32), features, precision=lax.Precision.HIGHEST)

    start, end = points_before(first), points_before(first + rows)
    lax.fori_loop(lax.div(start, LANES), jnp.where(end > start, lax.div(end + LANES - 1, LANES), 0), add_run, None)


def scatter_sum(features: Array, cells: Array, cell_count: int, interpret: Any = False) -> Array:
    """(B, N, C) float32, (B, N) int32 -> (B, cell_count, C). A non-finite feature also spoils nearby cells."""
    batch, size, channels = features.shape
    rows, points = tile_size(cell_count, _MOST_CELLS, SUBLANES), tile_size(size, _MOST_POINTS, SUBLANES * LANES)
    width = min(channels, _MOST_CHANNELS)
    cells, order = lax.sort((cells, lax.broadcasted_iota(jnp.int32, cells.shape, 1)), num_keys=1)
    features = pad_axis(pad_axis(ordering.rows(features, order), 1, points), 2, width)
    shape = (batch, round_up(cell_count, rows), features.shape[2])
    return launch(
        _kernel,
        ("parallel", "parallel", "parallel", "arbitrary"),
        grid=(batch, shape[1] // rows, shape[2] // width, features.shape[1] // points),
        in_specs=[
            pl.BlockSpec((None, points, width), lambda b, i, c, j: (b, j, c)),
            pl.BlockSpec((None, points // LANES, LANES), lambda b, i, c, j: (b, j, 0)),
        ],
        out_specs=pl.BlockSpec((None, rows, width), lambda b, i, c, j: (b, i, c)),
        out_shape=jax.ShapeDtypeStruct(shape, jnp.float32),
        interpret=interpret,
    )(features, pad_axis(cells, 1, points, shape[1]).reshape(batch, -1, LANES))[:, :cell_count, :channels]
