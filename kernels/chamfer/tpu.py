"""Nearest points between two clouds on a TPU. Between small ones, one tile of distances serves both ways."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from ..common import pad_axis, planar, squared_distance
from ..knn.tpu import FEWEST_PAIRS_TO_ORDER, knn
from ..ordering import is_present
from ..tpu_tiles import LANES, SUBLANES, channels, launch, least, positions, tile_size
from ..tpu_walk import walk

_MOST_POINTS = 512


def _kernel(a_ref: Any, b_ref: Any, a_distance: Any, a_index: Any, b_distance: Any, b_index: Any) -> None:
    i, j = pl.program_id(1), pl.program_id(2)
    tile = squared_distance(channels(a_ref[...], 1), channels(b_ref[...], 0))

    def keep_nearer(distance_ref: Any, index_ref: Any, rows: Any, axis: int, step: Array) -> None:
        distance, index = least(tile, positions((tile.shape[0], tile.shape[1]), axis, step * tile.shape[axis]), axis)

        @pl.when(step == 0)
        def _() -> None:
            distance_ref[rows, :], index_ref[rows, :] = jnp.full_like(distance, jnp.inf), jnp.zeros_like(index)

        nearer = distance < distance_ref[rows, :]
        distance_ref[rows, :] = jnp.where(nearer, distance, distance_ref[rows, :])
        index_ref[rows, :] = jnp.where(nearer, index, index_ref[rows, :])

    keep_nearer(a_distance, a_index, slice(None), 1, j)
    keep_nearer(b_distance, b_index, pl.ds(j, 1), 0, i)


def nearest_both_ways(a: Array, b: Array, interpret: Any = False) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """(B, N, 3), (B, M, 3) -> (squared distance, index) from a to b, (B, N, 1), and from b to a, (B, M, 1)."""
    (batch, n, _), m = a.shape, b.shape[1]
    if n * m >= FEWEST_PAIRS_TO_ORDER:
        return knn(a, b, 1, interpret), knn(b, a, 1, interpret)
    rows, columns = tile_size(n, _MOST_POINTS, SUBLANES), tile_size(m, _MOST_POINTS, LANES)
    # Padding lies at opposite infinities, so that two paddings are infinitely far apart and not NaN.
    a, b = pad_axis(a, 1, rows, jnp.inf), planar(b, columns, -jnp.inf)
    steps = b.shape[2] // columns
    # A block that is left cannot be revisited, so all of b's results stay in VMEM, one row a tile.
    of_a = pl.BlockSpec((None, rows, 1), lambda c, i, j: (c, i, 0))
    of_b = pl.BlockSpec((None, steps, columns), lambda c, i, j: (c, 0, 0))
    shapes = [(batch, a.shape[1], 1)] * 2 + [(batch, steps, columns)] * 2
    found = launch(
        _kernel,
        ("parallel", "arbitrary", "arbitrary"),
        grid=(batch, a.shape[1] // rows, steps),
        in_specs=[
            pl.BlockSpec((None, rows, 3), lambda c, i, j: (c, i, 0)),
            pl.BlockSpec((None, 3, columns), lambda c, i, j: (c, 0, j)),
        ],
        out_specs=[of_a, of_a, of_b, of_b],
        out_shape=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        interpret=interpret,
    )(a, b)
    a_distance, a_index, b_distance, b_index = (array.reshape(batch, -1, 1) for array in found)
    return (a_distance[:, :n], a_index[:, :n].astype(jnp.int32)), (b_distance[:, :m], b_index[:, :m].astype(jnp.int32))


def nearest_distances(queries: Array, points: Array, interpret: Any = False) -> Array:
    """As the reference."""

    def update(refs: Sequence[Any], query: list[Array], point: list[Array], present: Array) -> None:
        tile = jnp.where(present, squared_distance(point, query), jnp.inf)
        refs[0][...] = jnp.minimum(refs[0][...], tile.min(0, keepdims=True))

    clouds = queries, is_present(queries), points, is_present(points)
    return walk(*clouds, [(1, jnp.inf)], update, lambda refs: refs[0][...], _MOST_POINTS, interpret)[0][:, 0]
