"""The upper latents: a shape code and levels of super-points, each of which says where the next level lies.

The code decodes into the positions of the first super-points, their latents into the next level's positions, and the
last level into a coarse cloud of the surface. A Chamfer loss on every set of positions makes the latents describe the
shape, which nothing in the paper's objective does.
"""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from mlpcm_jax import ops
from mlpcm_jax.layers import Linear, compute_type, fourier, normalize, silu
from mlpcm_jax.mlpcm.config import ModelConfig
from mlpcm_jax.mlpcm.networks.blocks import SetAbstraction
from mlpcm_jax.mlpcm.networks.layers import LatentIntegration, SpatialAttention, subsample

_LOG_STD_START = -2.0
CONDITION_GAIN = 6.0  # Lets a condition of length 1 weigh as much as a shape code.
_HEAD_SIZE = 32
_NEIGHBOURS = 32  # Points that a super-point's encoder pools.


class UpperLatents(NamedTuple):
    """Z¹ to Z^L with what they imply, from the code down."""

    values: tuple[Array, ...]
    """(B, N_l, C_l) for each level."""
    positions: tuple[Array, ...]
    """(B, ·, 3) that each level decodes into: where the next level's super-points lie, and last the coarse cloud."""


class Context(NamedTuple):
    """What the denoiser of Z⁰ is given beside the noisy points and the time."""

    upper: UpperLatents
    condition: Array | None = None
    """(B, 1, size), of length about 1, or zeros where it is hidden. None in a model without one."""

    @property
    def vector(self) -> Array | None:
        """(B, 1, ·): all that describes the shape as a whole, which is its code and then its condition."""
        parts = [*self.upper.values[:1], *([] if self.condition is None else [CONDITION_GAIN * self.condition])]
        return jnp.concatenate(parts, -1) if parts else None


class Anchors(NamedTuple):
    """A level's super-points before their latents are known."""

    positions: Array
    """(B, N_l, 3)."""
    context: Array
    """(B, N_l, width): what the levels above say about each super-point."""


class Gaussian(NamedTuple):
    mean: Array
    log_std: Array

    def sample(self, key: Array | None) -> Array:
        """A draw, or the mean if there is no key."""
        if key is None:
            return self.mean
        return self.mean + jnp.exp(self.log_std) * jax.random.normal(key, self.mean.shape, jnp.float32)

    def kl(self) -> Array:
        """(B, N, C) -> (B,): the divergence from N(0, I), summed over a shape."""
        return (0.5 * (self.mean**2 + jnp.exp(2 * self.log_std) - 1) - self.log_std).sum((1, 2))


def _attend(config: ModelConfig, features: Array, anchors: Anchors) -> Array:
    """(B, N_l, C) -> the same, after the super-points of a level have exchanged features."""
    for _ in range(config.latents.attention_blocks if features.shape[1] > 1 else 0):
        attended = SpatialAttention(_HEAD_SIZE, "squared", config.implementation)(
            features, jax.lax.stop_gradient(anchors.positions)
        )
        features = LatentIntegration()(attended)
    return features


class LevelDecoder(nn.Module):
    """Turns one level's latents into the next level's anchors."""

    config: ModelConfig
    children: int

    @nn.compact
    def __call__(self, anchors: Anchors, values: Array) -> Anchors:
        latents, dtype = self.config.latents, compute_type(self.config.precision)
        batch, parents, _ = values.shape
        hidden = Linear(latents.code_width if parents == 1 else latents.width)(values.astype(dtype), anchors.context)
        hidden = LatentIntegration()(_attend(self.config, LatentIntegration()(hidden), anchors))
        hidden = silu(normalize(hidden))

        def per_child(rows: Array) -> Array:
            return jnp.repeat(rows, self.children // parents, 1)

        offsets = Linear(3 * self.children // parents, name="offsets")(hidden.astype(jnp.float32))
        positions = per_child(anchors.positions) + offsets.reshape(batch, -1, 3) / parents ** (1 / 3)
        if self.children not in latents.super_points:  # The coarse cloud has no latents, so it needs no context.
            return Anchors(positions, positions[..., :0])
        identity = self.param("identity", nn.initializers.normal(0.5), (self.children, latents.width))
        context = per_child(Linear(latents.width)(hidden)) + Linear(latents.width)(fourier(positions, 2).astype(dtype))
        return Anchors(positions, context + identity.astype(dtype))


class LevelEncoder(nn.Module):
    """q(Z^l | Z^(l+1), X) of Eq. 1: pools all points for the code, and a neighbourhood for a super-point."""

    config: ModelConfig
    channels: int

    @nn.compact
    def __call__(self, points: Array, anchors: Anchors) -> Gaussian:
        latents, count = self.config.latents, anchors.positions.shape[1]
        points, _ = subsample(points, self.config.points)
        if 0 < latents.encoder_points < points.shape[1]:
            spread = ops.farthest_point_sample(
                points, latents.encoder_points, implementation=self.config.implementation
            )
            points = ops.gather(points, spread)
        features = fourier(points, 2).astype(compute_type(self.config.precision))
        if count == 1:
            features = Linear(latents.code_width // 2)(nn.relu(Linear(latents.width // 2)(features)))
            hidden = Linear(latents.code_width)(normalize(features.max(1, keepdims=True)))
        else:
            pool = SetAbstraction((latents.width // 2,) * 2, _NEIGHBOURS, self.config.implementation)
            pooled = pool(features, points, jax.lax.stop_gradient(anchors.positions), anchors.context)
            hidden = _attend(self.config, Linear(latents.width)(normalize(pooled), anchors.context), anchors)
        hidden = normalize(LatentIntegration()(hidden)).astype(jnp.float32)
        return Gaussian(Linear(self.channels)(hidden), Linear(self.channels, zero=True)(hidden) + _LOG_STD_START)


class Hierarchy(nn.Module):
    config: ModelConfig

    def setup(self) -> None:
        latents = self.config.latents
        children = (*latents.super_points, latents.sketch_points)
        self.encoders = [LevelEncoder(self.config, channels) for _, channels in latents.upper_shapes]
        self.unfolds = [LevelDecoder(self.config, children[level]) for level in range(len(latents.upper_shapes))]

    def descend(self, batch: int, choose: Callable[[int, Anchors], Array]) -> tuple[UpperLatents, list[Anchors]]:
        """Walks from the code down; `choose(level, anchors)` supplies each level's latents."""
        anchors = [Anchors(jnp.zeros((batch, 1, 3), jnp.float32), jnp.zeros((batch, 1, 0), jnp.float32))]
        values = []
        for level, unfold in enumerate(self.unfolds):
            values.append(choose(level, anchors[level]))
            anchors.append(unfold(anchors[level], values[level]))
        return UpperLatents(tuple(values), tuple(below.positions for below in anchors[1:])), anchors[:-1]

    def encode(self, points: Array, key: Array | None) -> tuple[UpperLatents, list[Anchors], list[Gaussian]]:
        """(B, N, 3) -> a draw from the posterior (its mean without a key), each level's anchors, and the posterior."""
        posteriors = []

        def choose(level: int, anchors: Anchors) -> Array:
            posteriors.append(self.encoders[level](points, anchors))
            return posteriors[level].sample(None if key is None else jax.random.fold_in(key, level))

        return *self.descend(len(points), choose), posteriors
