"""Chooses between a CPU kernel and plain JAX when a program is lowered.

Only then is it known whether the program is for this process's CPU. One for another platform, or for `jax.export`,
takes plain JAX, and so does any program on a machine where the kernels cannot be loaded.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import mlir

from mlpcm_jax.ops import cpu

choice = core.Primitive("cpu_kernel")
choice.multiple_results = True
choice.def_abstract_eval(lambda *_, kernel, otherwise: kernel.out_avals)


@choice.def_impl
def _outside_jit(*arrays: Array, **options: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(choice.bind, **options))(*arrays)


def _lower(context: Any, *operands: Any, kernel: Any, otherwise: Callable[..., Any] | None) -> Any:
    targets = [equation.params["target_name"] for equation in kernel.eqns if "target_name" in equation.params]
    program = context.module_context
    native = tuple(context.platforms or program.platforms) == ("cpu",) and not program.lowering_parameters.for_export
    if otherwise is None:
        if not native:
            raise ValueError('implementation="cpu" runs only on a CPU, and cannot be exported')
        for target in targets:
            cpu.module("native.loader").load(target)
    elif not (native and cpu.loads(*targets)):
        return mlir.lower_fun(lambda *arrays: jax.tree.leaves(otherwise(*arrays)))(context, *operands)
    return mlir.lower_fun(core.jaxpr_as_fun(kernel))(context, *operands)


mlir.register_lowering(choice, _lower)
