"""Chooses between a CPU kernel and plain JAX when a program is lowered.

Only then is it known whether the program is for this process's CPU. One for another platform, or for `jax.export`,
takes plain JAX, and so does any program on a machine where the kernels cannot be loaded.
"""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.extend import core
from jax.interpreters import mlir

from mlpcm_jax.kernels.common import KernelUnavailable
from mlpcm_jax.ops import dispatch
from mlpcm_jax.ops.batching import merging_vmap
from mlpcm_jax.ops.dispatch import Implementation

_choice = core.Primitive("cpu_kernel")
_choice.multiple_results = True
_choice.def_abstract_eval(lambda *_, kernel, otherwise: kernel.out_avals)


@_choice.def_impl
def _outside_jit(*arrays: Array, **options: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_choice.bind, **options))(*arrays)


def module(name: str) -> Any:
    """`kernels/<name>.py`, imported on use, as it needs LLVM."""
    return importlib.import_module(f"mlpcm_jax.kernels.{name}")


def is_installed() -> bool:
    try:
        return bool(importlib.util.find_spec("numba") and module("native.loader"))
    except (ImportError, OSError):
        return False


def _loads(*targets: str) -> bool:
    """Whether these custom calls can be registered. The first failure is reported."""
    try:
        for target in targets:
            module("native.loader").load(target)
    except KernelUnavailable as error:
        dispatch.warn_once("cpu", f"the CPU kernels cannot be loaded, so operations take the slower XLA path ({error})")
        return False
    return True


def runs(*modules: str) -> bool:
    """Whether the default device is a CPU on which the kernels of these `module`s are loaded, ready to be called."""
    return not dispatch.accelerator() and is_installed() and _loads(*(module(name).TARGET for name in modules))


def _lower(context: Any, *operands: Any, kernel: Any, otherwise: Callable[..., Any] | None) -> Any:
    targets = [equation.params["target_name"] for equation in kernel.eqns if "target_name" in equation.params]
    program = context.module_context
    native = tuple(context.platforms or program.platforms) == ("cpu",) and not program.lowering_parameters.for_export
    if otherwise is None:
        if not native:
            raise ValueError('implementation="cpu" runs only on a CPU, and cannot be exported')
        for target in targets:
            module("native.loader").load(target)
    elif not (native and _loads(*targets)):
        return mlir.lower_fun(lambda *arrays: jax.tree.leaves(otherwise(*arrays)))(context, *operands)
    run = functools.partial(dispatch.vary_like_arguments, core.jaxpr_as_fun(kernel))
    return mlir.lower_fun(run)(context, *operands)


mlir.register_lowering(_choice, _lower)


def kernel_or(
    implementation: Implementation, name: str, otherwise: Callable[..., Any], *arrays: Array, **static: Any
) -> Any:
    """The function `name` of `kernels/`, such as "knn.cpu.knn", if `implementation` allows it, or else `otherwise`.

    Both take `arrays`, which share a leading batch axis and carry no gradient, and `static`.
    """
    plain = functools.partial(otherwise, **static)
    wanted = implementation == "cpu" or (implementation == "auto" and is_installed())
    if not wanted or any(array.size == 0 for array in arrays):
        return plain(*arrays)
    path, _, function = name.rpartition(".")
    kernel = functools.partial(getattr(module(path), function), **static)

    def bind(*arrays: Array) -> Any:
        traced, shapes = jax.make_jaxpr(kernel, return_shape=True)(*arrays)
        results = _choice.bind(*arrays, kernel=traced, otherwise=plain if implementation == "auto" else None)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    choose = merging_vmap(functools.partial(dispatch.vary_like_arguments, bind))
    if implementation == "auto" and dispatch.accelerator():
        return lax.platform_dependent(*arrays, cpu=choose, default=plain)
    return choose(*arrays)
