"""The walk behind kNN and Chamfer: a packet of neighbouring queries searches a tree together, one in each lane.

Each query has a bound, the distance within which it still wants points. A box is skipped unless it is strictly nearer
than some query's bound, so duplicates cost nothing.
"""

import math
from collections.abc import Callable
from typing import Any

from ..native.lanes import (
    INFINITY,
    WIDTH,
    as_floats,
    bit_count,
    bits_of,
    joined,
    lane_numbers,
    lanes_of,
    largest,
    load,
    lowest_bit,
    mask_of,
    minimum,
    smallest,
    splat,
    where,
)
from ..native.tree import (
    FINITE,
    TOP_LEVEL,
    Point,
    box_distance,
    child_box,
    child_boxes,
    distance,
    leaf_point,
    leaf_start,
    node_start,
)
from ..native.values import Span, Vector, compiled, traced

STACK_WORDS = 16
"""For each level, the children of its present node that are left. Eight levels hold any cloud."""

_NO_CHILD = 2**31 - 1
_TASKS_A_WORKER = 8


def parts_a_cloud(clouds: int, packets: int, workers: int) -> int:
    """Into how many tasks to cut each cloud's queries. Threads that share a cloud also contend for its cache lines."""
    return min(math.ceil(_TASKS_A_WORKER * workers / clouds), packets) if workers > 1 else 1


def packets_of(lanes: int) -> Callable[[Span, Any], Point]:
    @traced
    def packet(tree: Span, first: Any) -> Point:
        """The points from the slot `first`, which is finite and a multiple of the lanes. Empty lanes repeat it."""
        leaves = [minimum((first >> 4) + i, tree[FINITE] - 1 >> 4) for i in range(math.ceil(lanes / WIDTH))]
        starts, finite = (
            [leaf_start(leaf) + (first & 15) for leaf in leaves],
            lane_numbers(lanes) < tree[FINITE] - first,
        )
        axes = (joined([load(as_floats(tree), at + i * WIDTH, min(lanes, WIDTH)) for at in starts]) for i in range(3))
        x, y, z = (where(finite, axis, axis[0]) for axis in axes)
        return x, y, z

    return packet


def leaf_distances(tree: Span, leaf: Any, query: Point, lanes: range = range(WIDTH)) -> list[Vector]:
    """From every query to each of a leaf's points, as bits."""
    return [bits_of(distance(query, leaf_point(tree, leaf, lane))) for lane in lanes]


@traced
def _start(query: Point) -> tuple[Any, Vector]:
    """The packet's box, and its first bounds."""
    return (tuple(map(smallest, query)), tuple(map(largest, query))), splat(INFINITY, query[0].type.count)


@traced
def _order(boxes: tuple[Point, Point], query: Point) -> Vector:
    """In which to take a node's children. Near ones tighten the bounds most. Boxes overlap, so centres count too."""
    early, middle, late = ([axis[axis.type.count * i // 4] for axis in query] for i in (1, 2, 3))
    centres = [(low + high) * 0.5 for low, high in zip(*boxes, strict=True)]
    remoteness = (
        box_distance((early, early), boxes) + box_distance((late, late), boxes) + distance(middle, centres) * 0.05
    )
    return bits_of(remoteness) & 0x7FFFFFE0 | lane_numbers()


def walker(visit: Callable[..., Vector]) -> Callable[..., Vector]:
    """A walk that calls `bound = visit(tree, leaf, query, bound, state)` on the leaves that it cannot rule out."""

    @compiled
    def walk(tree: Span, query: Point, few: int, stack: Span, state: Any) -> Vector:
        """Returns the last bounds. Visiting `few` leaves is cheaper than asking which the nearest two rule out."""
        box, bound = _start(query)
        level, node, left, unfinished, radius = tree[TOP_LEVEL], 0, 0xFFFF, 0, bound[0]
        while True:
            at = node_start(tree, level, node)
            boxes = child_boxes(tree, at)
            # The packet's box meets all children at once. Only those that pass meet each query.
            left = untested = left & lanes_of(box_distance(box, boxes) < radius)
            while untested and radius < INFINITY:
                child, untested = lowest_bit(untested), untested & untested - 1
                left = left ^ (lanes_of(box_distance((query, query), child_box(tree, at, child)) < bound) == 0) << child
            children = left
            if bit_count(left) > (1 if level else few):
                order = where(mask_of(left), _order(boxes, query), _NO_CHILD)
                for _ in range(1 if level else 2):
                    order = where(order == smallest(order), _NO_CHILD, order)
                children = left ^ lanes_of(order != _NO_CHILD)
            left = left ^ children
            if level and children:
                stack[level], unfinished = left, unfinished | (left != 0) << level
                level, node, left = level - 1, node * WIDTH + lowest_bit(children), 0xFFFF
                continue
            if children:
                while children:
                    bound = visit(tree, node * WIDTH + lowest_bit(children), query, bound, state)
                    children = children & children - 1
                radius = largest(bound)
            if not left:
                if not unfinished:
                    return bound
                above, unfinished = lowest_bit(unfinished), unfinished & unfinished - 1
                level, node, left = above, node >> 4 * (above - level), stack[above]

    return walk
