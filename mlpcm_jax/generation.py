"""The compiled graphs of a trained model, in normalised units. Each is a pure function of its weights."""

import functools
from typing import Any, Literal

import flax.linen as nn
import jax
from jax import Array

from mlpcm_jax.diffusion import consistency, schedule, solvers
from mlpcm_jax.models.config import ModelConfig
from mlpcm_jax.models.hierarchy import Slots, Upper
from mlpcm_jax.models.priors import PointDenoiser, UpperDenoiser
from mlpcm_jax.models.vae import VAE

Weights = dict[str, Any]
"""Parameters by network: "vae", then "upper_0", "upper_1", ... and "teacher", then "student"."""

Sampler = Literal["consistency", "ddpm", "ddim", "heun"]


def networks(config: ModelConfig, sampler: Sampler) -> set[str]:
    """The networks that `sampler` needs beside the VAE."""
    learned = len(config.latents.upper_shapes) if config.upper_prior.kind == "learned" else 0
    upper = {f"upper_{level}" for level in range(learned)}
    return upper | {"student" if sampler == "consistency" else "teacher"} if config.latents.point_level else upper


def _apply(network: nn.Module, params: Any, *arguments: Any, dropout: Array | None = None, **options: Any) -> Any:
    rngs = None if dropout is None else {"dropout": dropout}
    return network.apply({"params": params}, *arguments, rngs=rngs, **options)


def run_vae(config: ModelConfig, weights: Weights, method: str, *arguments: Any, dropout: Array | None = None) -> Any:
    return _apply(VAE(config), weights["vae"], *arguments, dropout=dropout, method=method)


def point_denoiser(config: ModelConfig, params: Any, upper: Upper, dropout: Array | None = None) -> schedule.Denoiser:
    return lambda noisy, time: _apply(PointDenoiser(config), params, noisy, time, upper, dropout=dropout)


def upper_denoiser(config: ModelConfig, params: Any, slots: Slots) -> schedule.Denoiser:
    # It is called inside the VAE's descent, and must not become its submodule.
    return lambda noisy, time: _apply(UpperDenoiser(config, parent=None), params, noisy, time, slots)


def sample_upper(config: ModelConfig, weights: Weights, keys: Array) -> Upper:
    """(B,) keys -> upper latents from their prior, coarse to fine."""

    def choose(level: int, slots: Slots) -> Array:
        level_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, level)
        shape = config.latents.upper_shapes[level]
        if config.upper_prior.kind == "normal":
            return schedule.normal(level_keys, shape)
        denoiser = upper_denoiser(config, weights[f"upper_{level}"], slots)
        return solvers.sample(denoiser, level_keys, shape, "ddim", config.sampling.upper_steps)

    return run_vae(config, weights, "descend", len(keys), choose)


def sample_points(
    config: ModelConfig, weights: Weights, keys: Array, upper: Upper, sampler: Sampler, steps: int
) -> Array:
    """(B,) keys -> (B, N, 3): Z⁰ from its prior given `upper`, decoded."""
    if not config.latents.point_level:
        return upper.places[-1]
    shape = (config.sampling.points, 3 + config.latents.extra_channels)
    if sampler == "consistency":
        times = consistency.sampling_times(steps, config.sampling.first_renoise, config.sampling.last_renoise)
        latent = consistency.sample(point_denoiser(config, weights["student"], upper), keys, shape, times)
    else:
        latent = solvers.sample(point_denoiser(config, weights["teacher"], upper), keys, shape, sampler, steps)
    return run_vae(config, weights, "decode", latent)


@functools.partial(jax.jit, static_argnames=("config", "sampler", "steps"))
def generate(config: ModelConfig, weights: Weights, seed: Array, numbers: Array, sampler: Sampler, steps: int) -> Array:
    """Noise to decoded points, (B, N, 3). `seed` is (2,) uint32, and `numbers` (B,) says which of its shapes."""
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    keys = jax.vmap(lambda number: jax.random.split(jax.random.fold_in(key, number)))(numbers)
    return sample_points(config, weights, keys[:, 1], sample_upper(config, weights, keys[:, 0]), sampler, steps)


@functools.partial(jax.jit, static_argnames="config")
def encode(config: ModelConfig, weights: Weights, points: Array) -> tuple[Array, Upper]:
    """(B, N, 3) -> the posterior means of Z⁰ and the upper latents."""
    return run_vae(config, weights, "encode", points)[:2]


@functools.partial(jax.jit, static_argnames="config")
def decode(config: ModelConfig, weights: Weights, latent_points: Array) -> Array:
    """(B, N, 3 + D_h) -> (B, N, 3)."""
    return run_vae(config, weights, "decode", latent_points)
