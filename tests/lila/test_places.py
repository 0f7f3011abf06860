import numpy as np
import pytest
from conftest import logged, shared
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

import mlpcm_jax as mj
from mlpcm_jax import presets
from mlpcm_jax.cli import main
from mlpcm_jax.lidar import simulation


@pytest.fixture(scope="module")
def places():
    return mj.load("lila-places")


@pytest.fixture(scope="module")
def visits():
    """Two scans of each of 8 streets, by a sensor with more beams and a wider view than any in training."""
    random, sensor = np.random.default_rng(11), simulation.Sensor(128, -45, 45, 1.2, 12_800)
    streets = [simulation.PLACES["street"](random) for _ in range(8)]
    return [
        [
            simulation.scan(x, sensor, random, simulation.nearby(x, random, far), random.uniform(0, 7))[0]
            for x in streets
        ]
        for far in (0, 3)
    ]


def turned(points, angle):
    return Rotation.from_euler("z", angle).apply(points)


def test_heading_position_and_order_change_nothing(places, visits, random):
    points = places.preprocess(visits[0][0])
    moved = turned(random.permutation(points), 0.8) + np.array([5e5, 5e6, 30])
    assert np.linalg.norm(places.embed(moved) - places.embed(points)) < 0.01
    np.testing.assert_allclose(places.embed_fn(places.weights, points), places.embed(points), atol=1e-3)


def test_real_sweeps_find_themselves(places, random):
    sweeps = [np.load(file).astype(float) for file in sorted(shared("data/lidar").glob("[tv]*/*"))[::4]]
    again = [turned(x[random.random(len(x)) < 0.6] + [2, 1.5, 0], random.uniform(0, 7)) for x in sweeps]
    known, asked = (places.embed([places.preprocess(x) for x in each]) for each in (sweeps, again))
    np.testing.assert_array_equal(cdist(asked, known).argmin(1), np.arange(len(sweeps)))


def test_locate_searches_a_folder_or_its_saved_features(visits, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for folder, sweeps in zip(("map", "walk"), visits, strict=True):
        for number, sweep in enumerate(sweeps):
            mj.io.write_points(f"{folder}/{number}.pcd", sweep)
    main(["embed", "map", "--model=lila-places"])
    main(["embed", "map/0.pcd", "--out=other"])
    for among in ("map", "embeddings", "embeddings/latents.npz"):
        capsys.readouterr()
        main(["locate", "walk", f"--among={among}", "--count=1"])
        lines = capsys.readouterr().out.splitlines()
        assert [line.split()[-1] for line in lines[1::2]] == lines[::2] == [f"{i}.pcd" for i in range(8)]
    with pytest.raises(SystemExit, match="another model"):
        main(["locate", "walk", "--among=other"])


@pytest.mark.thorough
def test_the_preset_learns(tmp_path):
    config = presets.load("places")
    config.data.builtin_shapes = 6
    config.model.update(points=256, input_points=512)
    config.places.update(steps=40, batch=6, warmup=0)
    config.report.update(validation_shapes=4, pictures=1, log_every=10)
    mj.train(config, tmp_path)
    losses = logged(tmp_path, "places", "loss")
    assert losses[-1] < 0.95 * losses[0]
    assert mj.load(tmp_path).embed(np.random.default_rng(0).random((50, 3))).shape == (1024,)
