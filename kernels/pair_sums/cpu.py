"""The sums of the approximate EMD on a CPU, over only the pairs that matter.

Points of no weight are dropped, and after a few rounds most have none. The rest go into leaves with boxes, in the
order in which they come, and a leaf too far for the Gaussian kernel is skipped. So pass clouds in `spatial_order`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from ..native.frame import floats, ints, row_of, size
from ..native.lanes import (
    WIDTH,
    as_floats,
    lane_numbers,
    lanes_of,
    length,
    load,
    lowest_bit,
    minimum,
    row,
    splat,
    where,
)
from ..native.loader import custom_call, launch, workers_for
from ..native.maths import exp2_in_range, sqrt
from ..native.tree import Point, box_distance, child_boxes, distance, empty_box, enclosing, grown, leaf_count, write_box
from ..native.values import Span, Vector, compiled, loop, switch, traced
from ..native.walk import parts_a_cloud
from . import terms as all_terms
from .terms import REACH

_TERMS = (all_terms.affinity, *all_terms.SETTLE.values(), *all_terms.PULL.values())
# A packed cloud is its number of points, its leaves, and a row of boxes for every 16 leaves. A leaf is five vectors:
# x, y, z, and two weights. For queries the last is their index.
_CHANNELS = 5
_LEAF_WORDS = _CHANNELS * WIDTH
_MATHS = all_terms.Maths(distance, lambda squared: where(squared < REACH, exp2_in_range(0.0 - squared), 0.0), sqrt)


@traced
def _boxes_start(count: Any, node: Any) -> Any:
    return WIDTH + (count + 15 >> 4) * _LEAF_WORDS + node * 6 * WIDTH


@traced
def _coordinates(packed: Span, leaf: Any) -> Point:
    x, y, z = (load(as_floats(packed), WIDTH + leaf * _LEAF_WORDS + axis * WIDTH) for axis in range(3))
    return x, y, z


@traced
def _leaf_box(packed: Span, leaf: Any) -> tuple[Point, Point]:
    point = _coordinates(packed, leaf)
    return enclosing(grown(empty_box(), point, point, lane_numbers() < packed[0] - leaf * WIDTH))


@compiled
def _pack(rows: Span, count: int, packed: Span, with_indices: bool) -> None:
    channels, words, kept = length(rows) // count, as_floats(packed), 0
    for i in range(count):
        source, at = row(rows, i, channels), WIDTH + (kept >> 4) * _LEAF_WORDS + (kept & 15)
        for channel in range(_CHANNELS):
            words[at + channel * WIDTH] = source[minimum(channel, channels - 1)]
        if with_indices:
            packed[at + 4 * WIDTH] = i
        kept = kept + ((source[3] != 0) | (source[channels - 1] != 0))
    packed[0] = kept
    for leaf in range((kept + 255 >> 8) * WIDTH):
        box = _leaf_box(packed, leaf) if leaf * WIDTH < kept else enclosing(empty_box())
        write_box(packed, _boxes_start(count, leaf >> 4) + (leaf & 15), WIDTH, box)


@traced
def _add_leaf(which: Any, query: Point, packed: Span, leaf: Any, sums: tuple[Vector, ...]) -> tuple[Vector, ...]:
    def adding(terms: Callable[..., list[Any]]) -> Callable[[], tuple[Vector, ...]]:
        def step(lane: Any, totals: tuple[Vector, ...]) -> tuple[Vector, ...]:
            at = WIDTH + leaf * _LEAF_WORDS + lane
            found = terms(query, [as_floats(packed)[at + channel * WIDTH] for channel in range(_CHANNELS)], _MATHS)
            return (*(total + term for total, term in zip(totals, found, strict=False)), *totals[len(found) :])

        return lambda: loop(minimum(packed[0] - leaf * WIDTH, WIDTH), step, sums)

    return switch(which, list(map(adding, _TERMS)))


def _pair_sums(frame: int, number: int, worker: int) -> int:
    """A task first packs a cloud's queries and points, and later sums for a run of its leaves of queries."""
    batch, count, points = size(frame, 0, 0), size(frame, 0, 1), size(frame, 1, 1)
    parts, which = ints(frame, 2)[0], ints(frame, 2)[1]
    cloud = number if number < batch else (number - batch) // parts
    own, other = row_of(frame, 4, cloud), row_of(frame, 5, cloud)
    result = row(floats(frame, 3), cloud, 3 * count)
    if number < batch:
        _pack(row(floats(frame, 0), cloud, 4 * count), count, own, True)
        _pack(row(floats(frame, 1), cloud, points * size(frame, 1, 2)), points, other, False)
        for i in range(3 * count):
            result[i] = 0.0
        return 0
    piece, leaves = (number - batch) % parts, own[0] + 15 >> 4
    for leaf in range(leaves * piece // parts, leaves * (piece + 1) // parts):
        query, box, zero = _coordinates(own, leaf), _leaf_box(own, leaf), splat(0.0)
        sums = zero, zero, zero
        for node in range(other[0] + 255 >> 8):
            near = lanes_of(box_distance(box, child_boxes(other, _boxes_start(points, node))) < REACH)
            while near:
                sums, near = _add_leaf(which, query, other, node * WIDTH + lowest_bit(near), sums), near & near - 1
        for lane in range(minimum(own[0] - leaf * WIDTH, WIDTH)):
            at = own[WIDTH + leaf * _LEAF_WORDS + 4 * WIDTH + lane]
            result[at], result[count + at], result[2 * count + at] = sums[0][lane], sums[1][lane], sums[2][lane]
    return 0


TARGET = custom_call("pair_sums", _pair_sums)


def pair_sums(queries: Array, points: Array, terms: Callable[..., list[Any]]) -> list[Array]:
    """As the reference."""
    (batch, count, _), size = queries.shape, points.shape[1]
    workers = workers_for(batch * leaf_count(count), batch * count * size / 16)
    parts = parts_a_cloud(batch, leaf_count(count), workers)
    leaves = [leaf_count(each) for each in (count, size)]
    packed = [((batch, WIDTH + n * _LEAF_WORDS + leaf_count(n) * 6 * WIDTH), np.int32) for n in leaves]
    arguments = [queries, points, [parts, _TERMS.index(terms)]]
    sums = launch(TARGET, [batch, batch * parts], workers, arguments, [((batch, 3, count), np.float32), *packed])[0]
    return [sums[:, i] for i in range(1 if terms is all_terms.affinity else 3)]
