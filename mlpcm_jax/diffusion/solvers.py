"""Many-step samplers. A step takes z (B, ...) from `time` down to `to`, both (B,)."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from mlpcm_jax.diffusion.schedule import STEPS, Denoiser, Start, add_noise, normal, predict, scales
from mlpcm_jax.ops import Implementation, fusion

Solver = Literal["ddpm", "ddim", "heun"]


def ddim_step(denoiser: Denoiser, noisy: Array, time: Array, to: Array) -> Array:
    """Euler's step on the probability-flow ODE, which reads d(z/α) = ε d(σ/α). Eq. 10 misprints it."""
    return add_noise(*predict(denoiser, noisy, time), to)


def heun_step(denoiser: Denoiser, noisy: Array, time: Array, to: Array) -> Array:
    """Heun's step on the same ODE. A step to time 0, where ε is undefined, stays Euler's."""
    clean, noise = predict(denoiser, noisy, time)
    euler = add_noise(clean, noise, to)
    _, next_noise = predict(denoiser, euler, to)
    (alpha, sigma), (next_alpha, next_sigma) = scales(time, noisy), scales(to, noisy)
    correction = (next_sigma - next_alpha * sigma / alpha) * (next_noise - noise) / 2
    return euler + jnp.where(next_sigma > 0, correction, 0)


def ddpm_step(denoiser: Denoiser, noisy: Array, time: Array, to: Array, fresh: Array) -> Array:
    """Eq. 6 with variance β_t. The paper's variance of 1 would turn unit data into a spread of 16."""
    (alpha, sigma), (next_alpha, next_sigma) = scales(time, noisy), scales(to, noisy)
    kept = alpha / next_alpha
    beta = 1 - kept**2
    mean = (noisy - beta / sigma * predict(denoiser, noisy, time)[1]) / kept
    return mean + jnp.where(next_sigma > 0, jnp.sqrt(beta), 0) * fresh


ODE_STEPS = {"ddim": ddim_step, "heun": heun_step}


def sample(
    denoiser: Denoiser,
    keys: Array,
    shape: tuple[int, ...],
    solver: Solver,
    steps: int,
    start: Start | None = None,
    implementation: Implementation = "xla",
) -> Array:
    """(B,) keys -> (B, *shape), from pure noise or from `start`.

    DDPM's times are even, so that 1,000 steps are the paper's chain. The ODE solvers' crowd towards time 0,
    where trajectories bend.
    """
    times = jnp.asarray(STEPS * np.linspace(1, 0, steps + 1) ** (1 if solver == "ddpm" else 2), jnp.float32)
    noise, scale = normal(keys, shape), jnp.ones(len(keys), jnp.float32) if start is None else start[1] / STEPS

    def step(noisy: Array, i: Array) -> Array:
        time, to = scale * times[i], scale * times[i + 1]
        if solver == "ddpm":
            return ddpm_step(denoiser, noisy, time, to, normal(keys, shape, i + 1))
        return ODE_STEPS[solver](denoiser, noisy, time, to)

    return fusion.fold(
        implementation, step, noise if start is None else add_noise(start[0], noise, start[1]), jnp.arange(steps)
    )
