import numpy as np
import pytest
from conftest import street, tiny_config

import mlpcm_jax as mj
from mlpcm_jax import runs
from mlpcm_jax.data import procedural
from mlpcm_jax.geometry.axes import DIRECTIONS, about_y, basis, direction
from mlpcm_jax.geometry.orientation import guess_up

Z_UP = basis(direction("z")).T


def several(kind, random, count=12):
    return np.stack([procedural.shape(kind, random, 512) for _ in range(count)])


@pytest.mark.parametrize("name", DIRECTIONS)
def test_a_basis_is_a_rotation_that_stands_its_axis_up(name):
    turn = basis(direction(name))
    assert np.linalg.det(turn) == pytest.approx(1)
    np.testing.assert_array_equal(direction(name) @ turn, [0, 1, 0])


@pytest.mark.parametrize("kind", ["airplane", "chair", "lamp", "table"])
def test_up_is_told_from_the_shapes(kind, random):
    shapes = several(kind, random)
    assert (guess_up(shapes), guess_up(shapes @ Z_UP)) == ("y", "z")
    assert guess_up(street(random, 3000)[0][None]) == "z"


def test_training_says_at_once_that_shapes_face_different_ways(random, tmp_path):
    chairs = several("chair", random, 24)
    mixed, turned = np.concatenate([chairs[:12], chairs[12:] @ Z_UP]), chairs @ about_y(random.uniform(0, 7, 24))
    for shapes, said in ((chairs, False), (mixed, True), (turned, True)):
        np.save(tmp_path / "shapes.npy", shapes)
        assert (
            "face different ways" in next(runs.dry_run(tiny_config(data__path=str(tmp_path / "shapes.npy"))))
        ) == said


@pytest.mark.thorough
def test_a_model_knows_its_up_axis_each_class_s_size_and_a_shape_s_class(random, tmp_path):
    for kind, size in (("chair", 3), ("lamp", 70)):
        (tmp_path / "shapes" / kind).mkdir(parents=True)
        np.save(tmp_path / f"shapes/{kind}/all.npy", size * several(kind, random) @ Z_UP)
    config = tiny_config(data__path=str(tmp_path / "shapes"), vae__steps=300, prior__steps=400, report__log_every=100)
    mj.train(config, tmp_path / "run", "vae")
    mj.train(config, tmp_path / "run", "prior")
    model = mj.load(tmp_path / "run")
    assert (model.normalization.kind, model.normalization.up) == ("per_shape", "z")
    chairs, lamps, drawn = (model.sample(8, steps=4, label=label).std((1, 2)) for label in ("chair", "lamp", None))
    assert lamps.mean() / chairs.mean() == pytest.approx(70 / 3, rel=0.5)
    assert drawn.min() < 2 * chairs.max() < lamps.min() / 2 < drawn.max()
    assert [model.find_pose(several(kind, random, 1)[0], up="y").label for kind in ("chair", "lamp")] == [
        "chair",
        "lamp",
    ]
