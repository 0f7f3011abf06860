"""Exact k nearest neighbours on a TPU, which cannot sort: k rounds of taking the minimum, a tile at a time.

Queries lie along the lanes and points along the sublanes, so a minimum is mostly elementwise.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ..common import pad_axis, planar, round_up
from ..tpu_tiles import LANES, NOWHERE, SUBLANES, distance_tile, launch, least, positions, tile_size

_MOST_POINTS = 1024


def _kernel(queries_ref: Any, points_ref: Any, distance_ref: Any, index_ref: Any, *, k: int) -> None:
    step = pl.program_id(2)

    @pl.when(step == 0)
    def _() -> None:
        distance_ref[...] = jnp.full(distance_ref.shape, jnp.inf, jnp.float32)
        index_ref[...] = jnp.full(index_ref.shape, NOWHERE)

    tile = distance_tile(points_ref, queries_ref)
    index = jnp.concatenate([index_ref[...], positions((len(tile), LANES), 0, step * len(tile))])

    def take_nearest(rank: Array, candidates: Array) -> Array:
        distance, nearest = least(candidates, index, 0)
        distance_ref[pl.ds(rank, 1), :] = distance
        index_ref[pl.ds(rank, 1), :] = nearest
        return jnp.where(index == nearest, jnp.inf, candidates)

    lax.fori_loop(0, k, take_nearest, jnp.concatenate([distance_ref[...], tile]))


def knn(queries: Array, points: Array, k: int, interpret: Any = False) -> tuple[Array, Array]:
    """(B, M, 3), (B, N, 3) -> squared distances and int32 indices, both (B, M, k), nearest first."""
    batch, count, _ = queries.shape
    tile, slots = tile_size(points.shape[1], _MOST_POINTS, SUBLANES), round_up(k, SUBLANES)
    queries, points = planar(queries, LANES), pad_axis(points, 1, tile, jnp.inf)
    found = launch(
        functools.partial(_kernel, k=k),
        ("parallel", "parallel", "arbitrary"),
        grid=(batch, queries.shape[2] // LANES, points.shape[1] // tile),
        in_specs=[
            pl.BlockSpec((None, 3, LANES), lambda b, i, j: (b, 0, i)),
            pl.BlockSpec((None, tile, 3), lambda b, i, j: (b, j, 0)),
        ],
        out_specs=[pl.BlockSpec((None, slots, LANES), lambda b, i, j: (b, 0, i))] * 2,
        out_shape=[jax.ShapeDtypeStruct((batch, slots, queries.shape[2]), jnp.float32)] * 2,
        interpret=interpret,
    )(queries, points)
    distances, index = (array[:, :k, :count].swapaxes(1, 2) for array in found)
    return distances, index.astype(jnp.int32)
