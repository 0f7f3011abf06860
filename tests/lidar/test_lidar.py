import numpy as np
import pytest
from conftest import shared, street
from scipy.spatial.transform import Rotation

import mlpcm_jax as mj
from mlpcm_jax.data import procedural
from mlpcm_jax.lidar import Filters, ground_mask, preprocess, simulation
from mlpcm_jax.lidar.sweeps import looks_like_a_sweep


def f1(found, truth):
    return 2 * np.sum(found & truth) / (found.sum() + truth.sum())


def test_ground_of_a_labelled_sweep():
    folder = shared("data/formats/semantickitti")
    truth = np.isin(np.fromfile(folder / "000000.label", "<u4") & 0xFFFF, [40, 44, 48, 49, 60, 72])
    points = mj.io.read_points(folder / "000000.bin")
    assert f1(ground_mask(points), truth) > max(0.95, f1(ground_mask(points, "plane"), truth))


@pytest.mark.parametrize("sensor", simulation.SENSORS)
@pytest.mark.parametrize("place", simulation.PLACES)
def test_ground_of_any_sensor_and_place_in_any_order(place, sensor):
    random = np.random.default_rng(5)
    few = simulation.SENSORS[sensor]._replace(rays=min(simulation.SENSORS[sensor].rays, 40_960))
    points, truth = simulation.scan(simulation.PLACES[place](random), few, random)
    mask, order = ground_mask(points), random.permutation(len(points))
    # A sensor that looks up sees a hundred times more of a corridor's walls than of its floor.
    assert f1(mask, truth) > (0.85 if (place, sensor) == ("corridor", "looking up") else 0.95)
    rounded = np.c_[points, truth].astype(np.float16)  # With many ties, and a further column.
    np.testing.assert_array_equal(ground_mask(rounded[order]), ground_mask(rounded)[order])


def test_the_simulator_puts_points_on_its_surfaces(random):
    wall = np.array([[10, 0, 0, 1, 5, 9, 0.0]])
    place = simulation.Place(lambda x, y: 0.1 * y, wall, np.zeros((0, 4)), ceiling=3.0)
    points, is_ground = simulation.scan(place, simulation.Sensor(16, -15, 15, 1.0, 3200), random, heading=np.pi / 2)
    x, y, z = -points[:, 1], points[:, 0], points[:, 2] + 1
    np.testing.assert_allclose(z[is_ground], 0.1 * y[is_ground], atol=0.03)
    assert np.minimum(np.abs(x - 9), np.abs(z - 3))[~is_ground].max() < 0.07
    assert min(is_ground.sum(), np.sum(np.abs(x - 9) < 0.07), np.sum(z > 2.9)) > 200


def test_the_road_of_a_128_beam_sweep():
    points = np.load(shared("data/lidar/other/street_128_beams.npy"))
    reach = np.hypot(*points.T[:2].astype(float))
    assert ground_mask(points)[(reach > 3) & (reach < 12) & (np.abs(points[:, 2]) < 0.08)].mean() > 0.9


def test_regions_follow_a_hill_that_one_plane_misses(random):
    points, truth = street(random, slope=0.1)
    assert f1(ground_mask(points), truth) > 0.98
    assert 0.7 < f1(ground_mask(points, "plane"), truth) < 0.95


@pytest.mark.parametrize("seed", range(5))
def test_ground_is_found_at_any_height_tilt_and_place(seed):
    random = np.random.default_rng(seed)
    points, truth = street(random, height=random.uniform(-1, 5))
    turned = Rotation.from_euler("zxy", random.uniform(-1, 1, 3) * [180, 8, 8], degrees=True).apply(points)
    assert f1(ground_mask(turned + seed % 2 * np.array([5e5, 5e6, 300])), truth) > 0.98


def test_missing_returns_are_not_ground_and_change_nothing(random):
    points, _ = street(random)
    mask = ground_mask(np.concatenate([np.zeros((40_000, 3)), [[np.nan, 0, -2], [np.inf, 1, -2]], points]))
    assert not mask[:40_002].any()
    assert (mask[40_002:] == ground_mask(points)).mean() > 0.999


def test_a_cloud_without_ground_keeps_everything(random):
    points, truth = street(random)
    for cloud in (points[~truth], procedural.shape("table", random, 2000)[:, [0, 2, 1]], points[:5], points[:0]):
        assert not ground_mask(cloud).any()
    with pytest.warns(UserWarning, match="has no ground"):
        assert preprocess(points[~truth]).counts["ground"] == 0


def test_every_point_is_accounted_for(random):
    points, truth = street(random)
    given = np.concatenate([points, np.zeros((7, 3)), np.full((2, 3), np.nan)])
    kept, counts = preprocess(given, 500, Filters(max_range=15))
    assert counts["missing"] == 9
    assert counts["far"] == pytest.approx(np.sum(~truth & (np.hypot(*points.T[:2]) > 15)), rel=0.02)
    assert sum(counts[name] for name in ("missing", "ground", "far", "left")) == counts["given"] == len(given)
    assert len(set(map(tuple, kept)) & set(map(tuple, given))) == 500
    assert np.hypot(*kept.T[:2]).max() <= 15
    assert not np.array_equal(kept, preprocess(given, 500, Filters(max_range=15), seed=1).points)


def test_too_few_points_are_repeated_and_none_is_an_error(random):
    points, _ = street(random, 1000)
    with pytest.warns(UserWarning, match="repeated to make 2,048"):
        kept, counts = preprocess(points)
    assert (len(kept), len(np.unique(kept, axis=0))) == (2048, counts["left"])
    with pytest.raises(ValueError, match="1,000 are not finite or within 1 of the origin"):
        preprocess(points / 1000)


def test_sweeps_are_told_from_objects(random):
    assert looks_like_a_sweep(street(random)[0])
    for name in procedural.CLASSES:
        assert not any(looks_like_a_sweep(scale * procedural.shape(name, random, 1000)) for scale in (1, 100))


def test_real_sweeps_of_three_sensors_are_told_from_objects():
    files = [file for name in ("kitti", "nuscenes", "argoverse") for file in shared(f"data/formats/{name}").iterdir()]
    assert all(looks_like_a_sweep(mj.io.read_points(file)) for file in files)
