"""The upper latents: a shape code and levels of super-points, each of which says where the next level lies.

The code unfolds into the places of the first super-points, their latents unfold into the next level's places, and
the last level unfolds into a sketch of the surface. A Chamfer loss on every set of places makes the latents
describe the shape, which nothing in the paper's objective does.
"""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from mlpcm_jax.models.blocks import SetAbstraction
from mlpcm_jax.models.config import ModelConfig
from mlpcm_jax.models.layers import LatentIntegration, Linear, compute_type, fourier, normalize, silu, thin

_LOG_STD_START = -2.0


class Upper(NamedTuple):
    """Z¹ to Z^L with what they imply, from the code down."""

    values: tuple[Array, ...]
    """(B, N_l, C_l) for each level."""
    places: tuple[Array, ...]
    """(B, ·, 3) that each level unfolds into: where the next level's super-points lie, and last the sketch."""


class Slots(NamedTuple):
    """What is known of a level before its latents are."""

    places: Array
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


class Unfold(nn.Module):
    """Turns one level's latents into the next level's slots."""

    config: ModelConfig
    children: int

    @nn.compact
    def __call__(self, slots: Slots, values: Array) -> Slots:
        latents, dtype = self.config.latents, compute_type(self.config.precision)
        batch, parents, _ = values.shape
        hidden = Linear(latents.code_width if parents == 1 else latents.width)(values.astype(dtype), slots.context)
        hidden = LatentIntegration()(LatentIntegration()(hidden))
        hidden = silu(normalize(hidden))

        def per_child(rows: Array) -> Array:
            return jnp.repeat(rows, self.children // parents, 1)

        offsets = Linear(3 * self.children // parents, name="offsets")(hidden.astype(jnp.float32))
        places = per_child(slots.places) + offsets.reshape(batch, -1, 3) / parents ** (1 / 3)
        if self.children not in latents.super_points:  # The sketch has no latents, so it needs no context.
            return Slots(places, places[..., :0])
        identity = self.param("identity", nn.initializers.normal(0.5), (self.children, latents.width))
        context = per_child(Linear(latents.width)(hidden)) + Linear(latents.width)(fourier(places, 2).astype(dtype))
        return Slots(places, context + identity.astype(dtype))


class LevelEncoder(nn.Module):
    """q(Z^l | Z^(l+1), X) of Eq. 1: pools the whole cloud for the code, and a neighbourhood for a super-point."""

    config: ModelConfig
    channels: int

    @nn.compact
    def __call__(self, points: Array, slots: Slots) -> Gaussian:
        latents, count = self.config.latents, slots.places.shape[1]
        points, _ = thin(points, self.config.points)
        features = fourier(points, 2).astype(compute_type(self.config.precision))
        if count == 1:
            features = Linear(latents.code_width // 2)(nn.relu(Linear(latents.width // 2)(features)))
            hidden = Linear(latents.code_width)(normalize(features.max(1, keepdims=True)))
        else:
            pool = SetAbstraction((latents.width // 2,) * 2, min(32, self.config.points), self.config.implementation)
            pooled = pool(features, points, jax.lax.stop_gradient(slots.places), slots.context)
            hidden = Linear(latents.width)(normalize(pooled), slots.context)
        hidden = normalize(LatentIntegration()(hidden)).astype(jnp.float32)
        return Gaussian(Linear(self.channels)(hidden), Linear(self.channels, zero=True)(hidden) + _LOG_STD_START)


class Hierarchy(nn.Module):
    config: ModelConfig

    def setup(self) -> None:
        latents = self.config.latents
        children = (*latents.super_points, latents.sketch_points)
        self.encoders = [LevelEncoder(self.config, channels) for _, channels in latents.upper_shapes]
        self.unfolds = [Unfold(self.config, children[level]) for level in range(len(latents.upper_shapes))]

    def descend(self, batch: int, choose: Callable[[int, Slots], Array]) -> tuple[Upper, list[Slots]]:
        """Walks from the code down; `choose(level, slots)` supplies each level's latents."""
        slots = [Slots(jnp.zeros((batch, 1, 3), jnp.float32), jnp.zeros((batch, 1, 0), jnp.float32))]
        values = []
        for level, unfold in enumerate(self.unfolds):
            values.append(choose(level, slots[level]))
            slots.append(unfold(slots[level], values[level]))
        return Upper(tuple(values), tuple(below.places for below in slots[1:])), slots[:-1]

    def encode(self, points: Array, key: Array | None) -> tuple[Upper, list[Slots], list[Gaussian]]:
        """(B, N, 3) -> a draw from the posterior (its mean without a key), each level's slots, and the posterior."""
        posteriors = []

        def choose(level: int, slots: Slots) -> Array:
            posteriors.append(self.encoders[level](points, slots))
            return posteriors[level].sample(None if key is None else jax.random.fold_in(key, level))

        return *self.descend(len(points), choose), posteriors
