"""A user's own backbone and metric, the pure functions, and fine-tuning."""

import json

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import logged, tiny_config

import mlpcm_jax as mj
from mlpcm_jax import presets, runs
from mlpcm_jax.cli import main
from mlpcm_jax.data import procedural
from mlpcm_jax.data.conditions import Condition
from mlpcm_jax.data.normalization import Normalization
from mlpcm_jax.runtime import settings

BACKBONE = """
import flax.linen as nn

class Tiny(nn.Module):
    width: int = 8

    @nn.compact
    def __call__(self, noisy, time, context):
        hidden = nn.Dense(self.width)(noisy) + nn.Dense(self.width)(context.vector) + time[:, None, None] / 1000
        return nn.Dense(noisy.shape[-1])(nn.tanh(hidden))

def get_backbone():
    return Tiny()
"""
exec(BACKBONE, OWN := {})


@pytest.fixture(scope="module")
def custom(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("custom")
    metrics = {"height": lambda made, real: np.ptp(made[..., 1]) / np.ptp(real[..., 1])}
    return workdir, mj.train(tiny_config(report__pictures=1), workdir, backbone=OWN["Tiny"](), metrics=metrics)


def test_a_backbone_trains_distils_and_loads_again(custom, tmp_path):
    workdir, model = custom
    assert model.weights["student"]["backbone"]["Dense_0"]["kernel"].shape == (4, 8)
    np.testing.assert_array_equal(mj.load(workdir, backbone=OWN["Tiny"]()).sample(8), model.sample(8))
    (tmp_path / "tiny.py").write_text(BACKBONE)
    main(["sample", f"--model={workdir}", f"--backbone={tmp_path}/tiny.py", f"--out={tmp_path}"])
    np.testing.assert_array_equal(mj.io.read_points(tmp_path / "seed0_0001.ply"), model.sample(8)[1])


def test_a_metric_is_logged_by_every_stage(custom):
    assert logged(custom[0], "vae", "validation_height") == [pytest.approx(1, abs=0.05)]
    assert len(logged(custom[0], "distill", "validation_height")) == 1


def test_a_missing_or_other_backbone_is_named(custom):
    class Other(nn.Module):
        width: int = 8

        @nn.compact
        def __call__(self, noisy, time, context):
            return nn.Dense(4)(noisy)

    for backbone, message in (
        (None, r"its own backbone, Tiny\(width=8\).*backbone="),
        (OWN["Tiny"](9), r"not Tiny\(width=9\)"),
        (Other(), "parameters differ"),
        (OWN["Tiny"], "an instance of"),
    ):
        with pytest.raises(ValueError, match=message):
            mj.load(custom[0], backbone=backbone)
    with pytest.raises(ValueError, match=r"custom_backbone was Tiny"):
        mj.train(tiny_config(report__pictures=1), custom[0])
    with pytest.raises(ValueError, match="not trained with a backbone"):
        mj.load("chair", backbone=Other())


def test_a_wrong_backbone_is_refused_before_anything_trains(tmp_path):
    class Short(nn.Module):
        @nn.compact
        def __call__(self, noisy, time, context):
            return nn.Dense(3)(noisy)

    with pytest.raises(ValueError, match="must return the shape of its input"):
        mj.train(tiny_config(), tmp_path, backbone=Short())
    assert not list(tmp_path.iterdir())


def test_sampling_is_a_pure_function(custom):
    _, model = custom

    def height(weights, condition):
        return model.sample_fn(weights, jax.random.key(3), 2, steps=1, condition=condition)[..., 1].std()

    shapes = jax.jit(jax.vmap(lambda key: model.sample_fn(model.weights, key, 2)))(
        jax.vmap(jax.random.key)(jnp.arange(2))
    )
    np.testing.assert_allclose(shapes[1], model.sample(8, seed=1)[:2], atol=1e-3)
    both, mix, step = jax.jit(jax.value_and_grad(height, (0, 1))), np.full(4, 0.25, np.float32), 0.02 * np.eye(4)[0]
    by_weights, by_condition = both(model.weights, mix)[1]
    slope = (both(model.weights, mix + step)[0] - both(model.weights, mix - step)[0]) / 0.04
    assert by_condition[0] == pytest.approx(float(slope), rel=0.05)
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(by_weights["student"]))


@pytest.mark.parametrize("kind", ["global", "per_shape"])
def test_encoding_is_a_pure_function(custom, kind, random):
    model = mj.Model(custom[1].config, Normalization(kind, (0, 0, 0), 0.2), custom[1].weights)
    cloud = procedural.shape("lamp", random, 128)
    latents = jax.jit(model.encode_fn)(model.weights, cloud)
    chex.assert_trees_all_close(latents, model.encode(cloud), atol=1e-4)
    gradient = jax.jit(jax.grad(lambda x: model.decode_fn(model.weights, model.encode_fn(model.weights, x)).sum()))(
        cloud
    )
    assert np.median(gradient) == pytest.approx(1, abs=0.05)  # The VAE is nearly the identity.


@pytest.mark.thorough
def test_fine_tuning_starts_every_network_from_the_model_in_the_new_data_s_frame(custom, tmp_path, random):
    for i in range(6):
        mj.io.write_points(tmp_path / f"shapes/{i}.npy", 1000 * procedural.shape("table", random, 300) + 5000)
    config, start = presets.load("smoke"), custom[1]
    config.data.path, config.refine.steps, config.report.pictures = str(tmp_path / "shapes"), 0, 0
    model = mj.train(config, tmp_path / "run", init=custom[0], backbone=OWN["Tiny"]())
    assert logged(tmp_path / "run", "vae", "step")[-1] == 6  # A twentieth of the preset's.
    assert logged(tmp_path / "run", "vae", "loss")[0] < 1.5 * logged(custom[0], "vae", "loss")[0]
    assert model.sample(2).mean() == pytest.approx(5000, abs=100)
    assert model.classes == ()
    for name, network in model.weights.items():
        gaps = jax.tree.map(lambda new, old: np.abs(new - old[: len(new)]).max(), network, start.weights[name])
        assert 0 < max(jax.tree.leaves(gaps)) < 0.01

    stored = json.loads((tmp_path / "run/config.json").read_text())
    chex.assert_trees_all_equal(mj.train(config, tmp_path / "run", backbone=OWN["Tiny"]()).weights, model.weights)
    assert json.loads((tmp_path / "run/config.json").read_text()) == stored
    with pytest.raises(ValueError, match="use a new workdir to fine-tune chair"):
        mj.train(config, tmp_path / "run", init="chair")
    config.model.latents.code_size = 5
    with pytest.raises(ValueError, match="code_size was 8 and is now 5"):
        mj.train(config, tmp_path / "other", init=start)


def test_few_shapes_restrain_fine_tuning_only_if_the_model_makes_their_kind(random):
    chair, recipe = mj.load("chair"), runs.recipe_of(presets.load("compact:cpu"))
    lamps = np.stack([procedural.shape("lamp", random, 2048) for _ in range(8)])
    for shapes, wanted in ((chair.sample(8, seed=1), 50 * 30 / (recipe.config.vae.steps * 16)), (lamps, 1)):
        vae = recipe.with_start(chair, chair.normalization.typical.apply(shapes), 30).stages()[0]
        assert vae.rate_factors == {"vae": pytest.approx(wanted)}


def test_fine_tuning_keeps_what_was_learned_of_the_classes_that_stay(custom):
    start = custom[1]
    model = settings.replace(start.config, {"condition": Condition(("boat", "lamp", "table"), (1, 1, 1))})
    recipe = runs.recipe_of(settings.replace(runs.recipe_of(tiny_config()).config, {"model": model}))
    tuned = mj.Model(model, start.normalization, recipe.initial_weights(start))
    np.testing.assert_allclose(tuned.sample(1, label="lamp"), start.sample(1, label="lamp"), atol=1e-4)
