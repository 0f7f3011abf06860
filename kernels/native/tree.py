"""The tree behind every CPU search: points along a Hilbert curve, 16 to a leaf, under a 16-way tree of boxes.

A tree is a row of 32-bit words: a header, the leaves, and the nodes of each level. A leaf is four vectors: x, y, z
and the points' indices. A node is six: the low and high corners of its 16 children. Points that are not finite come
last, in the order of their indices. They lie at infinity, like the padding, and no box holds them.
"""

import math
from collections.abc import Sequence
from typing import Any

from ..native.lanes import (
    INFINITY,
    WIDTH,
    as_floats,
    bits_of,
    from_bits,
    largest,
    load,
    maximum,
    minimum,
    multiply_add,
    smallest,
    splat,
    where,
)
from ..native.values import Span, Vector, traced

type Point = Sequence[Any]
"""x, y and z: scalars, or a point in each lane."""

# Words of the header.
FINITE = 0  # How many points are finite.
FIRST_FINITE = 1  # The lowest index among them, or 0.
TOP_LEVEL = 2  # The level whose only node is the root. The children of level 0 are leaves.
LEVELS = 3  # From here on, the word at which each level's nodes start.
HEADER_WORDS, LEAF_WORDS, NODE_WORDS = 16, 4 * WIDTH, 6 * WIDTH


@traced
def leaf_start(leaf: Any) -> Any:
    return HEADER_WORDS + leaf * LEAF_WORDS


@traced
def node_start(tree: Span, level: Any, node: Any) -> Any:
    return tree[LEVELS + level] + node * NODE_WORDS


@traced
def leaf_points(tree: Span, leaf: Any) -> Point:
    x, y, z = (load(as_floats(tree), leaf_start(leaf) + axis * WIDTH) for axis in range(3))
    return x, y, z


@traced
def leaf_indices(tree: Span, leaf: Any) -> Vector:
    return load(tree, leaf_start(leaf) + 3 * WIDTH)


@traced
def leaf_point(tree: Span, leaf: Any, lane: Any) -> Point:
    x, y, z = (as_floats(tree)[leaf_start(leaf) + lane + axis * WIDTH] for axis in range(3))
    return x, y, z


@traced
def leaf_index(tree: Span, leaf: Any, lane: Any) -> Any:
    return tree[leaf_start(leaf) + lane + 3 * WIDTH]


@traced
def child_boxes(tree: Span, node: Any) -> tuple[Point, Point]:
    """Of the node that starts at word `node`: a box in each lane."""
    corners = tuple(load(as_floats(tree), node + i * WIDTH) for i in range(6))
    return corners[:3], corners[3:]


@traced
def child_box(tree: Span, node: Any, child: Any) -> tuple[Point, Point]:
    corners = tuple(as_floats(tree)[node + child + i * WIDTH] for i in range(6))
    return corners[:3], corners[3:]


def _squared_length(x: Any, y: Any, z: Any) -> Any:
    """In the order in which XLA rounds the reference. Rounding is monotonic, so no point is nearer than its box."""
    return multiply_add(z, z, multiply_add(x, x, y * y))


@traced
def distance(a: Point, b: Point) -> Any:
    """Squared, like every distance here."""
    return _squared_length(*(a[axis] - b[axis] for axis in range(3)))


@traced
def box_distance(a: tuple[Point, Point], b: tuple[Point, Point]) -> Any:
    """A point is the box (point, point)."""
    # Negative floats are negative integers too, and twice as many of a core's ports compare integers.
    gaps = (maximum(maximum(bits_of(a[0][i] - b[1][i]), bits_of(b[0][i] - a[1][i])), 0) for i in range(3))
    return _squared_length(*map(from_bits, gaps))


@traced
def point_at(points: Span, index: Any) -> Point:
    """From (N, 3)."""
    return points[3 * index], points[3 * index + 1], points[3 * index + 2]


@traced
def empty_box() -> tuple[Point, Point]:
    low, high = splat(INFINITY), splat(-INFINITY)
    return (low, low, low), (high, high, high)


@traced
def grown(box: tuple[Point, Point], low: Point, high: Point, mask: Vector) -> tuple[Point, Point]:
    """Each lane's box, widened to `low` and `high` where `mask` holds."""
    return (
        tuple(where(mask, minimum(a, b), b) for a, b in zip(low, box[0], strict=True)),
        tuple(where(mask, maximum(a, b), b) for a, b in zip(high, box[1], strict=True)),
    )


@traced
def enclosing(box: tuple[Point, Point]) -> tuple[Point, Point]:
    """One box around those of all lanes."""
    return tuple(map(smallest, box[0])), tuple(map(largest, box[1]))


@traced
def write_box(words: Span, start: Any, stride: Any, box: tuple[Point, Point]) -> None:
    for i, corner in enumerate((*box[0], *box[1])):
        as_floats(words)[start + i * stride] = corner


def leaf_count(count: int) -> int:
    return math.ceil(count / WIDTH)
