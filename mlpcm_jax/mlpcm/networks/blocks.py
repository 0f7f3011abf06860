"""The point-voxel, set-abstraction and feature-propagation blocks of the U-Net."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from mlpcm_jax import ops
from mlpcm_jax.layers import Linear, normalize, silu
from mlpcm_jax.mlpcm.config import VOXEL_GROUPS, UNetConfig
from mlpcm_jax.mlpcm.networks.layers import Dropout, SpatialAttention
from mlpcm_jax.ops.voxels import convolve, voxelize_and_convolve


def _finish_mlp(first_layer: Array, widths: tuple[int, ...]) -> Array:
    """Activates the output of an MLP's first layer and applies the layers of `widths`."""
    features = silu(normalize(first_layer))
    for width in widths:
        features = silu(normalize(Linear(width)(features)))
    return features


class ConvolutionWeights(nn.Module):
    @nn.compact
    def __call__(self, features: Array) -> tuple[Array, Array]:
        """A kernel (3, 3, 3, C, C) and a float32 bias (C,), for the width and type of `features`."""
        width = features.shape[-1]
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (3, 3, 3, width, width), jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (width,), jnp.float32)
        return kernel.astype(features.dtype), bias


class GroupNorm(nn.Module):
    """Flax's, as a scale and a shift for the caller to apply, so that it reads a grid once and writes none."""

    @nn.compact
    def __call__(self, grid: Array, bias: Array) -> tuple[Array, Array, Array]:
        """For `grid` (B, r, r, r, C) + `bias`: the scale and shift of `grid`, and the mean after, each (B, 1, C)."""
        batch, *_, width = grid.shape
        gain = self.param("scale", nn.initializers.ones, (width,), jnp.float32)
        offset = self.param("bias", nn.initializers.zeros, (width,), jnp.float32)
        rows = grid.reshape(batch, -1, width).astype(jnp.float32)
        mean, square = rows.mean(1, keepdims=True), jnp.square(rows).mean(1, keepdims=True)

        def by_group(values: Array) -> Array:
            return jnp.repeat(values.reshape(batch, 1, VOXEL_GROUPS, -1).mean(-1), width // VOXEL_GROUPS, -1)

        centre = by_group(mean + bias)
        variance = by_group(square + bias * (2 * mean + bias)) - jnp.square(centre)
        scale = gain * lax.rsqrt(jnp.maximum(variance, 0) + 1e-6)
        shift = offset + scale * (bias - centre)
        return scale, shift, scale * mean + shift


class PointVoxelBlock(nn.Module):
    """A point branch plus a voxel branch (none if `grid` is 0), then spatial attention."""

    config: UNetConfig
    grid: int
    implementation: ops.Implementation

    @nn.compact
    def __call__(self, features: Array, points: Array) -> Array:
        """(B, N, C), (B, N, 3) -> (B, N, C)."""
        width, dtype = features.shape[-1], features.dtype
        fused = features + _finish_mlp(Linear(width)(features), ())
        if self.grid:
            first, second = (ConvolutionWeights(name=f"Conv_{i}")(features) for i in range(2))
            voxels = voxelize_and_convolve(points, features, first[0], self.grid, self.implementation)
            scale, shift, _ = GroupNorm(name="GroupNorm_0")(voxels, first[1])
            voxels = silu((voxels * scale[:, None, None] + shift[:, None, None]).astype(dtype))
            voxels = convolve(Dropout(self.config.dropout)(voxels), second[0], self.implementation)
            # The norm and the gate of squeeze-and-excitation commute with devoxelising, so they meet the fewer points.
            scale, shift, mean = GroupNorm(name="GroupNorm_1")(voxels, second[1])
            squeezed = nn.relu(Linear(width // VOXEL_GROUPS)(mean.astype(dtype)))
            fused += nn.sigmoid(Linear(width)(squeezed)) * (ops.devoxelize(points, voxels) * scale + shift).astype(
                dtype
            )
        return SpatialAttention(self.config.head_size, self.config.spatial_bias, self.implementation)(fused, points)


class SetAbstraction(nn.Module):
    """Pools an MLP of (features, offset) over each centre's nearest points."""

    widths: tuple[int, ...]
    neighbours: int
    implementation: ops.Implementation

    @nn.compact
    def __call__(self, features: Array, points: Array, centres: Array, context: Array | None = None) -> Array:
        """(B, N, C), (B, N, 3), (B, M, 3) -> (B, M, widths[-1]). `context` (B, M, ·) describes the centres."""
        _, index = ops.knn(centres, points, min(self.neighbours, points.shape[1]), implementation=self.implementation)
        # Neighbourhoods are a fraction of the unit-variance shape; the factor lets offsets weigh like features.
        offsets = (4 * (ops.gather(points, index) - centres[:, :, None])).astype(features.dtype)
        # The first layer is linear, so it meets each point's features once, before they are repeated by grouping.
        grouped = ops.gather(Linear(self.widths[0])(features), index)
        grouped += Linear(self.widths[0])(offsets, None if context is None else context[:, :, None])
        return jnp.max(_finish_mlp(grouped, self.widths[1:]), 2)


class FeaturePropagation(nn.Module):
    """Interpolates coarse features to the finer points and merges them with those points' own."""

    widths: tuple[int, ...]
    implementation: ops.Implementation

    @nn.compact
    def __call__(self, features: Array, centres: Array, skip: Array, points: Array) -> Array:
        """(B, M, C), (B, M, 3), (B, N, D), (B, N, 3) -> (B, N, widths[-1])."""
        coarse = Linear(self.widths[0])(features)  # Interpolation is linear, so this may come first, on fewer rows.
        merged = Linear(self.widths[0])(skip) + ops.interpolate(
            points, centres, coarse, implementation=self.implementation
        )
        for width in self.widths[1:]:
            merged = Linear(width)(silu(normalize(merged)))
        return merged
