"""Shapes as TFDS datasets in ArrayRecord: our builder, and reading anyone's. TensorFlow is not needed."""

import contextlib
import dataclasses
import functools
import hashlib
import io
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from filelock import FileLock

from mlpcm_jax.data.config import Reading
from mlpcm_jax.data.layouts import SPLIT_NAMES, File
from mlpcm_jax.data.reading import Shape, read_files, report_skipped
from mlpcm_jax.io.arrays import choose_key, of_array
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.terminal import console, progress_bar

# TFDS holds a shard in memory while it writes it.
_SHARD_FILES = 256
_SHARD_BYTES = 2**27


class _LocalInfo(tfds.core.DatasetInfo):
    def initialize_from_bucket(self) -> None:
        """TFDS would look on the network for a catalogue entry, which a user's own shapes do not have."""


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """TFDS talks of downloads, and warns of every dataset that is not in its catalogue."""
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)


def _shards(files: Sequence[File]) -> Iterator[list[File]]:
    shard: list[File] = []
    size = 0
    for file in files:
        if len(shard) == _SHARD_FILES or size > _SHARD_BYTES:
            yield shard
            shard, size = [], 0
        shard.append(file)
        size += file.path.stat().st_size
    yield shard


class PointClouds(tfds.core.dataset_builder.ShardBasedBuilder):
    """A point is `origin + points[i]`. The origin is 0 unless float32 would round the cloud."""

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, name: str, files: Sequence[File], how: Reading, data_dir: Path) -> None:
        self._files, self._how = files, how
        self.advance: Callable[[int], None] = lambda files: None
        # Any change to a source gives another config, so that nothing stale is served.
        digest = hashlib.sha256(repr(tuple(getattr(how, field.name) for field in dataclasses.fields(Reading))).encode())
        for file in files:
            status = file.path.stat()
            digest.update(repr((file[1:], status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
        config = tfds.core.BuilderConfig(name=f"{re.sub(r'[^A-Za-z0-9]+', '_', name)}_{digest.hexdigest()[:16]}")
        super().__init__(data_dir=data_dir, config=config, file_format="array_record")

    def _info(self) -> tfds.core.DatasetInfo:
        features = {
            "points": tfds.features.Tensor(shape=(None, 3), dtype=np.float32, encoding="bytes"),
            "origin": tfds.features.Tensor(shape=(3,), dtype=np.float64, encoding="bytes"),
            "name": tfds.features.Text(),
            "label": tfds.features.Text(),
        }
        return _LocalInfo(
            builder=self, features=tfds.features.FeaturesDict(features), metadata=tfds.core.MetadataDict(skipped=[])
        )

    def _examples(self, files: list[File]) -> Iterator[tuple[str, dict[str, Any]]]:
        for name, points, label in read_files(files, self._how, self.info.metadata["skipped"]):
            far = points.dtype == np.float64 and np.abs(points[0]).max() > 4 * np.ptp(points[:, 0])
            origin = points[0] if far else np.zeros(3)
            yield (
                name,
                {
                    "points": (points - origin if far else points).astype(np.float32),
                    "origin": origin,
                    "name": name,
                    "label": label,
                },
            )
        self.advance(len(files))

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Callable[[], Any]]]:
        splits = {
            split: [file for file in self._files if file.split == split]
            for split in dict.fromkeys(file.split for file in self._files)
        }
        return {
            split: [functools.partial(self._examples, shard) for shard in _shards(files)]
            for split, files in splits.items()
        }


def prepare(name: str, files: Sequence[File], how: Reading, data_dir: Path) -> Any:
    """The builder of `files`, prepared now unless it has been."""
    data_dir.mkdir(parents=True, exist_ok=True)
    with FileLock(data_dir / ".lock"):  # Of several processes on one disk, one prepares and the others then find it.
        builder = _prepare(name, files, how, data_dir)
    report_skipped(builder.info.metadata["skipped"])
    return builder


def _prepare(name: str, files: Sequence[File], how: Reading, data_dir: Path) -> Any:
    with _quiet():
        builder = PointClouds(name, files, how, data_dir)
        ready = builder.is_prepared()
    if not ready:
        console.print(f"preparing {len(files):,} files into {builder.data_dir}")
        with progress_bar() as bar, _quiet():
            builder.advance = functools.partial(bar.advance, bar.add_task("reading", total=len(files)))
            builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    return builder


def open_prepared(source: str, data_dir: Path | None) -> Any:
    """The builder of a dataset that is already prepared: its folder, or "tfds:" and its name."""
    if not source.startswith("tfds:"):
        return tfds.builder_from_directory(Path(source).expanduser())
    name = source.removeprefix("tfds:")
    try:
        return tfds.core.read_only_builder.builder_from_files(name, data_dir=data_dir)
    except tfds.core.DatasetNotFoundError:
        raise FileNotFoundError(
            f"{source} is not prepared: run `tfds build {name} --file_format=array_record`"
        ) from None


class Records(Sequence[Shape]):
    """One split of a prepared dataset, read from disk on each access."""

    def __init__(self, builder: Any, split: str, key: str) -> None:
        self._source, self._split, self._key = builder.as_data_source(split), split, key

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> Shape:  # type: ignore[override]
        if index >= len(self):
            raise IndexError(index)
        record = self._source[index]
        points = of_array(np.asarray(record[self._key])).points
        if np.any(record.get("origin", 0)):
            points = points + record["origin"]
        name, label = (record.get(field, "") for field in ("name", "label"))
        name, label = (value.decode() if isinstance(value, bytes) else str(value) for value in (name, label))
        shape = Shape(name or f"{self._split}#{index}", points, label)
        require(
            points.ndim == 2 and points.size > 0 and np.isfinite(points).all(), f"{shape.name} is not a finite cloud"
        )
        return shape


def splits(builder: Any, key: str) -> tuple[dict[str, Sequence[Shape]], int]:
    """The dataset's splits under our names, and its size in bytes."""
    info = builder.info
    require(
        info.file_format == tfds.core.FileFormat.ARRAY_RECORD,
        f"{builder.data_dir} is stored as {info.file_format}; build it with --file_format=array_record",
    )
    try:
        key = choose_key(list(info.features), key)
    except ValueError as error:
        raise ValueError(f"cannot read {builder.data_dir}: {error}") from None
    named = {SPLIT_NAMES[name]: name for name in info.splits if name in SPLIT_NAMES}
    found: dict[str, Sequence[Shape]] = {
        ours: Records(builder, name, key) for ours, name in named.items() if info.splits[name].num_examples
    }
    return found, info.dataset_size
