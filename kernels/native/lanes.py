"""What kernels do with spans and vectors, beyond Python's operators."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from ..native.values import (
    BOOL,
    FLOAT32,
    INT32,
    INT64,
    Span,
    Value,
    Vector,
    cast,
    element_of,
    emitter,
    intrinsic,
    like,
    span_type,
    suffix,
    switch,
    traced,
    unify,
)

WIDTH = 16
"""The lanes of a vector, unless a kernel asks for another number."""

INFINITY, NAN = float("inf"), float("nan")


def span_at(address: Any, length: Any, element: ir.Type) -> Span:
    builder = emitter.builder
    span = builder.insert_value(span_type(element)(None), builder.inttoptr(address.code, element.as_pointer()), 0)
    return Value(builder.insert_value(span, cast(length, INT64), 1))


@traced
def length(span: Span) -> Any:
    return Value(emitter.builder.extract_value(span.code, 1))


@traced
def part(span: Span, start: Any, count: Any) -> Span:
    """`count` elements from `start`, at least one."""
    builder = emitter.builder
    moved = builder.insert_value(span.code, span.address(start, count), 0)
    return Value(builder.insert_value(moved, cast(count, INT64), 1))


@traced
def row(span: Span, number: Any, size: Any) -> Span:
    return part(span, number * size, size)


def _viewed(span: Span, element: ir.Type, count: Any) -> Span:
    return span_at(Value(emitter.builder.ptrtoint(span.address(0), INT64)), count, element)


@traced
def as_floats(words: Span) -> Span:
    return _viewed(words, FLOAT32, length(words))


@traced
def as_ints(words: Span) -> Span:
    return _viewed(words, INT32, length(words))


@traced
def as_longs(words: Span) -> Span:
    return _viewed(words, INT64, length(words) >> 1)


def _vector_address(span: Span, start: Any, count: Any, width: int) -> ir.Value:
    address = span.address(start, count)
    return emitter.builder.bitcast(address, ir.VectorType(address.type.pointee, width).as_pointer())


@traced
def load(span: Span, start: Any, width: int = WIDTH) -> Vector:
    return Value(emitter.builder.load(_vector_address(span, start, width, width), align=4))


@traced
def store(span: Span, start: Any, vector: Vector) -> None:
    address = _vector_address(span, start, vector.type.count, vector.type.count)
    emitter.builder.store(cast(vector, address.type.pointee), address, align=4)


@traced
def load_first(span: Span, start: Any, count: Any, fill: Any, width: int = WIDTH) -> Vector:
    """Reads the first `count` lanes, at least one. Any others hold `fill`."""

    def masked() -> Vector:
        address = _vector_address(span, start, minimum(count, width), width)
        kind, mask = address.type.pointee, lane_numbers(width) < minimum(count, width)
        return intrinsic(f"llvm.masked.load.{suffix(kind)}.p0", kind, address, INT32(4), mask.code, cast(fill, kind))

    return masked() if emitter.avx512 else switch(count < width, [lambda: load(span, start, width), masked])


@traced
def store_first(span: Span, start: Any, count: Any, vector: Vector) -> None:
    """Writes the first `count` lanes, at least one."""
    width = vector.type.count

    def masked() -> None:
        address = _vector_address(span, start, minimum(count, width), width)
        mask = lane_numbers(width) < minimum(count, width)
        intrinsic(
            f"llvm.masked.store.{suffix(vector.type)}.p0", ir.VoidType(), vector.code, address, INT32(4), mask.code
        )

    if emitter.avx512:
        masked()
    else:
        switch(count < width, [lambda: store(span, start, vector), masked])


@traced
def prefetch(span: Span, index: Any) -> None:
    """Starts to bring an element into the cache."""
    address = emitter.builder.bitcast(span.address(index), INT32.as_pointer())
    intrinsic("llvm.prefetch.p0", ir.VoidType(), address, INT32(0), INT32(3), INT32(1))


@traced
def splat(scalar: Any, width: int = WIDTH) -> Vector:
    """A float32 or int64 in every lane."""
    return Value(cast(scalar, ir.VectorType(unify(scalar)[0].type, width)))


@traced
def lane_numbers(width: int = WIDTH) -> Vector:
    return Value(ir.VectorType(INT32, width)([INT32(lane) for lane in range(width)]))


def shuffle(first: Vector, second: Vector, lanes: Any) -> Vector:
    """Picks lanes of two vectors laid end to end."""
    picks = ir.VectorType(INT32, len(lanes))([INT32(int(lane)) for lane in lanes])
    return Value(emitter.builder.shuffle_vector(first.code, second.code, picks))


def paired_off(combine: Callable[[Any, Any], Any], values: Sequence[Any]) -> Any:
    """Reduces a power of two of values as a tree, whose branches a core runs side by side."""
    while len(values) > 1:
        values = list(map(combine, values[::2], values[1::2]))
    return values[0]


def joined(vectors: Sequence[Vector]) -> Vector:
    return paired_off(lambda a, b: shuffle(a, b, range(2 * a.type.count)), vectors)


def transpose(rows: Sequence[Vector]) -> list[Vector]:
    """Of a square of vectors: each round swaps the blocks off the diagonal, at twice the size of the last."""
    size, lane, square = len(rows), np.arange(len(rows)), list(rows)
    for block in 2 ** np.arange(size.bit_length() - 1):
        low = np.where(lane & block, size + lane - block, lane)
        for i in lane[lane & block == 0]:
            pair = square[i], square[i + block]
            square[i], square[i + block] = shuffle(*pair, low), shuffle(*pair, low + block)
    return square


def converted(value: Any, element: ir.Type) -> Any:
    return Value(cast(value, like(value.type, element)))


@traced
def bits_of(floats: Any) -> Any:
    """Floats as int32. Those that are not negative keep their order."""
    return Value(emitter.builder.bitcast(floats.code, like(floats.type, INT32)))


@traced
def from_bits(bits: Any) -> Any:
    return Value(emitter.builder.bitcast(converted(bits, INT32).code, like(bits.type, FLOAT32)))


@traced
def pack(high: Vector, low: Any) -> Vector:
    """Two int32 as one int64, so that a comparison of `high` falls to `low` on a tie."""
    width = high.type.count
    pairs = shuffle(Value(cast(low, high.type)), high, np.arange(2 * width).reshape(2, width).T.ravel().tolist())
    return Value(emitter.builder.bitcast(pairs.code, like(high.type, INT64)))


@traced
def where(mask: Any, chosen: Any, other: Any) -> Any:
    codes = unify(chosen, other)
    if isinstance(mask.type, ir.VectorType):
        codes = [cast(Value(code), like(mask.type, element_of(code.type))) for code in codes]
    return Value(emitter.builder.select(mask.code, *codes))


@traced
def minimum(a: Any, b: Any) -> Any:
    """`b` if either is NaN."""
    a, b = map(Value, unify(a, b))
    return where(a < b, a, b)


@traced
def maximum(a: Any, b: Any) -> Any:
    """`b` if either is NaN."""
    a, b = map(Value, unify(a, b))
    return where(a > b, a, b)


def elementwise(name: str, *values: Any) -> Any:
    """One of LLVM's intrinsics whose arguments and result have one type."""
    codes = unify(*values)
    return intrinsic(f"llvm.{name}.{suffix(codes[0].type)}", codes[0].type, *codes)


@traced
def multiply_add(a: Any, b: Any, c: Any) -> Any:
    """a · b + c, in one instruction where the CPU has it."""
    return elementwise("fmuladd", a, b, c)


def _reduced(vector: Vector, for_floats: str, for_integers: str) -> Any:
    element = vector.type.element
    name, flags = (for_floats, ("nnan", "nsz")) if element == FLOAT32 else (for_integers, ())
    result = intrinsic(f"llvm.vector.reduce.{name}.{suffix(vector.type)}", element, vector.code, fastmath=flags)
    return Value(*unify(result))


@traced
def smallest(vector: Vector) -> Any:
    """Of lanes that are not NaN."""
    return _reduced(vector, "fmin", "smin")


@traced
def largest(vector: Vector) -> Any:
    """Of lanes that are not NaN."""
    return _reduced(vector, "fmax", "smax")


@traced
def lane_sum(vector: Vector) -> Any:
    while (half := vector.type.count // 2) > 0:
        vector = shuffle(vector, vector, range(half)) + shuffle(vector, vector, range(half, 2 * half))
    return vector[0]


@traced
def lanes_of(mask: Vector) -> Any:
    """An integer whose bit i is lane i."""
    return Value(emitter.builder.zext(emitter.builder.bitcast(mask.code, ir.IntType(mask.type.count)), INT64))


@traced
def mask_of(lanes: Any) -> Vector:
    """The inverse of `lanes_of`."""
    return Value(emitter.builder.bitcast(cast(lanes, ir.IntType(WIDTH)), ir.VectorType(BOOL, WIDTH)))


@traced
def lowest_bit(word: Any) -> Any:
    return Value(emitter.builder.cttz(word.code, BOOL(0)))


@traced
def bit_count(word: Any) -> Any:
    return Value(emitter.builder.ctpop(word.code))
