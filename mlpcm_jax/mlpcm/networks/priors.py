"""The denoising networks of the two priors. Both return v = α ε - σ z₀, whatever their network predicts."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from mlpcm_jax.diffusion import schedule
from mlpcm_jax.layers import Linear, compute_type, normalize, silu, sinusoid
from mlpcm_jax.mlpcm.config import ModelConfig
from mlpcm_jax.mlpcm.networks.graph import GraphUNet
from mlpcm_jax.mlpcm.networks.hierarchy import Anchors, Context
from mlpcm_jax.mlpcm.networks.layers import LatentIntegration, SpatialAttention
from mlpcm_jax.mlpcm.networks.unet import UNet
from mlpcm_jax.runtime.checks import require

_TIME_WIDTH = 32
_HEAD_SIZE = 32


class PointDenoiser(nn.Module):
    """The network of p(Z⁰ | upper latents), Eq. 5 and 6: teacher and student alike."""

    config: ModelConfig

    @nn.compact
    def __call__(self, noisy: Array, time: Array, context: Context) -> Array:
        """(B, N, 3 + D_h), (B,) -> v, (B, N, 3 + D_h)."""
        config, (alpha, sigma) = self.config, schedule.scales(time, noisy)
        backbone: nn.Module
        if config.custom_backbone:
            backbone = config.module.copy(name="backbone")
        else:
            backbone = (
                GraphUNet(config) if config.backbone == "graph" else UNet(config.denoiser, config, noisy.shape[-1])
            )
        output = backbone(noisy, time, context)
        shape = getattr(output, "shape", type(output).__name__)
        require(shape == noisy.shape, f"the backbone must return the shape of its input, {noisy.shape}, not {shape}")
        if config.prediction == "v":
            return output.astype(jnp.float32)
        if config.prediction == "mixed":  # One logit a channel, not an element, keeps points interchangeable.
            weight = nn.sigmoid(self.param("mixing_logit", nn.initializers.constant(-6), noisy.shape[-1:]))
            output = (1 - weight) * sigma * noisy + weight * output
        return (output - sigma * noisy) / alpha


class UpperDenoiser(nn.Module):
    """The network of one upper level's learned prior, given the levels above it."""

    config: ModelConfig

    @nn.compact
    def __call__(self, noisy: Array, time: Array, anchors: Anchors, condition: Array | None = None) -> Array:
        """(B, N_l, C_l), (B,) -> v, (B, N_l, C_l). `condition` is (B, 1, size)."""
        config, dtype = self.config.upper_prior, compute_type(self.config.precision)
        is_code = noisy.shape[1] == 1
        time_embedding = silu(Linear(_TIME_WIDTH)(sinusoid(time[:, None], 64).astype(dtype)))
        # The factor lets the condition weigh as much in the first layer as the latents do.
        condition = None if condition is None else condition * noisy.shape[-1] ** 0.5
        features = Linear(config.code_width if is_code else config.width)(
            noisy.astype(dtype), anchors.context, condition
        )
        for stage in range(config.blocks):
            features = LatentIntegration(stage)(features, time_embedding)
            if not is_code:
                attention = SpatialAttention(_HEAD_SIZE, "squared", self.config.implementation)
                features = attention(features, anchors.positions)
        features = normalize(LatentIntegration(config.blocks)(features, time_embedding))
        return Linear(noisy.shape[-1], zero=True)(features.astype(jnp.float32))
