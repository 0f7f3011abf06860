import re

import numpy as np
import pytest
import trimesh
from conftest import shared

import mlpcm_jax as mj
from mlpcm_jax.cli import main
from mlpcm_jax.data import procedural
from mlpcm_jax.geometry.axes import about_y, basis, direction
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


def test_an_edit_does_not_reuse_the_noise_that_made_the_shape(chair):
    (shape,) = chair.sample(1)
    assert chamfer(chair.vary(shape, 1)[0], shape) > 2 * chamfer(chair.vary(shape, 0.2)[0], shape)


@pytest.mark.parametrize(("up", "heading"), [("z", 0), ("y", 2.0), ("-x", 4.1)])
def test_a_shape_in_any_pose_units_and_order_is_edited_as_it_stands(chair, shapes, up, heading):
    turn, place = about_y(heading) @ basis(direction(up)).T, [5e5, 5e6, 0]
    moved = 1000 * shapes[0][np.argsort(shapes[0][:, 1])].astype(np.float64) @ turn + place
    pose = chair.find_pose(moved)
    assert direction(pose.up) @ turn[1] == pytest.approx(1)
    assert pose.front @ turn[0] > 0.99
    made = (chair.vary(moved, 0.2, count=2) - place) / 1000 @ turn.T
    assert chamfer(made, shapes[0]).mean() < 1.5 * chamfer(chair.vary(shapes[0], 0.2, count=2), shapes[0]).mean()
    assert chamfer((chair.upsample(moved, 4096)[2048:] - place) / 1000 @ turn.T, shapes[0]) < 3e-4


def test_a_shape_in_the_model_s_frame_is_taken_as_it_is(chair, shapes):
    assert [chair.find_pose(shape).frame.scale.item() for shape in shapes] == [chair.normalization.scale] * 4


def test_an_interpolation_stays_in_the_first_shape_s_frame(chair, shapes):
    path = chair.interpolate(30 * shapes[0][:, [2, 0, 1]], shapes[1], 3)
    assert chamfer(path[-1][:, [1, 2, 0]] / 30, shapes[1]) < 0.3 * chamfer(*shapes[:2])


def test_a_shape_of_another_kind_is_refused_unless_its_axes_are_named(chair, random):
    lamp = procedural.shape("lamp", random, 2048)
    for other in (lamp, procedural.shape("airplane", random, 2048), random.random((2048, 3)) * [20, 6, 0.05]):
        with pytest.raises(ValueError, match="in no pose is it like"):
            chair.vary(other)
    assert str(chair.find_pose(lamp, up="-z", front="y")) == "it has -z up and faces +y"
    assert chamfer(chair.vary(lamp, 0, up="-z", front="y")[0], lamp) < 3e-5


def test_few_points_are_enough_to_find_the_pose(chair, shapes):
    assert str(chair.find_pose(7 * shapes[1, :150, [2, 0, 1]].T)) == "it has +z up and faces +y"


def test_the_real_chairs_files_come_back_upright_at_their_size_and_place(tmp_path, capsys):
    for file in sorted(shared("data/meshes").glob("chair_*")):
        main(["edit", "vary", str(file), "--count=1", "--mesh", f"--out={tmp_path}"])
        assert re.search(r"\+z up and faces (\d+° from )?-y", capsys.readouterr().out)
        made, given = trimesh.load_mesh(tmp_path / f"{file.stem}_vary_0000.glb"), mj.io.read_points(file)
        np.testing.assert_allclose(made.bounds, [given.min(0), given.max(0)], atol=0.12 * made.scale)


def test_a_part_in_its_own_frame_is_completed_at_the_whole_s_size(chair, shapes):
    turn = about_y(1.0) @ basis(direction("z")).T
    halves = [whole[whole[:, 2] > 0] for whole in shapes]
    made = [(chair.complete(80 * half @ turn + 9) - 9) / 80 @ turn.T for half in halves]
    after, before = (
        [chamfer(np.resize(x, (4096, 3)), y) for x, y in zip(xs, shapes, strict=True)] for xs in (made, halves)
    )
    assert np.median(np.divide(after, before)) < 0.3


def test_interpolation_ends_at_its_shapes_and_makes_no_jump(chair, shapes):
    path = chair.interpolate(shapes[0], shapes[1], 21)
    np.testing.assert_allclose(path[0], shapes[0], atol=0.01)
    assert chamfer(path[-1], shapes[1]) < 3e-5  # The decoder flattens faces a little.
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
    wholes = [np.load(file)[:2048].astype(np.float32) for file in sorted(shared("data/chairs/val").iterdir())[:6]]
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
        (lambda model, x: model.vary(x, up="w"), "up must be one of"),
        (lambda model, x: model.vary(x, up="z", front="-z"), "different axes"),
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
    for line in (
        "vary mine.ply --count=2",
        "interpolate mine.ply box.stl --up=y --front=x",
        "complete half.xyz",
        "upsample mine.ply",
    ):
        main(["edit", *line.split(), "--out=out"])
    np.testing.assert_array_equal(mj.io.read_points("out/mine_vary_0001.ply"), chair.vary(mine, count=2)[1])
    sides = np.ptp(mj.io.read_points("out/mine_interpolate_0007.ply"), axis=0)
    assert sides / sides[0] == pytest.approx([1, 1.4, 1], abs=0.05)
    assert (mj.io.read_points("out/half_complete_0000.ply")[:, 2] > 0.05).sum() > 300
    assert len(mj.io.read_points("out/mine_upsample_0000.ply")) == 20_000
