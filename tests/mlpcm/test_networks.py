import contextlib
import dataclasses

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import checked, perturbed, stages, tiny_config
from flax.traverse_util import flatten_dict
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, use_abstract_mesh
from scipy import integrate, stats

from mlpcm_jax import presets
from mlpcm_jax.diffusion import schedule
from mlpcm_jax.layers import Linear
from mlpcm_jax.mlpcm.networks.blocks import GroupNorm
from mlpcm_jax.mlpcm.networks.hierarchy import Context, Gaussian
from mlpcm_jax.mlpcm.networks.priors import PointDenoiser
from mlpcm_jax.mlpcm.networks.vae import VAE
from mlpcm_jax.mlpcm.sampling import generate
from mlpcm_jax.training.stage import Inputs
from mlpcm_jax.training.step import initial_state, train_step

KEY = jax.random.key(0)
CLOUDS = np.random.default_rng(0).normal(size=(2, 128, 3)).astype(np.float32)


def whole_model(**changes):
    """Every kind of block, as small as it goes."""
    config = tiny_config(model__latents__super_points=(8,), model__precision="float32", **changes)
    for network in (config.model.vae, config.model.denoiser):
        network.update(width=8, centres=(16, 4), neighbours=4, grids=(4, 0), down_blocks=(1, 0), up_blocks=(0, 1))
        network.update(group_widths=((8,), (8,)), up_widths=((8, 8), (8,)), head_size=8)
    return checked(config).model


def random_parameters(module, *inputs):
    like = jax.eval_shape(module.init, KEY, *inputs)
    return perturbed(jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), like))


@pytest.fixture(scope="module")
def start():
    vae = VAE(whole_model())
    return jax.jit(lambda: vae.init_with_output(KEY, CLOUDS, KEY)[0])()


def test_the_vae_starts_as_the_identity(start):
    decoded, encoding = start
    np.testing.assert_array_equal(encoding.posteriors[-1].mean[..., :3], CLOUDS)
    assert np.std(decoded - CLOUDS) == pytest.approx(np.exp(-6), rel=0.1)
    assert [values.shape[1:] for values in (*encoding.upper.values, encoding.points)] == [(1, 8), (8, 4), (128, 4)]


def test_kl_is_the_integral():
    q = stats.norm(0.7, 0.3)
    wanted = integrate.quad(lambda z: q.pdf(z) * (q.logpdf(z) - stats.norm.logpdf(z)), -5, 5)[0]
    assert Gaussian(jnp.full((1, 5, 2), 0.7), jnp.full((1, 5, 2), np.log(0.3))).kl()[0] == pytest.approx(10 * wanted)


def test_linear_equals_a_dense_layer_on_the_concatenation(random):
    points, shape = random.normal(size=(2, 5, 3)).astype(np.float32), random.normal(size=(2, 1, 4)).astype(np.float32)
    variables = random_parameters(Linear(6), points, None, shape)
    joined = np.concatenate([points, np.repeat(shape, 5, 1)], -1)
    wanted = joined @ variables["params"]["kernel"] + variables["params"]["bias"]
    np.testing.assert_allclose(Linear(6).apply(variables, points, None, shape), wanted, atol=1e-3)


def test_denoiser_symmetries_and_inputs(start, random):
    noisy, upper, time = start[1].points, Context(start[1].upper), jnp.array([10.0, 500.0])
    network = PointDenoiser(whole_model())
    variables, apply = random_parameters(network, noisy, time, upper), jax.jit(network.apply)
    v = apply(variables, noisy, time, upper)

    order = np.array([0, *random.permutation(np.arange(1, 128))])  # Farthest point sampling starts at the first.
    np.testing.assert_allclose(apply(variables, noisy[:, order], time, upper), v[:, order], atol=1e-3)
    np.testing.assert_allclose(apply(variables, noisy.at[1].mul(2), time, upper)[0], v[0], atol=1e-6)
    assert np.abs(apply(variables, noisy, time + 100, upper) - v).max() > 1e-3
    for level in range(2):
        values = tuple(z + (i == level) for i, z in enumerate(upper.upper.values))
        assert np.abs(apply(variables, noisy, time, Context(upper.upper._replace(values=values))) - v).max() > 1e-4


@pytest.mark.parametrize(("prediction", "weight"), [("epsilon", 1.0), ("mixed", 1 / (1 + np.exp(6)))])
def test_other_predictions_convert_to_v(prediction, weight, start):
    """An untrained network outputs 0, so the implied ε is 0, or the mixed score's Gaussian part."""
    noisy, upper, time = start[1].points, Context(start[1].upper), jnp.array([10.0, 500.0])
    network = PointDenoiser(checked(tiny_config(model__prediction=prediction)).model)
    v = jax.jit(lambda: network.init_with_output(KEY, noisy, time, upper)[0])()
    _, noise = schedule.predict(lambda *_: v, noisy, time)
    np.testing.assert_allclose(noise, (1 - weight) * schedule.scales(time, noisy)[1] * noisy, atol=1e-5)


def trace_all_stages(config):
    """The parameters' shapes and the names of the metrics."""
    points, weights, names = jnp.zeros((2, config.model.points, 3)), {}, set()
    for stage in stages(config):
        trained = jax.eval_shape(stage.init, weights, points, KEY)
        assert trained.keys() == stage.networks
        weights |= trained
        loss, metrics = jax.eval_shape(stage.loss, weights, Inputs(points, None, KEY, 0, trained))
        assert (loss.shape, loss.dtype) == ((), jnp.float32)
        names |= metrics.keys()
    return weights, names


def test_the_paper_preset_has_the_paper_layout():
    config = presets.load("shapenet:car")
    config.model.precision = "bfloat16"
    weights, metrics = trace_all_stages(checked(config))
    modules = {name[1] for name in flatten_dict(weights["teacher"])}
    assert sum(name.startswith("PointVoxelBlock") for name in modules) == 15
    assert sum(name.startswith("LatentIntegration") for name in modules) == 8
    assert 11e6 < sum(leaf.size for leaf in jax.tree.leaves(weights["teacher"])) < 14e6  # LION's has 11.4 M.
    assert {f"kl_z{level}" for level in range(4)} <= metrics


@pytest.mark.parametrize(
    ("changes", "networks"),
    [
        ({"latents__point_level": False, "sampling__points": 64}, {"vae", "upper_0"}),
        ({"latents__code_size": 0}, {"vae", "teacher", "student"}),
        ({"upper_prior__kind": "normal", "latents__extra_channels": 0}, {"vae", "teacher", "student"}),
        ({"denoiser__spatial_bias": "none", "latents__extra_channels": 5}, {"vae", "upper_0", "teacher", "student"}),
    ],
)
def test_ablations_train_and_sample_the_right_networks(changes, networks):
    config = checked(tiny_config(**{f"model__{name}": value for name, value in changes.items()}))
    weights, _ = trace_all_stages(config)
    assert weights.keys() == networks
    shapes = generate.eval_shape(config.model, weights, np.zeros(2, np.uint32), np.arange(3), "consistency", 2)
    assert shapes.shape == (3, config.model.sampling.points, 3)


@pytest.mark.parametrize(("platform", "call"), [("cuda", "mosaic_gpu"), ("tpu", "tpu_custom_call")])
def test_the_distillation_step_lowers_onto_the_kernels(platform, call):
    config = dataclasses.replace(checked(tiny_config()), model=whole_model(model__implementation="pallas"))
    stage, points = stages(config)[2], jnp.zeros((4, 128, 3))
    weights, _ = trace_all_stages(config)
    traced = train_step.trace(stage, initial_state.eval_shape(stage, weights, points), weights, points)
    chip = AbstractMesh((1,), ("data",), (AxisType.Auto,), abstract_device=AbstractDevice("TPU v5 lite", 1, "tpu"))
    with use_abstract_mesh(chip) if platform == "tpu" else contextlib.nullcontext():
        assert traced.lower(lowering_platforms=(platform,)).as_text().count(call) >= 3


@pytest.mark.thorough
def test_remat_changes_no_parameter_or_gradient(start):
    noisy, upper, time = start[1].points, Context(start[1].upper), jnp.array([10.0, 500.0])
    networks = [PointDenoiser(whole_model(model__remat=remat)) for remat in (False, True)]
    variables = random_parameters(networks[0], noisy, time, upper)
    plain, remat = (jax.jit(jax.grad(lambda v, n=n: n.apply(v, noisy, time, upper).var()))(variables) for n in networks)
    chex.assert_trees_all_close(plain, remat, atol=1e-5)


def test_the_folded_group_norm_is_flax_s(random):
    grid, (bias, gain, offset) = (
        random.normal(1, 2, (2, 3, 3, 3, 16)).astype("f4"),
        random.normal(size=(3, 16)).astype("f4"),
    )
    params = {"params": {"scale": gain, "bias": offset}}
    (scale, shift, mean), wanted = GroupNorm().apply(params, grid, bias), nn.GroupNorm(8).apply(params, grid + bias)
    np.testing.assert_allclose(grid * scale[:, None, None] + shift[:, None, None], wanted, atol=1e-5)
    np.testing.assert_allclose(mean[:, 0], wanted.mean((1, 2, 3)), atol=1e-5)
