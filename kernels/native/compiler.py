"""Turns a kernel into an object file, through Numba. The file needs nothing but the C library."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing import templates
from numba.extending import lower_builtin, models, register_model

from ..native import values
from ..native.values import BOOL, FLOAT32, INT32, INT64, Value, emitter

_SCALARS = {types.boolean: BOOL, types.int32: INT32, types.int64: INT64, types.float32: FLOAT32}
_OPERATOR_NAMES = "add sub mul truediv and_ or_ xor lshift rshift lt le gt ge eq ne getitem setitem"
_OPERATORS = [getattr(operator, name) for name in _OPERATOR_NAMES.split()]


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


class _Unoptimized(codegen.JITCodeLibrary):
    """Only collects LLVM's code. Numba would optimise and assemble each function again in each of its callers."""

    def _optimize_functions(self, module: llvm.ModuleRef) -> None:
        module.data_layout = self.codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@functools.cache
def _compile(function: Callable[..., Any], kinds: tuple[types.Type, ...], result: types.Type | None = None) -> Any:
    """With no reference counts and no Python wrappers, the code does not refer to Numba's runtime."""
    flags, target = compiler.Flags(), cpu_target.target_context
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
    flags.error_model, flags.nrt = "numpy", False
    library = _Unoptimized(target.codegen(), function.__name__)
    return compiler.compile_extra(cpu_target.typing_context, target, function, kinds, result, flags, {}, library)


def _call_compiled(function: Callable[..., Any], context: Any, builder: ir.IRBuilder, typed: Any, codes: Any) -> Any:
    callee = _compile(function, tuple(typed.args))
    context.add_linking_libs([callee.library])
    return context.call_internal(builder, callee.fndesc, typed, codes)


@functools.cache
def _traced_signature(function: Callable[..., Any], kinds: tuple[types.Type, ...]) -> Any:
    """The result's type is found by tracing into a function that is thrown away."""
    scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "scratch")
    emitter.builder, emitter.check_bounds = ir.IRBuilder(scratch.append_basic_block()), None
    return _type_of(function(*map(_placeholder, kinds)))(*kinds)


def _call_traced(function: Callable[..., Any], context: Any, builder: ir.IRBuilder, typed: Any, codes: Any) -> Any:
    def unpacked(kind: types.Type, code: ir.Value) -> Any:
        if isinstance(kind, types.BaseTuple):
            return tuple(map(unpacked, kind, cgutils.unpack_tuple(builder, code, len(kind))))
        return Value(code)

    def packed(kind: types.Type, result: Any) -> ir.Value:
        if isinstance(kind, types.BaseTuple):
            return context.make_tuple(builder, kind, list(map(packed, kind, result)))
        return context.get_dummy_value() if result is None else result.code

    check = functools.partial(cgutils.do_boundscheck, context, builder)
    emitter.builder, emitter.check_bounds = builder, check if context.enable_boundscheck else None
    return packed(typed.return_type, function(*map(unpacked, typed.args, codes)))


@functools.cache
def _register(function: Callable[..., Any]) -> None:
    """Teaches Numba a compiled or traced function, or one of Python's operators on vectors and spans."""
    is_compiled, is_operator = function in values.COMPILED, function in _OPERATORS

    class Template(templates.AbstractTemplate):
        key = function

        def generic(self, given: tuple[types.Type, ...], _: Any) -> Any:
            kinds = tuple(map(types.unliteral, given))  # Or each constant would have a function of its own.
            if is_operator and not any(isinstance(kind, _Native) for kind in kinds[:2]):
                return None
            return _compile(function, kinds).signature if is_compiled else _traced_signature(function, kinds)

    templates.infer_global(function, types.Function(Template))
    patterns: list[tuple[Any, ...]] = [(types.VarArg(types.Any),)]
    if is_operator:
        patterns = [
            (_Native, _Native),
            (_Native, types.Number),
            (types.Number, _Native),
            (_Native, types.Integer, types.Any),
        ]
    for pattern in patterns:
        lower_builtin(function, *pattern)(functools.partial(_call_compiled if is_compiled else _call_traced, function))


@global_compiler_lock
def object_file(entries: dict[str, Callable[..., Any]], glue: str, machine: llvm.TargetMachine, avx512: bool) -> bytes:
    """Compiles functions of int64 arguments, and links them under their names into the LLVM module `glue`.

    They keep Numba's calling convention, `i32 status (result*, exception**, arguments...)`.
    """
    emitter.avx512 = avx512
    for function in (*_OPERATORS, *values.TRACED, *values.COMPILED):
        _register(function)
    module = llvm.parse_assembly(glue)
    exported = {function.name for function in module.functions if not function.is_declaration}
    for name, entry in entries.items():
        result = _compile(entry, (types.int64,) * entry.__code__.co_argcount, types.int64)
        result.library.finalize()
        part = llvm.parse_assembly(result.library.get_llvm_str())
        function = part.get_function(result.fndesc.mangled_name)
        if str(function.global_value_type) != str(module.get_function(name).global_value_type):
            raise TypeError(f"Numba {numba.__version__} has another calling convention")
        function.name = name
        module.triple = part.triple = machine.triple
        module.data_layout = part.data_layout = str(machine.target_data)
        module.link_in(part)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name not in exported:
            symbol.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.loop_interleaving = options.loop_unrolling = False  # Kernels do their own.
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)
