"""Softmax attention with a distance bias in plain JAX, a bounded number of queries at a time."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..common import exactly, squared_distance

_QUERIES_AT_ONCE = 256


def attention(query: Array, key: Array, value: Array, points: Array, decay: Array, squared: bool) -> Array:
    """softmax(QKᵀ/√D - decay · distance) V.

    `query`, `key`, `value` and the result are (B, N, H, D), `points` is (B, N, 3) and `decay` is (B, H).
    """
    key, value = key.swapaxes(1, 2), value.swapaxes(1, 2)

    def attend(rows: Array, where: Array) -> Array:
        distance = squared_distance(
            [where[:, None, :, None, axis] for axis in range(3)], [points[:, None, None, :, axis] for axis in range(3)]
        )
        if not squared:
            distance = jnp.sqrt(distance + 1e-12)  # The root has no gradient at a point's distance to itself.
        logits = jnp.einsum("bqhd,bhkd->bhqk", rows, key, precision=exactly(key), preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(logits * query.shape[-1] ** -0.5 - decay[..., None, None] * distance)
        return jnp.einsum("bhqk,bhkd->bqhd", weights.astype(value.dtype), value, precision=exactly(value))

    if query.shape[1] <= _QUERIES_AT_ONCE:
        return attend(query, points)
    # Recomputing the weights in the backward pass keeps the N × N matrix out of memory there too.
    one_query = jax.checkpoint(lambda row: attend(row[0][:, None], row[1][:, None])[:, 0])
    return lax.map(one_query, (query.swapaxes(0, 1), points.swapaxes(0, 1)), batch_size=_QUERIES_AT_ONCE).swapaxes(0, 1)
