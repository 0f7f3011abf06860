"""Graph layers over a cloud, and a decoder that gives the signed distance at any place near it.

Every length is in the units of the point that it is measured from, so scale and density do not matter.
"""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from mlpcm_jax import ops
from mlpcm_jax.layers import Linear, normalize, silu
from mlpcm_jax.surface.config import SurfaceConfig

TRUNCATION = 0.3  # In units. Beyond it only the sign is learned.
_FARTHEST = 5.0  # Longer edges are shortened to this, so that strays and padding cannot swamp the rest.


def _along(offsets: Array, vectors: Array) -> Array:
    """(..., 3), (..., 3 C) -> (..., C): dot products, which give the height over a plane at any angle."""
    x, y, z = jnp.split(vectors, 3, -1)
    return offsets[..., :1] * x + offsets[..., 1:2] * y + offsets[..., 2:] * z


class Encoding(NamedTuple):
    places: Array
    """(B, N, 4): each point and its unit."""
    planes: Array
    """(B, N, 4 C): the slopes and heights of C planes at each."""


class Encoder(nn.Module):
    config: SurfaceConfig

    @nn.compact
    def __call__(self, rows: Array) -> Encoding:
        """(B, N, `cues.CHANNELS`), in random order."""
        config, points, unit = self.config, rows[..., :3], rows[..., None, 3:4]
        features = Linear(config.width)(rows[..., 4:])
        for stride in config.strides:
            sources = points[:, ::stride]
            k = min(config.neighbours + (stride == 1), sources.shape[1])
            index = ops.knn(points, sources, k, implementation=config.implementation)[1][..., stride == 1 :]
            offsets = (ops.gather(sources, index) - points[:, :, None]) * (2 / stride**0.5 / unit)
            length = jnp.sqrt((offsets**2).sum(-1, keepdims=True) + 0.01)
            offsets, length = offsets * jnp.minimum(1, _FARTHEST / length), jnp.minimum(length, _FARTHEST)
            own = normalize(features)
            messages = Linear(config.edge_width)(jnp.concatenate([offsets, length], -1), own[:, :, None])
            messages += ops.gather(Linear(config.edge_width)(own[:, ::stride]), index)
            messages = nn.relu(messages + _along(offsets, Linear(3 * config.edge_width)(own)[:, :, None]))
            hidden = Linear(2 * config.width)(messages.mean(2), messages.max(2), own)
            features += Linear(config.width)(silu(hidden))
        return Encoding(rows[..., :4], Linear(4 * config.query_width)(normalize(features)))


class Decoder(nn.Module):
    config: SurfaceConfig

    @nn.compact
    def __call__(self, encoding: Encoding, queries: Array) -> tuple[Array, Array, Array]:
        """(B, Q, 3) -> the signed distance (B, Q), negative inside; the unit there; the gap to the cloud."""
        config, points = self.config, encoding.places[..., :3]
        squared, index = ops.knn(queries, points, config.neighbours, implementation=config.implementation)
        places, planes = ops.gather(encoding.places, index), ops.gather(encoding.planes, index)
        # The farthest weighs nothing, so the field does not jump where the neighbours change.
        weights = (squared[..., -1:] - squared + 1e-12)[..., None] ** 2
        weights = (weights + 1e-30) * (1 / (weights + 1e-30).sum(2, keepdims=True))
        offsets = (queries[:, :, None] - places[..., :3]) * (3 / places[..., 3:])
        length = jnp.sqrt((offsets**2).sum(-1, keepdims=True) + 0.01)
        slopes, heights = jnp.split(planes, [3 * config.query_width], -1)
        messages = nn.relu(_along(offsets, slopes) + heights + Linear(config.query_width)(length))
        hidden = silu(Linear(2 * config.query_width)((weights * messages).sum(2)))
        unit = (weights * places[..., 3:]).sum(2)
        found = Linear(1)(silu(Linear(config.query_width)(hidden)))
        return (TRUNCATION * unit * found)[..., 0], unit[..., 0], jnp.sqrt(squared[..., 0])
