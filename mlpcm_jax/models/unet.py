"""The point-voxel U-Net that serves as point encoder, decoder and denoiser."""

import itertools

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from mlpcm_jax import ops
from mlpcm_jax.models.blocks import FeaturePropagation, PointVoxelBlock, SetAbstraction
from mlpcm_jax.models.config import ModelConfig, UNetConfig
from mlpcm_jax.models.hierarchy import Upper
from mlpcm_jax.models.layers import (
    Dropout,
    LatentIntegration,
    Linear,
    SpatialAttention,
    compute_type,
    fourier,
    normalize,
    silu,
    sinusoid,
    thin,
)

_TIME_SIZE = 64
_PLACE_SIZE = 12


class LocalLatents(nn.Module):
    """Brings the super-point levels and the sketch to the points, by three-neighbour interpolation."""

    width: int
    model: ModelConfig

    @nn.compact
    def __call__(self, points: Array, upper: Upper) -> Array:
        """(B, N, 3) -> (B, N, width)."""
        parts = []
        for level, (places, values) in enumerate(itertools.zip_longest(upper.places, upper.values[1:])):
            # A level's places keep their order from shape to shape, so each can learn what it usually is.
            identity = self.param(f"places_{level}", nn.initializers.normal(0.5), (places.shape[1], _PLACE_SIZE))
            table = [places, jnp.broadcast_to(identity, (len(places), *identity.shape))]
            table += [] if values is None else [values]
            near = ops.interpolate(points, places, jnp.concatenate(table, -1), implementation=self.model.implementation)
            offset = near[..., :3] - points
            parts += [near, offset / jnp.sqrt((offset**2).sum(-1, keepdims=True) + 0.04)]
        return Linear(self.width)(jnp.concatenate(parts, -1).astype(compute_type(self.model.precision)))


class UNet(nn.Module):
    """Set abstraction down and feature propagation up, with latent integration (Eq. 8) before every stage."""

    config: UNetConfig
    model: ModelConfig
    outputs: int

    @nn.compact
    def __call__(self, cloud: Array, upper: Upper | None = None, time: Array | None = None) -> Array:
        """(B, N, 3 + C) -> (B, N, outputs) float32, zero at the start of training. `time` is (B,)."""
        config, implementation, dtype = self.config, self.model.implementation, compute_type(self.model.precision)
        points = cloud[..., :3]
        clock = None if time is None else sinusoid(time[:, None], _TIME_SIZE).astype(dtype)
        shape, local = clock, None
        if upper is not None and upper.values:
            shape = Linear(config.condition_width)(upper.values[0].astype(dtype), clock)
            local = LocalLatents(config.local_width, self.model)(points, upper)
        if shape is not None:
            shape = silu(Linear(config.condition_width)(silu(shape)))

        block, numbers = nn.remat(PointVoxelBlock) if self.model.remat else PointVoxelBlock, itertools.count()

        def blocks(features: Array, level: int, count: int) -> Array:
            for _ in range(count):
                name = f"PointVoxelBlock_{next(numbers)}"  # The same with and without `remat`.
                features = block(config, config.grids[level], implementation, name=name)(features, places[level])
            return features

        stages = itertools.count()

        def integrate(features: Array, level: int) -> Array:
            return LatentIntegration(next(stages))(features, shape, near[level], clock)

        places, near = [points], [local]
        if config.centres:
            # Centres and neighbours come from as many points as training had, so that any larger cloud looks alike.
            sources, rows = thin(points, self.model.points)
            # A prefix of a farthest-point order is itself one, so a single search serves every level.
            order = jnp.asarray(rows)[
                ops.farthest_point_sample(sources, config.centres[0], implementation=implementation)
            ]
            places += [ops.gather(points, order[:, :count]) for count in config.centres]
            near += [None if local is None else ops.gather(local, order[:, :count]) for count in config.centres]

        embedded = jnp.concatenate([fourier(points, config.frequencies), cloud[..., 3:]], -1).astype(dtype)
        features = Linear(config.width)(embedded, local)
        skips = []
        for level, widths in enumerate(config.group_widths):
            skips.append(blocks(integrate(features, level), level, config.down_blocks[level]))
            features = SetAbstraction(widths, config.neighbours, implementation)(
                thin(skips[level], self.model.points)[0], thin(places[level], self.model.points)[0], places[level + 1]
            )
        if config.centres:
            features = SpatialAttention(config.head_size, config.spatial_bias, implementation)(features, places[-1])
        for level in reversed(range(len(config.centres))):
            features = FeaturePropagation(config.up_widths[level], implementation)(
                integrate(features, level + 1), places[level + 1], skips[level], places[level]
            )
            features = blocks(features, level, config.up_blocks[level])

        for _ in range(config.head_blocks):
            features = LatentIntegration(next(stages))(features, shape, None, clock)
        features = Dropout(config.dropout)(silu(Linear(config.head_width)(normalize(features), shape)))
        return Linear(self.outputs, zero=True)(features.astype(jnp.float32))
