"""The forward process (Eq. 4): z_t = α_t z₀ + σ_t ε, with β linear from 1e-4 to 0.02 over 1,000 steps.

Time runs from 0 (clean) to `STEPS`, and may fall between whole steps.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

STEPS = 1000
_LOG_ALPHA_BAR = np.concatenate([[0], np.cumsum(np.log1p(-np.linspace(1e-4, 0.02, STEPS)))]).astype(np.float32)

Denoiser = Callable[[Array, Array], Array]
"""(z_t of shape (B, ...), t of shape (B,)) -> v = α ε - σ z₀, from which z₀ and ε both follow without a division."""

Start = tuple[Array, Array]
"""(z₀ of shape (B, ...), t of shape (B,)): a sampler begins from z₀ noised to t, in place of pure noise (SDEdit)."""


def scales(time: Array, like: Array) -> tuple[Array, Array]:
    """(B,) -> α_t and σ_t, shaped to multiply `like`, (B, ...)."""
    step = jnp.clip(time.astype(jnp.int32), 0, STEPS - 1)
    low, high = jnp.asarray(_LOG_ALPHA_BAR)[step], jnp.asarray(_LOG_ALPHA_BAR)[step + 1]
    log_alpha_bar = (low + (time - step) * (high - low)).reshape(-1, *[1] * (like.ndim - 1))
    return jnp.exp(log_alpha_bar / 2), jnp.sqrt(-jnp.expm1(log_alpha_bar))


def add_noise(clean: Array, noise: Array, time: Array) -> Array:
    alpha, sigma = scales(time, clean)
    return alpha * clean + sigma * noise


def predict(denoiser: Denoiser, noisy: Array, time: Array) -> tuple[Array, Array]:
    """The denoiser's estimates of z₀ and ε."""
    alpha, sigma = scales(time, noisy)
    v = denoiser(noisy, time)
    return alpha * noisy - sigma * v, sigma * noisy + alpha * v


def guided(conditional: Denoiser, unconditional: Denoiser, guidance: Array | None) -> Denoiser:
    """Classifier-free guidance (Ho and Salimans 2022). None stands for 1, and saves the second pass."""
    if guidance is None:
        return conditional
    return lambda noisy, time: guidance * conditional(noisy, time) + (1 - guidance) * unconditional(noisy, time)


def normal(keys: Array, shape: tuple[int, ...], draw: int | Array = 0) -> Array:
    """(B,) keys -> (B, *shape). With a key for each shape, a sample does not depend on its batch."""
    return jax.vmap(lambda key: jax.random.normal(jax.random.fold_in(key, draw), shape, jnp.float32))(keys)


def stratified(key: Array, count: int) -> Array:
    """(count,) in (0, 1]: each uniform, and together evenly spread, which steadies the gradient."""
    return 1 - (jax.random.uniform(key, dtype=jnp.float32) + jnp.arange(count, dtype=jnp.float32) / count) % 1


def denoising_loss(
    denoiser: Denoiser, clean: Array, key: Array, power: float, on_noise: bool = False, latest: float = STEPS
) -> Array:
    """The mean squared error of v, or of ε (Eq. 7), at times `latest` · uᵖ."""
    time_key, noise_key = jax.random.split(key)
    time = jnp.ceil(latest * stratified(time_key, len(clean)) ** power)
    noise = jax.random.normal(noise_key, clean.shape, jnp.float32)
    alpha, sigma = scales(time, clean)
    error = denoiser(add_noise(clean, noise, time), time) - (alpha * noise - sigma * clean)
    return jnp.mean((alpha * error if on_noise else error) ** 2)
