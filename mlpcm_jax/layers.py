"""Layers that every network uses. Each computes in the type of its first input; parameters stay float32."""

from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mlpcm_jax.kernels.common import exactly
from mlpcm_jax.runtime import cards

Precision = Literal["auto", "float32", "bfloat16"]


def compute_type(precision: Precision) -> np.dtype:
    if precision == "auto":
        return jnp.dtype("bfloat16" if cards.has_bfloat16() else "float32")
    return jnp.dtype(precision)


def product(a: Array, b: Array) -> Array:
    """`a @ b`, with all the bits of their type on every device."""
    if a.size == a.shape[-1] and b.ndim == 2 and a.dtype == np.float32 and cards.platform() == "cpu":
        return (a[..., None] * b).sum(-2)  # XLA's product of one row is several times slower on some CPUs.
    return jnp.matmul(a, b, precision=exactly(a))


def _standardized(features: Array) -> tuple[Array, Array]:
    """And the factor that gave them a variance of 1."""
    centred = features - features.mean(-1, keepdims=True)
    factor = jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5)
    return centred * factor, factor


@jax.custom_jvp
def _standardize(features: Array) -> Array:
    return _standardized(features)[0]


@_standardize.defjvp
def _standardize_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """A change is scaled, and loses its parts along the mean and the result. Autodiff takes three times the passes."""
    (result, factor), (change,) = _standardized(*primals), tangents
    along_result, along_mean = (terms.sum(-1, keepdims=True) / -change.shape[-1] for terms in (result * change, change))
    return result, factor * (change + result * along_result + along_mean)


def normalize(features: Array) -> Array:
    """Layer normalisation without parameters. It never mixes points, so it does not depend on their number."""
    return _standardize(features.astype(jnp.float32)).astype(features.dtype)


@jax.custom_jvp
def silu(features: Array) -> Array:
    return features * jax.lax.logistic(features)


@silu.defjvp
def _silu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The slope is s + y - y s, for the sigmoid s and the result y."""
    sigmoid = jax.lax.logistic(*primals)
    result = primals[0] * sigmoid
    return result, (sigmoid + result - result * sigmoid) * tangents[0]


def sinusoid(position: Array, size: int) -> Array:
    """(...,) -> (..., size): Pos(·) of Eq. 8."""
    angles = position[..., None] * np.geomspace(1, 1e-4, size // 2, dtype=np.float32)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)


def fourier(points: Array, frequencies: int) -> Array:
    """(..., 3) -> (..., 3 + 6 · frequencies): the coordinates, and their sines and cosines in octaves."""
    angles = (points[..., None] * 2.0 ** np.arange(frequencies, dtype=np.float32)).reshape(*points.shape[:-1], -1)
    return jnp.concatenate([points, jnp.sin(angles), jnp.cos(angles)], -1)


class Linear(nn.Module):
    """A dense layer on the concatenation of inputs that broadcast against each other; None is left out.

    The concatenation is not built for points, so a (B, 1, C) input is multiplied once a shape and not once a point.
    """

    features: int
    zero: bool = False

    @nn.compact
    def __call__(self, first: Array, *others: Array | None) -> Array:
        parts = [first, *(part for part in others if part is not None)]
        edges = np.cumsum([0, *(part.shape[-1] for part in parts)])
        init = nn.initializers.zeros if self.zero else nn.initializers.variance_scaling(1, "fan_in", "uniform")
        kernel = self.param("kernel", init, (int(edges[-1]), self.features), jnp.float32).astype(first.dtype)
        total = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)  # Casting it is a launch.
        if all(part.size == len(part) * part.shape[-1] for part in parts):  # No points: one product beats several.
            rows = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
            spread = [jnp.broadcast_to(part.astype(first.dtype), (*rows, part.shape[-1])) for part in parts]
            return (product(jnp.concatenate(spread, -1), kernel) + total).astype(first.dtype)
        terms = [product(part.astype(first.dtype), kernel[edges[i] : edges[i + 1]]) for i, part in enumerate(parts)]
        return sum(sorted(terms, key=jnp.size), total).astype(first.dtype)
