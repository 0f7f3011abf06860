"""How each query of a packet keeps its nearest candidates in order, on a CPU.

A candidate is one int64, its distance above its index, so sorting networks need only minima and maxima. They are held
as (ranks, lanes), nearest first. The `rank_` functions are visits of a walk, whose state is those candidates, k, and
the distance from which only the nearest point is wanted.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..common import sorting_network
from ..native.lanes import (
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
from ..native.tree import Point, distance, leaf_index, leaf_points
from ..native.values import Span, Vector, compiled, switch, traced
from ..native.walk import leaf_distances

type State = tuple[Span, Any, Any]

NO_CANDIDATE = int(np.float32(np.inf).view(np.int32)) << 32


def ranks_for(k: int, lanes: int) -> int:
    return 1 if k == 1 else 4 if k <= 4 else 8 if k <= 8 and lanes == WIDTH else WIDTH * math.ceil(k / WIDTH)


def _ordered(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    low = minimum(a, b)
    return low, a ^ b ^ low  # More of a core's ports can do this than take a maximum of int64.


def _cleaned(keys: Sequence[Vector]) -> list[Vector]:
    """Sorts a bitonic sequence."""
    if len(keys) == 1:
        return list(keys)
    low, high = zip(*map(_ordered, keys[: len(keys) // 2], keys[len(keys) // 2 :]), strict=True)
    return _cleaned(low) + _cleaned(high)


def _ranks(best: Span, first: Any, count: int, query: Point) -> list[Vector]:
    lanes = query[0].type.count
    return [load(best, (first + rank) * lanes, lanes) for rank in range(count)]


def _set_ranks(best: Span, first: Any, keys: Sequence[Vector]) -> None:
    for rank, key in enumerate(keys):
        store(best, (first + rank) * key.type.count, key)


def _keep(tree: Span, leaf: Any, query: Point, best: Span, first: Any, count: int) -> None:
    """Merges a leaf's points into the `count` ranks from `first`, and drops the worse ones."""
    kept = _ranks(best, first, count, query)
    for lanes in (range(lane, lane + count) for lane in range(0, WIDTH, count)):
        new = list(map(pack, leaf_distances(tree, leaf, query, lanes), (leaf_index(tree, leaf, i) for i in lanes)))
        for a, b in sorting_network(count):
            new[a], new[b] = _ordered(new[a], new[b])
        kept = _cleaned(list(map(minimum, kept, reversed(new))))
    _set_ranks(best, first, kept)


@traced
def _bound(query: Point, state: State) -> Vector:
    best, k, limit = state
    nearest, last = (from_bits(_ranks(best, rank, 1, query)[0] >> 32) for rank in (0, k - 1))
    return minimum(last, maximum(nearest, limit))


@traced
def rank_nearest(tree: Span, leaf: Any, query: Point, bound: Vector, state: State) -> Vector:
    """For k = 1. The candidate holds its leaf in place of an index, which `nearest_in_leaf` finds at the end."""
    least = paired_off(minimum, leaf_distances(tree, leaf, query))
    _set_ranks(state[0], 0, [minimum(_ranks(state[0], 0, 1, query)[0], pack(least, leaf))])
    return from_bits(minimum(least, bits_of(bound)))


@traced
def nearest_in_leaf(tree: Span, key: Any, query: Point) -> Any:
    leaf = key & 0xFFFFFFFF
    matches = lanes_of(bits_of(distance(query, leaf_points(tree, leaf))) <= key >> 32)
    return leaf_index(tree, leaf, lowest_bit(matches) & 15)


@traced
def rank_few(tree: Span, leaf: Any, query: Point, bound: Vector, state: State) -> Vector:
    """For k up to 16."""
    cases = [functools.partial(_keep, tree, leaf, query, state[0], 0, count) for count in (4, 8, WIDTH)]
    switch(minimum(state[1] - 1 >> 2, 2), cases)
    return _bound(query, state)


@traced
def _keep_in_last_block(tree: Span, leaf: Any, query: Point, best: Span) -> Any:
    """Returns the block's first rank."""
    first = (length(best) >> query[0].type.count.bit_length() - 1) - WIDTH
    _keep(tree, leaf, query, best, first, WIDTH)
    return first


@traced
def _overtakes(best: Span, rank: Any, query: Point) -> Any:
    before, own = _ranks(best, rank - 1, 2, query)
    return lanes_of(own < before)


@traced
def _merge_blocks(best: Span, first: Any, query: Point) -> None:
    """Sorts two sorted blocks of 16 ranks together."""
    keys = _ranks(best, first, 2 * WIDTH, query)
    _set_ranks(best, first, _cleaned(keys[:WIDTH] + keys[WIDTH:][::-1]))


@compiled
def rank_many(tree: Span, leaf: int, query: Point, bound: Vector, state: State) -> Vector:
    """For any k above 4. New candidates enter the last block of ranks, and rise a block at a time."""
    first = _keep_in_last_block(tree, leaf, query, state[0])
    while first > 0 and _overtakes(state[0], first, query):
        first = first - WIDTH
        _merge_blocks(state[0], first, query)
    return _bound(query, state)
