import numpy as np
import pytest
import trimesh
from conftest import shared, street

import mlpcm_jax as mj
from mlpcm_jax.cli import main
from mlpcm_jax.io import read_cloud, read_points, write_points
from mlpcm_jax.runtime.ahead import read_ahead


@pytest.fixture
def cloud(random):
    columns = {
        "intensity": random.random(50, np.float32),
        "ring": random.integers(128, size=50, dtype=np.uint16),
        "gps_time": 1.7e9 + random.random(50),
    }
    columns |= {name: random.integers(256, size=50, dtype=np.uint8) for name in ("red", "green", "blue")}
    return mj.io.Cloud(random.normal(size=(50, 3)).astype(np.float32), columns)


def assert_same(found, wanted):
    assert list(found) == list(wanted)
    for name, values in wanted.items():
        np.testing.assert_array_equal(found[name].astype(values.dtype), values)


@pytest.mark.parametrize("kind", ["ply", "pcd", "npy", "xyz"])
def test_every_column_comes_back(kind, cloud, tmp_path):
    if kind != "xyz":  # Text is read as doubles.
        cloud.columns["nanoseconds"] = np.arange(50, dtype=np.uint64) + 1_700_000_000_000_000_001
    write_points(path := tmp_path / f"a.{kind}", *cloud)
    points, columns = read_cloud(path)
    assert_same({name: columns[name] for name in cloud.columns}, cloud.columns)
    assert len(columns) == len(cloud.columns)
    np.testing.assert_array_equal(points.astype(np.float32), cloud.points)
    np.testing.assert_array_equal(read_points(path), points)


@pytest.mark.parametrize("kind", ["ply", "pcd", "npy", "xyz"])
def test_a_fourth_column_is_written(kind, tmp_path, random):
    table = random.random((20, 4), np.float32)
    write_points(tmp_path / f"a.{kind}", table)
    points, columns = read_cloud(tmp_path / f"a.{kind}")
    np.testing.assert_array_equal(np.column_stack([points, *columns.values()]).astype(np.float32), table)


@pytest.mark.parametrize("encoding", ["ASCII", "BINARY", "BINARY_COMPRESSED"])
def test_pcd_columns_agree_with_pypcd4(encoding, cloud, tmp_path):
    import pypcd4

    colours = np.stack([cloud.columns[name] for name in ("red", "green", "blue")], 1)
    write_points(tmp_path / "ours.pcd", *cloud)
    theirs = pypcd4.PointCloud.from_path(tmp_path / "ours.pcd")
    np.testing.assert_array_equal(theirs.decode_rgb(theirs.pc_data["rgb"]), colours)
    if encoding == "ASCII":  # It would print a packed colour as 0.
        theirs = theirs[("x", "y", "z", "ring", "gps_time")]
    theirs.save(tmp_path / "theirs.pcd", encoding=pypcd4.Encoding[encoding])
    columns = read_cloud(tmp_path / "theirs.pcd").columns
    assert_same(columns, {name: cloud.columns[name] for name in columns})
    assert columns["ring"].dtype == np.uint16


def test_a_colour_in_pcl_s_text_is_unpacked(tmp_path):
    header = "FIELDS x y z rgb\nSIZE 4 4 4 4\nTYPE F F F F\nPOINTS 1\nDATA ascii\n"
    for packed in (0xFF102030, np.uint32(0x102030).view(np.float32)):
        (tmp_path / "a.pcd").write_text(f"{header}1 2 3 {packed}\n")
        assert read_cloud(tmp_path / "a.pcd").columns == {"red": 0x10, "green": 0x20, "blue": 0x30}


@pytest.mark.parametrize("encoding", ["ascii", "binary"])
def test_ply_colours_agree_with_trimesh(encoding, cloud, tmp_path):
    write_points(tmp_path / "ours.ply", *cloud)
    trimesh.load(tmp_path / "ours.ply").export(tmp_path / "theirs.ply", encoding=encoding)
    columns = read_cloud(tmp_path / "theirs.ply").columns
    assert all(np.array_equal(columns[name], cloud.columns[name]) for name in ("red", "green", "blue"))


def test_las_npz_and_spreadsheets_give_their_columns(cloud, tmp_path):
    import laspy

    las = laspy.create(point_format=3)
    las.xyz, las.gps_time, las.intensity = cloud.points, cloud.columns["gps_time"], cloud.columns["ring"]
    las.write(tmp_path / "a.las")
    found = read_cloud(tmp_path / "a.las").columns
    assert_same({"t": found["gps_time"], "i": found["intensity"]}, {"t": las.gps_time, "i": cloud.columns["ring"]})
    np.savez(tmp_path / "a.npz", points=cloud.points, pose=np.eye(4), **cloud.columns)
    assert_same(read_cloud(tmp_path / "a.npz").columns, cloud.columns)
    (tmp_path / "a.csv").write_text("Time (s);name;X;Y;Z;Intensity\n0,5;a;1,5;2;3;70\n0,75;b;4;;6;\n")
    points, columns = read_cloud(tmp_path / "a.csv")
    np.testing.assert_array_equal(points, [[1.5, 2, 3], [4, np.nan, 6]])
    assert_same(columns, {"Time (s)": np.array([0.5, 0.75]), "Intensity": np.array([70, np.nan])})


def test_real_sweeps_have_their_sensor_s_columns():
    folder = shared("data/formats")
    nuscenes, argoverse = (read_cloud(next((folder / name).iterdir())).columns for name in ("nuscenes", "argoverse"))
    assert set(nuscenes["ring"]) == set(argoverse["laser_number"]) == set(range(32))


@pytest.mark.parametrize(("columns", "message"), [({"a": [1]}, "must hold 3 numbers"), ({"X": [1, 2, 3]}, "second")])
def test_bad_columns_are_named(columns, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        write_points(tmp_path / "a.ply", np.eye(3), columns)


def test_filters_keep_columns_and_give_rows(tmp_path, monkeypatch, random):
    monkeypatch.chdir(tmp_path)
    points, is_ground = street(random)
    table = np.c_[points, random.random(len(points))].astype("<f4")
    table[::7, 0] = np.nan
    kept, counts = sweep = mj.lidar.preprocess(table, None)
    np.testing.assert_array_equal(kept, table[sweep.rows])
    assert counts["missing"] == len(table[::7])
    assert is_ground[sweep.rows].mean() < 0.02

    (tmp_path / "drive").mkdir()
    table.tofile("drive/1.bin")
    (tmp_path / "drive/0.bin").write_bytes(b"cut")
    with pytest.raises(SystemExit, match=r"0\.bin"):
        main(["filter", "drive", "--format=pcd"])
    assert_same(read_cloud("filtered/1.bin.pcd").columns, {"intensity": kept[:, 3], "row": sweep.rows})


def test_reading_ahead_is_bounded_and_keeps_order_and_errors():
    made = []

    def items():
        for number in range(20):
            made.append(number)
            yield number
        raise ValueError("the last")

    ahead = read_ahead(items(), 3)
    for number in range(20):
        assert next(ahead) == number
        assert len(made) <= number + 4
    with pytest.raises(ValueError, match="the last"):
        next(ahead)
