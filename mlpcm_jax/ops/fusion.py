"""Runs the pointwise layers of any network in fused CPU kernels. `kernels/fusion` has the method.

Call these inside `jit`, and take gradients inside them: what they return cannot be differentiated, mapped or exported.
Results equal plain JAX's to rounding. Under "xla" they are plain JAX, and on an accelerator only repeated work
is hoisted.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from mlpcm_jax.ops import cpu
from mlpcm_jax.ops.dispatch import Implementation, accelerator


def applies(implementation: Implementation) -> bool:
    """A kernel would gather a batch that lies on several devices, so those keep XLA."""
    return implementation in ("auto", "cpu") and jax.device_count() == 1 and cpu.runs("fusion.cpu")


def call[Result](implementation: Implementation, function: Callable[..., Result], *arguments: Any) -> Result:
    """`function(*arguments)`, for pytrees of arrays."""
    if applies(implementation):
        return cpu.module("fusion.execute").call(function, *arguments)
    return function(*arguments)


def fold(implementation: Implementation, step: Callable[[Array, Any], Array], state: Array, steps: Any) -> Array:
    """`state = step(state, row)` for each row of the arrays `steps`."""
    if applies(implementation):
        return cpu.module("fusion.execute").fold(step, state, steps)
    if implementation != "xla" and accelerator():
        return cpu.module("fusion.hoisting").fold(step, state, steps)
    return lax.scan(lambda state, row: (step(state, row), None), state, steps)[0]
