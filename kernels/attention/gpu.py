"""Attention with a squared-distance bias through cuDNN's fused kernel, which stores no N × N matrix.

-γ|x - y|² = 2γ x·y - γ|y|² - γ|x|² is a dot product, so it fits in extra channels of the queries and keys. The softmax
would ignore the last term, but with it the kernel's rounding errors cancel in the gradients of γ and the points. What
remains of them is in proportion to γ|x|², so the kernel works in float16, which has three more bits than bfloat16.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..common import round_up

Fused = Callable[[Array, Array, Array], Array]
"""softmax(QKᵀ) V of three float16 arrays (B, N, H, D)."""

cudnn: Fused = functools.partial(jax.nn.dot_product_attention, scale=1.0, implementation="cudnn")

_EXTRA_CHANNELS = 13
_NORM_FACTOR = 256.0  # Between the two sides of a product, so that a large γ|x|² stays in float16's range.


def _split(values: Array) -> tuple[Array, Array]:
    """Two terms that add up to `values` and each fit float16, whose 11 bits alone would drown short distances."""
    high = lax.reduce_precision(values, exponent_bits=5, mantissa_bits=10)
    return high, lax.stop_gradient(values - high)


def _unit(values: Array) -> Array:
    """(B, 1, 1, 1): each cloud's largest value."""
    return jnp.maximum(jnp.abs(lax.stop_gradient(values)).max((1, 2, 3), keepdims=True).astype(jnp.float32), 1e-30)


def attention(*arrays: Array, fused: Fused = cudnn) -> tuple[Array, Callable[[Array], tuple[Array, ...]]]:
    """The reference's result with `squared`, for its five arguments, and a pytree for `backward`."""

    def forward(query: Array, key: Array, value: Array, points: Array, decay: Array) -> Array:
        size, rate, width = query.shape[-1], decay[:, None, :, None], round_up(query.shape[-1] + _EXTRA_CHANNELS, 16)
        centred = (points - lax.stop_gradient(points.mean(1, keepdims=True)))[:, :, None]
        x_high, x_low = _split(2 * rate * centred)
        y_high, y_low = _split(jnp.broadcast_to(centred, x_high.shape))
        norms = _split(-rate * (centred**2).sum(-1, keepdims=True) / _NORM_FACTOR)
        factors = [jnp.full_like(norms[0], _NORM_FACTOR)] * 2

        def extend(*channels: Array) -> Array:
            zeros = jnp.zeros((*query.shape[:3], width - sum(part.shape[-1] for part in channels)))
            return jnp.concatenate([part.astype(jnp.float16) for part in (*channels, zeros)], -1)

        queries = extend(query.astype(jnp.float32) * size**-0.5, x_high, x_high, x_low, *factors, *norms)
        keys = extend(key, y_high, y_low, y_high, *norms, *factors)
        return fused(queries, keys, extend(value / unit))[..., :size].astype(jnp.float32)

    unit = _unit(arrays[2])
    mixed, pull = jax.vjp(forward, *arrays)
    return (mixed * unit).astype(arrays[2].dtype), jax.tree_util.Partial(_backward, pull, unit)


def _backward(pull: Callable[[Array], tuple[Array, ...]], value_unit: Array, cotangent: Array) -> tuple[Array, ...]:
    """A loss's gradient is far below float16's range, so it is scaled on the way in and back on the way out."""
    unit = _unit(cotangent)
    factor = (unit * value_unit)[:, 0, 0, 0]
    gradients = pull(cotangent.astype(jnp.float32) / unit)
    return tuple((x * factor.reshape(-1, *[1] * (x.ndim - 1))).astype(x.dtype) for x in gradients)
