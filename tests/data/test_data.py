import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds
from conftest import ROOT, checked, shared, tiny_config

import mlpcm_jax as mj
from mlpcm_jax.cli import main
from mlpcm_jax.data import layouts, prepared, procedural, sources
from mlpcm_jax.data.batches import Batches
from mlpcm_jax.data.normalization import Normalization
from mlpcm_jax.data.reading import Shape
from mlpcm_jax.data.summary import Summary

UNIT = Normalization("global", (0, 0, 0), 1)


def settings(path="builtin", **changes):
    return checked(
        tiny_config(data__path=str(path), **{f"data__{name}": value for name, value in changes.items()})
    ).data


def load(path, **changes):
    return sources.load(settings(path, **changes), 16, 0)


def write_clouds(folder, count, suffix=".ply", offset=0):
    clouds = np.random.default_rng(0).normal(size=(count, 40, 3)).astype(np.float32) + offset
    for i, cloud in enumerate(clouds):
        mj.io.write_points(folder / f"{i:03d}{suffix}", cloud)
    return clouds


LAYOUTS = {
    "plain": ({"a.ply": "train", "deep/b.XYZ": "train"}, {"README.txt": "", "._a.ply": "", "__MACOSX/a.ply": ""}),
    "split, then class": ({"Train/chair/a.npy": "train", "valid/chair/b.npy": "validation"}, {}),
    "PC15k": ({"03001627/train/a.npy": "train", "03001627/val/b.npy": "validation", "03001627/test/c.npy": "test"}, {}),
    "ModelNet": ({"chair/train/chair_0001.off": "train", "chair/test/chair_0002.off": "test"}, {"README.txt": ""}),
    "ShapeNetCore.v2": (
        {"03001627/a/models/model_normalized.obj": "train", "03001627/b/models/model_normalized.obj": "validation"},
        {"all.csv": "id,synsetId,subSynsetId,modelId,split\n1,03001627,0,a,train\n2,3001627,0,b,val\n"},
    ),
    "ShapeNet-Vol": (
        {"03001627/a/pointcloud.npz": "train", "03001627/b/pointcloud.npz": "validation"},
        {
            "03001627/a/points.npz": "",
            "03001627/c/pointcloud.npz": "",
            "03001627/train.lst": "a",
            "03001627/val.lst": "b\n",
        },
    ),
    "ShapeNetPart": (
        {"03001627/points/a.pts": "train", "03001627/b.txt": "test"},
        {
            "synsetoffset2category.txt": "",
            "03001627/points_label/a.seg": "",
            "train_test_split/shuffled_train_file_list.json": '["shape_data/03001627/a"]',
            "train_test_split/shuffled_test_file_list.json": '["shape_data/03001627/b"]',
        },
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_are_recognised(name, tmp_path):
    shapes, others = LAYOUTS[name]
    for path, text in (dict.fromkeys(shapes, "") | others).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert {file.name: file.split for file in layouts.scan(tmp_path)} == shapes
    if name != "plain":
        for spelling in ("Chair", "03001627"):
            assert [file.label for file in layouts.scan(tmp_path, [spelling])] == ["chair"] * len(shapes)
    with pytest.raises(ValueError, match="no folder for the classes sofa"):
        layouts.scan(tmp_path, ["sofa"])


def test_a_split_is_made_where_there_is_none(tmp_path):
    write_clouds(tmp_path, 30, ".npy")
    names = [[shape.name for shape in part] for part in load(tmp_path)[:2]]
    assert (len(names[1]), len({*names[0], *names[1]})) == (3, 30)
    assert [shape.name for shape in load(tmp_path).validation] == names[1]


def test_arrays_need_no_tfds(tmp_path):
    write_clouds(tmp_path, 3, ".npy")
    code = (
        "import sys, conftest; from mlpcm_jax.training import run;"
        f"run.sources.load(conftest.checked(conftest.tiny_config(data__path={str(tmp_path)!r})).data, 16, 0);"
        "assert not {'tensorflow_datasets', 'grain', 'trimesh', 'tensorboardX', 'joblib'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT / "tests").returncode == 0


def test_preparation_happens_once_and_is_never_stale(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(prepared, "_SHARD_FILES", 35)
    clouds = write_clouds(tmp_path, 40)
    main(["prepare", str(tmp_path)])
    folder = capsys.readouterr().out.split(" are in ")[1].strip()
    for source in (tmp_path, folder):
        np.testing.assert_array_equal([shape.points for shape in load(source, validation_share=0.0).train], clouds)
    assert "preparing" not in capsys.readouterr().err
    assert "tensorflow" not in sys.modules

    before = (tmp_path / "000.ply").stat()
    mj.io.write_points(tmp_path / "000.ply", -clouds[0])
    os.utime(tmp_path / "000.ply", ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(load(tmp_path, validation_share=0.0).train[0].points, -clouds[0])


@pytest.mark.parametrize("suffix", [".npy", ".ply"])
def test_a_damaged_file_stops_unless_skipped(suffix, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(prepared, "_SHARD_FILES", 1)
    write_clouds(tmp_path, 4, suffix)
    os.truncate(tmp_path / f"002{suffix}", 200)
    with pytest.raises(ValueError, match=f"002{suffix}: it is cut short"):
        load(tmp_path)
    for _ in range(2):
        assert [shape.name[:3] for shape in load(tmp_path, skip_damaged=True).train] == ["000", "001", "003"]
        assert "skipped 1 damaged" in capsys.readouterr().err


def test_any_tfds_dataset_with_points(tmp_path):
    class Rocks(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {"points": tfds.features.Tensor(shape=(20, 6), dtype=np.float32), "mass": np.int64}
            return prepared._LocalInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples(5), "test": self._generate_examples(2)}

        def _generate_examples(self, count):
            yield from ((i, {"points": np.full((20, 6), i, np.float32), "mass": i}) for i in range(count))

    builder = Rocks(data_dir=tmp_path, file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    dataset = load("tfds:rocks", prepared_path=str(tmp_path))
    assert sorted(shape.points[0, 0] for shape in dataset.train) == [0, 1, 2, 3, 4]
    assert [shape.points.shape for shape in dataset.validation] == [(20, 3)] * 2
    with pytest.raises(FileNotFoundError, match="tfds build"):
        load("tfds:pebbles", prepared_path=str(tmp_path))


def test_streamed_batches_equal_those_from_memory_and_keep_millimetres(tmp_path):
    clouds = write_clouds(tmp_path, 7, ".xyz", offset=np.array([500_000, 5_200_000, 0]))
    held, streamed = load(tmp_path).train, load(tmp_path, memory_gb=0.0).train
    assert (isinstance(held, list), isinstance(streamed, list)) == (True, False)
    normalization = Summary.of(streamed).normalization("auto")
    batches = [Batches(shapes, normalization, settings(stretch=0.0), 0).draw(0, 7, 40) for shapes in (held, streamed)]
    np.testing.assert_array_equal(*batches)
    restored = normalization.typical.undo(batches[0])
    np.testing.assert_allclose(
        np.sort(restored.reshape(-1, 3), 0), np.sort(clouds.reshape(-1, 3), 0), atol=1e-5, rtol=0
    )


def numbered(sizes):
    """Each point is (its shape, its row, 0)."""
    return [Shape("", np.stack([np.full(n, i), np.arange(n), np.zeros(n)], 1)) for i, n in enumerate(sizes)]


def test_draws_are_fresh_subsets_and_epochs_are_whole(random):
    sizes = [1, 7, *random.integers(64, 400, 10)]
    batches = Batches(numbered(sizes), UNIT, settings(stretch=0.0), 0)
    epochs = np.concatenate([batches.draw(step, 8, 64) for step in range(3)]).astype(int).reshape(2, 12, 64, 3)
    subsets = [{cloud[0, 0]: set(cloud[:, 1]) for cloud in epoch} for epoch in epochs]
    for epoch in subsets:
        assert [len(epoch[i]) for i in range(12)] == [min(size, 64) for size in sizes]
    assert subsets[0][5] != subsets[1][5]
    assert Batches(numbered([300]), UNIT, settings(stretch=0.0, pool=100), 0).draw(0, 9, 64).max() == 99


def test_a_batch_depends_on_seed_and_step_and_splits_between_hosts():
    def draw(seed, step, share=slice(None)):
        return Batches(numbered([50] * 5), UNIT, settings(mirror="x", rotate="y"), seed).draw(step, 4, 16, share)

    np.testing.assert_array_equal(draw(0, 9), np.concatenate([draw(0, 9, slice(0, 2)), draw(0, 9, slice(2, 4))]))
    assert not np.array_equal(draw(0, 9), draw(1, 9))


def test_augmentations():
    def draw(**changes):
        return Batches([Shape("", np.array([[3.0, 1, 4]]))], UNIT, settings(**{"stretch": 0.0} | changes), 0).draw(
            0, 200, 1
        )[:, 0]

    assert np.unique(draw(mirror="z"), axis=0).tolist() == [[3, 1, -4], [3, 1, 4]]
    x, y, z = draw(rotate="y").T
    np.testing.assert_allclose([np.hypot(x, z) / 5, y], 1, rtol=1e-6)
    assert np.ptp(x) > 9.9
    assert np.abs(draw(stretch=0.2) / [3, 1, 4] - 1).max() == pytest.approx(0.2, abs=0.01)


def test_normalization(random):
    clouds = random.normal(7, 3, (20, 100, 3))

    def fit(clouds, kind):
        return Summary.of(Shape("", cloud) for cloud in clouds).normalization(kind)

    normalized = fit(clouds, "global").frame(clouds).apply(clouds)
    np.testing.assert_allclose([*normalized.mean((0, 1)), normalized.std()], [0, 0, 0, 1], atol=1e-5)
    np.testing.assert_allclose(np.abs(fit(clouds, "per_shape").frame(clouds).apply(clouds)).max((1, 2)), 1, rtol=1e-6)
    spread = np.arange(1, 21)[:, None, None]
    assert [fit(each, "auto").kind for each in (clouds, clouds * spread, clouds + 100 * spread)] == [
        "global",
        "per_shape",
        "per_shape",
    ]
    with pytest.raises(ValueError, match="single point"):
        fit(clouds * 0, "auto")


@pytest.mark.parametrize("name", procedural.CLASSES)
def test_builtin_shapes_are_mirror_symmetric_and_varied(name):
    a, b = (procedural.shape(name, np.random.default_rng(seed), 4000) for seed in (0, 1))
    assert np.linalg.norm(np.ptp(a, axis=0)) == pytest.approx(1)
    assert 1.5 * mj.ops.chamfer(a, a * np.float32([1, 1, -1])) < mj.ops.chamfer(a, b)


def test_changed_shapes_do_not_resume_a_run(tmp_path):
    write_clouds(tmp_path / "shapes", 12, ".npy")
    config = tiny_config(data__path=str(tmp_path / "shapes"))
    mj.train(config, tmp_path / "run", "vae")
    assert len(json.loads((tmp_path / "run/validation.json").read_text())["shapes"]) == 1
    write_clouds(tmp_path / "shapes", 12, ".npy", offset=1)
    with pytest.raises(ValueError, match="shapes have changed"):
        mj.train(config, tmp_path / "run", "vae")


@pytest.mark.parametrize("layout", ["ModelNet10", "PC15k"])
def test_trains_from_real_layouts(layout, tmp_path):
    folder = shared("data/formats/ModelNet10")
    if layout == "PC15k":
        folder = shutil.copytree(
            shared("data/formats/ShapeNetCore.v2.PC15k"), tmp_path / "PC15k", copy_function=shutil.copyfile
        )
        for synset in folder.iterdir():
            synset.chmod(0o755)
            shutil.copytree(synset / "test", synset / "train")
    model = mj.train(tiny_config(data__path=str(folder)), tmp_path / "run")
    assert model.normalization.kind == ("global" if layout == "PC15k" else "per_shape")
    assert np.isfinite(model.sample(2)).all()
