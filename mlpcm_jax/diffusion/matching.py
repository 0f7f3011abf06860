"""Distribution matching (Yin et al. 2024): moves a one-step generator's samples towards the teacher's."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from mlpcm_jax.diffusion.schedule import Denoiser, add_noise, scales, stratified

_EARLIEST = 5.0  # The earliest time at which samples are compared.


def matching_losses(made: Array, teacher: Denoiser, critic: Denoiser, key: Array, latest: float) -> tuple[Array, Array]:
    """For the generator's samples (B, N, C): its loss, and the critic's. Each has a gradient for that network alone.

    The critic learns to denoise these samples. Its clean estimate less the teacher's is then the gradient of
    KL(generator ‖ teacher) at that noise level. One pass of the critic serves both losses.
    """
    time_key, noise_key = jax.random.split(key)
    time = _EARLIEST + (latest - _EARLIEST) * stratified(time_key, len(made)) ** 2
    fixed, noise = lax.stop_gradient(made), jax.random.normal(noise_key, made.shape, jnp.float32)
    noisy, (alpha, sigma) = add_noise(fixed, noise, time), scales(time, made)
    own, wanted = critic(noisy, time), teacher(noisy, time)
    # Dividing by the teacher's correction to the coordinates weighs all noise levels alike.
    size = jnp.abs(fixed - (alpha * noisy - sigma * wanted))[..., :3].mean((1, 2), keepdims=True)
    push = lax.stop_gradient(sigma * (wanted - own) / size)
    # Half the squared distance to where the push leads has the push as its gradient, and a value worth logging.
    generator_loss = 0.5 * ((made - (fixed - push)) ** 2).sum(-1).mean()
    return generator_loss, jnp.mean((own - (alpha * noise - sigma * fixed)) ** 2)
