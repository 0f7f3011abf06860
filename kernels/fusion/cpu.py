"""Runs a program on tiles of 32 points, which stay in the cache from one layer to the next.

A cell is one feature of a tile's points, so each instruction is plain vector arithmetic whatever the width of a layer.
Instructions name their cells in tables, which makes slicing and joining features free. Programs are data, so this
kernel is compiled once for all networks.

An instruction is eight words, (operation, its length, a buffer, which row of it, four numbers), and then its tables.
A cell is an offset into scratch memory. Where any operand may stand, ~offset is one float for all points.
Tables are padded with their last entry, so that they can be taken 16 entries at a time.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from ..native import maths
from ..native.frame import ints, row_of
from ..native.lanes import (
    INFINITY,
    WIDTH,
    as_floats,
    elementwise,
    lane_numbers,
    length,
    load,
    load_first,
    maximum,
    minimum,
    multiply_add,
    paired_off,
    part,
    prefetch,
    shuffle,
    splat,
    store,
    store_first,
    transpose,
    where,
)
from ..native.loader import custom_call
from ..native.values import Span, Value, Vector, compiled, emitter, loop, switch, traced

TILE = 2 * WIDTH
HEADER = 8
RESERVED = TILE * (TILE + 2)
"""Scratch that holds no cells: a transposed block of them, where each point's row starts, and a prefetching cursor."""
_ROW_STARTS = TILE * TILE

# Operations. The elementwise ones follow, in the order of `ELEMENTWISE`.
PRODUCT, OUTER, REDUCE, OVER_POINTS = range(4)
ROWS, READ, WRITE, READ_TILE, WRITE_TILE, UNIFORM, CLEAR, FIRST_ELEMENTWISE = range(4, 12)
# Each buffer is a matrix. Which row an instruction means:
SHARED, OF_SHAPE, OF_TILE, OF_TASK, OF_PART = range(5)


def _larger(a: Vector, b: Vector) -> Vector:
    """NaN if either is, as in XLA."""
    return where(a != a, a, maximum(a, b))


def _flag(test: Callable[[Any, Any], Any]) -> Callable[[Vector, Vector], Vector]:
    """A bool is 0 or 1."""
    return lambda a, b: where(test(a, b), 1.0, 0.0)


ELEMENTWISE: dict[str, Callable[..., Vector]] = {
    "copy": lambda a: a,
    "add": lambda a, b: a + b,
    "add_any": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "max": _larger,
    "min": lambda a, b: where(a != a, a, minimum(a, b)),
    "neg": lambda a: a * -1.0,
    "abs": lambda a: elementwise("fabs", a),
    "square": lambda a: a * a,
    "sqrt": maths.sqrt,
    "rsqrt": lambda a: 1.0 / maths.sqrt(a),
    "exp": maths.exp,
    "logistic": maths.logistic,
    "sin": maths.sin,
    "cos": maths.cos,
    "select_n": lambda choice, a, b: where(choice != 0.0, b, a),
    "is_finite": lambda a: where(elementwise("fabs", a) < INFINITY, 1.0, 0.0),
    "and": lambda a, b: a * b,
    "or": lambda a, b: maximum(a, b),
    "not": lambda a: 1.0 - a,
    **{name: _flag(getattr(operator, name)) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    # Pairs of primitives that networks are full of.
    "multiply_add": multiply_add,
    "subtract_product": lambda a, b, c: multiply_add(a * -1.0, b, c),
    "where_above": lambda a, b, other, chosen: where(a > b, chosen, other),
    "silu": lambda a: a / (maths.exp(a * -1.0) + 1.0),
}
"""By the name of JAX's primitive."""


def _operand(memory: Span, cell: Any) -> Vector:
    return switch(cell < 0, [lambda: load(memory, cell, TILE), lambda: splat(memory[cell ^ -1], TILE)])


@traced
def _map(operation: Any, table: Span, count: Any, memory: Span) -> None:
    """A row of the table is a result's cell, and its operands'."""

    def apply(function: Callable[..., Vector]) -> None:
        width = 1 + function.__code__.co_argcount

        def step(i: Any, _: tuple) -> None:
            operands = [_operand(memory, table[i * width + j]) for j in range(1, width)]
            store(memory, table[i * width], function(*operands))

        loop(count, step)

    switch(operation, [functools.partial(apply, function) for function in ELEMENTWISE.values()])


@traced
def _reduce(kind: Any, table: Span, groups: Any, count: Any, memory: Span) -> None:
    """A row of the table is a result's cell, and the `count` cells, or pairs of cells, of a sum or a maximum."""

    def apply(start: float, arity: int, combine: Callable[..., Vector]) -> None:
        def group(g: Any, _: tuple) -> None:
            at = g * (1 + arity * count)

            def step(i: Any, totals: tuple) -> tuple:
                cells = [load(memory, table[at + 1 + arity * i + j], TILE) for j in range(arity)]
                return totals[1], combine(*cells, totals[0])  # Two totals in turn halve the wait for each.

            store(
                memory, table[at], (_larger if start else operator.add)(*loop(count, step, (splat(start, TILE),) * 2))
            )

        loop(groups, group)

    kinds: list[tuple] = [(0.0, 1, operator.add), (-INFINITY, 1, _larger), (0.0, 2, multiply_add)]
    switch(kind, [functools.partial(apply, *each) for each in kinds])


@traced
def _block_size() -> Any:
    """How many sums of 32 lanes fit the registers."""
    return splat(_columns())[0]


def _columns() -> int:
    return 8 if emitter.avx512 else 2


def _accumulate(
    sums: list[Vector], count: Any, vector: Callable[[Any], Vector], scalars: Callable[[Any], list[Value]]
) -> tuple[Vector, ...]:
    """The core of both matrix products: sums[j] += vector(i) · scalars(i)[j] for each i."""

    def step(i: Any, totals: tuple) -> tuple:
        shared = vector(i)
        return tuple(multiply_add(shared, scalar, total) for scalar, total in zip(scalars(i), totals, strict=True))

    return loop(count, step, tuple(sums))


@traced
def _product(table: Span, header: Span, first: Any, weights: Span, memory: Span) -> None:
    """The table is the input cells, and for each output its cell, the operand that it starts from, and its column."""
    inputs, outputs, stride, adjacent = (header[4 + i] for i in range(4))
    entries = [inputs + 3 * (first + j) for j in range(_columns())]
    columns, starts = [table[at + 2] for at in entries], [_operand(memory, table[at + 1]) for at in entries]

    def from_columns(columns: list[Value]) -> tuple[Vector, ...]:
        def scalars(i: Any) -> list[Value]:
            return [weights[i * stride + column] for column in columns]

        return _accumulate(starts, inputs, lambda i: load(memory, table[i], TILE), scalars)

    # Adjacent columns need only one register for their addresses.
    cases = [functools.partial(from_columns, each) for each in (columns, [columns[0] + j for j in range(len(columns))])]
    sums = switch((adjacent != 0) & (first + len(columns) <= outputs), cases)
    for at, total in zip(entries, sums, strict=True):
        store(memory, table[at], total)


@traced
def _outer(
    table: Span, count: Any, first: Any, target: Span, stride: Any, width: Any, points: Any, memory: Span
) -> None:
    """Adds to rows of `target` the transposed block, weighted by the cells of the table."""
    rows = [minimum(first + j, count - 1) for j in range(_columns())]
    cells = [part(memory, table[i], TILE) for i in rows]
    starts = [load_first(target, i * stride, width, 0.0, TILE) for i in rows]
    sums = _accumulate(starts, points, lambda i: load(memory, i * TILE, TILE), lambda i: [cell[i] for cell in cells])
    for i, total in zip(rows, sums, strict=True):
        store_first(target, i * stride, width, total)


@traced
def _read(cells: Span, source: Span, column: Any, width: Any, starts: Span, memory: Span) -> None:
    """Up to 16 features of half a tile, from rows into cells."""
    rows = [load_first(source, starts[i] + column, width, 0.0) for i in range(WIDTH)]
    for i, values in reversed(list(enumerate(transpose(rows)))):  # The table's padding is overwritten.
        store(memory, cells[i], values)


@traced
def _to_block(cells: Span, memory: Span, block: Span) -> None:
    """Sixteen features of half a tile, from cells into the transposed block."""
    for i, values in enumerate(transpose([load(memory, cells[i]) for i in range(WIDTH)])):
        store(block, i * TILE, values)


@traced
def _from(span: Span, start: Any) -> Span:
    return part(span, start, length(span) - start)


@traced
def _over_points(is_maximum: Any, cells: Span, target: Span, width: Any, points: Any, memory: Span) -> None:
    """Adds up to 16 cells' sums over the tile's points to `target`, or takes their maxima with it."""

    def apply(start: float, combine: Callable[[Vector, Vector], Vector]) -> None:
        def half(cell: Any, first: int) -> Vector:
            return where(lane_numbers() < points - first, load(memory, cell + first), start)

        totals = [combine(half(cells[i], 0), half(cells[i], WIDTH)) for i in range(WIDTH)]
        # Each round halves the lanes that a cell takes.
        total = paired_off(lambda a, b: combine(*(shuffle(a, b, range(i, TILE, 2)) for i in range(2))), totals)
        store_first(target, 0, width, combine(load_first(target, 0, width, 0.0), total))

    switch(is_maximum, [functools.partial(apply, 0.0, operator.add), functools.partial(apply, -INFINITY, _larger)])


@traced
def _load_tile(span: Span, start: Any) -> Vector:
    return load(span, start, TILE)


@traced
def _load_some(span: Span, start: Any, count: Any) -> Vector:
    return load_first(span, start, count, 0.0, TILE)


@compiled
def _prefetch(frame: int, streams: Span, cursor: Span, shape: int, tile: int, tiles: int) -> None:
    """Asks for a little more of what `tile` will read and write, so that memory works while the products run.

    `streams` is the words to ask for each time, and then each buffer with its words a tile and whether it is tiled.
    """
    at, done = cursor[0], cursor[1]
    if at < length(streams):
        words = row_of(frame, streams[at], shape * tiles + tile if streams[at + 2] else shape)
        first, end = 0 if streams[at + 2] else tile * streams[at + 1], minimum(done + streams[0], streams[at + 1])
        for word in range(first + done, minimum(first + end, length(words)), WIDTH):
            prefetch(words, word)
        cursor[0], cursor[1] = (at, end) if end < streams[at + 1] else (at + 3, 0)


@compiled
def _run_tile(frame: int, task: int, scratch: Span, shape: int, tile: int, first_tile: int, first_shape: int) -> None:
    program, sizes, memory = ints(frame, 0), ints(frame, 1), as_floats(scratch)
    batch, count, parts, streams = sizes[0], sizes[1], sizes[3], part(sizes, 5, length(sizes) - 5)
    tiles, points = (count + TILE - 1) // TILE, minimum(count - tile * TILE, TILE)
    rows = 0, shape, shape * tiles + tile, task, shape * parts + task % parts
    starts, cursor = part(scratch, _ROW_STARTS, TILE), part(scratch, _ROW_STARTS + TILE, 2)
    next_shape, next_tile = (shape, tile + 1) if tile + 1 < tiles else (minimum(shape + 1, batch - 1), 0)
    cursor[0], cursor[1], at = 1, 0, 0
    while at < length(program):
        header, table = part(program, at, HEADER), part(program, at + HEADER, program[at + 1])
        operation, a, b, c, at = header[0], header[4], header[5], header[6], at + HEADER + header[1]
        if operation >= FIRST_ELEMENTWISE:
            _map(operation - FIRST_ELEMENTWISE, table, a, memory)
            continue
        if operation == REDUCE:
            _reduce(a, table, b, c, memory)
            continue
        words = row_of(frame, header[2], rows[header[3]])
        buffer = as_floats(words)
        if operation == PRODUCT:  # Inputs, outputs, the weights' stride, and whether their columns are adjacent.
            for first in range(0, b, _block_size()):
                _prefetch(frame, streams, cursor, next_shape, next_tile, tiles)
                _product(table, header, first, buffer, memory)
        elif operation == ROWS:  # A row's size. With indices: the table's rows, which index, and how many a point.
            for i in range(TILE):
                point = tile * TILE + minimum(i, points - 1)
                starts[i] = a * (maximum(0, minimum(words[point * header[7] + c], b - 1)) if b else point)
        elif operation == READ:  # Features, and the first one's column.
            for i in range(2 * (a + 15 >> 4)):
                first, half = (i >> 1) * WIDTH, (i & 1) * WIDTH
                _read(_from(table, first), buffer, b + first, a - first, _from(starts, half), _from(memory, half))
        elif operation == OVER_POINTS:  # Features, and whether their maxima are wanted.
            for first in range(0, a, WIDTH):
                _over_points(b, _from(table, first), _from(buffer, first), a - first, points, memory)
        elif operation == READ_TILE:
            for i in range(a):
                store(memory, table[i], _load_tile(buffer, i * TILE))
        elif operation == WRITE_TILE:
            for i in range(a):
                store(buffer, i * TILE, _load_tile(memory, table[i]))
        elif operation == UNIFORM:  # Floats, and where they go.
            if tile == first_tile and (shape == first_shape or header[3] != SHARED):
                for i in range(0, a, TILE):
                    store_first(memory, b + i, a - i, _load_some(buffer, i, a - i))
        elif operation == CLEAR:  # Whether a maximum follows.
            if tile == first_tile and (shape == first_shape or header[3] != OF_TASK):
                for i in range(0, length(buffer), WIDTH):
                    store_first(buffer, i, length(buffer) - i, splat(-INFINITY if a else 0.0))
        else:  # Features, the first one's column, and then the other side's features, or whether to add.
            for first in range(0, a, TILE):
                for i in range(4 if a - first > WIDTH else 2):
                    column, half = (i >> 1) * WIDTH, (i & 1) * WIDTH
                    _to_block(_from(table, first + column), _from(memory, half), _from(memory, half * TILE + column))
                if operation == OUTER:
                    target = _from(buffer, b + first)
                    for j in range(0, c, _block_size()):
                        _outer(part(table, a, c), c, j, target, a, a - first, points, memory)
                else:
                    for i in range(points):
                        values, column = _load_tile(memory, i * TILE), starts[i] + b + first
                        values = values + _load_some(buffer, column, a - first) if c else values
                        store_first(buffer, column, a - first, values)


def _fused(frame: int, task: int, worker: int) -> int:
    """A task is a run of shapes, or a part of one.

    Buffer 0 is the program. Buffer 1 is the shapes, their points, the runs, the parts, scratch's buffer, and streams.
    """
    sizes = ints(frame, 1)
    batch, tiles, runs, parts = sizes[0], (sizes[1] + TILE - 1) // TILE, sizes[2], sizes[3]
    first_shape, first_tile = batch * (task // parts) // runs, tiles * (task % parts) // parts
    for shape in range(first_shape, batch * (task // parts + 1) // runs):
        for tile in range(first_tile, tiles * (task % parts + 1) // parts):
            _run_tile(frame, task, row_of(frame, sizes[4], worker), shape, tile, first_tile, first_shape)
    return 0


TARGET = custom_call("fused", _fused)
