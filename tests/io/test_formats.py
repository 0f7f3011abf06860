"""Every other format, against files that other libraries write and the faults that their users meet."""

import io
import struct

import h5py
import laspy
import lzf
import numpy as np
import pypcd4
import pytest
import trimesh
from conftest import shared

from mlpcm_jax.io import read_points, read_shapes, write_points
from mlpcm_jax.io.contents import Options
from mlpcm_jax.io.points import READERS, WRITERS

CLOUD = np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32)
SURVEY = (CLOUD.astype(float) + np.array([500_000, 5_200_000, 100])).round(3)
BOX = trimesh.creation.box((1, 2, 4))


@pytest.fixture
def read(tmp_path):
    def read(name, content, reader=read_points, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return reader(tmp_path / name, **options)

    return read


def saved(save, *arrays, **named):
    save(content := io.BytesIO(), *arrays, **named)
    return content.getvalue()


def ply(body, count=12, storage="binary_little_endian", faces=None, end="\n"):
    lines = ["ply", f"format {storage} 1.0", f"element vertex {count}", *(f"property float {axis}" for axis in "xyz")]
    lines += [] if faces is None else [f"element face {faces}", "property list uchar int vertex_indices"]
    return end.join([*lines, "end_header", ""]).encode() + body


def pcd(body, storage="binary", fields="x y z", size="4 4 4", kind="F F F", count="1 1 1", width=4, height=3):
    header = f"FIELDS {fields}\nSIZE {size}\nTYPE {kind}\nCOUNT {count}\nWIDTH {width}\nHEIGHT {height}\n"
    return f"{header}POINTS {width * height}\nDATA {storage}\n".encode() + body


def las(compress):
    data = laspy.LasData(laspy.LasHeader(point_format=0))
    data.header.scales, data.header.offsets = [0.001] * 3, SURVEY.min(0).round()
    data.x, data.y, data.z = SURVEY.T
    return saved(data.write, do_compress=compress)


def hdf5(**arrays):
    with h5py.File(content := io.BytesIO(), "w") as file:
        file.update(arrays)
    return content.getvalue()


def by_pypcd4(encoding):
    return saved(pypcd4.PointCloud.from_xyz_points(np.tile(CLOUD, (2, 1))).save, encoding=encoding)


TEXT = saved(np.savetxt, CLOUD, "%.8f")
BY_FIELD = np.ascontiguousarray(CLOUD.T).tobytes()
PADDED = np.zeros(12, [("t", "f8"), ("x", "f4"), ("y", "f4"), ("pad", "u1", 4), ("z", "f8")])
PADDED["x"], PADDED["y"], PADDED["z"] = CLOUD.T
SWEEP = np.hstack([CLOUD, np.full((12, 2), 7, np.float32)])
SAME_CLOUD = {
    "lf.ply": ply(CLOUD.tobytes()),
    "crlf.ply": ply(CLOUD.tobytes(), end="\r\n"),
    "cr.ply": ply(CLOUD.tobytes(), end="\r"),
    "big.ply": ply(CLOUD.astype(">f4").tobytes(), storage="binary_big_endian"),
    "no_faces.ply": ply(CLOUD.tobytes(), faces=0),
    "blank_lines.ply": ply(b"\n" + TEXT + b"\n", storage="ascii", faces=0, end="\n\n"),
    "no_last_line_end.ply": ply(TEXT.strip(), storage="ascii"),
    "trimesh.PLY": trimesh.PointCloud(CLOUD, np.zeros((12, 4), np.uint8)).export(file_type="ply"),
    "cloud.glb": trimesh.PointCloud(CLOUD).export(file_type="glb"),
    "organised.pcd": pcd(CLOUD.tobytes()),
    "text.pcd": pcd(TEXT, "ascii"),
    "compressed.pcd": pcd(struct.pack("<II", len(z := lzf.compress(BY_FIELD, 999)), 144) + z, "binary_compressed"),
    "stored_raw.pcd": pcd(struct.pack("<II", 144, 144) + BY_FIELD, "binary_compressed"),
    "ros.pcd": pcd(PADDED.tobytes(), "binary", "t x y _ _ z", "8 4 4 1 1 8", "f f f u u f", "1 1 1 4 0 1"),
    "textured.obj": "mtllib gone.mtl\n"
    + "".join(f"v {row}\nvt 0 1\n" for row in TEXT.decode().splitlines())
    + "f 3/1 2/2 1/3\n",
    "channels_first.npy": saved(np.save, CLOUD.T),
    "more_columns.npy": saved(np.save, SWEEP.astype(">f8")),
    "records.npy": saved(np.save, PADDED),
    "shape.npz": saved(np.savez_compressed, normals=-CLOUD, points=CLOUD),
    "colours.npz": saved(np.savez, coords=CLOUD, R=np.ones(12), G=np.ones(12)),
    "unusual_name.npz": saved(np.savez, scan=CLOUD, rgb=CLOUD + 1, stamp=np.ones(1)),
    "axes.npz": saved(np.savez, colors=CLOUD + 1, **dict(zip("XYZ", CLOUD.T, strict=True))),
    "bool.ply": ply(TEXT.replace(b"\n", b" 1\n"), storage="ascii").replace(b"end_h", b"property bool ok\nend_h"),
    "shape.h5": hdf5(data=CLOUD[None], label=np.zeros((1, 1))),
    "kitti.bin": SWEEP[:, :4].tobytes(),
    "nuscenes.pcd.bin": SWEEP.tobytes(),
}


@pytest.mark.parametrize("name", SAME_CLOUD)
def test_keeps_the_points_and_their_order(name, read):
    np.testing.assert_allclose(read(name, SAME_CLOUD[name]), CLOUD, atol=1e-8)


@pytest.mark.parametrize("encoding", [pypcd4.Encoding.ASCII, pypcd4.Encoding.BINARY, pypcd4.Encoding.BINARY_COMPRESSED])
def test_reads_what_pypcd4_writes(encoding, read):
    np.testing.assert_allclose(read("a.pcd", by_pypcd4(encoding)), np.tile(CLOUD, (2, 1)), atol=1e-6)


@pytest.mark.parametrize("end", ["\n", "\r", "\r\n"])
def test_ply_data_may_start_like_a_line_end(end, read):
    body = b"\n" + CLOUD.tobytes()[1:]
    assert read("a.ply", ply(body, end=end)).tobytes() == body


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
def test_las_keeps_millimetres(name, read):
    np.testing.assert_allclose(read(name, las(name == "a.laz")), SURVEY, atol=1e-6, rtol=0)


def test_bin_layout_goes_by_values_and_not_by_size_alone(read):
    with pytest.warns(UserWarning, match="read as 5 floats"):
        np.testing.assert_array_equal(read("a.bin", SWEEP.tobytes()), CLOUD)
    with pytest.raises(ValueError, match="set bin_columns"):
        read("a.bin", CLOUD.tobytes())
    np.testing.assert_array_equal(read("a.bin", CLOUD.tobytes(), bin_columns=3), CLOUD)


def test_missing_returns(read):
    content = pcd(np.vstack([CLOUD[:8], np.zeros((3, 3)), np.full((1, 3), np.nan)]).astype("f4").tobytes())
    with pytest.warns(UserWarning, match="dropped 1 of 12"):
        assert len(read("a.pcd", content)) == 11
    with pytest.warns(UserWarning, match="dropped 4 of 12"):
        np.testing.assert_array_equal(read("a.pcd", content, min_range=0.01), CLOUD[:8])


QUADS = [(0, 1, 3, 2), (4, 5, 7, 6), (0, 1, 5, 4), (2, 3, 7, 6), (0, 2, 6, 4)]
MIXED = [*QUADS[:2], (1, 3, 7), *QUADS[2:], (1, 7, 5)]
CORNERS = saved(np.savetxt, BOX.vertices, "%.3f").decode()
POLYGONS = "".join(f"{len(face)} {' '.join(map(str, face))}\n" for face in MIXED)
MOVED = trimesh.Scene()
for part in (BOX.faces[:5], BOX.faces[5:]):
    MOVED.add_geometry(
        trimesh.Trimesh(BOX.vertices + 9, part), transform=trimesh.transformations.translation_matrix([-9] * 3)
    )
SAME_BOX = {
    **{f"trimesh.{kind}": BOX.export(file_type=kind) for kind in ("ply", "obj", "off", "stl", "glb")},
    "text.stl": BOX.export(file_type="stl_ascii"),
    "parts.glb": MOVED.export(file_type="glb"),
    "joined.off": f"OFF8 7 0\n{CORNERS}{POLYGONS}",
    "blank.off": f"OFF\r\n\r\n# by hand\n8 7 0\n{CORNERS}{POLYGONS}",
    "mixed_text.ply": ply((CORNERS + POLYGONS).encode(), 8, "ascii", 7),
    "mixed.ply": ply(
        BOX.vertices.astype("f4").tobytes() + b"".join(struct.pack(f"<B{len(f)}i", len(f), *f) for f in MIXED),
        8,
        faces=7,
    ),
    "parts.obj": "".join(
        f"o part\nusemtl m{len(face)}\n"
        + "".join(f"v {CORNERS.splitlines()[i]}\n" for i in face)
        + "f "
        + " ".join(f"{i}//1" for i in range(-len(face), 0))
        + "\n"
        for face in MIXED
    ),
}


@pytest.mark.parametrize("name", SAME_BOX)
def test_meshes_are_sampled_by_area(name, read):
    (cloud,) = read(name, SAME_BOX[name], read_shapes)
    on_face = np.isclose(np.abs(cloud), [0.5, 1, 2])
    assert cloud.shape == (15_000, 3)
    assert on_face.any(1).all()
    np.testing.assert_allclose(on_face.mean(0), np.array([8, 4, 2]) / 14, atol=0.015)
    np.testing.assert_allclose(cloud.mean(0), 0, atol=0.04)


@pytest.mark.parametrize("suffix", WRITERS)
def test_every_written_format_round_trips(suffix, random, tmp_path):
    for count, dtype in zip([1, 2, 3, 4, *random.integers(5, 500, 16)], [np.float32, np.float64] * 10, strict=True):
        cloud = np.asfortranarray(random.normal(size=(count, 3)) * 10.0 ** random.integers(-6, 8), dtype)
        write_points(tmp_path / f"a{suffix}", cloud)
        found = read_points(tmp_path / f"a{suffix}")
        rounded = suffix in (".ply", ".pcd") and dtype == np.float64
        np.testing.assert_allclose(
            found.astype(dtype), cloud, 0, rounded * min(1e-6 * np.ptp(cloud, axis=0).max(), 5e-4)
        )


def test_others_read_what_we_write(tmp_path):
    for name in ("a.ply", "a.pcd"):
        write_points(tmp_path / name, SURVEY)
    np.testing.assert_array_equal(trimesh.load(tmp_path / "a.ply").vertices, SURVEY)
    np.testing.assert_array_equal(pypcd4.PointCloud.from_path(tmp_path / "a.pcd").numpy(), SURVEY)


COUNTED = {
    **{
        name: SAME_CLOUD[name]
        for name in ("lf.ply", "organised.pcd", "compressed.pcd", "text.pcd", "records.npy", "shape.npz")
    },
    **{name: SAME_BOX[name] for name in ("mixed.ply", "mixed_text.ply", "joined.off", "trimesh.stl", "trimesh.glb")},
    "text.ply": ply(TEXT, storage="ascii"),
    "count.pts": b"12\n" + TEXT,
    "a.las": las(False),
}


@pytest.mark.parametrize("name", COUNTED)
def test_every_truncation_is_refused(name, read):
    content = COUNTED[name].encode() if isinstance(COUNTED[name], str) else COUNTED[name]
    whole = len(content) - content.endswith(b"\n")  # Text may lack its last line end.
    for size in range(whole):
        with pytest.raises(ValueError, match=name):
            read(name, content[:size])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.ply", ply(CLOUD.tobytes(), 4_000_000_000), "the limit is"),
        ("a.ply", ply(CLOUD.tobytes(), 400_000_000), "cut short"),
        ("a.ply", ply(CLOUD.tobytes(), 11), "12 more bytes"),
        ("a.ply", ply(b"", 0), "no points"),
        ("a.pcd", pcd(b"", width=10**6, height=10**6), "the limit is"),
        ("a.pcd", pcd(CLOUD.tobytes(), kind="F F Q"), "PCD has F, I and U"),
        ("a.pcd", pcd(struct.pack("<II", 20, 144) + b"\xff" * 20, "binary_compressed"), "damaged"),
        ("a.off", "OFF\n5000000000 0 0\n", "the limit is"),
        ("a.stl", bytes(80) + b"\xff" * 4, "the limit is"),
        ("a.obj", "v 0 0 0\nf 1 2 3\n", "a vertex that it does not have"),
        ("a.npy", saved(np.save, CLOUD).replace(b"(12, 3), }         ", b"(12000000000, 3), }"), "the limit is"),
        ("a.npy", saved(np.save, np.array([{}])), "pickled"),
        ("a.npy", saved(np.save, CLOUD[:, :2]), "no axis for x, y, z"),
        ("a.npy", saved(np.save, np.stack([CLOUD] * 2)), "2 clouds"),
        ("a.npz", saved(np.savez, left=CLOUD, right=CLOUD), "left, right; set key"),
        ("a.bin", SWEEP[:, :4].tobytes()[:-6], "186 bytes are not a whole number of 16-byte points"),
        ("a.pts", CLOUD.tobytes() + bytes(4), "binary"),
        ("a.obj", "v 0 0 0\n".encode("utf-16"), "UTF-16"),
        ("a.obj", "v 0 0 0\nsurf 0 1 0 1 1\n", "free-form"),
        ("a.fbx", "solid", "the readable formats are"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults_are_named(name, content, message, read):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(name, content)


def test_a_file_past_the_limit_is_not_opened(read, monkeypatch):
    monkeypatch.setattr("mlpcm_jax.runtime.limits.FILE_BYTES", 100)
    with pytest.raises(ValueError, match="the limit is 100"):
        read("a.xyz", TEXT)


def test_real_files_load_as_they_are():
    counts = {"argoverse": 91_083, "kitti": 118_703, "nuscenes": 34_688, "semantickitti": 123_389, "shapenetpart": 2814}
    files = [path for path in shared("data/formats").rglob("*") if path.suffix in READERS]
    assert len(files) >= 20
    for path in files:
        points = read_points(path)
        if path.suffix == ".off":
            np.testing.assert_array_equal(points, trimesh.load(path, process=False).vertices)
        assert len(points) == counts.get(path.parent.name, len(points))
        assert 0.3 < np.ptp(read_shapes(path)[0], axis=0).max() < 1000


def polygon_files(outline):
    rows, corners = saved(np.savetxt, outline, "%.9f").decode(), range(len(outline))
    face = f"{len(outline)} {' '.join(map(str, corners))}\n"
    binary = outline.astype("f4").tobytes() + struct.pack(f"<B{len(outline)}i", len(outline), *corners)
    return {
        "a.obj": "".join(f"v {row}\n" for row in rows.splitlines())
        + f"f {' '.join(str(i + 1) for i in corners)}\nf 1 2\n",
        "a.off": f"OFF\n{len(outline)} 1 0\n{rows}{face}",
        "text.ply": ply((rows + face).encode(), len(outline), "ascii", 1),
        "binary.ply": ply(binary, len(outline), faces=1),
        "a.npz": saved(np.savez, vertices=outline, faces=np.array([corners])),
    }


@pytest.mark.parametrize("seed", range(6))
def test_a_concave_face_keeps_its_area_in_every_format(seed, tmp_path):
    random, count = np.random.default_rng(seed), 4 + 3 * seed
    radius = np.where(np.arange(count) == 1, 0.05, random.uniform(0.2, 1, count))
    angle = np.linspace(0, 2 * np.pi * (1 if seed else 0.8), count, endpoint=False)
    x, y = radius * np.cos(angle), radius * np.sin(angle)
    outline = np.stack([x, y, 0 * x], 1) @ np.linalg.qr(random.normal(size=(3, 3)))[0]
    for name, content in polygon_files(outline).items():
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        area = trimesh.Trimesh(*READERS[name[-4:]](tmp_path / name, Options())[:2], process=False).area
        assert area == pytest.approx(abs(x @ np.roll(y, -1) - y @ np.roll(x, -1)) / 2, rel=1e-5), name


def test_triangle_strips_restart(read):
    strips = [0, 1, 3, 2, -1, 4, 5, 7, 6]
    content = ply(
        BOX.vertices[[0, 1, 3, 2, 4, 5, 7, 6]].astype("f4").tobytes() + struct.pack("<10i", 9, *strips), 8, faces=1
    )
    (cloud,) = read("a.ply", content.replace(b"face", b"tristrips").replace(b"uchar", b"int"), read_shapes)
    np.testing.assert_allclose(np.abs(cloud[:, 0]), 0.5)
    np.testing.assert_allclose(cloud.std(0), np.array([3**0.5, 2, 4]) / 12**0.5, rtol=0.03)


@pytest.mark.parametrize("columns", [3, 6, 7, 8])
def test_a_bin_of_another_width_is_never_scrambled(columns, read, random):
    rows = np.c_[random.uniform(0, [6, 4, 3], (840, 3)), random.integers(256, size=(840, columns - 3))].astype("f4")
    with pytest.raises(ValueError, match=f"every {columns} floats"):
        read("room.bin", rows.tobytes())
    five = np.c_[rows[:, :3], random.random((840, 1)), np.arange(840) % 32].astype("f4")
    with pytest.warns(UserWarning, match="read as 5"):
        np.testing.assert_array_equal(read("room.bin", five.tobytes()), rows[:, :3])


@pytest.mark.parametrize(("suffix", "single"), [(".pcd", b"SIZE 4 4 4"), (".ply", b"float x")])
def test_doubles_are_written_only_where_they_matter(suffix, single, tmp_path):
    for cloud, wanted in ((CLOUD.astype(float) / 3, True), (SURVEY, False), (1e5 * SURVEY, False)):
        write_points(tmp_path / f"a{suffix}", cloud)
        assert (single in (tmp_path / f"a{suffix}").read_bytes()) == wanted


def test_a_small_archive_cannot_fill_the_memory(read, monkeypatch):
    monkeypatch.setattr("mlpcm_jax.runtime.limits.SMALL_BYTES", 10_000)
    with pytest.raises(ValueError, match=r"would expand .* the limit is 200 times"):
        read("a.npz", saved(np.savez_compressed, np.zeros((500_000, 3))))


def test_a_panic_in_a_library_is_a_message(read, monkeypatch):
    def panic(*_):
        raise type("PanicException", (BaseException,), {})("not implemented")

    monkeypatch.setitem(READERS, ".laz", panic)
    with pytest.raises(ValueError, match=r"old\.laz.*variant that is not read"):
        read("old.laz", "LASF")
