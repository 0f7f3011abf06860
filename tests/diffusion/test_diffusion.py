"""The samplers and distillation, on data for which the best denoiser has a closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

from mlpcm_jax.diffusion import consistency, schedule, solvers
from mlpcm_jax.diffusion.matching import matching_losses

MEAN, STD = 1.5, 0.5
KEYS = jax.random.split(jax.random.key(0), 20)


def v_of(clean, noisy, time):
    alpha, sigma = schedule.scales(time, noisy)
    return (alpha * noisy - clean) / jnp.maximum(sigma, 1e-6)


def gaussian_denoiser(noisy, time):
    alpha, sigma = schedule.scales(time, noisy)
    gain = (noisy - alpha * MEAN) / (alpha**2 * STD**2 + sigma**2)
    return alpha * sigma * gain - sigma * (MEAN + alpha * STD**2 * gain)


def gaussian_flow(noisy, time, to):
    """The ODE keeps each sample's z-score."""
    (a, s), (b, t) = schedule.scales(time, noisy), schedule.scales(to, noisy)
    return b * MEAN + (noisy - a * MEAN) * jnp.sqrt((b**2 * STD**2 + t**2) / (a**2 * STD**2 + s**2))


def test_schedule_is_the_product_of_equation_4():
    alpha_bar = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))
    alpha, sigma = schedule.scales(jnp.arange(1001.0), jnp.zeros(1001))
    np.testing.assert_allclose(alpha, np.sqrt([1, *alpha_bar]), rtol=1e-5)
    np.testing.assert_allclose(sigma, np.sqrt([0, *(1 - alpha_bar)]), rtol=1e-4)


@pytest.mark.parametrize(("solver", "steps"), [("ddpm", 1000), ("ddim", 300), ("heun", 40)])
def test_samplers_recover_a_gaussian(solver, steps):
    samples = np.ravel(solvers.sample(gaussian_denoiser, KEYS, (1000,), solver, steps))
    assert samples.mean() == pytest.approx(MEAN, abs=0.015)
    assert samples.std() == pytest.approx(STD, rel=0.02)
    assert stats.kstest(samples, stats.norm(MEAN, STD).cdf).statistic < 0.015


@pytest.mark.parametrize(("solver", "order"), [("ddim", 1), ("heun", 2)])
def test_convergence_order(solver, order):
    start, step = jnp.linspace(-2, 2, 9)[None], jax.jit(solvers.ODE_STEPS[solver], static_argnums=0)
    counts, errors = [8, 16, 32, 64], []
    for count in counts:
        noisy, times = start, jnp.linspace(612, 100, count + 1)[:, None]
        for i in range(count):
            noisy = step(gaussian_denoiser, noisy, times[i], times[i + 1])
        errors.append(jnp.abs(noisy - gaussian_flow(start, times[0], times[-1])).max())
    assert -np.polyfit(np.log(counts), np.log(errors), 1)[0] == pytest.approx(order, abs=0.12)


@pytest.mark.parametrize("on_noise", [False, True])
def test_denoising_loss_of_the_best_denoiser_is_the_posterior_variance(on_noise):
    clean = MEAN + STD * jax.random.normal(jax.random.key(1), (1000, 200))
    alpha_bar = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))
    wanted = np.mean((alpha_bar if on_noise else 1) * STD**2 / (alpha_bar * STD**2 + 1 - alpha_bar))
    found = schedule.denoising_loss(gaussian_denoiser, clean, jax.random.key(2), 1.0, on_noise)
    assert found == pytest.approx(wanted, rel=0.02)


def test_boundary_condition_holds_for_any_network(random):
    noisy = jnp.asarray(random.normal(size=(3, 7, 4)), jnp.float32)
    found = consistency.consistency_function(lambda z, t: 1e3 * jnp.sin(z) + 5, noisy, jnp.zeros(3))
    np.testing.assert_array_equal(found, noisy)


@pytest.mark.parametrize("steps", range(1, consistency.MAX_STEPS + 1))
def test_the_exact_consistency_function_samples_exactly(steps):
    times = consistency.sampling_times(steps, 400, 80)
    assert len(times) == steps
    assert times[0] == schedule.STEPS
    assert (np.diff(times) < 0).all()
    samples = consistency.sample(lambda z, t: v_of(gaussian_flow(z, t, 0 * t), z, t), KEYS, (1000,), times)
    assert (samples.mean(), samples.std()) == pytest.approx((MEAN, STD), abs=0.02)


@pytest.mark.parametrize(("solver", "huber"), [("ddim", 0.0), ("heun", 0.5)])
def test_a_distilled_student_does_in_one_step_what_its_teacher_does_in_many(solver, huber):
    """The data is two clusters. The teacher's own one-step answer is the empty middle."""
    intervals, modes = 16, jnp.array([-1.0, 1.0])

    def teacher(noisy, time):
        alpha, sigma = (scale[..., None] for scale in schedule.scales(time, noisy))
        offset, variance = noisy[..., None] - alpha * modes, alpha**2 * 0.09 + sigma**2
        means = modes + alpha * 0.09 * offset / variance
        return v_of((jax.nn.softmax(-(offset**2) / (2 * variance)) * means).sum(-1), noisy, time)

    def student(params):
        def denoiser(noisy, time):
            hidden = jnp.concatenate([noisy, *schedule.scales(time, noisy), jnp.ones_like(noisy)], -1)
            return teacher(noisy, time) + jnp.tanh(jnp.tanh(hidden @ params[0]) @ params[1]) @ params[2]

        return denoiser

    optimizer = optax.adam(optax.linear_schedule(1e-2, 0, 6000))

    def update(carry, key):
        params, state = carry
        keys = jax.random.split(key, 3)
        clean = jax.random.choice(keys[0], modes, (256, 1)) + 0.3 * jax.random.normal(keys[1], (256, 1))
        options = {"solver": solver, "intervals": intervals, "power": 2.0, "huber": huber}
        gradient = jax.grad(
            lambda p: consistency.distillation_loss(student(p), student(params), teacher, clean, keys[2], **options)
        )(params)
        updates, state = optimizer.update(gradient, state)
        return (optax.apply_updates(params, updates), state), None

    params = [jax.random.normal(KEYS[0], (4, 32)), jax.random.normal(KEYS[1], (32, 32)) / 6, jnp.zeros((32, 1))]
    (params, _), _ = jax.lax.scan(update, (params, optimizer.init(params)), jax.random.split(KEYS[2], 6000))
    keys = jax.random.split(KEYS[3], 2000)
    many_steps = solvers.sample(teacher, keys, (1,), solver, intervals)
    assert jnp.abs(consistency.sample(teacher, keys, (1,), (1000.0,)) - many_steps).mean() > 0.8
    assert jnp.abs(consistency.sample(student(params), keys, (1,), (1000.0,)) - many_steps).mean() < 0.08


def test_matching_pushes_gaussian_samples_along_the_kl_gradient():
    """With exact denoisers of N(m, 1) and N(0, 1), samples are pushed towards 0, and at m = 0 not at all."""

    def exact(mean):
        def v(noisy, time):
            alpha, sigma = schedule.scales(time, noisy)
            clean = mean + alpha * (noisy - alpha * mean)
            return (alpha * noisy - clean) / sigma

        return v

    def gradient(mean):
        def loss(shift):
            made = shift + jax.random.normal(jax.random.key(0), (64, 50, 3))
            return matching_losses(made, exact(0.0), exact(mean), jax.random.key(1), 300.0)

        return np.array(jax.jacobian(loss)(mean))

    assert gradient(0.0) == pytest.approx([0, 0], abs=1e-5)
    (up, critic), (down, _) = gradient(0.2), gradient(-0.2)
    assert up > 0.05
    assert down == pytest.approx(-up, rel=0.05)
    assert critic == 0
