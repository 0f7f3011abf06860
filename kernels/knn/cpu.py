"""Exact k nearest neighbours on a CPU."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..knn.ranking import NO_CANDIDATE, nearest_in_leaf, rank_few, rank_many, rank_nearest, ranks_for
from ..native.building import build
from ..native.frame import floats, ints, row_of, size
from ..native.lanes import (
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
    splat,
    store,
)
from ..native.loader import custom_call, launch, workers_for
from ..native.tree import FINITE, FIRST_FINITE, leaf_index, leaf_point
from ..native.values import Vector
from ..native.walk import STACK_WORDS, packets_of, parts_a_cloud, walker

_QUERIES_A_POINT = 8  # A block of so many queries for each point is dense enough to make tight packets.
_FEWEST_IN_BLOCK = 4096


class _Variant(NamedTuple):
    target: str
    lanes: int


def _variant(name: str, lanes: int, visit: Callable[..., Vector]) -> _Variant:
    walk, packet = walker(visit), packets_of(lanes)

    def task(frame: int, number: int, worker: int) -> int:
        """A run of the packets of one block of a cloud's queries."""
        k, parts, block_size = size(frame, 4, 2), ints(frame, 3)[0], ints(frame, 3)[1]
        block, piece, blocks = number // parts, number % parts, size(frame, 0, 0) // size(frame, 1, 0)
        cloud, before = block // blocks, block % blocks * block_size
        count, start = minimum(block_size, size(frame, 4, 1) - before), (cloud * size(frame, 4, 1) + before) * k
        own, tree, scratch = row_of(frame, 0, block), row_of(frame, 1, cloud), row_of(frame, 6, worker)
        distances, indices = part(floats(frame, 4), start, count * k), part(ints(frame, 5), start, count * k)
        best, packets = as_longs(part(scratch, STACK_WORDS, length(scratch) - STACK_WORDS)), (count - 1) // lanes + 1
        beyond = minimum(bits_of(floats(frame, 2)[cloud]) + 1 << 32, NO_CANDIDATE)
        for first in range(packets * piece // parts * lanes, packets * (piece + 1) // parts * lanes, lanes):
            end = minimum(first + lanes, count)
            for slot in range(first, end):
                at = leaf_index(own, slot >> 4, slot & 15) * k
                prefetch(distances, at), prefetch(distances, at + k - 1)
                prefetch(indices, at), prefetch(indices, at + k - 1)
            if first < own[FINITE]:
                for at in range(0, length(best), WIDTH):
                    store(best, at, splat(NO_CANDIDATE))
                few = 10 if k == 1 else 6 if k <= 4 else 3
                walk(tree, packet(own, first), few, scratch, (best, k, from_bits(beyond >> 32)))
            for slot in range(first, end):
                at, lane, finite = leaf_index(own, slot >> 4, slot & 15) * k, slot - first, slot < own[FINITE]
                found, nearest = 0, tree[FIRST_FINITE]
                if finite and best[lane] < NO_CANDIDATE:
                    if k == 1:
                        index = nearest_in_leaf(tree, best[lane], leaf_point(own, slot >> 4, slot & 15))
                        best[lane] = best[lane] >> 32 << 32 | index
                    found, nearest = k, best[lane]
                while found > 0 and best[(found - 1) * lanes + lane] >= beyond:
                    found = found - 1
                for rank in range(found):
                    key = best[rank * lanes + lane]
                    distances[at + rank], indices[at + rank] = from_bits(key >> 32), key
                for rank in range(found, k):
                    distances[at + rank], indices[at + rank] = INFINITY if finite else NAN, nearest
        return 0

    return _Variant(custom_call(name, task), lanes)


# A wide packet shares the walk, and a narrow one wastes fewer lanes on a visit that only some of them need.
_NEAREST = _variant("nearest", 64, rank_nearest)
_FEW = _variant("few_nearest", 16, rank_few)
_MANY = _variant("many_nearest", 8, rank_many)


def knn(queries: Array, points: Array, limit: Array | None = None, *, k: int) -> tuple[Array, Array]:
    """(B, M, 3), (B, N, 3) -> squared distances and int32 indices, both (B, M, k), as `ops.knn` defines them.

    Neighbours whose squared distance is above `limit` (B,) are left out.
    """
    (batch, count, _), size = queries.shape, points.shape[1]
    target, lanes = _NEAREST if k == 1 else _FEW if k <= 4 or (k <= WIDTH and size < 8 * count) else _MANY
    # Many queries of a small cloud are sorted in blocks, whose trees and results stay in the cache.
    block_size = math.ceil(count / max(1, count // max(_FEWEST_IN_BLOCK, _QUERIES_A_POINT * size)))
    own, packets = build(queries, block_size), math.ceil(block_size / lanes)
    workers = workers_for(len(own) * packets, batch * (count * (150 + 15 * k) + size))
    parts, shape = parts_a_cloud(len(own), packets, workers), (batch, count, k)
    limit = jnp.full(batch, np.inf, np.float32) if limit is None else limit
    arguments: list[Any] = [own, build(points), limit, [parts, block_size]]
    results = [
        (shape, np.float32),
        (shape, np.int32),
        ((workers, STACK_WORDS + 2 * ranks_for(k, lanes) * lanes), np.int32),
    ]
    distances, index, _ = launch(target, [len(own) * parts], workers, arguments, results)
    return distances, index
