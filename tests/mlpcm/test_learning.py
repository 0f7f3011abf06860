"""What the stages learn, in miniature and by real optimiser steps."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import logged, stages, tiny_config

import mlpcm_jax as mj
from mlpcm_jax import presets
from mlpcm_jax.data import procedural
from mlpcm_jax.mlpcm import sampling
from mlpcm_jax.mlpcm.networks.hierarchy import Context
from mlpcm_jax.training.packing import unpacked
from mlpcm_jax.training.step import initial_state, train_step


@pytest.mark.thorough
def test_the_point_voxel_network_learns(tmp_path):
    config = tiny_config(prior__steps=150, prior__learning_rate=3e-3, report__log_every=50, data__classes="lamp")
    config.model.latents.update(code_size=0, extra_channels=0)
    config.model.denoiser.update(grids=(4,), down_blocks=(1,), up_blocks=(0,))
    mj.train(config, tmp_path, "vae")
    start, model = mj.load(tmp_path), mj.train(config, tmp_path, "prior")
    clean = start.encode(np.stack([procedural.shape("lamp", np.random.default_rng(i), 128) for i in range(16)]))
    noise, time = np.random.default_rng(0).normal(size=clean.points.shape).astype(np.float32), np.full(16, 200.0)
    alpha, sigma = 0.8119, 0.5838  # At that time.

    @jax.jit
    def error(teacher):
        v = sampling.point_denoiser(model.config, teacher, Context(clean.upper))(
            alpha * clean.points + sigma * noise, time
        )
        return jnp.mean((v - (alpha * noise - sigma * clean.points)) ** 2)

    teacher = model.weights["teacher"]
    block = teacher["UNet_0"]["PointVoxelBlock_0"]
    no_voxels = jax.tree.map(np.array, teacher)
    for leaf in no_voxels["UNet_0"]["PointVoxelBlock_0"]["GroupNorm_1"].values():
        leaf[:] = 0
    assert error(teacher) < 0.8 * error(jax.tree.map(jnp.zeros_like, teacher))
    assert error(teacher) < error(no_voxels)
    assert np.abs(block["Conv_0"]["bias"]).max() > 1e-3  # It starts at 0, so only a gradient can have moved it.


def test_bfloat16_stays_near_float32():
    chair = mj.load("chair")
    half = mj.Model(dataclasses.replace(chair.config, precision="bfloat16"), chair.normalization, chair.weights)
    wanted, found = chair.sample(2, steps=1), half.sample(2, steps=1)
    assert not np.array_equal(found, wanted)
    assert (mj.ops.chamfer(found, wanted) < 0.25 * mj.ops.chamfer(*wanted)).all()


def test_the_average_and_the_target_network_follow_their_recurrences(random):
    vae, prior, distill = stages(tiny_config(distill__ema=0.3, distill__target_ema=0.6))
    points, frozen = random.normal(size=(4, 128, 3)).astype(np.float32), {}
    for stage in (vae, prior):
        frozen |= unpacked(initial_state(stage, frozen, points).params)

    def flat(tree):
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(unpacked(tree))])

    state = initial_state(distill, frozen, points)
    average = target = flat(state.params)
    for step in range(8):
        state, _ = train_step(distill, state, frozen, points)
        decay = min(0.3, step / (step + 10))
        average = decay * average + (1 - decay) * flat(state.params)
        target = 0.6 * target + 0.4 * flat(state.params)
    assert np.abs(target - average).max() > 1e-4
    np.testing.assert_allclose([flat(state.average), flat(state.target)], [average, target], atol=1e-6)
    np.testing.assert_array_equal(flat(distill.finish(state.average, None)), flat(state.average))


def test_weight_decay_shrinks_matrices_alone(random):
    points, after = random.normal(size=(4, 128, 3)).astype(np.float32), []
    for decay in (0.0, 5.0):
        vae = stages(tiny_config(vae__weight_decay=decay, vae__learning_rate=0.01))[0]
        before = unpacked(initial_state(vae, {}, points).params)
        after.append(unpacked(train_step(vae, initial_state(vae, {}, points), {}, points)[0].params))
    for start, plain, decayed in zip(*map(jax.tree.leaves, (before, *after)), strict=True):
        np.testing.assert_allclose(plain - decayed, 0.05 * start * (start.ndim > 1), atol=1e-6)


@pytest.mark.thorough
def test_the_graph_recipe_learns_in_every_stage(tmp_path):
    """Graph layers in the denoiser and the decoder, the upper priors apart, and a start from the coarse cloud."""
    config = tiny_config(data__classes="lamp", prior__steps=100, vae__steps=100, report__log_every=50)
    config.model.denoiser.update(presets.load("base").model.denoiser)
    config.model.update(backbone="graph", decoder_layers=1, start_time=100.0)
    config.model.graph.update(centres=(16,), widths=(16, 32), edge_widths=(8, 8), layers=(1, 1), mirror="z")
    config.model.sampling.update(points=128, first_renoise=40.0, last_renoise=10.0)
    config.prior.upper_steps_factor, config.refine.steps = 1.0, 4
    model = mj.train(config, tmp_path)
    for stage, name in (("vae", "coarse_z1"), ("upper", "denoising_z1"), ("prior", "denoising_z0")):
        first, *_, last = logged(tmp_path, stage, name)
        assert last < first, stage
    np.testing.assert_array_equal(mj.load(tmp_path).sample(2, steps=2), model.sample(2, steps=2))
    assert model.sample(2, steps=1).shape == (2, 128, 3)


def test_the_kl_weight_rises_linearly_and_weighs_the_divergences(tmp_path):
    config = tiny_config(vae__anneal_share=0.5, vae__kl_weight=0.04, report__log_every=1)
    mj.train(config, tmp_path, "vae")
    names = ("loss", "kl_weight", "kl_z0", "kl_z1", "coarse_z1", "reconstruction")
    loss, weight, points_kl, code_kl, coarse, reconstruction = (np.array(logged(tmp_path, "vae", x)) for x in names)
    np.testing.assert_allclose(weight, [0.01, 0.02, 0.03, 0.04, 0.04, 0.04, 0.04, 0.04], rtol=1e-6)
    wanted = reconstruction + weight * (points_kl + code_kl) + config.vae.coarse_weight * coarse
    np.testing.assert_allclose(loss, wanted, rtol=1e-5)


@pytest.mark.thorough
def test_refining_brings_one_step_samples_to_the_teacher_s(tmp_path, random):
    """Every shape is a sphere. An undistilled student's one step is their mean, a dot, which `refine` must mend."""
    rays = random.normal(size=(16, 256, 3))
    np.save(tmp_path / "spheres.npy", rays / np.linalg.norm(rays, axis=-1, keepdims=True))
    config = tiny_config(
        data__path=str(tmp_path / "spheres.npy"), data__stretch=0.0, prior__steps=600, distill__steps=1
    )
    config.model.latents.update(code_size=0, extra_channels=0)
    config.model.denoiser.update(
        dict.fromkeys(("centres", "grids", "down_blocks", "group_widths", "up_widths", "up_blocks"), ())
    )
    config.model.denoiser.update(head_blocks=1, frequencies=1)
    config.refine.update(steps=600, learning_rate=1e-3, latest=600.0)
    config.report.update(log_every=100, checkpoints=1)
    mj.train(config, tmp_path / "run")
    before, after = (
        np.abs(np.linalg.norm(mj.load(tmp_path / f"run/{stage}.safetensors").sample(4, steps=1), axis=-1) - 1).mean()
        for stage in ("distill", "refine")
    )
    assert after == pytest.approx(0, abs=0.15)
    assert after < before / 4
