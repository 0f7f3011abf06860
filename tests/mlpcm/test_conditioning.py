"""Classes and a user's own vectors, with classifier-free guidance."""

import jax
import numpy as np
import pytest
from conftest import checked, perturbed, tiny_config

import mlpcm_jax as mj
from mlpcm_jax import presets, runs
from mlpcm_jax.cli import main
from mlpcm_jax.data import procedural
from mlpcm_jax.data.conditions import Condition, read_vectors
from mlpcm_jax.data.normalization import Normalization
from mlpcm_jax.mlpcm import sampling
from mlpcm_jax.mlpcm.networks.hierarchy import Context
from mlpcm_jax.runtime import settings

CLASSES = ("airplane", "lamp")


@pytest.mark.parametrize("conditioning", ["all", pytest.param("code", marks=pytest.mark.thorough)])
def test_a_two_class_model_samples_the_class_asked_for(conditioning, tmp_path):
    config = presets.load("smoke")
    config.data.update(classes=",".join(CLASSES), stretch=0.0)
    config.vae.steps = config.prior.steps = config.classes.steps = 500
    config.distill.steps, config.refine.steps, config.report.pictures = 1, 0, 0
    config.model.conditioning, config.model.sampling.upper_steps = conditioning, 16
    model = mj.train(config, tmp_path)
    assert mj.load(tmp_path).classes == CLASSES
    examples = np.stack([[procedural.shape(name, np.random.default_rng(i), 256) for i in range(8)] for name in CLASSES])

    def lamps(**options):
        shapes = model.sample(40, sampler="ddim", steps=10, **options)
        return mj.ops.chamfer(shapes[:, None, None], examples).min(-1).argmin(-1).mean()

    assert lamps(label="airplane") <= 0.05
    assert lamps(label="lamp") >= 0.95
    assert lamps(condition=np.repeat(np.eye(2), [10, 30], 0)) == pytest.approx(0.75, abs=0.05)
    assert lamps(label="lamp", guidance=2.0) == 1
    assert 0.2 < lamps() < 0.8
    assert 0.2 < lamps(label="lamp", guidance=0.0) < 0.8
    with pytest.raises(SystemExit, match="are airplane, lamp, not 'sofa'"):
        main(["sample", f"--model={tmp_path}", "--label=sofa"])


@pytest.fixture(scope="module")
def untrained():
    changes = {"model.condition": Condition(mean=(1.0, 2.0, 3.0), spread=2.0)}
    config = settings.replace(checked(tiny_config(model__latents__super_points=(16,))), changes)
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), runs.recipe_of(config).parameter_shapes())
    return mj.Model(config.model, Normalization("global", (0, 0, 0), 1), perturbed(zeros))


def test_the_vector_reaches_every_prior_and_the_student(untrained, random):
    config, weights, time = untrained.config, untrained.weights, np.full(1, 300, np.float32)

    def outputs(condition):
        encoding = sampling.run_vae(config, weights, "encode", random.normal(size=(1, 128, 3)).astype(np.float32))
        context = Context(encoding.upper, condition)
        found = [
            sampling.point_denoiser(config, weights[name], context)(encoding.points, time)
            for name in ("teacher", "student")
        ]
        for level, (values, anchors) in enumerate(zip(encoding.upper.values, encoding.anchors, strict=True)):
            found.append(sampling.upper_denoiser(config, weights[f"upper_{level}"], anchors, condition)(values, time))
        return found

    changes = jax.jit(lambda x: jax.jvp(outputs, (x,), (x,))[1])(np.ones((1, 1, 4), np.float32))
    assert [np.abs(change).max() > 1e-5 for change in changes] == [True] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"condition": [1, 2]}, "must have 3 values"),
        ({"condition": np.ones((3, 3))}, "one vector or 2"),
        ({"condition": [1, 2, np.nan]}, "not finite"),
        ({"condition": [1, 2, 3], "guidance": -1}, "at least 0"),
        ({"guidance": 2}, "needs a label or a condition"),
        ({"label": "chair"}, "no classes"),
    ],
)
def test_a_wrong_condition_is_named(untrained, options, message):
    with pytest.raises(ValueError, match=message):
        untrained.sample(2, **options)


def test_vectors_are_standardised_and_differ_from_no_condition(random):
    vectors = 1e3 + 50 * random.normal(size=(500, 6))
    condition, rows = Condition.fit(np.array(["a", "b"] * 250), vectors)
    assert (condition.classes, rows.shape) == ((), (500, 7))
    assert np.mean((rows**2).sum(1)) == pytest.approx(1, rel=1e-5)
    assert np.linalg.norm(condition.of_vectors(vectors.mean(0))) > 0.5


def test_vectors_are_found_by_path_or_name_and_never_guessed(tmp_path):
    def read(names, **arrays):
        np.savez(tmp_path / "conditions.npz", **arrays)
        return read_vectors(checked(tiny_config(data__path=str(tmp_path))).data, names).tolist()

    arrays = {"a/one.ply": [1], "a\\two": [[2]], "three": [3], "stack": [[4], [5]]}
    assert read(["a/one.ply", "a/two.ply", "b/three.off", "stack.npy#1"], **arrays) == [[1], [2], [3], [5]]
    for names, arrays, message in (
        (["a.ply"], {"b": [1]}, "no vector for a.ply"),
        (["x/a.ply", "y/a.ply"], {"a": [1]}, "could be x/a.ply or y/a.ply"),
        (["a.ply", "b.ply"], {"a": [1], "b": [1, 2]}, r"sizes \[1, 2\]"),
        (["a.ply"], {"a": [[1], [2]]}, "a finite vector for each shape"),
        (["a.ply"], {"a": ["red"]}, "NPZ file of numbers"),
    ):
        with pytest.raises(ValueError, match=message):
            read(names, **arrays)
