"""Gives the training and validation shapes that a `DataConfig` names, from wherever they are."""

import dataclasses
import importlib.util
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from mlpcm_jax.data import layouts, procedural
from mlpcm_jax.data.config import DataConfig, Reading
from mlpcm_jax.data.reading import Shape, are_arrays, read_files, report_skipped
from mlpcm_jax.data.synsets import SYNSETS, class_name
from mlpcm_jax.runtime.caches import cache_folder
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.storage import local_copy

_BUILTIN_VALIDATION = 64
_MOST_HELD_OUT = 1000

Splits = dict[str, Sequence[Shape]]


class Dataset(NamedTuple):
    """A list is in memory. Any other sequence reads from disk on each access."""

    train: Sequence[Shape]
    validation: Sequence[Shape]
    validation_source: str


class _Lazy(Sequence[Shape]):
    def __init__(self, get: Callable[[int], Shape], indices: Sequence[int]) -> None:
        self._get, self._indices = get, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Shape:  # type: ignore[override]
        return self._get(self._indices[index])


def _builtin(classes: list[str], count: int, points: int) -> Splits:
    for name in classes:
        require(name in procedural.CLASSES, f"no built-in class is named {name!r}: {', '.join(procedural.CLASSES)}")
    names = classes or list(procedural.CLASSES)
    labels = (names[i % len(names)] for i in range(_BUILTIN_VALIDATION + count))
    shapes = [
        Shape(f"{label}#{i}", procedural.shape(label, np.random.default_rng(i), points), label)
        for i, label in enumerate(labels)
    ]
    return {"train": shapes[_BUILTIN_VALIDATION:], "validation": shapes[:_BUILTIN_VALIDATION]}


def local_folder(path: str | os.PathLike[str], classes: str) -> Path:
    """Of a bucket, only the folders of these classes are copied."""
    names = layouts.parse_classes(classes)
    return local_copy(path, {*names, *(SYNSETS[name] for name in names if name in SYNSETS)})


def prepare(config: DataConfig) -> Any:
    """The TFDS builder of the folder that `config` names, prepared now unless it has been."""
    from mlpcm_jax.data import prepared  # TFDS is slow to import.

    root = local_folder(config.path, config.classes)
    data_dir = Path(config.prepared_path).expanduser() if config.prepared_path else cache_folder("datasets")
    return prepared.prepare(
        root.resolve().name, layouts.scan(root, layouts.parse_classes(config.classes)), config, data_dir
    )


def _from_tfds(config: DataConfig, already_prepared: bool) -> tuple[Splits, int]:
    from mlpcm_jax.data import prepared

    if not already_prepared:
        return prepared.splits(prepare(config), "points")
    data_dir = Path(config.prepared_path).expanduser() if config.prepared_path else None
    splits, size = prepared.splits(prepared.open_prepared(config.path, data_dir), config.key)
    if classes := layouts.parse_classes(config.classes):
        for split, shapes in splits.items():
            chosen = [i for i, shape in enumerate(shapes) if class_name(shape.label) in classes]
            splits[split] = _Lazy(shapes.__getitem__, chosen)
    return splits, size


def _find(config: DataConfig, points: int) -> tuple[Splits, int]:
    """The splits, and how many bytes they would take in memory if they are not there yet."""
    require(config.path, 'set --config.data.path to a folder of shapes, or to "builtin"')
    if config.path == "builtin":
        return _builtin(layouts.parse_classes(config.classes), config.builtin_shapes, max(2048, 4 * points)), 0
    if config.path.startswith("tfds:"):
        return _from_tfds(config, already_prepared=True)
    root = local_folder(config.path, config.classes)
    config = dataclasses.replace(config, path=str(root))
    if (root / "dataset_info.json").exists():
        return _from_tfds(config, already_prepared=True)

    files = layouts.scan(root, layouts.parse_classes(config.classes))
    if any(file.split == "validation" for file in files):
        files = [file for file in files if file.split != "test"]
    small = are_arrays(files) and sum(file.path.stat().st_size for file in files) <= config.memory_gb * 1e9
    if not small and importlib.util.find_spec("array_record"):  # ArrayRecord is not built for every system.
        return _from_tfds(config, already_prepared=False)
    skipped: list[str] = []
    splits: Splits = {
        split: list(read_files([file for file in files if file.split == split], config, skipped))
        for split in dict.fromkeys(file.split for file in files)
    }
    report_skipped(skipped)
    return splits, 0


def _drive(name: str) -> str:
    """A sweep's path without its frame number or time stamp, as in 00/velodyne/000017.bin or drive_a_0017.npy."""
    return re.sub(r"\d*(\.\d+)?(\.[A-Za-z]\w*)*$|#\d+$", "", name, count=1)


def _held_out(shapes: Sequence[Shape], config: DataConfig, seed: int) -> np.ndarray:
    """(len(shapes),) bool. Neighbouring sweeps are nearly alike, so all of a drive goes to one side."""
    random = np.random.default_rng([seed, 3])
    wanted = min(int(config.validation_share * len(shapes)), _MOST_HELD_OUT)
    if config.hold_out == "shapes":
        return np.argsort(random.permutation(len(shapes))) < wanted
    _, drives, sizes = np.unique([_drive(shape.name) for shape in shapes], return_inverse=True, return_counts=True)
    order = random.permutation(len(sizes))
    fitting = order[sizes[order] <= wanted]
    held = fitting[np.cumsum(sizes[fitting]) <= wanted]
    if wanted and len(sizes) > 1 and not len(held):
        held = order[[sizes[order].argmin()]]
    return np.isin(drives, held)


def load(config: DataConfig, points: int, seed: int, change: Callable[[Shape], Shape] | None = None) -> Dataset:
    """`points` is how many a training draw takes; built-in shapes have several times as many.

    `change` is applied to each shape: once if the dataset fits in memory, and otherwise whenever it is read.
    """
    splits, size = _find(config, points)
    train = splits.get("train", [])
    require(len(train) > 0, f"{config.path} has no training shapes; name a validation or test folder itself to use it")
    split = next((name for name in ("validation", "test") if splits.get(name)), None)
    if split:
        validation, source = splits[split], f"its {split} split"
    else:
        held = _held_out(train, config, seed)
        validation, train = (_Lazy(train.__getitem__, np.flatnonzero(part).tolist()) for part in (held, ~held))
        source = f"{'entire drives ' if config.hold_out == 'drives' else ''}held out with seed {seed}"
    if change:
        train, validation = (
            _Lazy(lambda i, shapes=shapes: change(shapes[i]), range(len(shapes)))  # type: ignore[misc]
            for shapes in (train, validation)
        )
    return Dataset(list(train) if size <= config.memory_gb * 1e9 else train, validation, source)


def split_files(
    path: str | os.PathLike[str], split: Literal["train", "validation"], classes: str = ""
) -> list[layouts.File]:
    """Of a folder with splits, the files for training, or else for validation or test. Of any other, all."""
    files = layouts.scan(local_folder(path, classes), layouts.parse_classes(classes))
    for name in ("train",) if split == "train" else ("validation", "test"):
        if chosen := [file for file in files if file.split == name]:
            return chosen
    named = any(part.lower() in layouts.SPLIT_NAMES for file in files for part in Path(file.name).parent.parts)
    require(split != "train", f"{path} has no training shapes")
    require(not named, f"{path} has training shapes alone; to score against those, name their own folder")
    return files


def read_set(
    path: str | os.PathLike[str], split: Literal["train", "validation"], classes: str = ""
) -> list[np.ndarray]:
    """The clouds of `split_files`."""
    return [shape.points for shape in read_files(split_files(path, split, classes), Reading(), [])]
