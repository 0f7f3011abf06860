"""Attention that favours near points (Eq. 9)."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mlpcm_jax.kernels.attention import gpu, reference
from mlpcm_jax.ops import dispatch, shapes
from mlpcm_jax.ops.batching import over_batch

_squared_reference = functools.partial(reference.attention, squared=True)


@functools.cache
def _cudnn_matches_reference(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    def trial() -> None:
        random = np.random.default_rng(0)
        query, key, value, cotangent = (jnp.asarray(random.normal(size=(2, *shape)), dtype) for _ in range(4))
        points, decay = jnp.asarray(random.normal(size=(2, shape[0], 3)), jnp.float32), jnp.ones((2, shape[1]))

        def both_passes(attention: Callable[..., Array]) -> tuple[Array, ...]:
            result, backward = jax.vjp(attention, query, key, value, points, decay)
            return result, *backward(cotangent)[:3]

        found, wanted = (jax.jit(both_passes, static_argnums=0)(f) for f in (gpu.attention, _squared_reference))
        for a, b in zip(found, wanted, strict=True):
            if not jnp.linalg.norm((a - b).astype(jnp.float32)) <= 0.05 * jnp.linalg.norm(b.astype(jnp.float32)):
                raise ArithmeticError("its result differs from the reference")

    return dispatch.passes("spatial_attention", trial)


@functools.partial(jax.jit, static_argnames=("squared", "implementation"))
def spatial_attention(
    query: Array,
    key: Array,
    value: Array,
    points: Array,
    decay: Array,
    *,
    squared: bool = True,
    implementation: Literal["auto", "xla"] = "auto",
) -> Array:
    """softmax(QKᵀ/√D - decay · distance) V, never holding an N × N matrix above 256 points.

    `query`, `key`, `value` and the result are (..., N, H, D), `points` is (..., N, 3) and `decay` is (..., H).
    On a GPU, "auto" uses cuDNN for bfloat16 inputs and the squared distance.
    """
    if implementation not in ("auto", "xla"):
        raise ValueError(f'spatial_attention has the implementations "auto" and "xla", not {implementation!r}')
    (points,) = shapes.clouds(points=points)
    if (
        not query.shape[-3:]
        == key.shape[-3:]
        == value.shape[-3:]
        == (points.shape[-2], *decay.shape[-1:], key.shape[-1])
    ):
        found = ", ".join(str(array.shape) for array in (query, key, value, points, decay))
        raise ValueError(f"expected (..., N, H, D) three times, (..., N, 3) and (..., H), not {found}")
    attend = functools.partial(reference.attention, squared=squared)
    fusable = implementation == "auto" and squared and query.dtype == jnp.bfloat16 and dispatch.accelerator() == "gpu"
    if fusable and _cudnn_matches_reference(query.shape[-3:], query.dtype):
        attend = functools.partial(lax.platform_dependent, cuda=gpu.attention, default=attend)
    return over_batch(attend, query=(query, 3), key=(key, 3), value=(value, 3), points=(points, 2), decay=(decay, 1))
