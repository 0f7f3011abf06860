"""Turns a kernel into an object file, through Numba. The file needs nothing but the C library."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import templates
from numba.extending import lower_builtin, models, register_jitable, register_model

from mlpcm_jax.kernels.native import values
from mlpcm_jax.kernels.native.values import BOOL, FLOAT32, INT32, INT64, Value, emitter

_SCALARS = {types.boolean: BOOL, types.int32: INT32, types.int64: INT64, types.float32: FLOAT32}
_OPERATORS = "add sub mul truediv and_ or_ xor lshift rshift lt le gt ge eq ne getitem setitem"
# With no reference counts and no Python wrappers, the machine code does not refer to Numba's runtime.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True, "no_rewrites": True}


class _Native(types.Type):
    """A vector or a span."""

    def __init__(self, kind: ir.Type) -> None:
        self.kind = kind
        super().__init__(str(kind))


@register_model(_Native)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, native: _Native) -> None:
        super().__init__(manager, native, native.kind)


def _placeholder(kind: types.Type) -> Any:
    if isinstance(kind, types.BaseTuple):
        return tuple(map(_placeholder, kind))
    code = kind.kind if isinstance(kind, _Native) else (_SCALARS | {types.float64: ir.DoubleType()})[kind]
    return Value(code(ir.Undefined))


def _type_of(result: Any) -> types.Type:
    if isinstance(result, Value):
        return next((kind for kind, code in _SCALARS.items() if code == result.type), None) or _Native(result.type)
    return types.none if result is None else types.Tuple([_type_of(item) for item in result])


def _register_traced(function: Callable[..., Any], patterns: Sequence[tuple[Any, ...]]) -> None:
    @functools.cache
    def signature(kinds: tuple[types.Type, ...]) -> Any:
        """The result's type is found by tracing into a function that is thrown away."""
        scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "scratch")
        emitter.builder, emitter.check_bounds = ir.IRBuilder(scratch.append_basic_block()), None
        return _type_of(function(*map(_placeholder, kinds)))(*kinds)

    class Template(templates.AbstractTemplate):
        key = function

        def generic(self, kinds: tuple[types.Type, ...], _: Any) -> Any:
            applies = function in values.TRACED or any(isinstance(kind, _Native) for kind in kinds[:2])
            return signature(tuple(map(types.unliteral, kinds))) if applies else None

    def lower(context: Any, builder: ir.IRBuilder, typed: Any, arguments: Sequence[ir.Value]) -> ir.Value:
        def unpacked(kind: types.Type, code: ir.Value) -> Any:
            if isinstance(kind, types.BaseTuple):
                return tuple(map(unpacked, kind, cgutils.unpack_tuple(builder, code, len(kind))))
            return Value(code)

        def packed(kind: types.Type, result: Any) -> ir.Value:
            if isinstance(kind, types.BaseTuple):
                return context.make_tuple(builder, kind, list(map(packed, kind, result)))
            return context.get_dummy_value() if result is None else result.code

        emitter.builder = builder
        emitter.check_bounds = functools.partial(cgutils.do_boundscheck, context, builder)
        if not context.enable_boundscheck:
            emitter.check_bounds = None
        return packed(typed.return_type, function(*map(unpacked, typed.args, arguments)))

    templates.infer_global(function, types.Function(Template))
    for pattern in patterns:
        lower_builtin(function, *pattern)(lower)


@functools.cache
def _register(function: Callable[..., Any]) -> None:
    if function in values.COMPILED:
        register_jitable(**_OPTIONS)(function)
    elif function in values.TRACED:
        _register_traced(function, [(types.VarArg(types.Any),)])
    elif function is operator.setitem:
        _register_traced(function, [(_Native, types.Integer, types.Any)])
    else:
        _register_traced(function, [(_Native, _Native), (_Native, types.Number), (types.Number, _Native)])


def object_file(entries: dict[str, Callable[..., Any]], glue: str, machine: llvm.TargetMachine, avx512: bool) -> bytes:
    """Compiles functions of int64 arguments, and links them under their names into the LLVM module `glue`.

    They keep Numba's calling convention, `i32 status (result*, exception**, arguments...)`.
    """
    emitter.avx512 = avx512
    for function in (*(getattr(operator, name) for name in _OPERATORS.split()), *values.TRACED, *values.COMPILED):
        _register(function)
    module = llvm.parse_assembly(glue)
    exported = {function.name for function in module.functions if not function.is_declaration}
    for name, entry in entries.items():
        signature = types.int64(*[types.int64] * entry.__code__.co_argcount)
        (result,) = numba.njit(signature, no_cpython_wrapper=True, **_OPTIONS)(entry).overloads.values()
        part = llvm.parse_assembly(result.library.get_llvm_str())
        function = part.get_function(result.fndesc.mangled_name)
        if str(function.global_value_type) != str(module.get_function(name).global_value_type):
            raise TypeError(f"Numba {numba.__version__} has another calling convention")
        function.name = name
        part.triple, part.data_layout = machine.triple, str(machine.target_data)
        module.link_in(part)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name not in exported:
            symbol.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine.emit_object(module)
