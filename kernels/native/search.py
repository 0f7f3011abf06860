"""The walk behind kNN and Chamfer: the 16 queries of a leaf search another cloud's tree together, one in a lane.

A candidate is one int64, its distance above its index, so sorting networks need only minima and maxima. A box is
skipped unless it is strictly nearer than a query's kth candidate, so duplicates cost nothing.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlpcm_jax.kernels.common import sorting_network
from mlpcm_jax.kernels.native.lanes import (
    INFINITY,
    WIDTH,
    as_floats,
    as_longs,
    bit_count,
    bits_of,
    from_bits,
    lane_numbers,
    lanes_of,
    length,
    load,
    lowest_bit,
    maximum,
    minimum,
    pack,
    part,
    smallest,
    splat,
    store,
    where,
)
from mlpcm_jax.kernels.native.tree import (
    FINITE,
    TOP_LEVEL,
    Point,
    box_distance,
    child_boxes,
    distance,
    leaf_count,
    leaf_index,
    leaf_point,
    leaf_points,
    node_start,
)
from mlpcm_jax.kernels.native.values import Span, Vector, compiled, traced

NO_CANDIDATE = int(np.float32(np.inf).view(np.int32)) << 32
_NO_CHILD = 2**31 - 1
# Scratch holds each query's bound, a state for each level, and the candidates. A level's state is the distance from
# each query to each child of its present node, and the order of the children that are left.
_LEVEL_WORDS = (WIDTH + 1) * WIDTH
_STACK_WORDS = WIDTH + 8 * _LEVEL_WORDS  # Eight levels hold more points than an int32 can number.
_TASKS_A_WORKER = 8


def scratch_words(k: int) -> int:
    ranks = 1 if k == 1 else 4 if k <= 4 else WIDTH * math.ceil(k / WIDTH)
    return _STACK_WORDS + 2 * ranks * WIDTH


def parts_a_cloud(clouds: int, queries: int, workers: int) -> int:
    """Into how many tasks to cut each cloud's queries. Threads that share a cloud also contend for its cache lines."""
    return min(math.ceil(_TASKS_A_WORKER * workers / clouds), leaf_count(queries)) if workers > 1 else 1


@traced
def candidates(scratch: Span) -> Span:
    """(ranks, 16), nearest first."""
    return as_longs(part(scratch, _STACK_WORDS, length(scratch) - _STACK_WORDS))


@traced
def ranked_distances(best: Span, rank: Any) -> Vector:
    return from_bits(load(best, rank * WIDTH) >> 32)


def _paired_off(combine: Callable[[Any, Any], Any], values: list[Any]) -> Any:
    """A reduction as a tree, whose branches a core runs side by side."""
    while len(values) > 1:
        values = list(map(combine, values[::2], values[1::2]))
    return values[0]


def _cleaned(keys: Sequence[Vector]) -> list[Vector]:
    """Sorts a bitonic sequence."""
    if len(keys) == 1:
        return list(keys)
    pairs = list(zip(keys[: len(keys) // 2], keys[len(keys) // 2 :], strict=True))
    return _cleaned([minimum(*pair) for pair in pairs]) + _cleaned([maximum(*pair) for pair in pairs])


def _ranks(best: Span, first: Any, count: int) -> list[Vector]:
    return [load(best, (first + rank) * WIDTH) for rank in range(count)]


def _set_ranks(best: Span, first: Any, keys: Sequence[Vector]) -> None:
    for rank, key in enumerate(keys):
        store(best, (first + rank) * WIDTH, key)


def _distances(tree: Span, leaf: Any, query: Point, lanes: range) -> list[Vector]:
    return [bits_of(distance(query, leaf_point(tree, leaf, lane))) for lane in lanes]


def _keeping(count: int) -> Callable[..., None]:
    @traced
    def keep(tree: Span, leaf: Any, query: Point, best: Span, first: Any) -> None:
        """Merges a leaf's points into the `count` ranks from `first`, and drops the worse ones."""
        kept = _ranks(best, first, count)
        for lanes in (range(lane, lane + count) for lane in range(0, WIDTH, count)):
            new = list(map(pack, _distances(tree, leaf, query, lanes), (leaf_index(tree, leaf, i) for i in lanes)))
            for a, b in sorting_network(count):
                new[a], new[b] = minimum(new[a], new[b]), maximum(new[a], new[b])
            kept = _cleaned(list(map(minimum, kept, reversed(new))))
        _set_ranks(best, first, kept)

    return keep


_keep_4, _keep_16 = _keeping(4), _keeping(WIDTH)


@traced
def _keep_nearest(tree: Span, leaf: Any, query: Point, best: Span) -> None:
    least = _paired_off(minimum, _distances(tree, leaf, query, range(WIDTH)))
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
def _queries(tree: Span, leaf: Any) -> Point:
    """Empty lanes repeat the first."""
    real = lane_numbers() < tree[FINITE] - leaf * WIDTH
    x, y, z = (where(real, axis, axis[0]) for axis in leaf_points(tree, leaf))
    return x, y, z


@traced
def _enter(tree: Span, node: Any, own: Span, leaf: Any, state: Span) -> Vector:
    """Notes how far each query is from each child of a node, and returns the order in which to take the children.

    Near ones come first, as they tighten the bounds most. Boxes overlap, so their centres count too.
    """
    boxes, queries = child_boxes(tree, node), [leaf_point(own, leaf, lane) for lane in range(WIDTH)]
    reaches = []
    for lane, query in enumerate(queries):
        reaches.append(box_distance((query, query), boxes))
        store(as_floats(state), lane * WIDTH, reaches[-1])
    x, y, z = ((low + high) * 0.5 for low, high in zip(*boxes, strict=True))
    remoteness = _paired_off(operator.add, reaches[1::4]) + distance(queries[7], (x, y, z)) * 0.1
    return bits_of(remoteness) & 0x7FFFFFE0 | lane_numbers()


@traced
def _promising(state: Span, bounds: Span) -> Vector:
    """The children that are nearer to some query than its bound."""
    return _paired_off(operator.or_, [load(state, lane * WIDTH) - bounds[lane] for lane in range(WIDTH)]) < 0


@compiled
def search(own: Span, leaf: int, tree: Span, k: int, limit: Any, scratch: Span) -> None:
    """Fills `candidates(scratch)` for a leaf of the tree `own` that has a finite point.

    Beyond the nearest, candidates are exact only below the distance `limit`.
    """
    best, query, bounds = candidates(scratch), _queries(own, leaf), part(scratch, 0, WIDTH)
    ranks, finite = length(best) >> 4, lane_numbers() < own[FINITE] - leaf * WIDTH
    for rank in range(ranks):
        store(best, rank * WIDTH, splat(NO_CANDIDATE))
    store(as_floats(bounds), 0, where(finite, INFINITY, 0.0))
    level, node, entering, order, unfinished = tree[TOP_LEVEL], 0, True, lane_numbers(), 0
    few = 6 if ranks <= 4 else 3  # Visiting so many leaves is cheaper than asking which the nearest two rule out.
    while True:
        state = part(scratch, WIDTH + level * _LEVEL_WORDS, _LEVEL_WORDS)
        if entering:
            order, entering = _enter(tree, node_start(tree, level, node), own, leaf, state), False
        order = where(_promising(state, bounds), order, _NO_CHILD)
        children = left = lanes_of(order != _NO_CHILD)
        if bit_count(left) > (1 if level else few):
            for _ in range(1 if level else 2):
                order = where(order == smallest(order), _NO_CHILD, order)
            children = left ^ lanes_of(order != _NO_CHILD)
        finished = children == left
        if level and left:
            store(state, WIDTH * WIDTH, order)
            unfinished = unfinished if finished else unfinished | 1 << level
            level, node, entering = level - 1, node * WIDTH + lowest_bit(children), True
            continue
        while children:
            child, children = node * WIDTH + lowest_bit(children), children & children - 1
            if ranks == 1:
                _keep_nearest(tree, child, query, best)
            elif ranks == 4:
                _keep_4(tree, child, query, best, 0)
            else:
                first = ranks - WIDTH
                _keep_16(tree, child, query, best, first)
                while first > 0 and lanes_of(load(best, first * WIDTH) < load(best, (first - 1) * WIDTH)):
                    first = first - WIDTH
                    _merge_blocks(best, first)
        bound = ranked_distances(best, k - 1)
        if limit < INFINITY:
            bound = minimum(bound, maximum(ranked_distances(best, 0), limit))
        store(as_floats(bounds), 0, where(finite, bound, 0.0))
        if finished:
            if not unfinished:
                return
            above, unfinished = lowest_bit(unfinished), unfinished & unfinished - 1
            level, node = above, node >> 4 * (above - level)
            order = load(scratch, WIDTH + level * _LEVEL_WORDS + WIDTH * WIDTH)
