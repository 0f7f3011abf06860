"""Farthest point sampling on a CPU. A pick narrows only the leaves whose box is nearer than their widest gap.

A gap is packed above its point's inverted index, so one maximum finds the widest gap and the lowest index with it.
Each pick needs the one before, so threads share a batch, and of one cloud only the building of its tree.
"""

from typing import Any

import numpy as np
from jax import Array

from mlpcm_jax.kernels.native import tree as trees
from mlpcm_jax.kernels.native.frame import floats, ints, row_of, size
from mlpcm_jax.kernels.native.lanes import (
    INFINITY,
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
from mlpcm_jax.kernels.native.loader import custom_call, launch, workers_for
from mlpcm_jax.kernels.native.tree import (
    FINITE,
    FIRST_FINITE,
    Point,
    box_distance,
    child_boxes,
    distance,
    leaf_index,
    leaf_indices,
    leaf_points,
    node_start,
    point_at,
)
from mlpcm_jax.kernels.native.values import Span, Vector, traced

_TAKEN = -1.0  # The gap of chosen points and of empty lanes, which loses even to a duplicate's 0.
_UNSEEN = int(np.float32(np.inf).view(np.int32)) << 32
_EMPTY = int(np.float32(_TAKEN).view(np.int32)) << 32
_LAST_INDEX = 2**31 - 1


@traced
def _reached(tree: Span, level: Any, node: Any, point: Point, keys: Vector) -> Any:
    """The children that a pick may change."""
    reach, widest = (
        box_distance((point, point), child_boxes(tree, node_start(tree, level, node))),
        from_bits(keys >> 32),
    )
    return lanes_of(reach < widest)


def _fps(frame: int, cloud: int, worker: int) -> int:
    count, picks = size(frame, 0, 1), size(frame, 3, 1)
    points, tree = row(floats(frame, 0), cloud, 3 * count), row_of(frame, 1, cloud)
    chosen, scratch = row_of(frame, 3, cloud), row_of(frame, 4, worker)
    finite, tops = tree[FINITE], count + 4095 >> 12
    leaves, groups = count + 15 >> 4, count + 255 >> 8
    gaps = as_floats(part(scratch, 0, leaves * WIDTH))
    slots = part(scratch, leaves * WIDTH, leaves * WIDTH)
    leaf_keys = as_longs(part(scratch, 2 * leaves * WIDTH, 2 * groups * WIDTH))
    group_keys = as_longs(part(scratch, 2 * (leaves + groups) * WIDTH, 2 * tops * WIDTH))
    for leaf in range(leaves):
        slot = lane_numbers() + leaf * WIDTH
        store(gaps, leaf * WIDTH, where(slot < finite, INFINITY, _TAKEN))
        if leaf < groups:
            store(leaf_keys, leaf * WIDTH, where(slot < finite + 15 >> 4, _UNSEEN, _EMPTY))
        if leaf < tops:
            store(group_keys, leaf * WIDTH, where(slot < finite + 255 >> 8, _UNSEEN, _EMPTY))
    for place in range(count):
        slots[leaf_index(tree, place >> 4, place & 15)] = place

    last = ints(frame, 2)[cloud]
    if last < 0 or last >= count or slots[last] >= finite:
        last = tree[FIRST_FINITE]
    for step in range(minimum(picks, finite)):
        chosen[step], point, own = last, point_at(points, last), slots[last]
        widest = splat(_EMPTY)  # The pick's own leaf is always visited, as it may have no gap above 0.
        for top in range(tops):
            top_keys = load(group_keys, top * WIDTH)
            near_groups = _reached(tree, 1, top, point, top_keys) | (top == own >> 12) << (own >> 8 & 15)
            while near_groups:
                group, near_groups = top * WIDTH + lowest_bit(near_groups), near_groups & near_groups - 1
                keys = load(leaf_keys, group * WIDTH)
                near = _reached(tree, 0, group, point, keys) | (group == own >> 8) << (own >> 4 & 15)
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
        last = largest(widest) & _LAST_INDEX ^ _LAST_INDEX
    for step in range(finite, picks):
        chosen[step] = leaf_index(tree, step >> 4, step & 15)
    return 0


TARGET = custom_call(_fps)


def farthest_point_sample(points: Array, start: Array, count: int) -> Array:
    """(B, N, 3), (B,) int32 -> (B, count) int32, as `ops.farthest_point_sample` defines them."""
    batch, size, _ = points.shape
    leaves = trees.leaf_count(size)
    groups = trees.leaf_count(leaves)
    workers = workers_for(batch, batch * (300 * count + 5 * size))
    scratch = (workers, 2 * (leaves + groups + trees.leaf_count(groups)) * WIDTH)
    results = [((batch, count), np.int32), (scratch, np.int32)]
    return launch(TARGET, [batch], workers, [points, trees.build(points), start], results)[0]
