"""Farthest point sampling on a CPU. A pick narrows only the leaves whose box is nearer than their widest gap.

A gap is packed above its point's inverted index, so one maximum finds the widest gap and the lowest index with it.
Each pick needs the one before, so threads share a batch, and of one cloud only the building of its tree.
"""

from typing import Any

import numpy as np
from jax import Array

from ..native.building import build
from ..native.frame import floats, ints, row_of, size
from ..native.lanes import (
    WIDTH,
    as_floats,
    as_longs,
    bits_of,
    from_bits,
    lane_numbers,
    lanes_of,
    largest,
    load,
    lowest_bit,
    maximum,
    minimum,
    pack,
    part,
    row,
    splat,
    store,
    where,
)
from ..native.loader import custom_call, launch, workers_for
from ..native.tree import (
    FINITE,
    FIRST_FINITE,
    Point,
    box_distance,
    child_boxes,
    distance,
    leaf_count,
    leaf_index,
    leaf_indices,
    leaf_points,
    node_start,
    point_at,
)
from ..native.values import Span, Vector, traced

_TAKEN = -1.0  # The gap of chosen points and of empty lanes, which loses even to a duplicate's 0.
_WIDEST = float(np.finfo(np.float32).max)
_EMPTY = int(np.float32(_TAKEN).view(np.int32)) << 32
_LAST_INDEX = 2**31 - 1


@traced
def _reached(tree: Span, level: Any, node: Any, point: Point, keys: Vector) -> Any:
    """The children that a pick may change."""
    boxes = child_boxes(tree, node_start(tree, level, node))
    return lanes_of(box_distance((point, point), boxes) < from_bits(keys >> 32))


@traced
def _lanes_below(count: Any) -> Any:
    """The first pick reaches every child."""
    return lanes_of(lane_numbers() < count)


def _fps(frame: int, cloud: int, worker: int) -> int:
    count, picks = size(frame, 0, 1), size(frame, 3, 1)
    points, tree = row(floats(frame, 0), cloud, 3 * count), row_of(frame, 1, cloud)
    chosen, scratch = row_of(frame, 3, cloud), row_of(frame, 4, worker)
    finite, leaves, groups, tops = tree[FINITE], count + 15 >> 4, count + 255 >> 8, count + 4095 >> 12
    gaps = as_floats(part(scratch, 0, leaves * WIDTH))
    leaf_keys = as_longs(part(scratch, leaves * WIDTH, 2 * groups * WIDTH))
    group_keys = as_longs(part(scratch, (leaves + 2 * groups) * WIDTH, 2 * tops * WIDTH))
    for slot in range(0, leaves * WIDTH, WIDTH):
        store(gaps, slot, where(lane_numbers() + slot < finite, _WIDEST, _TAKEN))
    for top in range(tops):
        store(group_keys, top * WIDTH, splat(_EMPTY))

    step, last = 0, ints(frame, 2)[cloud]
    if last < 0 or last >= count or distance(point_at(points, last), point_at(points, last)) != 0:
        last = tree[FIRST_FINITE]
    key = finite << 32
    while step < picks and key >> 32 > 0:
        chosen[step], point, widest = last, point_at(points, last), splat(_EMPTY)
        for top in range(tops):
            top_keys = load(group_keys, top * WIDTH)
            near_groups = _reached(tree, 1, top, point, top_keys) if step else _lanes_below(groups - top * WIDTH)
            while near_groups:
                group, near_groups = top * WIDTH + lowest_bit(near_groups), near_groups & near_groups - 1
                keys = load(leaf_keys, group * WIDTH) if step else splat(_EMPTY)
                near = _reached(tree, 0, group, point, keys) if step else _lanes_below(leaves - group * WIDTH)
                while near:
                    leaf, near = group * WIDTH + lowest_bit(near), near & near - 1
                    index = leaf_indices(tree, leaf)
                    gap = minimum(distance(leaf_points(tree, leaf), point), load(gaps, leaf * WIDTH))
                    gap = where(index == last, _TAKEN, gap)
                    store(gaps, leaf * WIDTH, gap)
                    keys = where(lane_numbers() == leaf & 15, largest(pack(bits_of(gap), index ^ _LAST_INDEX)), keys)
                store(leaf_keys, group * WIDTH, keys)
                top_keys = where(lane_numbers() == group & 15, largest(keys), top_keys)
                store(group_keys, top * WIDTH, top_keys)
            widest = maximum(widest, top_keys)
        step, key = step + 1, largest(widest)
        last = key & _LAST_INDEX ^ _LAST_INDEX
    if step < picks:  # Only duplicates of chosen points are left, and then points that are not finite.
        for index in range(count):
            scratch[index] = 0
        for slot in range(finite, count):
            scratch[leaf_index(tree, slot >> 4, slot & 15)] = 1
        for earlier in range(step):
            scratch[chosen[earlier]] = 2
        for kind in range(2):
            for index in range(count):
                if step < picks and scratch[index] == kind:
                    chosen[step], step = index, step + 1
    return 0


TARGET = custom_call("fps", _fps)


def farthest_point_sample(points: Array, start: Array, count: int) -> Array:
    """(B, N, 3), (B,) int32 -> (B, count) int32, as `ops.farthest_point_sample` defines them."""
    batch, size, _ = points.shape
    leaves = leaf_count(size)
    groups = leaf_count(leaves)
    workers = workers_for(batch, batch * (300 * count + 5 * size))
    scratch = (workers, (leaves + 2 * groups + 2 * leaf_count(groups)) * WIDTH)
    results = [((batch, count), np.int32), (scratch, np.int32)]
    return launch(TARGET, [batch], workers, [points, build(points), start], results)[0]
