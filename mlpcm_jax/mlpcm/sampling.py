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
from mlpcm_jax.diffusion.schedule import STEPS, Denoiser, Start, guided
from mlpcm_jax.io.model_file import Weights
from mlpcm_jax.mlpcm.config import ModelConfig
from mlpcm_jax.mlpcm.networks.hierarchy import Anchors, Context, UpperLatents
from mlpcm_jax.mlpcm.networks.priors import PointDenoiser, UpperDenoiser
from mlpcm_jax.mlpcm.networks.vae import VAE
from mlpcm_jax.ops import fusion
from mlpcm_jax.runtime.checks import whole_number

Sampler = Literal["consistency", "ddpm", "ddim", "heun"]

_CLASS_STREAM = 1000  # Folded into a key, where the levels fold in their numbers.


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


def point_denoiser(config: ModelConfig, params: Any, context: Context, dropout: Array | None = None) -> Denoiser:
    return lambda noisy, time: _apply(PointDenoiser(config), params, noisy, time, context, dropout=dropout)


def upper_denoiser(config: ModelConfig, params: Any, anchors: Anchors, condition: Array | None) -> Denoiser:
    # It is called inside the VAE's descent, and must not become its submodule.
    return lambda noisy, time: _apply(UpperDenoiser(config, parent=None), params, noisy, time, anchors, condition)


def hidden_condition(config: ModelConfig, batch: int) -> Array | None:
    """What every prior and the student are given for a shape of which nothing is known."""
    return jnp.zeros((batch, 1, config.condition_size), jnp.float32) if config.condition_size else None


def coarse_start(config: ModelConfig, upper: UpperLatents, batch: int, points: int) -> Array:
    """(B, N, 3 + D_h) that is noised to begin sampling Z⁰: the coarse cloud, or zeros where nothing would be left."""
    clean = jnp.zeros((batch, points, 3 + config.latents.extra_channels), jnp.float32)
    if config.start_time < STEPS:
        # The coarse cloud lists one super-point's patch after another, but a sample's first rows must cover the shape.
        coarse, rows = upper.positions[-1], np.random.RandomState(0).permutation(points)
        clean = clean.at[..., :3].set(coarse[:, rows * coarse.shape[1] // points])
    return clean


def seed_words(seed: int) -> np.ndarray:
    """(2,) uint32."""
    return np.array(divmod(whole_number("seed", seed, 0, 2**64 - 1), 2**32), np.uint32)


def shape_keys(seed: Array, numbers: Array) -> Array:
    """(2,) uint32, (B,) -> (2, B): each shape's keys for its upper latents and for its points."""
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    return jax.vmap(lambda number: jax.random.split(jax.random.fold_in(key, number)))(numbers).T


def descend(config: ModelConfig, weights: Weights, values: Sequence[Array], batch: int) -> UpperLatents:
    """The upper latents with these `values`, and the positions that they decode into."""
    return run_vae(config, weights, "descend", batch, lambda level, _: values[level])


def sample_upper(
    config: ModelConfig,
    weights: Weights,
    keys: Array,
    condition: Array | None = None,
    guidance: Array | None = None,
    start: tuple[Sequence[Array], Array] | None = None,
) -> UpperLatents:
    """(B,) keys -> upper latents from their prior, coarse to fine.

    `condition` is (B, 1, size). `start` is each level's latents, and the time (B,) to noise them to.
    """

    def unconditional(level: int, anchors: Anchors) -> Denoiser:
        if config.upper_prior.kind == "normal":  # For N(0, I), the best estimate of v is 0.
            return lambda noisy, time: jnp.zeros_like(noisy)
        return upper_denoiser(config, weights[f"upper_{level}"], anchors, hidden_condition(config, len(keys)))

    def choose(level: int, anchors: Anchors) -> Array:
        level_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, level)
        shape, denoiser = config.latents.upper_shapes[level], unconditional(level, anchors)
        network = f"upper_{level}" if config.condition_size else "class_prior" if level == 0 else None
        if condition is not None and network in weights:
            denoiser = guided(upper_denoiser(config, weights[network], anchors, condition), denoiser, guidance)
        elif config.upper_prior.kind == "normal":
            noise = schedule.normal(level_keys, shape)
            return noise if start is None else schedule.add_noise(start[0][level], noise, start[1])
        noised = start and (start[0][level], start[1])
        values = solvers.sample(denoiser, level_keys, shape, "ddim", config.sampling.upper_steps, noised, config.fusion)
        return values if start else config.sampling.upper_spread * values

    return run_vae(config, weights, "descend", len(keys), choose)


def sample_points(
    config: ModelConfig,
    weights: Weights,
    keys: Array,
    upper: UpperLatents,
    sampler: Sampler,
    steps: int,
    condition: Array | None = None,
    guidance: Array | None = None,
    start: Start | None = None,
) -> Array:
    """(B,) keys -> (B, N, 3): Z⁰ from its prior given `upper` and the `condition` (B, 1, size), decoded."""
    if not config.latents.point_level:
        return upper.positions[-1]
    # Only the first student has learned on real shapes, as an edit needs.
    student = "refined" if "refined" in weights and start is None else "student"
    params = weights[student if sampler == "consistency" else "teacher"]
    denoiser = point_denoiser(config, params, Context(upper, hidden_condition(config, len(keys))))
    if condition is not None and config.condition_size:
        denoiser = guided(point_denoiser(config, params, Context(upper, condition)), denoiser, guidance)
    latest = config.first_time(steps) if sampler == "consistency" and start is None else config.start_time
    if start is None and latest < STEPS:
        coarse = coarse_start(config, upper, len(keys), config.sampling.points)
        start = coarse, jnp.full(len(keys), latest, jnp.float32)
    sampling, shape = config.sampling, (config.sampling.points, 3 + config.latents.extra_channels)
    if sampler == "consistency":
        factor = sampling.refined_renoise if student == "refined" else 1
        renoise = factor * sampling.first_renoise, factor * sampling.last_renoise
        times = consistency.sampling_times(steps, *renoise, latest)
        return decode(config, weights, consistency.sample(denoiser, keys, shape, times, start, config.fusion))
    return decode(config, weights, solvers.sample(denoiser, keys, shape, sampler, steps, start, config.fusion))


@functools.partial(jax.jit, static_argnames="config")
def drawn_classes(config: ModelConfig, seed: Array, numbers: Array) -> Array | None:
    """(B, classes): those of the shapes for which none is asked, in a model that reads classes."""
    if not (config.condition_size and config.condition.counts):
        return None
    logits, keys = np.log(config.condition.counts, dtype=np.float32), shape_keys(seed, numbers)[0]
    drawn = jax.vmap(lambda key: jax.random.categorical(jax.random.fold_in(key, _CLASS_STREAM), logits))(keys)
    return jax.nn.one_hot(drawn, config.condition_size, dtype=jnp.float32)


@functools.partial(jax.jit, static_argnames=("config", "sampler", "steps"))
def generate(
    config: ModelConfig,
    weights: Weights,
    seed: Array,
    numbers: Array,
    sampler: Sampler,
    steps: int,
    condition: Array | None = None,
    guidance: Array | None = None,
) -> Array:
    """Noise to decoded points, (B, N, 3).

    `seed` is (2,) uint32, `numbers` (B,) says which of its shapes, and `condition` is (B, size). Without that, a model
    that reads classes draws each shape's, as often as the training shapes had it.
    """
    upper_keys, point_keys = shape_keys(seed, numbers)
    condition = drawn_classes(config, seed, numbers) if condition is None else condition
    condition = None if condition is None else condition[:, None]
    upper = sample_upper(config, weights, upper_keys, condition, guidance)
    return sample_points(config, weights, point_keys, upper, sampler, steps, condition, guidance)


@functools.partial(jax.jit, static_argnames="config")
def encode(config: ModelConfig, weights: Weights, points: Array) -> tuple[Array, UpperLatents]:
    """(B, N, 3) -> the posterior means of Z⁰ and the upper latents."""
    return fusion.call(config.fusion, lambda: run_vae(config, weights, "encode", points)[:2])


@functools.partial(jax.jit, static_argnames="config")
def decode(config: ModelConfig, weights: Weights, latent_points: Array) -> Array:
    """(B, N, 3 + D_h) -> (B, N, 3)."""
    return fusion.call(config.fusion, lambda: run_vae(config, weights, "decode", latent_points))
