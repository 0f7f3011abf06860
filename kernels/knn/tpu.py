"""Exact k nearest neighbours on a TPU, whose kernels cannot sort: k rounds of taking the minimum, a tile at a time."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from .. import ordering
from ..common import round_up, squared_distance
from ..tpu_tiles import LANES, NOWHERE, SUBLANES, least
from ..tpu_walk import walk

FEWEST_PAIRS_TO_ORDER = 2**24  # In one cloud. For fewer, a block of queries would meet most tiles anyway.


def knn(queries: Array, points: Array, k: int, interpret: Any = False) -> tuple[Array, Array]:
    """(B, M, 3), (B, N, 3) -> squared distances and int32 indices, both (B, M, k), nearest first."""
    queries, points, index, restore = ordering.for_search(queries, points, FEWEST_PAIRS_TO_ORDER)

    def update(refs: Sequence[Any], query: list[Array], point: list[Array], present: Array) -> None:
        distance_ref, index_ref = refs
        tile = jnp.where(present, squared_distance(point, query), jnp.inf)
        index = jnp.concatenate([index_ref[...], jnp.broadcast_to(point[3], tile.shape)])

        def take_nearest(rank: Array, candidates: Array) -> Array:
            distance, nearest = least(candidates, index, 0)
            distance_ref[pl.ds(rank, 1), :] = distance
            index_ref[pl.ds(rank, 1), :] = nearest
            return jnp.where(index == nearest, jnp.inf, candidates)

        lax.fori_loop(0, k, take_nearest, jnp.concatenate([distance_ref[...], tile]))

    distances, nearest = walk(
        queries,
        ordering.is_present(queries),
        jnp.concatenate([points, index[..., None].astype(jnp.float32)], -1),
        ordering.is_present(points),
        [(round_up(k, SUBLANES), jnp.inf), (round_up(k, SUBLANES), float(NOWHERE))],
        update,
        lambda refs: refs[0][k - 1 : k, :],
        LANES,
        interpret,
    )
    nearest = jnp.where(distances < jnp.inf, nearest, 0).astype(jnp.int32)
    return restore(distances[:, :k].swapaxes(1, 2)), restore(nearest[:, :k].swapaxes(1, 2))
