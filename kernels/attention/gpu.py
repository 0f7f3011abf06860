"""Attention with a squared-distance bias through cuDNN's fused kernel, which stores no N × N matrix.

-γ|x - y|² = 2γ x·y - γ|y|² - γ|x|², and the softmax ignores the last term. The other two are a dot product,
so they fit in extra channels of the queries and keys.
"""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..common import pad_axis


def _split(values: Array, count: int) -> list[Array]:
    """Terms that add up to `values` and each fit bfloat16, whose 8 bits alone would drown short distances."""
    terms = []
    for _ in range(count):
        terms.append(lax.reduce_precision(values, exponent_bits=8, mantissa_bits=7))
        values = values - terms[-1]
    return terms


def attention(
    query: Array, key: Array, value: Array, points: Array, decay: Array, library: Literal["cudnn", "xla"] = "cudnn"
) -> Array:
    """As the reference with `squared`. `library="xla"` checks the algebra where there is no cuDNN."""
    size = query.shape[-1]
    centred = (points - points.mean(1, keepdims=True))[:, :, None]
    rate = decay[:, None, :, None] * size**0.5  # The kernel divides the whole product by √D.
    x_high, x_low = _split(2 * rate * centred, 2)
    y_high, y_low = _split(jnp.broadcast_to(centred, x_high.shape), 2)
    norms = _split(-rate * (centred**2).sum(-1, keepdims=True), 3)

    def extend(base: Array, *channels: Array) -> Array:
        return pad_axis(jnp.concatenate([base, *(part.astype(base.dtype) for part in channels)], -1), 3, 16)

    query = extend(query, x_high, x_high, x_low, jnp.ones_like(x_high))
    key = extend(key, y_high, y_low, y_high, *norms)
    value = pad_axis(value, 3, query.shape[-1])
    return jax.nn.dot_product_attention(query, key, value, scale=size**-0.5, implementation=library)[..., :size]
