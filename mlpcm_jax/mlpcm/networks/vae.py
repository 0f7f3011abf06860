"""The hierarchical VAE of Eq. 1."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from mlpcm_jax.mlpcm.config import ModelConfig
from mlpcm_jax.mlpcm.networks.graph import GraphDecoder
from mlpcm_jax.mlpcm.networks.hierarchy import Anchors, Context, Gaussian, Hierarchy, UpperLatents
from mlpcm_jax.mlpcm.networks.unet import UNet

# LION's identity start: coordinates pass straight through with small corrections, and almost no noise.
_CORRECTION = 0.01
_LOG_STD_START = -6.0


class Encoding(NamedTuple):
    points: Array
    """Z⁰, (B, N, 3 + D_h). In a model without the point level, it is the coarse cloud."""
    upper: UpperLatents
    anchors: list[Anchors]
    posteriors: list[Gaussian]
    """From the code down to Z⁰."""


class VAE(nn.Module):
    config: ModelConfig

    def setup(self) -> None:
        self.hierarchy = Hierarchy(self.config)
        self.encoder = UNet(self.config.vae, self.config, 2 * (3 + self.config.latents.extra_channels))
        self.decoder = (
            GraphDecoder(self.config) if self.config.decoder_layers else UNet(self.config.vae, self.config, 3)
        )

    def __call__(self, points: Array, key: Array | None = None) -> tuple[Array, Encoding]:
        """(B, N, 3) -> its reconstruction and encoding."""
        encoding = self.encode(points, key)
        return self.decode(encoding.points), encoding

    def encode(self, points: Array, key: Array | None = None) -> Encoding:
        """(B, N, 3) -> a draw from q(Z | X), top-down, or its mean if there is no key."""
        upper_key, point_key = (None, None) if key is None else jax.random.split(key)
        upper, anchors, posteriors = self.hierarchy.encode(points, upper_key)
        if not self.config.latents.point_level:
            return Encoding(upper.positions[-1], upper, anchors, posteriors)
        # The upper levels learn from their own loss; Z⁰ already holds the cloud itself and would only add noise.
        mean, log_std = jnp.split(self.encoder(points, context=Context(jax.lax.stop_gradient(upper))), 2, -1)
        mean = jnp.concatenate([points + _CORRECTION * mean[..., :3], mean[..., 3:]], -1)
        posterior = Gaussian(mean, log_std + _LOG_STD_START)
        return Encoding(posterior.sample(point_key), upper, anchors, [*posteriors, posterior])

    def decode(self, latent_points: Array) -> Array:
        """Z⁰ (B, N, 3 + D_h) -> (B, N, 3), the mean of p(X | Z⁰)."""
        if not self.config.latents.point_level:
            return latent_points
        return latent_points[..., :3] + _CORRECTION * self.decoder(latent_points)

    def descend(self, batch: int, choose: Callable[[int, Anchors], Array]) -> UpperLatents:
        return self.hierarchy.descend(batch, choose)[0]
