"""The compiled graphs of a trained model, in normalised units. Each is a pure function of its weights."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mlpcm_jax.diffusion import consistency, schedule, solvers
from mlpcm_jax.inference.model_file import Weights
from mlpcm_jax.models.config import ModelConfig
from mlpcm_jax.models.hierarchy import Slots, Upper
from mlpcm_jax.models.priors import PointDenoiser, UpperDenoiser
from mlpcm_jax.models.vae import VAE
from mlpcm_jax.ops import fusion
from mlpcm_jax.schema import whole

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


def class_slots(config: ModelConfig, labels: Array) -> Slots:
    """(B,) places in `config.classes` -> what the class prior knows of the shape code."""
    context = jax.nn.one_hot(labels[:, None], len(config.classes), dtype=jnp.float32)
    # Scaled so that the class weighs as much in the first layer as the whole code does.
    return Slots(jnp.zeros((len(labels), 1, 3), jnp.float32), context * config.latents.code_size**0.5)


def seed_words(seed: int) -> np.ndarray:
    """(2,) uint32."""
    return np.array(divmod(whole("seed", seed, 0, 2**64 - 1), 2**32), np.uint32)


def shape_keys(seed: Array, numbers: Array) -> Array:
    """(2,) uint32, (B,) -> (2, B): each shape's keys for its upper latents and for its points."""
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    return jax.vmap(lambda number: jax.random.split(jax.random.fold_in(key, number)))(numbers).T


def sample_upper(
    config: ModelConfig,
    weights: Weights,
    keys: Array,
    label: Array | None = None,
    start: tuple[Sequence[Array], Array] | None = None,
) -> Upper:
    """(B,) keys -> upper latents from their prior, coarse to fine. `start` is each level's latents, and a time."""

    def choose(level: int, slots: Slots) -> Array:
        level_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, level)
        shape, network = config.latents.upper_shapes[level], f"upper_{level}"
        if label is not None and level == 0:
            network, slots = "class_prior", class_slots(config, jnp.full(len(keys), label))
        elif config.upper_prior.kind == "normal":
            noise = schedule.normal(level_keys, shape)
            return noise if start is None else schedule.add_noise(start[0][level], noise, start[1])
        denoiser, steps = upper_denoiser(config, weights[network], slots), config.sampling.upper_steps
        noised = start and (start[0][level], start[1])
        values = solvers.sample(denoiser, level_keys, shape, "ddim", steps, noised, config.implementation)
        return values if start else config.sampling.upper_spread * values

    return run_vae(config, weights, "descend", len(keys), choose)


def sample_points(
    config: ModelConfig,
    weights: Weights,
    keys: Array,
    upper: Upper,
    sampler: Sampler,
    steps: int,
    start: schedule.Start | None = None,
) -> Array:
    """(B,) keys -> (B, N, 3): Z⁰ from its prior given `upper`, decoded."""
    if not config.latents.point_level:
        return upper.places[-1]
    shape = (config.sampling.points, 3 + config.latents.extra_channels)
    if sampler == "consistency":
        # Only the first student has learned every time, and on real shapes, as an edit needs.
        refined, sampling = "refined" in weights and start is None, config.sampling
        share, student = (sampling.refined_renoise, weights["refined"]) if refined else (1, weights["student"])
        times = consistency.sampling_times(steps, share * sampling.first_renoise, share * sampling.last_renoise)
        latent = consistency.sample(
            point_denoiser(config, student, upper), keys, shape, times, start, config.implementation
        )
    else:
        teacher = point_denoiser(config, weights["teacher"], upper)
        latent = solvers.sample(teacher, keys, shape, sampler, steps, start, config.implementation)
    return decode(config, weights, latent)


@functools.partial(jax.jit, static_argnames=("config", "sampler", "steps"))
def generate(
    config: ModelConfig,
    weights: Weights,
    seed: Array,
    numbers: Array,
    sampler: Sampler,
    steps: int,
    label: Array | None = None,
) -> Array:
    """Noise to decoded points, (B, N, 3). `seed` is (2,) uint32, and `numbers` (B,) says which of its shapes."""
    upper_keys, point_keys = shape_keys(seed, numbers)
    return sample_points(config, weights, point_keys, sample_upper(config, weights, upper_keys, label), sampler, steps)


@functools.partial(jax.jit, static_argnames="config")
def encode(config: ModelConfig, weights: Weights, points: Array) -> tuple[Array, Upper]:
    """(B, N, 3) -> the posterior means of Z⁰ and the upper latents."""
    return fusion.call(config.implementation, lambda: run_vae(config, weights, "encode", points)[:2])


@functools.partial(jax.jit, static_argnames="config")
def decode(config: ModelConfig, weights: Weights, latent_points: Array) -> Array:
    """(B, N, 3 + D_h) -> (B, N, 3)."""
    return fusion.call(config.implementation, lambda: run_vae(config, weights, "decode", latent_points))
