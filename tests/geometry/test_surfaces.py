import numpy as np
import pytest
import trimesh
from scipy.spatial import KDTree

import mlpcm_jax as mj
from mlpcm_jax.cli import main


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
    for seed in range(20):
        points = chair.sample(1, seed)[0]
        shape = loaded(mj.mesh(points), tmp_path)
        surface = trimesh.sample.sample_surface(shape, 20_000, seed=0)[0]
        assert shape.is_watertight
        assert KDTree(points).query(surface)[0].mean() < 0.02
        assert KDTree(surface).query(points)[0].mean() < 0.02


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
    assert tree.query(gaps)[0].min() > 0.01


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
