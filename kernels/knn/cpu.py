"""Exact k nearest neighbours on a CPU."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from mlpcm_jax.kernels.knn.ranking import NO_CANDIDATE, nearest_in_leaf, rank_leaf, ranks_for
from mlpcm_jax.kernels.native import tree as trees
from mlpcm_jax.kernels.native.frame import floats, ints, row_of, size
from mlpcm_jax.kernels.native.lanes import (
    INFINITY,
    NAN,
    WIDTH,
    as_longs,
    bits_of,
    from_bits,
    length,
    minimum,
    part,
    prefetch,
    row,
    splat,
    store,
)
from mlpcm_jax.kernels.native.loader import custom_call, launch, workers_for
from mlpcm_jax.kernels.native.tree import FINITE, FIRST_FINITE, Point, leaf_index, leaf_point
from mlpcm_jax.kernels.native.values import Span, traced
from mlpcm_jax.kernels.native.walk import STACK_WORDS, packet, parts_a_cloud, walker

_walk = walker(rank_leaf)


@traced
def _queries(tree: Span, leaf: Any) -> Point:
    return packet(tree, [leaf])


def _knn(frame: int, number: int, worker: int) -> int:
    """A task is a run of one cloud's leaves of queries."""
    count, k, parts = size(frame, 4, 1), size(frame, 4, 2), ints(frame, 3)[0]
    cloud, share, leaves = number // parts, number % parts, count + 15 >> 4
    own, tree, scratch = row_of(frame, 0, cloud), row_of(frame, 1, cloud), row_of(frame, 6, worker)
    distances, indices = row(floats(frame, 4), cloud, count * k), row(ints(frame, 5), cloud, count * k)
    best = as_longs(part(scratch, STACK_WORDS, length(scratch) - STACK_WORDS))
    beyond = minimum(bits_of(floats(frame, 2)[cloud]) + 1 << 32, NO_CANDIDATE)
    for leaf in range(leaves * share // parts, leaves * (share + 1) // parts):
        lanes, finite = minimum(count - leaf * WIDTH, WIDTH), own[FINITE] - leaf * WIDTH
        for lane in range(lanes):
            at = leaf_index(own, leaf, lane) * k
            prefetch(distances, at), prefetch(indices, at), prefetch(distances, at + k - 1), prefetch(indices, at + k - 1)
        if finite > 0:
            for rank in range(0, length(best), WIDTH):
                store(best, rank, splat(NO_CANDIDATE))
            _walk(tree, _queries(own, leaf), 6 if k <= 4 else 3, scratch, (best, k, from_bits(beyond >> 32)))
        for lane in range(lanes):
            at, found, nearest = leaf_index(own, leaf, lane) * k, 0, tree[FIRST_FINITE]
            if lane < finite and best[lane] < NO_CANDIDATE:
                found = k
                if k == 1:
                    best[lane] = best[lane] >> 32 << 32 | nearest_in_leaf(tree, best[lane], leaf_point(own, leaf, lane))
                nearest = best[lane]
            while found > 0 and best[(found - 1) * WIDTH + lane] >= beyond:
                found = found - 1
            for rank in range(found):
                key = best[rank * WIDTH + lane]
                distances[at + rank], indices[at + rank] = from_bits(key >> 32), key
            for rank in range(found, k):
                distances[at + rank], indices[at + rank] = INFINITY if lane < finite else NAN, nearest
    return 0


TARGET = custom_call(_knn)


def knn(queries: Array, points: Array, limit: Array | None = None, *, k: int) -> tuple[Array, Array]:
    """(B, M, 3), (B, N, 3) -> squared distances and int32 indices, both (B, M, k), as `ops.knn` defines them.

    Neighbours whose squared distance is above `limit` (B,) are left out.
    """
    batch, count, _ = queries.shape
    workers = workers_for(batch * trees.leaf_count(count), batch * (count * (150 + 15 * k) + points.shape[1]))
    parts, shape = parts_a_cloud(batch, trees.leaf_count(count), workers), (batch, count, k)
    limit = jnp.full(batch, np.inf, np.float32) if limit is None else limit
    arguments = [trees.build(queries), trees.build(points), limit, np.int32([parts])]
    results = [(shape, np.float32), (shape, np.int32), ((workers, STACK_WORDS + 2 * ranks_for(k) * WIDTH), np.int32)]
    distances, index, _ = launch(TARGET, [batch * parts], workers, arguments, results)
    return distances, index
