"""The point-voxel U-Net that serves as point encoder, decoder and denoiser."""

import itertools

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from mlpcm_jax import ops
from mlpcm_jax.layers import Linear, compute_type, fourier, normalize, silu, sinusoid
from mlpcm_jax.mlpcm.config import ModelConfig, UNetConfig
from mlpcm_jax.mlpcm.networks.blocks import FeaturePropagation, PointVoxelBlock, SetAbstraction
from mlpcm_jax.mlpcm.networks.hierarchy import CONDITION_GAIN, Context, UpperLatents
from mlpcm_jax.mlpcm.networks.layers import Dropout, LatentIntegration, SpatialAttention, subsample

_TIME_SIZE = 64
_INDEX_EMBEDDING_SIZE = 12


class LocalLatents(nn.Module):
    """Brings the super-point levels and the coarse cloud to the points, by three-neighbour interpolation."""

    width: int
    model: ModelConfig

    @nn.compact
    def __call__(self, points: Array, upper: UpperLatents) -> Array:
        """(B, N, 3) -> (B, N, width)."""
        parts = []
        for level, (positions, values) in enumerate(itertools.zip_longest(upper.positions, upper.values[1:])):
            # A level's positions keep their order from shape to shape, so each index has an embedding.
            identity = self.param(
                f"places_{level}", nn.initializers.normal(0.5), (positions.shape[1], _INDEX_EMBEDDING_SIZE)
            )
            table = [positions, jnp.broadcast_to(identity, (len(positions), *identity.shape))]
            table += [] if values is None else [values]
            near = ops.interpolate(
                points, positions, jnp.concatenate(table, -1), implementation=self.model.implementation
            )
            offset = near[..., :3] - points
            parts += [near, offset / jnp.sqrt((offset**2).sum(-1, keepdims=True) + 0.04)]
        return Linear(self.width)(jnp.concatenate(parts, -1).astype(compute_type(self.model.precision)))


class UNet(nn.Module):
    """Set abstraction down and feature propagation up, with latent integration (Eq. 8) before every stage."""

    config: UNetConfig
    model: ModelConfig
    outputs: int

    @nn.compact
    def __call__(self, cloud: Array, time: Array | None = None, context: Context | None = None) -> Array:
        """(B, N, 3 + C) -> (B, N, outputs) float32, zero at the start of training. `time` is (B,)."""
        config, implementation, dtype = self.config, self.model.implementation, compute_type(self.model.precision)
        points = cloud[..., :3]
        time_embedding = None if time is None else sinusoid(time[:, None], _TIME_SIZE).astype(dtype)
        shape, local, condition = time_embedding, None, None
        if context is not None and context.upper.values:
            shape = Linear(config.condition_width)(context.upper.values[0].astype(dtype), time_embedding)
            if config.local_width:
                local = LocalLatents(config.local_width, self.model)(points, context.upper)
        if context is not None and context.condition is not None:
            condition = CONDITION_GAIN * context.condition
        if shape is not None:
            shape = silu(Linear(config.condition_width)(silu(shape), condition))

        block, numbers = nn.remat(PointVoxelBlock) if self.model.remat else PointVoxelBlock, itertools.count()

        def blocks(features: Array, level: int, count: int) -> Array:
            for _ in range(count):
                name = f"PointVoxelBlock_{next(numbers)}"  # The same with and without `remat`.
                features = block(config, config.grids[level], implementation, name=name)(features, positions[level])
            return features

        stages = itertools.count()

        def integrate(features: Array, level: int) -> Array:
            return LatentIntegration(next(stages))(features, shape, near[level], time_embedding)

        positions, near = [points], [local]
        if config.centres:
            # Centres and neighbours come from as many points as training had, so that any larger cloud looks alike.
            sources, rows = subsample(points, self.model.points)
            # A prefix of a farthest-point order is itself one, so a single search serves every level.
            order = jnp.asarray(rows)[
                ops.farthest_point_sample(sources, config.centres[0], implementation=implementation)
            ]
            positions += [ops.gather(points, order[:, :count]) for count in config.centres]
            near += [None if local is None else ops.gather(local, order[:, :count]) for count in config.centres]

        embedded = jnp.concatenate([fourier(points, config.frequencies), cloud[..., 3:]], -1).astype(dtype)
        features = Linear(config.width)(embedded, local)
        skips = []
        for level, widths in enumerate(config.group_widths):
            skips.append(blocks(integrate(features, level), level, config.down_blocks[level]))
            features = SetAbstraction(widths, config.neighbours, implementation)(
                subsample(skips[level], self.model.points)[0],
                subsample(positions[level], self.model.points)[0],
                positions[level + 1],
            )
        if config.centres:
            features = SpatialAttention(config.head_size, config.spatial_bias, implementation)(features, positions[-1])
        for level in reversed(range(len(config.centres))):
            features = FeaturePropagation(config.up_widths[level], implementation)(
                integrate(features, level + 1), positions[level + 1], skips[level], positions[level]
            )
            features = blocks(features, level, config.up_blocks[level])

        for _ in range(config.head_blocks):
            features = LatentIntegration(next(stages))(features, shape, None, time_embedding)
        features = Dropout(config.dropout)(silu(Linear(config.head_width)(normalize(features), shape)))
        return Linear(self.outputs, zero=True)(features.astype(jnp.float32))
