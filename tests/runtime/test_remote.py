"""gs:// paths, against a stand-in bucket on the local disk. Orbax's own access to a bucket is not covered."""

import shutil
import sys
from pathlib import Path

import fsspec
import numpy as np
import pytest
import soak
from conftest import logged, tiny_config
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

import mlpcm_jax as mj
from mlpcm_jax.data import sources
from mlpcm_jax.runtime import storage
from mlpcm_jax.training import checkpoints, lock


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """The folder that holds gs://bucket."""

    class Bucket(DirFileSystem):
        protocol, cachable = ("gs", "gcs"), False

        def __init__(self, **_):
            super().__init__(str(tmp_path), LocalFileSystem(auto_mkdir=True))

        @classmethod
        def _strip_protocol(cls, path):
            return str(path).removeprefix("gs://")

    for protocol in Bucket.protocol:
        monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, protocol, Bucket)
    monkeypatch.setattr(type(storage.location("gs://bucket")._backend), "_get_filesystem", lambda *_: Bucket())
    monkeypatch.setattr(lock, "_BEAT_SECONDS", 0.2)
    (tmp_path / "bucket").mkdir()
    return tmp_path / "bucket"


def test_a_copy_follows_its_source(bucket):
    for name in ("a", "b", "deep/c"):
        storage.write_bytes(f"gs://bucket/data/{name}", b"1")
    copy = storage.local_copy("gs://bucket/data")
    untouched = (copy / "a").stat().st_ctime_ns
    (bucket / "data/b").write_text("2")
    shutil.rmtree(bucket / "data/deep")
    assert storage.local_copy("gs://bucket/data/") == copy
    assert {file.name: file.read_text() for file in copy.rglob("*") if file.is_file()} == {"a": "1", "b": "2"}
    assert (copy / "a").stat().st_ctime_ns == untouched
    with pytest.raises(FileNotFoundError):
        storage.local_copy("gs://bucket/none")


def test_only_the_classes_asked_for_are_copied(bucket):
    names = ["03001627/train/a.npy", "02958343/train/a.npy", "all.csv", "train_test_split/list.json"]
    for name in names:
        storage.write_bytes(f"gs://bucket/data/{name}", b"1")
    copy = sources.local_folder("gs://bucket/data", "chair")
    assert [(copy / name).exists() for name in names] == [True, False, True, True]


def test_a_lease_outlives_a_failing_bucket_and_is_seen_through_stale_listings(bucket, monkeypatch):
    workdir, calls = storage.location("gs://bucket/run"), []
    write, store = type(workdir).write_text, fsspec.get_filesystem_class("gcs")

    def failing(path, text):
        calls.append("write")
        if calls.count("write") in (2, 3):
            raise type("HttpError", (Exception,), {})("503")
        write(path, text)

    monkeypatch.setattr(type(workdir), "write_text", failing)
    monkeypatch.setattr(store, "invalidate_cache", lambda *_: calls.append("forget"))
    with lock.holding(workdir):
        soak.wait_for(lambda: calls.count("write") > 3)
        with pytest.raises(BlockingIOError), lock.holding(workdir):
            pass
    assert calls.count("forget") == 4  # Before each look at the lock.


def test_a_live_lease_holds_and_an_abandoned_one_does_not(bucket):
    workdir = storage.location("gs://bucket/run")
    storage.write_bytes(workdir / "lock", b"left by a run that was killed")
    with lock.holding(workdir), pytest.raises(BlockingIOError), lock.holding(workdir):
        pass
    assert not (bucket / "run/lock").exists()


@pytest.mark.thorough
def test_training_from_and_into_a_bucket(bucket, monkeypatch, random):
    def on_disk(folder):
        assert str(folder).startswith("gs://bucket/run/")
        return checkpoints.Checkpoints(storage.location(bucket.parent / str(folder).removeprefix("gs://")))

    monkeypatch.setattr("mlpcm_jax.training.loop.Checkpoints", on_disk)
    for i in range(4):
        mj.io.write_points(f"gs://bucket/shapes/{i}.npy", random.normal(size=(200, 3)))
    config = tiny_config(data__path="gs://bucket/shapes")
    with pytest.raises(mj.Stopped):
        mj.train(config, "gs://bucket/run", time_limit=1e-9)
    model = mj.train(config, "gs://bucket/run")
    np.testing.assert_array_equal(mj.load("gs://bucket/run").sample(1), model.sample(1))
    assert logged(bucket / "run", "vae", "step") == [2, 3, 4, 6, 8]
    assert any(bucket.glob("run/prior/tensorboard/events*"))
    assert not Path("gs:").exists()
