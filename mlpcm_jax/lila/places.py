"""Features of a place that ignore the sensor's heading and position.

LiLa-Net's encoder gives each point a few weights, from inputs that do not change when the sweep is turned. In place of
the maximum, they are pooled by a Fourier transform over the ground plane. A shift changes only its phases, and a turn
only shifts each ring of it, so the magnitudes of a second transform around the rings depend on neither.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from mlpcm_jax.geometry.subsets import downsample
from mlpcm_jax.io.model_file import Weights
from mlpcm_jax.layers import Linear, product
from mlpcm_jax.lila.config import PlacesConfig
from mlpcm_jax.lila.model import SweepModel
from mlpcm_jax.lila.network import LATENT_SIZE, STATISTICS, WIDTHS, Layer
from mlpcm_jax.runtime.batched import map_rows
from mlpcm_jax.runtime.checks import checked_clouds

_RINGS = ((np.arange(16) + 1.2) / 22 * (1 + (np.arange(16) / 15) ** 2)).astype(np.float32)  # Radians a metre.
_DIRECTIONS = 96  # Over half a turn, as the other half mirrors it. Fewer would alias the outer rings.
_HARMONICS = 16
_CHANNELS = LATENT_SIZE // (len(_RINGS) * _HARMONICS)
_NEAR = (0.5, 2.0)  # Metres along the ground, within which points are each other's surroundings.


def _inputs(points: Array) -> Array:
    """(B, M, 3), centred -> (B, M, ·): each point's range and height, and how the points around it crowd and rise."""
    x, y, z = jnp.moveaxis(points, -1, 0)
    found = [jnp.log1p(jnp.sqrt(x * x + y * y + 1)), jnp.sqrt(z - z.min(1, keepdims=True) + 0.1), jnp.arcsinh(z)]
    squared = (x[..., None] - x[:, None]) ** 2 + (y[..., None] - y[:, None]) ** 2
    for near in _NEAR:
        kernel = jnp.maximum(1 - squared / (2 * near) ** 2, 0) ** 2
        total, first, second = jnp.moveaxis(product(kernel, jnp.stack([jnp.ones_like(z), z, z * z], -1)), -1, 0)
        density, mean = jnp.log(total), first / total
        spread = jnp.sqrt(jnp.maximum(second / total - mean**2, 0) + 0.01)
        found += [density - density.mean(1, keepdims=True), jnp.arcsinh(z - mean), jnp.log(spread)]
    return jnp.stack(found, -1)


def _magnitude(real: Array, imaginary: Array) -> Array:
    """Its square root, which keeps a few long walls from drowning the rest."""
    return jnp.sqrt(jnp.sqrt(real**2 + imaginary**2 + 1e-8))


class Places(nn.Module):
    @nn.compact
    def __call__(self, points: Array) -> Array:
        """(B, M, 3) in metres -> (B, 1024) of length 1."""
        points -= points.mean(1, keepdims=True)
        hidden, (x, y) = _inputs(points), jnp.moveaxis(points[..., :2], -1, 0)
        for width in WIDTHS:
            hidden = Layer(width, jnp.dtype("float32"))(hidden)
        weights = jax.nn.softmax(Linear(_CHANNELS)(hidden) / 4, 1).swapaxes(1, 2)
        # Directions count from the sweep's own long axis, so a turn does not even change where the rings are sampled.
        axis = jnp.arctan2(2 * (x * y).mean(1), (x * x - y * y).mean(1)) / 2
        angles = axis[:, None, None] + np.arange(_DIRECTIONS, dtype=np.float32) * (np.pi / _DIRECTIONS)
        phases = (x[..., None] * jnp.cos(angles) + y[..., None] * jnp.sin(angles))[:, :, None] * _RINGS[:, None]
        phases = phases.reshape(*x.shape, -1)
        rings = _magnitude(product(weights, jnp.cos(phases)), product(weights, jnp.sin(phases)))
        rings = (rings / rings.mean(-1, keepdims=True)).reshape(len(points), -1, _DIRECTIONS)
        turns = np.outer(np.arange(_DIRECTIONS), np.arange(_HARMONICS)).astype(np.float32) * (2 * np.pi / _DIRECTIONS)
        features = _magnitude(product(rings, jnp.cos(turns)), product(rings, jnp.sin(turns))).reshape(len(points), -1)
        features = nn.BatchNorm(not self.is_mutable_collection(STATISTICS), momentum=0, use_bias=False)(features)
        return features * jax.lax.rsqrt((features**2).sum(-1, keepdims=True) + 1e-12)


@jax.jit
def _embed(weights: Weights, points: Array) -> Array:
    return Places().apply({"params": weights["lila"], STATISTICS: weights["statistics"]}, points)  # type: ignore[return-value]


class PlacesModel(SweepModel[PlacesConfig]):
    kind, description, config_type = "places", "a model of places", PlacesConfig

    def embed(self, points: ArrayLike) -> np.ndarray:
        """Preprocessed sweeps (..., M, 3), in metres -> (..., 1024). Those of one place lie near each other."""
        clouds = checked_clouds("points", points)
        count = min(clouds.shape[-2], self.config.input_points)  # The work grows with its square.
        clouds = clouds[..., downsample(np.arange(clouds.shape[-2]), count), :]
        centred = (clouds - clouds.mean(-2, float, keepdims=True)).astype(np.float32)
        return map_rows(functools.partial(_embed, self.weights), clouds.shape[:-2], count, centred)

    def embed_fn(self, weights: Weights, points: Any) -> Array:
        """`embed` as a pure function, for `jit`, `grad` and `vmap`. Pass `self.weights`, or others like them."""
        return _embed(weights, points.reshape(-1, *points.shape[-2:])).reshape(*points.shape[:-2], LATENT_SIZE)
