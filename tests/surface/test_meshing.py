import dataclasses
import io

import numpy as np
import pytest
import trimesh
from conftest import imread, logged
from scipy.spatial import KDTree

import mlpcm_jax as mj
from mlpcm_jax import presets
from mlpcm_jax.cli import main
from mlpcm_jax.geometry.contouring import contour
from mlpcm_jax.geometry.mesh import Mesh
from mlpcm_jax.geometry.simplifying import solid_pieces
from mlpcm_jax.io import pictures
from mlpcm_jax.surface import solids


def loaded(mesh, tmp_path, kind="stl"):
    mesh.save(tmp_path / f"mesh.{kind}")
    shape = trimesh.load_mesh(tmp_path / f"mesh.{kind}")
    shape.merge_vertices(merge_norm=True)
    return shape


def sphere(random, count=6000):
    return trimesh.util.unitize(random.normal(size=(count, 3)))


@pytest.mark.parametrize("kind", ["glb", "obj", "stl", "ply"])
def test_a_sphere_is_solid_in_its_own_units(kind, tmp_path, random):
    mesh = mj.mesh(40 * sphere(random) + 300)
    outward = trimesh.util.unitize(mesh.vertices - 300)
    assert np.median((mesh.normals * outward).sum(1)) > 0.99
    shape = loaded(mesh, tmp_path, kind)
    assert shape.is_watertight
    assert shape.volume == pytest.approx(4 / 3 * np.pi * 40**3, rel=0.08)


def test_generated_chairs_are_closed_and_close_to_their_points(tmp_path):
    chair = mj.load("chair")
    for seed in range(6):
        points = chair.sample(1, seed)[0]
        shape = loaded(mj.mesh(points), tmp_path)
        surface = trimesh.sample.sample_surface(shape, 20_000, seed=0)[0]
        assert shape.is_watertight
        assert KDTree(points).query(surface)[0].mean() < 0.02
        assert np.median(KDTree(surface).query(points)[0]) < 0.007  # A mesh leaves inner faces out.


def test_thin_legs_survive_and_slats_stay_apart(tmp_path):
    def box(size, centre):
        return trimesh.creation.box(size).apply_translation(centre)

    legs = [(x, -0.2, z) for x in (-0.19, 0.19) for z in (-0.19, 0.19)]
    slats = np.linspace(-0.18, 0.18, 5)
    parts = [box((0.4, 0.02, 0.4), (0, 0, 0)), *(box((0.012, 0.4, 0.012), leg) for leg in legs)]
    parts += [box((0.015, 0.4, 0.03), (-0.19, 0.2, z)) for z in slats]
    shape = loaded(mj.mesh(trimesh.sample.sample_surface(sum(parts[1:], parts[0]), 2048, seed=0)[0]), tmp_path)
    assert shape.body_count == 1
    tree = KDTree(shape.vertices)
    assert tree.query([(x, y, z) for x, _, z in legs for y in np.linspace(-0.37, -0.05, 30)])[0].max() < 0.015
    gaps = [(-0.19, y, z) for z in (slats[1:] + slats[:-1]) / 2 for y in np.linspace(0.08, 0.35, 10)]
    assert tree.query(gaps)[0].min() > 0.005


def test_strays_repeats_and_flat_clouds_do_no_harm(tmp_path, random):
    points = sphere(random)
    assert np.abs(mj.mesh(np.concatenate([points, points, [[1e4, 0, 0]]])).vertices).max() < 1.1
    for flat in (random.random((500, 3)) * [1, 1, 0], np.outer(np.arange(50), [1, 0, 0])):
        assert loaded(mj.mesh(flat), tmp_path).is_watertight
    with pytest.raises(ValueError, match="distinct points"):
        mj.mesh(np.ones((100, 3)))


def test_map_coordinates_are_not_rounded_in_silence(tmp_path, random):
    mesh = mj.mesh(sphere(random) + np.array([5e5, 5e6, 0]))
    with pytest.raises(ValueError, match="use obj"):
        mesh.save(tmp_path / "far.glb")
    np.testing.assert_allclose(loaded(mesh, tmp_path, "obj").bounds[0], mesh.vertices.min(0), atol=1e-6, rtol=0)


def test_the_commands_write_meshes_beside_clouds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main(["sample", "--count=1", "--mesh"])
    main(["sample", "--count=1", "--mesh=ply"])
    main(["mesh", "samples/seed0_0000.ply", "--format=obj"])
    assert len(mj.io.read_points("samples_2/seed0_0000.ply")) == 2048
    files = ("samples/seed0_0000.glb", "samples_2/seed0_0000_mesh.ply", "meshes/seed0_0000.obj")
    assert [trimesh.load_mesh(file).volume for file in files] == pytest.approx(
        [trimesh.load_mesh(files[0]).volume] * 3, rel=1e-3
    )


def test_any_field_gives_a_closed_manifold(random):
    """Noise has every case of the table, beside every other."""
    values = np.pad(random.normal(size=(14, 14, 14)), 3, constant_values=1)
    cells = np.indices((16,) * 3).reshape(3, -1).T + 1.5
    shape = trimesh.Trimesh(*contour(lambda places: values[*places.T], cells))
    assert shape.is_volume
    assert shape.volume == pytest.approx((values < 0).sum(), rel=0.1)


def test_one_seed_finds_a_whole_torus():
    def torus(places):
        return np.hypot(np.hypot(places[:, 0], places[:, 1]) - 20, places[:, 2]) - 6.3

    shape = trimesh.Trimesh(*contour(torus, np.array([[26.3, 0, 0]])))
    assert shape.euler_number == 0
    assert shape.volume == pytest.approx(2 * np.pi**2 * 20 * 6.3**2, rel=0.01)


def test_cavities_what_they_hold_and_crumbs_go(random):
    outer, cavity, held, crumb = (trimesh.creation.icosphere(2, radius) for radius in (3, 2, 1, 0.1))
    cavity.invert()
    every = outer + cavity + held + crumb.apply_translation([5, 0, 0])
    kept = solid_pieces(every.vertices, every.faces, np.vstack([radius * sphere(random, 99) for radius in (1, 2, 3)]))
    np.testing.assert_array_equal(kept[0], outer.vertices)


def scan_lines(random):
    tilt, turn = np.meshgrid(np.linspace(0.05, np.pi - 0.05, 30), np.linspace(0, 2 * np.pi, 500, endpoint=False))
    return np.stack([np.sin(tilt) * np.cos(turn), np.sin(tilt) * np.sin(turn), np.cos(tilt)], -1).reshape(-1, 3)


BALLS = {
    "few points": lambda random: sphere(random, 150),
    "scan lines": scan_lines,
    "denser on one side": lambda random: np.vstack([sphere(random, 1000), np.abs(sphere(random, 3000))]),
    "dense and noisy": lambda random: sphere(random, 100_000) + random.normal(0, 0.02, (100_000, 3)),
    "in dust": lambda random: np.vstack([sphere(random, 2000), random.uniform(-3, 3, (60, 3))]),
    "with an inner face": lambda random: np.vstack([sphere(random, 1500), sphere(random, 400) * [0.9, 0.9, 0]]),
}


@pytest.mark.parametrize("kind", BALLS)
def test_any_scan_of_a_ball_is_a_ball(kind, random):
    shape = trimesh.Trimesh(*mj.mesh(BALLS[kind](random))[:2])
    assert (shape.euler_number, shape.is_volume) == (2, True)
    assert shape.volume == pytest.approx(4 / 3 * np.pi, rel=0.1)


@pytest.mark.parametrize("gap", [0.3, 1000])
def test_a_sparse_object_beside_a_dense_one_is_kept(gap, random):
    shape = trimesh.Trimesh(
        *mj.mesh(np.vstack([sphere(random, 4000), sphere(random, 300) + np.array([2 + 2 * gap, 0, 0])]))[:2]
    )
    assert shape.body_count == 2
    assert shape.volume == pytest.approx(8 / 3 * np.pi, rel=0.1)


@pytest.mark.parametrize("faces", [100, 700])
def test_a_box_stays_flat_and_closed_within_any_budget(faces, tmp_path, random):
    points = trimesh.sample.sample_surface(trimesh.creation.box((1, 0.8, 0.6)), 2048, seed=0)[0]
    mesh = mj.mesh(points, faces)
    np.testing.assert_array_equal(mj.mesh(random.permutation(points), faces).faces, mesh.faces)
    shape = loaded(mesh, tmp_path)
    assert shape.is_volume
    assert 0.9 * faces < len(shape.faces) <= faces
    assert shape.volume == pytest.approx(0.48, rel=0.04)
    assert np.average(np.abs(shape.face_normals).max(1) > np.cos(np.radians(5)), weights=shape.area_faces) > 0.75


@pytest.mark.parametrize("kind", ["glb", "obj"])
def test_a_sharp_edge_has_a_normal_for_each_side(kind, tmp_path):
    box = trimesh.creation.box()
    Mesh.of(box.vertices, box.faces).save(tmp_path / f"box.{kind}")
    (shape,) = trimesh.load_scene(tmp_path / f"box.{kind}", process=False).geometry.values()
    np.testing.assert_allclose(shape.vertex_normals[shape.faces], np.repeat(box.face_normals[:, None], 3, 1), atol=1e-5)
    assert kind == "obj" or shape.visual.material.metallicFactor == 0


def test_a_picture_of_a_ball_is_a_lit_disc():
    ball = trimesh.creation.icosphere()
    picture = imread(io.BytesIO(pictures.draw({"": [Mesh.of(ball.vertices, ball.faces).corners()]})))[..., 2]
    assert (picture < 0.9).mean() == pytest.approx(np.pi / 4 / 1.15**2, rel=0.04)
    assert picture[50, 60] > 1.5 * picture[120, 100]


def test_a_sample_s_glb_has_y_up_and_a_file_keeps_its_axes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chair = mj.load("chair")
    mj.Model(chair.config, dataclasses.replace(chair.normalization, up="z"), chair.weights).save("z.safetensors")
    main(["sample", "--model=z.safetensors", "--count=1", "--mesh", "--faces=2000"])
    main(["mesh", "samples/seed0_0000.ply"])
    sides = np.ptp(mj.io.read_points("samples/seed0_0000.ply"), axis=0)
    sampled = trimesh.load_mesh("samples/seed0_0000.glb")
    assert len(sampled.faces) <= 2000
    np.testing.assert_allclose(sampled.extents, sides[[0, 2, 1]], atol=0.06)
    np.testing.assert_allclose(trimesh.load_mesh("meshes/seed0_0000.glb").extents, sides, atol=0.06)


@pytest.mark.parametrize("seed", range(8))
def test_a_solid_s_points_lie_at_distance_0(seed):
    solid = solids.solid(random := np.random.default_rng(seed))
    assert np.quantile(np.abs(solid.distance(solid.sample(random, 500, inner_faces=False))), 0.9) < 2e-3


@pytest.mark.thorough
def test_the_preset_learns(tmp_path):
    config = presets.load("surface")
    config.data.builtin_shapes, config.field.steps, config.report.pictures = 20, 150, 1
    mj.train(config, tmp_path)
    assert logged(tmp_path, "field", "validation_wrong_sign")[0] < 0.22
    assert len(mj.load(tmp_path).mesh(sphere(np.random.default_rng(0), 1000)).faces) > 1000
