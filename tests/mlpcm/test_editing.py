import numpy as np
import pytest
import trimesh
from conftest import shared

import mlpcm_jax as mj
from mlpcm_jax.cli import main
from mlpcm_jax.data import procedural
from mlpcm_jax.ops import chamfer


@pytest.fixture(scope="module")
def chair():
    return mj.load("chair")


@pytest.fixture(scope="module")
def shapes(chair):
    return chair.sample(4, seed=11)


def test_variations_move_away_as_the_strength_grows(chair, shapes):
    made = [chair.vary(shapes[0], strength, count=6) for strength in (0, 0.2, 0.5, 1)]
    np.testing.assert_allclose(chair.vary(shapes[0], 0.005)[0], shapes[0], atol=0.01)
    np.testing.assert_allclose(made[0][3], shapes[0], atol=0.01)
    assert (np.diff([chamfer(batch, shapes[0]).mean() for batch in made]) > 0).all()
    assert chamfer(made[2][0], made[2][1:]).min() > 2e-4
    np.testing.assert_array_equal(chair.vary(shapes[0], 0.5, count=5), made[2][:5])


def test_a_shape_in_other_units_and_order_is_edited_in_them(chair, shapes):
    moved = 1000 * shapes[0][np.argsort(shapes[0][:, 1])].astype(np.float64) + [5e5, 5e6, 0]
    made = (chair.vary(moved, 0.2, count=2) - [5e5, 5e6, 0]) / 1000
    assert chamfer(made, shapes[0]).mean() < 1.5 * chamfer(chair.vary(shapes[0], 0.2, count=2), shapes[0]).mean()


def test_interpolation_ends_at_its_shapes_and_makes_no_jump(chair, shapes):
    path = chair.interpolate(shapes[0], shapes[1], 21)
    np.testing.assert_allclose(path[0], shapes[0], atol=0.01)
    assert chamfer(path[-1], shapes[1]) < 1e-5
    assert chamfer(path[1:], path[:-1]).max() < 0.2 * chamfer(shapes[0], shapes[1])
    moves = np.linalg.norm(np.diff(path, axis=0), axis=-1).mean(1)
    assert moves.max() < 2 * moves.mean()
    assert chamfer(path[10], shapes[:2]).max() < chamfer(shapes[0], shapes[1])


def test_more_points_lie_on_the_same_shape(chair, shapes):
    dense, usual = chair.sample(2, seed=11, points=10_000), chair.sample(2, seed=11)
    assert dense.shape == (2, 10_000, 3)
    np.testing.assert_array_equal(dense[:, :2048], usual)
    assert len(np.unique(dense[1], axis=0)) == 10_000
    assert chamfer(dense[1, -2048:], shapes[1]) < 0.25 * chamfer(shapes[0], shapes[1])
    np.testing.assert_array_equal(chair.sample(2, seed=11, points=100), usual[:, :100])


def completion_errors(chair, wholes):
    errors = []
    for i, whole in enumerate(wholes):
        side = whole[:, i % 3] * (-1) ** (i // 3)
        half = whole[side < np.median(side)]
        made = chair.complete(half, i)
        np.testing.assert_array_equal(made[: len(half)], half)
        joined = np.concatenate([half, chair.sample(1, i)[0]])
        errors.append([chamfer(np.resize(cloud, (4096, 3)), whole) for cloud in (made, joined)])
    return np.mean(errors, 0)


def test_completion_halves_the_error_on_unseen_chairs(chair):
    wholes = [np.load(file)[:2048].astype(np.float32) for file in sorted(shared("data/chairs/val").iterdir())[:12]]
    completed, joined = completion_errors(chair, wholes)
    assert completed < joined / 2


def test_completion_halves_the_error_on_generated_chairs(chair):
    completed, joined = completion_errors(chair, chair.sample(6, seed=99))
    assert completed < joined / 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, x: model.vary(x, 1.5), "strength must be"),
        (lambda model, x: model.vary(x, count=10**9), "to 10,000"),
        (lambda model, x: model.upsample(x, 10**9), "to 10,000,000"),
        (lambda model, x: model.sample(10**9), "limit of 200,000,000"),
        (lambda model, x: mj.metrics.emd(*np.zeros((2, 100_000, 3)), "exact"), "limit of the exact EMD"),
        (lambda model, x: model.vary(x[None]), "must be one cloud"),
        (lambda model, x: model.vary(x * 0), "a single point"),
        (lambda model, x: model.interpolate(x, x, 1), "count must be"),
        (lambda model, x: model.complete(1000 * x), "in the model's units"),
        (lambda model, x: model.upsample(x, 10), "count must be a whole number from 2,048"),
    ],
)
def test_bad_arguments_are_named(chair, shapes, call, message):
    with pytest.raises(ValueError, match=message):
        call(chair, shapes[0])


def test_the_command_edits_clouds_and_meshes(chair, tmp_path, monkeypatch, random):
    monkeypatch.chdir(tmp_path)
    mine = procedural.shape("chair", random, 777)
    mj.io.write_points("mine.ply", mine)
    mj.io.write_points("half.xyz", mine[mine[:, 2] < 0])
    trimesh.creation.box((0.5, 0.7, 0.5)).export("box.stl")
    for line in ("vary mine.ply --count=2", "interpolate mine.ply box.stl", "complete half.xyz", "upsample mine.ply"):
        main(["edit", *line.split(), "--out=out"])
    np.testing.assert_array_equal(mj.io.read_points("out/mine_vary_0001.ply"), chair.vary(mine, count=2)[1])
    assert np.ptp(mj.io.read_points("out/mine_interpolate_0007.ply"), axis=0) == pytest.approx(
        [0.5, 0.7, 0.5], abs=0.02
    )
    assert (mj.io.read_points("out/half_complete_0000.ply")[:, 2] > 0.05).sum() > 300
    assert len(mj.io.read_points("out/mine_upsample_0000.ply")) == 20_000
