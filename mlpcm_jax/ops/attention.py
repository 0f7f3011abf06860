"""Attention that favours near points (Eq. 9)."""

import functools
import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mlpcm_jax.kernels.attention import gpu, reference
from mlpcm_jax.ops import dispatch, quick_reverse, shapes
from mlpcm_jax.ops.batching import over_batch
from mlpcm_jax.runtime import cards

_squared_reference = functools.partial(reference.attention, squared=True)


def _through(fused: gpu.Fused, *arrays: Array) -> Array:
    return quick_reverse.call(functools.partial(gpu.attention, fused=fused), _squared_reference, *arrays)


def _stand_in(query: Array, key: Array, value: Array) -> Array:
    """For compiling without a card, which cuDNN cannot: about as many launches and as much memory."""
    return lax.optimization_barrier(jnp.tanh(math.prod(lax.optimization_barrier((query, key, value)))))


@functools.cache
def _matches_reference(fused: gpu.Fused, shape: tuple[int, ...]) -> bool:
    def trial() -> None:
        random = np.random.default_rng(0)
        query, key, value, cotangent = (jnp.asarray(random.normal(size=(2, *shape)), jnp.bfloat16) for _ in range(4))
        points, decay = jnp.asarray(random.normal(size=(2, shape[0], 3)), jnp.float32), jnp.ones((2, shape[1]))

        def both_passes(attention: Callable[..., Array]) -> tuple[Array, ...]:
            result, backward = jax.vjp(attention, query, key, value, points, decay)
            return result, *backward(cotangent)

        both = (functools.partial(_through, fused), _squared_reference)
        found, wanted = (jax.jit(both_passes, static_argnums=0)(attention) for attention in both)
        for a, b in zip(found, wanted, strict=True):
            if not jnp.linalg.norm((a - b).astype(jnp.float32)) <= 0.05 * jnp.linalg.norm(b.astype(jnp.float32)):
                raise ArithmeticError("its result or a gradient differs from the reference")

    return dispatch.passes("spatial_attention", trial)


def fused_kernel(shape: tuple[int, ...], *dtypes: np.dtype) -> gpu.Fused | None:
    """What "auto" takes for queries (N, H, D) and the types of queries, keys and values, if not plain JAX."""
    if dispatch.accelerator() != "gpu" or any(dtype != jnp.bfloat16 for dtype in dtypes):
        return None
    return _stand_in if cards.rehearsed() else gpu.cudnn if _matches_reference(gpu.cudnn, shape) else None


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
    On a GPU, "auto" uses cuDNN for values and gradients, given bfloat16 inputs and the squared distance.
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
    types = query.dtype, key.dtype, value.dtype
    if implementation == "auto" and squared and (fused := fused_kernel(query.shape[-3:], *types)):
        attend = functools.partial(lax.platform_dependent, cuda=functools.partial(_through, fused), default=attend)
    return over_batch(attend, query=(query, 3), key=(key, 3), value=(value, 3), points=(points, 2), decay=(decay, 1))
