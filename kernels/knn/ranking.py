"""How each query of a packet keeps its nearest candidates in order, on a CPU.

A candidate is one int64, its distance above its index, so sorting networks need only minima and maxima. They are held
as (ranks, 16), nearest first.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlpcm_jax.kernels.common import sorting_network
from mlpcm_jax.kernels.native.lanes import (
    INFINITY,
    WIDTH,
    bits_of,
    from_bits,
    lanes_of,
    length,
    load,
    lowest_bit,
    maximum,
    minimum,
    pack,
    paired_off,
    store,
)
from mlpcm_jax.kernels.native.tree import Point, distance, leaf_index, leaf_points
from mlpcm_jax.kernels.native.values import Span, Vector, compiled, traced
from mlpcm_jax.kernels.native.walk import leaf_distances

NO_CANDIDATE = int(np.float32(np.inf).view(np.int32)) << 32


def ranks_for(k: int) -> int:
    return 1 if k == 1 else 4 if k <= 4 else WIDTH * math.ceil(k / WIDTH)


def _ordered(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    low = minimum(a, b)
    return low, a ^ b ^ low  # More of a core's ports can do this than take a maximum of int64.


def _cleaned(keys: Sequence[Vector]) -> list[Vector]:
    """Sorts a bitonic sequence."""
    if len(keys) == 1:
        return list(keys)
    low, high = zip(*map(_ordered, keys[: len(keys) // 2], keys[len(keys) // 2 :]), strict=True)
    return _cleaned(low) + _cleaned(high)


def _ranks(best: Span, first: Any, count: int) -> list[Vector]:
    return [load(best, (first + rank) * WIDTH) for rank in range(count)]


def _set_ranks(best: Span, first: Any, keys: Sequence[Vector]) -> None:
    for rank, key in enumerate(keys):
        store(best, (first + rank) * WIDTH, key)


def _keeping(count: int) -> Callable[..., None]:
    @traced
    def keep(tree: Span, leaf: Any, query: Point, best: Span, first: Any) -> None:
        """Merges a leaf's points into the `count` ranks from `first`, and drops the worse ones."""
        kept = _ranks(best, first, count)
        for lanes in (range(lane, lane + count) for lane in range(0, WIDTH, count)):
            new = list(map(pack, leaf_distances(tree, leaf, query, lanes), (leaf_index(tree, leaf, i) for i in lanes)))
            for a, b in sorting_network(count):
                new[a], new[b] = _ordered(new[a], new[b])
            kept = _cleaned(list(map(minimum, kept, reversed(new))))
        _set_ranks(best, first, kept)

    return keep


_keep_4, _keep_16 = _keeping(4), _keeping(WIDTH)


@traced
def _keep_nearest(tree: Span, leaf: Any, query: Point, best: Span) -> None:
    least = paired_off(minimum, leaf_distances(tree, leaf, query))
    store(best, 0, minimum(load(best, 0), pack(least, leaf)))


@traced
def nearest_in_leaf(tree: Span, key: Any, query: Point) -> Any:
    """The index that belongs to a lone candidate, which holds only its leaf."""
    leaf = key & 0xFFFFFFFF
    matches = lanes_of(bits_of(distance(query, leaf_points(tree, leaf))) <= key >> 32)
    return leaf_index(tree, leaf, lowest_bit(matches) & 15)


@traced
def _merge_blocks(best: Span, first: Any) -> None:
    """Sorts two sorted blocks of 16 ranks together."""
    _set_ranks(best, first, _cleaned(_ranks(best, first, WIDTH) + _ranks(best, first + WIDTH, WIDTH)[::-1]))


@traced
def _distances_at(best: Span, rank: Any) -> Vector:
    return from_bits(load(best, rank * WIDTH) >> 32)


@compiled
def rank_leaf(tree: Span, leaf: int, query: Point, bound: Vector, state: tuple[Span, int, Any]) -> Vector:
    """The state is the candidates, k, and the distance from which only the nearest point is wanted."""
    best, k, limit = state
    first = (length(best) >> 4) - WIDTH
    if k == 1:
        _keep_nearest(tree, leaf, query, best)
    elif first < 0:
        _keep_4(tree, leaf, query, best, 0)
    else:
        _keep_16(tree, leaf, query, best, first)
        while first > 0 and lanes_of(load(best, first * WIDTH) < load(best, (first - 1) * WIDTH)):
            first = first - WIDTH
            _merge_blocks(best, first)
    bound = _distances_at(best, k - 1)
    return minimum(bound, maximum(_distances_at(best, 0), limit)) if limit < INFINITY else bound
