"""Networks of graph layers, in which each point reads its nearest neighbours at every resolution, the finest included.

Lengths are in normalised units, in which a shape's coordinates have a variance of 1.
"""

import itertools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mlpcm_jax import ops
from mlpcm_jax.diffusion import schedule
from mlpcm_jax.layers import Linear, compute_type, fourier, normalize, silu
from mlpcm_jax.mlpcm.config import ModelConfig
from mlpcm_jax.mlpcm.networks.hierarchy import Context
from mlpcm_jax.mlpcm.networks.layers import SpatialAttention

_AREA = 50.0  # Of a typical shape, so that N points lie about √(_AREA / N) apart.
_CROSS_NEIGHBOURS = 4  # Edges into a point from a coarser level, the super-points or the coarse cloud.
VECTOR_GAIN = 0.25  # Of the shape code and the condition, beside the time.
_HEAD_SIZE = 32
_DECODER_WIDTH = 32
_DECODER_NEIGHBOURS = 16
_DECODER_REACH = 6.0  # The most that the decoder moves a coordinate, in units of the VAE's correction.
_DECODER_SPARSEST = 5.0  # Spacings. Neighbours that reach farther show no surface, and the decoder fades out.


class Edges(NamedTuple):
    source: Array
    """(B, N, k) into the source points."""
    features: Array
    """(B, N, k, 7): each offset in units of the spacing, its direction, and its length."""


def find_edges(config: ModelConfig, points: Array, sources: Array | None, k: int, spacing: float) -> Edges:
    """From the k nearest of `sources` (B, M, 3) to each of `points` (B, N, 3), or without sources from the others."""
    skipped, sources = (1, points) if sources is None else (0, sources)
    k = min(k, sources.shape[1] - skipped)
    index = ops.knn(points, sources, k + skipped, implementation=config.implementation)[1][..., skipped:]
    offsets = (ops.gather(sources, index) - points[:, :, None]) / spacing
    length = jnp.sqrt((offsets**2).sum(-1, keepdims=True) + 0.01)
    features = jnp.concatenate([offsets, offsets * (1 / length), length], -1)
    return Edges(index, features.astype(compute_type(config.precision)))


def _spacing(count: int) -> float:
    return (_AREA / count) ** 0.5


class GraphLayer(nn.Module):
    """A residual EdgeConv (Wang et al. 2019). Matrix products are taken at points, so an edge costs little."""

    edge_width: int

    @nn.compact
    def __call__(self, features: Array, sources: Array | None, edges: Edges, embedding: Array | None = None) -> Array:
        """(B, N, C) -> the same. `sources` are the features (B, M, ·) at the edges' other ends, if they have any."""
        width, own = features.shape[-1], normalize(features)
        messages = Linear(self.edge_width)(edges.features, own[:, :, None])
        if sources is not None:
            messages += ops.gather(Linear(self.edge_width)(normalize(sources)), edges.source)
        pooled = nn.relu(messages).mean(2)
        if embedding is not None:
            pooled *= 1 + Linear(self.edge_width, zero=True)(embedding)
        return features + Linear(width)(silu(Linear(2 * width)(pooled, own, embedding)))


class GraphUNet(nn.Module):
    """A denoiser: graph layers down through farthest-point subsets, attention at the last (Eq. 9), and back up."""

    model: ModelConfig

    @nn.compact
    def __call__(self, noisy: Array, time: Array, context: Context) -> Array:
        """(B, N, 3 + D_h), (B,) -> (B, N, 3 + D_h) float32, zero at the start of training."""
        model, config, dtype = self.model, self.model.graph, compute_type(self.model.precision)
        order = ops.farthest_point_sample(noisy[..., :3], config.centres[0], implementation=model.implementation)
        points = [noisy[..., :3], *(ops.gather(noisy[..., :3], order[:, :count]) for count in config.centres)]
        spacings, last = [_spacing(level.shape[1]) for level in points], len(config.centres)

        alpha, sigma = schedule.scales(time, noisy)
        noise_level = fourier(jnp.log(sigma + 0.01) / 2 + 1, 3).astype(dtype)
        embedding = silu(Linear(config.condition_width)(noise_level, 0.5 * alpha))
        embedding = silu(Linear(config.condition_width)(embedding, _scaled(context.vector, VECTOR_GAIN)))

        block, numbers = nn.remat(GraphLayer) if model.remat else GraphLayer, itertools.count()

        def layer(level: int, features: Array, sources: Array | None, edges: Edges) -> Array:
            name = f"GraphLayer_{next(numbers)}"  # The same with and without `remat`.
            return block(config.edge_widths[level], name=name)(features, sources, edges, embedding)

        def start(level: int) -> Array:
            """A level's first features: where its points are, and where the upper latents put the surface."""
            own = noisy if level == 0 else fourier(points[level], 1 + level)
            features = Linear(config.widths[level])(0.5 * own.astype(dtype))
            if level < last and context.upper.positions:
                coarse = alpha * context.upper.positions[-1]
                k = _CROSS_NEIGHBOURS if level == 0 else config.neighbours
                edges = find_edges(model, points[level], coarse, k, spacings[0])
                messages = nn.relu(Linear(config.edge_widths[level])(edges.features)).mean(2)
                return features + Linear(config.widths[level])(messages)
            for positions, values in zip(context.upper.positions, context.upper.values[1:], strict=False):
                count = positions.shape[1]  # Super-points keep their order, so each index has an embedding.
                index = self.param(f"super_points_{count}", nn.initializers.normal(0.5), (count, config.widths[level]))
                sources = Linear(config.widths[level])(values.astype(dtype)) + index.astype(dtype)
                edges = find_edges(model, points[level], alpha * positions, _CROSS_NEIGHBOURS, _spacing(count))
                features = layer(level, features, sources, edges)
            return features

        within = [find_edges(model, points[i], None, config.neighbours, spacings[i]) for i in range(last)]
        skips: list[Array] = []
        for level in range(last + 1):
            features = start(level)
            if level:
                edges = find_edges(model, points[level], points[level - 1], config.neighbours, spacings[level - 1])
                features = layer(level, features, skips[-1], edges)
            if level and config.mirror != "none":
                images = points[level - 1] * np.where([axis == config.mirror for axis in "xyz"], -1, 1).astype(
                    np.float32
                )
                edges = find_edges(model, points[level], images, config.neighbours, spacings[level - 1])
                features = layer(level, features, skips[-1], edges)
            for _ in range(config.layers[level]):
                if level < last:
                    features = layer(level, features, features, within[level])
                else:
                    features = SpatialAttention(_HEAD_SIZE, "squared", model.implementation)(features, points[last])
                    hidden = silu(Linear(2 * config.widths[last])(normalize(features), embedding))
                    features += Linear(config.widths[last], zero=True)(hidden)
            skips.append(features)
        for level in reversed(range(last)):
            edges = find_edges(model, points[level], points[level + 1], _CROSS_NEIGHBOURS, spacings[level + 1])
            features = layer(level, skips[level], features, edges)
            for _ in range(config.layers[level]):
                features = layer(level, features, features, within[level])

        hidden = silu(Linear(config.widths[0])(normalize(features), embedding))
        hidden *= 1 + Linear(config.widths[0], zero=True)(embedding)
        return Linear(noisy.shape[-1], zero=True)(hidden.astype(jnp.float32))


def _scaled(vector: Array | None, factor: float) -> Array | None:
    return None if vector is None else factor * vector


class GraphDecoder(nn.Module):
    """The correction that takes the points of Z⁰ back to the surface that their neighbours show."""

    model: ModelConfig

    @nn.compact
    def __call__(self, latent_points: Array) -> Array:
        """(B, N, 3 + D_h) -> (B, N, 3) float32, zero at the start of training."""
        if latent_points.shape[1] == 1:
            return jnp.zeros_like(latent_points[..., :3])
        edges = find_edges(self.model, latent_points[..., :3], None, _DECODER_NEIGHBOURS, _spacing(self.model.points))
        messages = nn.relu(Linear(_DECODER_WIDTH)(edges.features)).mean(2)
        features = Linear(_DECODER_WIDTH)(messages, latent_points[..., 3:] if latent_points.shape[-1] > 3 else None)
        for _ in range(self.model.decoder_layers):
            features = GraphLayer(_DECODER_WIDTH)(features, features, edges)
        hidden = silu(Linear(_DECODER_WIDTH)(normalize(features))).astype(jnp.float32)
        fade = jax.nn.sigmoid(2 * (_DECODER_SPARSEST - edges.features[:, :, -1, -1:].astype(jnp.float32)))
        return _DECODER_REACH * fade * (2 * jax.nn.sigmoid(Linear(3, zero=True)(hidden)) - 1)
