"""The values of CPU kernels: scalars, SIMD vectors, and spans of memory.

A kernel is made of two kinds of function. Numba compiles a `compiled` one, which may loop and branch. A `traced` one
is run on `Value`s while its caller is compiled, as JAX traces a function: its Python loops unroll, and each operator
emits one LLVM instruction. LLVM maps vectors to AVX-512, AVX2 or NEON, so a kernel is written once.

The decorators only take note, so kernels whose machine code is cached never import Numba.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

BOOL, INT32, INT64, FLOAT32 = ir.IntType(1), ir.IntType(32), ir.IntType(64), ir.FloatType()

# Inside a compiled function these are Numba's own types, so a type checker cannot follow them.
type Vector = Any
type Span = Any
"""A pointer and a length. Indexing does not wrap, and is checked when Numba's bounds checks are on."""

COMPILED: list[Callable[..., Any]] = []
TRACED: list[Callable[..., Any]] = []


def compiled[F: Callable[..., Any]](function: F) -> F:
    COMPILED.append(function)
    return function


def traced[F: Callable[..., Any]](function: F) -> F:
    TRACED.append(function)
    return function


class emitter:
    """Where traced functions put their instructions. Numba compiles one function at a time, under a lock."""

    builder: ir.IRBuilder
    check_bounds: Callable[[ir.Value, ir.Value], None] | None
    """Takes an index and a length."""
    avx512: bool
    """Whether the target has 32 registers of 16 floats, and masked loads that cost no more than plain ones."""


def element_of(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def like(kind: ir.Type, element: ir.Type) -> ir.Type:
    return ir.VectorType(element, kind.count) if isinstance(kind, ir.VectorType) else element


def span_type(element: ir.Type) -> ir.Type:
    return ir.LiteralStructType([element.as_pointer(), INT64])


def cast(value: Any, kind: ir.Type) -> ir.Value:
    """A `Value` or Python number as `kind`. A scalar fills every lane."""
    builder, element = emitter.builder, element_of(kind)
    if not isinstance(value, Value):
        number = float(value) if element == FLOAT32 else int(value)
        return kind([element(number)] * kind.count) if kind != element else kind(number)
    code, source = value.code, element_of(value.type)
    if source != element:
        if not isinstance(source, ir.IntType):
            convert = builder.fptrunc if element == FLOAT32 else builder.fptosi
        elif element == FLOAT32:
            convert = builder.uitofp if source == BOOL else builder.sitofp
        else:
            convert = (
                builder.trunc if source.width > element.width else builder.zext if source == BOOL else builder.sext
            )
        code = convert(code, like(code.type, element))
    if code.type == kind:
        return code
    first = builder.insert_element(kind(ir.Undefined), code, INT32(0))
    return builder.shuffle_vector(first, first, like(kind, INT32)(None))


def unify(*values: Any) -> list[ir.Value]:
    """In the type of the first vector, or else as scalars of float32 or int64."""
    kinds = [v.type if isinstance(v, Value) else FLOAT32 if isinstance(v, float) else INT64 for v in values]
    vectors = [kind for kind in kinds if isinstance(kind, ir.VectorType)]
    scalar = INT64 if all(isinstance(kind, ir.IntType) for kind in kinds) else FLOAT32
    return [cast(value, vectors[0] if vectors else scalar) for value in values]


def intrinsic(name: str, result: ir.Type, *arguments: ir.Value, **options: Any) -> "Value":
    """Calls one of LLVM's or the C library's functions."""
    module = emitter.builder.module
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return Value(
        emitter.builder.call(module.globals.get(name) or ir.Function(module, kind, name), arguments, **options)
    )


def suffix(kind: ir.Type) -> str:
    """How the names of LLVM's intrinsics spell a type."""
    return (f"v{kind.count}" if isinstance(kind, ir.VectorType) else "") + element_of(kind).intrinsic_name


def _arithmetic(for_floats: str, for_integers: str, swapped: bool = False) -> Callable[[Any, Any], "Value"]:
    def operator(left: Any, right: Any) -> "Value":
        codes = unify(right, left) if swapped else unify(left, right)
        name = for_floats if element_of(codes[0].type) == FLOAT32 else for_integers
        return Value(getattr(emitter.builder, name)(*codes))

    return operator


def _comparison(symbol: str) -> Callable[[Any, Any], Any]:
    def operator(left: Any, right: Any) -> "Value":
        builder, codes = emitter.builder, unify(left, right)
        for_floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        return Value((for_floats if element_of(codes[0].type) == FLOAT32 else builder.icmp_signed)(symbol, *codes))

    return operator


class Value:
    """An LLVM value with Python's operators. Floats follow IEEE 754: nothing is reordered or contracted."""

    def __init__(self, code: ir.Value) -> None:
        self.code, self.type = code, code.type

    __add__, __radd__ = _arithmetic("fadd", "add"), _arithmetic("fadd", "add", swapped=True)
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swapped=True)
    __mul__, __rmul__ = _arithmetic("fmul", "mul"), _arithmetic("fmul", "mul", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", swapped=True)
    __and__, __or__, __xor__ = _arithmetic("", "and_"), _arithmetic("", "or_"), _arithmetic("", "xor")
    __lshift__, __rlshift__ = _arithmetic("", "shl"), _arithmetic("", "shl", swapped=True)
    __rshift__ = _arithmetic("", "ashr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("a traced function cannot branch on a value in Python: use `where` or `switch`")

    def address(self, start: Any, count: Any = 1) -> ir.Value:
        """Of `count` elements of a span."""
        builder = emitter.builder
        if emitter.check_bounds:
            for index in (start, start + count - 1):
                emitter.check_bounds(cast(index, INT64), builder.extract_value(self.code, 1))
        return builder.gep(builder.extract_value(self.code, 0), [cast(start, INT64)])

    def __getitem__(self, index: Any) -> "Value":
        """An element of a span, or a lane of a vector. Integers come out as int64."""
        if isinstance(self.type, ir.VectorType):
            element = Value(emitter.builder.extract_element(self.code, cast(index, INT64)))
        else:
            element = Value(emitter.builder.load(self.address(index), align=4))
        return Value(*unify(element))

    def __setitem__(self, index: Any, value: Any) -> None:
        address = self.address(index)
        emitter.builder.store(cast(value, address.type.pointee), address, align=4)


def _merged(arrivals: list[tuple[Any, ir.Block]]) -> Any:
    """Of (a `Value`, a tuple of them or None, the block that it comes from)."""
    first = arrivals[0][0]
    if not isinstance(first, Value):
        return first and tuple(_merged([(each[i], block) for each, block in arrivals]) for i in range(len(first)))
    merged = emitter.builder.phi(first.type)
    for value, block in arrivals:
        merged.add_incoming(value.code, block)
    return Value(merged)


def switch(number: Value, cases: Sequence[Callable[[], Any]]) -> Any:
    """Runs one of several functions, whose results have one type. A bool is case 0 or 1."""
    builder, arrivals = emitter.builder, []
    *blocks, after = (builder.append_basic_block() for _ in range(len(cases) + 1))
    jump = builder.switch(number.code, blocks[0])
    for i, (block, case) in enumerate(zip(blocks, cases, strict=True)):
        if i:
            jump.add_case(i, block)
        builder.position_at_end(block)
        arrivals.append((case(), builder.block))
        builder.branch(after)
    builder.position_at_end(after)
    return _merged(arrivals)


def loop(count: Value, step: Callable[[Value, tuple], tuple | None], state: tuple = ()) -> tuple:
    """A loop that is not unrolled, as `fori_loop`: `state = step(i, state)`. It runs at least once."""
    builder = emitter.builder
    before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    carried = _merged([((Value(INT64(0)), *state), before)])
    following = (*(step(carried[0], carried[1:]) or ()), carried[0] + 1)
    for merged, value in zip((*carried[1:], carried[0]), following, strict=True):
        merged.code.add_incoming(value.code, builder.block)
    builder.cbranch((following[-1] < count).code, body, after)
    builder.position_at_end(after)
    return following[:-1]
