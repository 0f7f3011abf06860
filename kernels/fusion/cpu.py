"""Runs a program on tiles of 32 points, which stay in the cache from one layer to the next.

A cell is one feature of a tile's points, so each instruction is plain vector arithmetic whatever the width of a layer.
Instructions name their cells in tables, which makes slicing and joining features free. Programs are data, so this
kernel is compiled once for all networks.

An instruction is eight words, (operation, its length, a buffer, which row of it, four numbers), and then its tables.
A cell is an offset into scratch memory. Where any operand may stand, ~offset is one float for all points.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from mlpcm_jax.kernels.native import maths
from mlpcm_jax.kernels.native.frame import ints, row_of
from mlpcm_jax.kernels.native.lanes import (
    INFINITY,
    WIDTH,
    as_floats,
    elementwise,
    length,
    load,
    load_first,
    maximum,
    minimum,
    multiply_add,
    part,
    splat,
    store,
    store_first,
    transpose,
    where,
)
from mlpcm_jax.kernels.native.loader import custom_call
from mlpcm_jax.kernels.native.values import Span, Value, Vector, compiled, emitter, loop, switch, traced

TILE = 2 * WIDTH
HEADER = 8
RESERVED = TILE * (TILE + 1)
"""Scratch that holds no cells: a transposed block of them, and then where each point's row starts."""
_ROW_STARTS = TILE * TILE

# Operations. The elementwise ones follow, in the order of `ELEMENTWISE`.
PRODUCT, OUTER, REDUCE, OVER_POINTS, ROWS, READ, WRITE, READ_TILE, WRITE_TILE, UNIFORM, CLEAR, FIRST_ELEMENTWISE = (
    range(12)
)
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

    kinds = [(0.0, 1, operator.add), (-INFINITY, 1, _larger), (0.0, 2, multiply_add)]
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
def _product(table: Span, inputs: Any, outputs: Any, first: Any, weights: Span, stride: Any, memory: Span) -> None:
    """The table is the input cells, and for each output its cell, the operand that it starts from, and its column."""
    entries = [inputs + 3 * minimum(first + j, outputs - 1) for j in range(_columns())]
    columns = [part(weights, table[at + 2], (inputs - 1) * stride + 1) for at in entries]
    starts = [_operand(memory, table[at + 1]) for at in entries]
    sums = _accumulate(
        starts, inputs, lambda i: load(memory, table[i], TILE), lambda i: [w[i * stride] for w in columns]
    )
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


def _cells(table: Span, first: Any, count: Any) -> list[Value]:
    """Sixteen, of which any beyond `count` repeat the last."""
    return [table[minimum(first + j, count - 1)] for j in range(WIDTH)]


@traced
def _read(
    table: Span, first: Any, count: Any, half: Any, source: Span, column: Any, memory: Span, starts: Span
) -> None:
    """Sixteen features of half a tile, from rows into cells."""
    rows = [load_first(source, starts[half + i] + column + first, count - first, 0.0) for i in range(WIDTH)]
    for cell, values in reversed(list(zip(_cells(table, first, count), transpose(rows), strict=True))):
        store(memory, cell + half, values)


@traced
def _to_block(table: Span, first: Any, count: Any, half: Any, column: Any, memory: Span) -> None:
    """Sixteen features of half a tile, from cells into the transposed block."""
    for i, values in enumerate(transpose([load(memory, cell + half) for cell in _cells(table, first, count)])):
        store(memory, (half + i) * TILE + column, values)


@compiled
def _transpose(table: Span, first: int, count: int, memory: Span) -> None:
    """Up to 32 cells."""
    for column in range(0, minimum(count - first, TILE), WIDTH):
        for half in range(0, TILE, WIDTH):
            _to_block(table, first + column, count, half, column, memory)


@traced
def _fold_block(is_maximum: Any, target: Span, first: Any, width: Any, points: Any, memory: Span) -> None:
    """Adds the rows of the transposed block to `target`, or takes their maximum with it."""

    def apply(combine: Callable[[Vector, Vector], Vector]) -> None:
        start = (load_first(target, first, width, 0.0, TILE),)
        (total,) = loop(points, lambda i, state: (combine(state[0], load(memory, i * TILE, TILE)),), start)
        store_first(target, first, width, total)

    switch(is_maximum, [functools.partial(apply, combine) for combine in (operator.add, _larger)])


@traced
def _load_tile(span: Span, start: Any) -> Vector:
    return load(span, start, TILE)


@traced
def _load_some(span: Span, start: Any, count: Any) -> Vector:
    return load_first(span, start, count, 0.0, TILE)


def _fused(frame: int, task: int, worker: int) -> int:
    """A task is a run of shapes, or a part of one. Buffer 0 is the program, 1 its sizes, and the last is scratch."""
    program, sizes = ints(frame, 0), ints(frame, 1)
    batch, count, groups, parts, last = sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]
    scratch, tiles = row_of(frame, last, worker), (count + TILE - 1) // TILE
    memory, starts = as_floats(scratch), part(scratch, _ROW_STARTS, TILE)
    group, share = task // parts, task % parts
    first_shape, first_tile = batch * group // groups, tiles * share // parts
    for shape in range(first_shape, batch * (group + 1) // groups):
        for tile in range(first_tile, tiles * (share + 1) // parts):
            rows, points, at = (
                (0, shape, shape * tiles + tile, task, shape * parts + share),
                minimum(count - tile * TILE, TILE),
                0,
            )
            while at < length(program):
                operation, a, b, c, d = program[at], program[at + 4], program[at + 5], program[at + 6], program[at + 7]
                table, here, at = part(program, at + HEADER, program[at + 1]), at, at + HEADER + program[at + 1]
                if operation >= FIRST_ELEMENTWISE:
                    _map(operation - FIRST_ELEMENTWISE, table, a, memory)
                    continue
                if operation == REDUCE:
                    _reduce(a, table, b, c, memory)
                    continue
                words = row_of(frame, program[here + 2], rows[program[here + 3]])
                buffer = as_floats(words)
                if operation == PRODUCT:  # Inputs, outputs, and the weights' stride.
                    for first in range(0, b, _block_size()):
                        _product(table, a, b, first, buffer, c, memory)
                elif operation == ROWS:  # A row's size. With indices: the rows of the table, which index, and how many.
                    for i in range(TILE):
                        point = tile * TILE + minimum(i, points - 1)
                        starts[i] = a * (maximum(0, minimum(words[point * d + c], b - 1)) if b else point)
                elif operation == READ:  # Features, and the first one's column.
                    for first in range(0, a, WIDTH):
                        for half in range(0, TILE, WIDTH):
                            _read(table, first, a, half, buffer, b, memory, starts)
                elif operation == READ_TILE:
                    for i in range(a):
                        store(memory, table[i], _load_tile(buffer, i * TILE))
                elif operation == WRITE_TILE:
                    for i in range(a):
                        store(buffer, i * TILE, _load_tile(memory, table[i]))
                elif operation == UNIFORM:  # Floats, and where they go.
                    if tile == first_tile and (shape == first_shape or program[here + 3] != SHARED):
                        for i in range(0, a, TILE):
                            store_first(memory, b + i, a - i, _load_some(buffer, i, a - i))
                elif operation == CLEAR:  # Whether a maximum follows.
                    if tile == first_tile and (shape == first_shape or program[here + 3] != OF_TASK):
                        for i in range(length(buffer)):
                            buffer[i] = -INFINITY if a else 0.0
                else:  # Features, the first one's column, and what the operation needs.
                    for first in range(0, a, TILE):
                        _transpose(table, first, a, memory)
                        if operation == OUTER:
                            target = part(buffer, b + first, length(buffer) - b - first)
                            for j in range(0, c, _block_size()):
                                _outer(part(table, a, c), c, j, target, a, a - first, points, memory)
                        elif operation == OVER_POINTS:
                            _fold_block(c, buffer, b + first, a - first, points, memory)
                        else:
                            for i in range(points):
                                values, column = _load_tile(memory, i * TILE), starts[i] + b + first
                                values = values + _load_some(buffer, column, a - first) if c else values
                                store_first(buffer, column, a - first, values)
    return 0


TARGET = custom_call(_fused)
