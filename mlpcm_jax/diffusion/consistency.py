"""The consistency function (Eq. 11), its distillation (Eq. 12) and few-step sampling."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mlpcm_jax.diffusion.schedule import STEPS, Denoiser, Start, add_noise, normal, predict, stratified
from mlpcm_jax.diffusion.solvers import ODE_STEPS
from mlpcm_jax.ops import Implementation, fusion

MAX_STEPS = 8


def consistency_function(denoiser: Denoiser, noisy: Array, time: Array) -> Array:
    """f(z_t, t), Eq. 11, with the c_skip and c_out of latent consistency models. f(z, 0) = z for any network.

    Between times 0 and 1 the two add up to as much as 1.25, which swells a shape, so samplers stay out of there.
    """
    scaled = 10 * time.reshape(-1, *[1] * (noisy.ndim - 1))
    total = scaled**2 + 0.25
    return 0.25 / total * noisy + scaled / jnp.sqrt(total) * predict(denoiser, noisy, time)[0]


def distillation_loss(
    student: Denoiser,
    target: Denoiser,
    teacher: Denoiser,
    clean: Array,
    key: Array,
    *,
    solver: Literal["ddim", "heun"],
    intervals: int,
    power: float,
    huber: float,
    latest: float = STEPS,
) -> Array:
    """Eq. 12 on `clean` (B, ..., C), from the time `latest` · uᵖ to that of u - 1 / intervals.

    u is continuous, so that a sampler or an edit may ask the student at any time. `latest` itself, where every sample
    starts, is drawn as often as one interval is.

    The distance is squared if `huber` is 0. Otherwise it is each point's pseudo-Huber distance, √(d² + c²) - c,
    under which a point torn between two surfaces picks one and does not settle between them.
    """
    time_key, noise_key = jax.random.split(key)
    u = jnp.minimum((1 + 1 / intervals) * stratified(time_key, len(clean)), 1)
    time, to = jnp.maximum(latest * u**power, 1), latest * jnp.maximum(u - 1 / intervals, 0) ** power
    to = jnp.where(to < 1, 0, to)
    noisy = add_noise(clean, jax.random.normal(noise_key, clean.shape, jnp.float32), time)
    wanted = lax.stop_gradient(consistency_function(target, ODE_STEPS[solver](teacher, noisy, time, to), to))
    squared = ((consistency_function(student, noisy, time) - wanted) ** 2).sum(-1)
    return jnp.mean(jnp.sqrt(squared + huber**2) - huber if huber else squared)


def sampling_times(steps: int, first: float, last: float, start: float = STEPS) -> tuple[float, ...]:
    """`start`, then times falling geometrically from `first` to `last`. A lone second step takes their middle."""
    later = [np.sqrt(first * last)] if steps == 2 else np.geomspace(first, last, steps - 1)
    return (start, *map(float, later))


def sample(
    student: Denoiser,
    keys: Array,
    shape: tuple[int, ...],
    times: tuple[float, ...],
    start: Start | None = None,
    implementation: Implementation = "xla",
) -> Array:
    """(B,) keys -> (B, *shape). Each step noises the last estimate afresh and maps it back to time 0.

    From a `start`, all times shrink in proportion to its own.
    """
    first, latest = start or (jnp.zeros((len(keys), *shape), jnp.float32), jnp.full(len(keys), times[0], jnp.float32))

    def step(clean: Array, i: Array) -> Array:
        time = jnp.asarray(np.divide(times, times[0]), jnp.float32)[i] * latest
        time = jnp.where(time < 1, 0, time)
        return consistency_function(student, add_noise(clean, normal(keys, shape, i), time), time)

    return fusion.fold(implementation, step, first, jnp.arange(len(times)))
