"""Builds a cloud's tree: a radix sort along the Hilbert curve, and then the boxes.

It is a custom call of its own, so XLA builds a tree once however many searches use it.
"""

import math
from typing import Any

import numpy as np
from jax import Array

from ..native.frame import floats, ints, row_of, size
from ..native.lanes import (
    INFINITY,
    NAN,
    WIDTH,
    as_floats,
    as_longs,
    bit_count,
    converted,
    elementwise,
    lane_numbers,
    lanes_of,
    length,
    load,
    load_first,
    lowest_bit,
    maximum,
    minimum,
    pack,
    part,
    prefetch,
    row,
    shuffle,
    splat,
    store,
    store_first,
    where,
)
from ..native.loader import custom_call, launch, workers_for
from ..native.tree import (
    FINITE,
    FIRST_FINITE,
    HEADER_WORDS,
    LEAF_WORDS,
    LEVELS,
    NODE_WORDS,
    TOP_LEVEL,
    Point,
    child_boxes,
    empty_box,
    enclosing,
    grown,
    leaf_count,
    leaf_indices,
    leaf_points,
    leaf_start,
    node_start,
    point_at,
    write_box,
)
from ..native.values import INT32, Span, Vector, compiled, traced

_POINTS_A_CHUNK = 8192  # A larger cloud is shared between threads.
_MOST_CHUNKS = 32
_MOST_DIGITS = 1024
# A chunk's scratch: a count and a cursor for each digit, and then its box, and its FINITE and FIRST_FINITE.
_BOX = 2 * _MOST_DIGITS
_CHUNK_WORDS = _BOX + WIDTH
_CROWDED = 2 * WIDTH  # More points than this in one cell of the curve are sorted again, in a grid of their own.
_MOST_NESTED = 48  # Each grid is at least 16 times finer than the last, so this nearly spans float32.
_STEPS = 11  # The box, the keys, six for sorting, crowded cells, the leaves, and the nodes above them.
_INDEX_MASK = 0xFFFFFFFF


@traced
def _rows(points: Span, first: Any, count: Any) -> tuple[Point, Vector]:
    """Up to 16 rows of (N, 3), and which of them are finite."""
    flat = load_first(points, 3 * first, 3 * count, NAN, 3 * WIDTH)
    x, y, z = (shuffle(flat, flat, range(axis, 3 * WIDTH, 3)) for axis in range(3))
    finite = [elementwise("fabs", axis) < INFINITY for axis in (x, y, z)]
    return (x, y, z), finite[0] & finite[1] & finite[2]


@traced
def _read_box(words: Span, start: Any) -> tuple[Point, Point]:
    return point_at(part(as_floats(words), start, 6), 0), point_at(part(as_floats(words), start, 6), 1)


@traced
def _half_side(box: tuple[Point, Point]) -> Any:
    """Of the cube around a box. Halves cannot overflow."""
    x, y, z = (high * 0.5 - low * 0.5 for low, high in zip(*box, strict=True))
    return maximum(maximum(x, y), z)


@traced
def _hilbert_code(point: Point, box: tuple[Point, Point]) -> Vector:
    """30 bits: the place along the curve through a cube of 1,024³ cells (Skilling, 2004)."""
    scale = 1023.0 / maximum(_half_side(box), 1e-30)
    cell = [
        converted(minimum(maximum((axis * 0.5 - low * 0.5) * scale, 0.0), 1023.0), INT32)
        for axis, low in zip(point, box[0], strict=True)
    ]
    for bit in (1 << level for level in range(9, 0, -1)):  # Each octant reflects or swaps the axes within it.
        for axis in range(3):
            upper = (cell[axis] & bit) != 0
            swap = where(upper, 0, (cell[0] ^ cell[axis]) & (bit - 1))
            cell[0] = cell[0] ^ where(upper, bit - 1, swap)
            cell[axis] = cell[axis] ^ swap if axis else cell[0]
    for shift, mask in ((16, 0x30000FF), (8, 0x300F00F), (4, 0x30C30C3), (2, 0x9249249)):
        cell = [(axis | axis << shift) & mask for axis in cell]
    code = cell[0] << 2 | cell[1] << 1 | cell[2]
    for shift in (1, 2, 4, 8, 16):  # From a Gray code to its number.
        code = code ^ code >> shift
    return code


@traced
def _radix(count: Any) -> tuple[Any, Any]:
    """The passes and the bits a pass that sort `count` points. A small cloud needs only the code's first bits."""
    return where(count > _POINTS_A_CHUNK, 3, 2), where(count > _POINTS_A_CHUNK, 10, where(count > 256, 9, 6))


@traced
def _keys(point: Point, finite: Vector, index: Vector, box: tuple[Point, Point], count: Any) -> Vector:
    """The code above the index. The last code is kept for points that are not finite."""
    passes, bits = _radix(count)
    last = (1 << passes * bits) - 1
    code = minimum(_hilbert_code(point, box) >> 30 - passes * bits, last - 1)
    return pack(where(finite, code, last), index)


@compiled
def _sort_step(step: int, keys: Span, spare: Span, chunks: Span, chunk: int, first: int, end: int) -> None:
    """A radix sort counts and moves each chunk's keys in turn. The last move ends in `keys`."""
    passes, bits = _radix(length(keys))
    shift, digits, own = 32 + (step >> 1) * bits, 1 << bits, row(chunks, chunk, _CHUNK_WORDS)
    source, target = (spare, keys) if (passes - (step >> 1)) & 1 else (keys, spare)
    if step & 1 == 0:
        for digit in range(0, digits, WIDTH):
            store(own, digit, splat(0))
        for i in range(first, end):
            digit = source[i] >> shift & digits - 1
            own[digit] = own[digit] + 1
        return
    total = 0
    for digit in range(0, digits, WIDTH):
        before = counts = lane_numbers() * 0
        for other in range(length(chunks) // _CHUNK_WORDS):
            before = counts if other == chunk else before
            counts = counts + load(chunks, other * _CHUNK_WORDS + digit)
        ends = _running_sum(counts) + total
        store(own, _MOST_DIGITS + digit, ends - counts + before)
        total = ends[WIDTH - 1]
    for i in range(first, end):
        key = source[i]
        cursor = _MOST_DIGITS + (key >> shift & digits - 1)
        place = own[cursor]
        target[place], own[cursor] = key, place + 1


@traced
def _running_sum(counts: Vector) -> Vector:
    for shift in (1, 2, 4, 8):
        counts = counts + shuffle(counts * 0, counts, range(WIDTH - shift, 2 * WIDTH - shift))
    return counts


@compiled
def _fill_leaves(tree: Span, points: Span, keys: Span, first: int, end: int) -> None:
    """The slots from `first` to `end` take their points, and the leaves that hold them get their boxes."""
    words, finite = as_floats(tree), tree[FINITE]
    for slot in range(first, end):
        prefetch(points, 3 * (keys[minimum(slot + 48, end - 1)] & _INDEX_MASK))
        index, at = keys[slot] & _INDEX_MASK, leaf_start(slot >> 4) + (slot & 15)
        words[at], words[at + WIDTH], words[at + 2 * WIDTH] = point_at(points, index)
        tree[at + 3 * WIDTH] = index
    for leaf in range(first >> 4, end + 15 >> 4):
        x, y, z = leaf_points(tree, leaf)
        real, at = lane_numbers() < finite - leaf * WIDTH, leaf_start(leaf)
        box = grown(empty_box(), (x, y, z), (x, y, z), real)
        store(words, at, box[0][0]), store(words, at + WIDTH, box[0][1]), store(words, at + 2 * WIDTH, box[0][2])
        write_box(tree, node_start(tree, 0, leaf >> 4) + (leaf & 15), WIDTH, enclosing(box))


@compiled
def _sort_crowded_cells(tree: Span, points: Span, keys: Span, spare: Span, chunk: Span, ends: Span) -> None:
    """One far outlier puts all other points in one cell. In index order, they would make every search quadratic."""
    depth, done, probe = 0, 0, 0
    ends[0] = tree[FINITE]
    while depth >= 0:
        if probe + _CROWDED >= ends[depth]:
            done = probe = ends[depth]
            depth = depth - 1
            continue
        code = keys[probe] >> 32
        if keys[probe + _CROWDED] >> 32 != code:
            probe = probe + WIDTH
            continue
        first, end = probe, probe + _CROWDED
        while first > done and keys[first - 1] >> 32 == code:
            first = first - 1
        while end < ends[depth] and keys[end] >> 32 == code:
            end = end + 1
        _fill_leaves(tree, points, keys, first, end)
        boxes = empty_box()
        for leaf in range(first >> 4, end + 15 >> 4):
            slots, point = lane_numbers() + leaf * WIDTH, leaf_points(tree, leaf)
            boxes = grown(boxes, point, point, (slots >= first) & (slots < end))
        box, count = enclosing(boxes), end - first
        done = probe = end
        if _half_side(box) > 1e-30 and depth + 1 < _MOST_NESTED:
            passes = _radix(count)[0]
            source = spare if passes & 1 else keys
            for leaf in range(first >> 4, end + 15 >> 4):
                slots = lane_numbers() + leaf * WIDTH
                made = _keys(leaf_points(tree, leaf), slots >= 0, leaf_indices(tree, leaf), box, count)
                for slot in range(maximum(first, leaf * WIDTH), minimum(end, leaf * WIDTH + WIDTH)):
                    source[slot] = made[slot & 15]
            for step in range(2 * passes):
                _sort_step(step, part(keys, first, count), part(spare, first, count), chunk, 0, 0, count)
            depth, done, probe = depth + 1, first, first
            ends[depth] = end


@compiled
def _build_step(step: int, tree: Span, points: Span, scratch: Span, chunk: int, chunk_count: int) -> None:
    count = length(points) // 3
    passes, leaves = _radix(count)[0], count + 15 >> 4
    keys, spare = row(as_longs(scratch), 0, count), row(as_longs(scratch), 1, count)
    chunks = part(scratch, 4 * count, chunk_count * _CHUNK_WORDS)
    first, end = leaves * chunk // chunk_count * WIDTH, minimum(leaves * (chunk + 1) // chunk_count * WIDTH, count)
    if step == 0:
        boxes, finite, lowest, own = empty_box(), 0, count, row(chunks, chunk, _CHUNK_WORDS)
        for i in range(first, end, WIDTH):
            point, mask = _rows(points, i, end - i)
            boxes, finite = grown(boxes, point, point, mask), finite + bit_count(lanes_of(mask))
            lowest = minimum(lowest, i + lowest_bit(lanes_of(mask)) if lanes_of(mask) else count)
        write_box(own, _BOX, 1, enclosing(boxes))
        own[_BOX + 6], own[_BOX + 7] = finite, lowest
    elif step == 1:
        boxes, finite, lowest = empty_box(), 0, count
        for at in range(_BOX, length(chunks), _CHUNK_WORDS):
            low, high = _read_box(chunks, at)
            boxes = grown(boxes, low, high, lane_numbers() >= 0)
            finite, lowest = finite + chunks[at + 6], minimum(lowest, chunks[at + 7])
        box = enclosing(boxes)
        for i in range(first, end, WIDTH):
            point, mask = _rows(points, i, end - i)
            store_first(spare if passes & 1 else keys, i, end - i, _keys(point, mask, lane_numbers() + i, box, count))
        if chunk == 0:
            tree[FINITE], tree[FIRST_FINITE], tree[LEVELS] = finite, lowest if finite else 0, leaf_start(leaves)
    elif step < 2 + 2 * passes:
        _sort_step(step - 2, keys, spare, chunks, chunk, first, end)
    elif step == 9:
        _fill_leaves(tree, points, keys, first, end)
    elif step == 8 and chunk == 0:
        ends = part(scratch, length(scratch) - _MOST_NESTED, _MOST_NESTED)
        _sort_crowded_cells(tree, points, keys, spare, row(chunks, 0, _CHUNK_WORDS), ends)
    elif step == 10 and chunk == 0:
        level, children = 0, leaves
        while level < 2 or children > 1:
            nodes = children + 15 >> 4
            tree[TOP_LEVEL], tree[LEVELS + level + 1] = level, node_start(tree, level, nodes)
            for child in range(children, nodes * WIDTH):
                write_box(tree, node_start(tree, level, nodes - 1) + (child & 15), WIDTH, enclosing(empty_box()))
            for node in range(nodes if level < 1 or nodes > 1 else 0):
                box = enclosing(child_boxes(tree, node_start(tree, level, node)))
                write_box(tree, node_start(tree, level + 1, node >> 4) + (node & 15), WIDTH, box)
            level, children = level + 1, nodes


def _tree(frame: int, number: int, worker: int) -> int:
    """A task is a small tree, or one step of one chunk of a large one."""
    trees, chunk_count, block_size = size(frame, 2, 0), ints(frame, 1)[0], ints(frame, 1)[1]
    step, block, blocks = number // (trees * chunk_count), number // chunk_count % trees, trees // size(frame, 0, 0)
    cloud, first = row(floats(frame, 0), block // blocks, 3 * size(frame, 0, 1)), block % blocks * block_size
    points = part(cloud, 3 * first, 3 * minimum(block_size, size(frame, 0, 1) - first))
    tree, scratch = row_of(frame, 2, block), row_of(frame, 3, block if chunk_count > 1 else worker)
    for each in range(step, step + 1 if chunk_count > 1 else _STEPS):
        _build_step(each, tree, points, scratch, number % chunk_count, chunk_count)
    return 0


TARGET = custom_call("tree", _tree)


def build(points: Array, block_size: int | None = None) -> Array:
    """(B, N, 3) -> (B, words) int32, or with a `block_size` a tree for each run of so many rows of each cloud.

    The result does not depend on how the work is shared.
    """
    count = block_size or points.shape[1]
    trees, levels = len(points) * math.ceil(points.shape[1] / count), [leaf_count(leaf_count(count))]
    while len(levels) < 2 or levels[-1] > 1:
        levels.append(leaf_count(levels[-1]))
    words = HEADER_WORDS + leaf_count(count) * LEAF_WORDS + sum(levels) * NODE_WORDS
    chunks = min(math.ceil(count / _POINTS_A_CHUNK), _MOST_CHUNKS)
    workers = workers_for(trees * chunks, 30 * trees * count)
    chunks = 1 if trees % workers == 0 or trees >= 4 * workers else min(chunks, workers)
    scratch = (trees if chunks > 1 else workers, 4 * count + chunks * _CHUNK_WORDS + _MOST_NESTED)
    phases, results = (
        [trees * chunks] * (_STEPS if chunks > 1 else 1),
        [((trees, words), np.int32), (scratch, np.int32)],
    )
    return launch(TARGET, phases, workers, [points, [chunks, count]], results)[0]


def spatial_order(points: Array) -> Array:
    """(B, N, 3) -> (B, N): the rows along the curve."""
    batch, count, _ = points.shape
    leaves = build(points)[:, HEADER_WORDS:][:, : leaf_count(count) * LEAF_WORDS].reshape(batch, -1, 4, WIDTH)
    return leaves[:, :, 3].reshape(batch, -1)[:, :count]
