"""Lets a library's kernel, which has one reverse-mode derivative and no other, stand in for a plain JAX function."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Plain = Callable[..., Array]
Quick = Callable[..., tuple[Array, Any]]
"""As `jax.vjp` of the plain function."""

_tangent = Primitive("tangent")
"""(arguments, their tangents, the leaves of the kernel's pullback) -> the tangent of the result."""


def _like(quick: Any, plain: Callable[..., Any], *arrays: Array) -> Any:
    """The value `quick`, which must have no tangent, with the derivatives of `plain(*arrays)`."""
    attached = jax.custom_jvp(lambda quick, *arrays: quick)
    attached.defjvp(lambda primals, tangents: (attached(*primals), jax.jvp(plain, primals[1:], tangents[1:])[1]))
    return attached(quick, *arrays)


def _plain_tangent(*operands: Array, plain: Plain, count: int, **_: Any) -> Array:
    return jax.jvp(plain, operands[:count], operands[count : 2 * count])[1]


def _transpose(cotangent: Array, *operands: Any, plain: Plain, count: int, structure: Any, **_: Any) -> list[Any]:
    def plain_pull(cotangent: Array, *arrays: Array) -> tuple[Array, ...]:
        return jax.vjp(plain, *arrays)[1](cotangent)

    cotangent, leaves = ad.instantiate_zeros(cotangent), operands[2 * count :]
    quick = jax.tree.unflatten(structure, lax.stop_gradient(leaves))(lax.stop_gradient(cotangent))
    gradients = zip(_like(quick, plain_pull, cotangent, *operands[:count]), operands[count:], strict=False)
    return [None] * count + [x if ad.is_undefined_primal(own) else None for x, own in gradients] + [None] * len(leaves)


def _jvp(operands: tuple[Array, ...], tangents: tuple[Any, ...], **options: Any) -> tuple[Array, Array]:
    used = 2 * options["count"]
    changes = [ad.instantiate_zeros(tangent) for tangent in tangents[:used]]
    return jax.jvp(lambda *arrays: _plain_tangent(*arrays, **options), list(operands[:used]), changes)


def _batch(operands: tuple[Array, ...], axes: tuple[int | None, ...], **options: Any) -> tuple[Array, int]:
    return jax.vmap(lambda *arrays: _plain_tangent(*arrays, **options), tuple(axes))(*operands), 0


_tangent.def_impl(_plain_tangent)
_tangent.def_abstract_eval(lambda *operands, result, **_: result)
mlir.register_lowering(_tangent, mlir.lower_fun(_plain_tangent, multiple_results=False))
ad.primitive_transposes[_tangent] = _transpose
ad.primitive_jvps[_tangent] = _jvp
batching.fancy_primitive_batchers[_tangent] = lambda _, operands, axes, **options: _batch(operands, axes, **options)


def call(quick: Quick, plain: Plain, *arrays: Array) -> Array:
    """`plain(*arrays)`. `quick` gives the value and the gradient, and `plain` forward mode and higher derivatives."""
    function = jax.custom_jvp(lambda *arrays: quick(*arrays)[0])

    @function.defjvp
    def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
        result, pull = quick(*lax.stop_gradient(primals))
        leaves, structure = jax.tree.flatten(pull)
        options = {"plain": plain, "count": len(primals), "structure": structure, "result": jax.typeof(result)}
        return _like(result, plain, *primals), _tangent.bind(*primals, *tangents, *leaves, **options)

    return function(*arrays)
