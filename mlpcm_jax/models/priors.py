"""The denoising networks of the two priors. Both return v = α ε - σ z₀, whatever their network predicts."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from mlpcm_jax.diffusion import schedule
from mlpcm_jax.models.config import ModelConfig
from mlpcm_jax.models.hierarchy import Slots, Upper
from mlpcm_jax.models.layers import LatentIntegration, Linear, SpatialAttention, compute_type, normalize, silu, sinusoid
from mlpcm_jax.models.unet import UNet


class PointDenoiser(nn.Module):
    """The network of p(Z⁰ | upper latents), Eq. 5 and 6: teacher and student alike."""

    config: ModelConfig

    @nn.compact
    def __call__(self, noisy: Array, time: Array, upper: Upper) -> Array:
        """(B, N, 3 + D_h), (B,) -> v, (B, N, 3 + D_h)."""
        alpha, sigma = schedule.scales(time, noisy)
        output = UNet(self.config.denoiser, self.config, noisy.shape[-1])(noisy, upper, time)
        if self.config.prediction == "v":
            return output
        if self.config.prediction == "mixed":  # One logit a channel, not an element, keeps points interchangeable.
            share = nn.sigmoid(self.param("mixing_logit", nn.initializers.constant(-6), noisy.shape[-1:]))
            output = (1 - share) * sigma * noisy + share * output
        return (output - sigma * noisy) / alpha


class UpperDenoiser(nn.Module):
    """The network of one upper level's learned prior, given the levels above it."""

    config: ModelConfig

    @nn.compact
    def __call__(self, noisy: Array, time: Array, slots: Slots) -> Array:
        """(B, N_l, C_l), (B,) -> v, (B, N_l, C_l)."""
        config, dtype = self.config.upper_prior, compute_type(self.config.precision)
        is_code = noisy.shape[1] == 1
        clock = silu(Linear(32)(sinusoid(time[:, None], 64).astype(dtype)))
        features = Linear(config.code_width if is_code else config.width)(noisy.astype(dtype), slots.context)
        for stage in range(config.blocks):
            features = LatentIntegration(stage)(features, clock)
            if not is_code:
                features = SpatialAttention(32, "squared", self.config.implementation)(features, slots.places)
        features = normalize(LatentIntegration(config.blocks)(features, clock))
        return Linear(noisy.shape[-1], zero=True)(features.astype(jnp.float32))
