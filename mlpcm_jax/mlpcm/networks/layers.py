"""The layers that MLPCM adds to a point network: latent integration (Eq. 8) and spatial attention (Eq. 9)."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from mlpcm_jax import ops
from mlpcm_jax.layers import Linear, normalize, silu, sinusoid
from mlpcm_jax.mlpcm.config import SpatialBias


def subsample(points: Array, count: int) -> tuple[Array, np.ndarray]:
    """(B, N, ...) -> at most `count` evenly spaced rows, and their indices."""
    size = points.shape[1]
    index = np.arange(min(count, size)) * size // min(count, size)
    return points[:, :: size // len(index)] if size % len(index) == 0 else points[:, index], index.astype(np.int32)


class Dropout(nn.Module):
    """Active exactly when the caller supplies a "dropout" key."""

    rate: float

    @nn.compact
    def __call__(self, features: Array) -> Array:
        return nn.Dropout(self.rate, deterministic=not self.has_rng("dropout"))(features)


class LatentIntegration(nn.Module):
    """Multi-scale latent integration (Eq. 8), as a residual block. With no latents it is a plain MLP block."""

    stage: int = 0

    @nn.compact
    def __call__(
        self, features: Array, shape: Array | None = None, local: Array | None = None, time: Array | None = None
    ) -> Array:
        """(B, N, C) -> the same. `shape` and `time` are (B, 1, ·), and `local` is (B, N, ·)."""
        width = features.shape[-1]
        hidden = normalize(features)
        if shape is not None:
            scale, shift = (Linear(width, zero=True, name=name)(shape, local) for name in ("scale", "shift"))
            hidden = (1 + scale) * hidden + shift
        hidden = Linear(width)(nn.relu(hidden), time, sinusoid(jnp.full((1, 1), self.stage, jnp.float32), 8))
        return features + Linear(width, zero=True)(silu(hidden))


class SpatialAttention(nn.Module):
    """3D spatial attention (Eq. 9), as a residual block.

    The paper adds the distance, which would favour far points against its own aim. Here it is subtracted,
    with a learned positive scale for each head.
    """

    head_size: int
    bias: SpatialBias
    implementation: ops.Implementation

    @nn.compact
    def __call__(self, features: Array, points: Array) -> Array:
        """(B, N, C), (B, N, 3) -> (B, N, C)."""
        batch, count, width = features.shape
        heads = max(1, width // self.head_size)
        projected = Linear(3 * heads * self.head_size)(normalize(features))
        query, key, value = jnp.unstack(projected.reshape(batch, count, 3, heads, self.head_size), axis=2)
        decay = jnp.zeros(heads, jnp.float32)
        if self.bias != "none":  # Heads start with different reaches.
            decay = jnp.exp(self.param("log_decay", lambda _: jnp.linspace(1.5, -1.5, heads, dtype=jnp.float32)))
        mixed = ops.spatial_attention(
            normalize(query),
            normalize(key),
            value,
            points,
            decay,
            squared=self.bias != "distance",
            implementation="xla" if self.implementation == "xla" else "auto",
        )
        return features + Linear(width, zero=True)(mixed.reshape(batch, count, -1))
