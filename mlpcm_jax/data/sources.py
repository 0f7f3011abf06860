"""Finds the training and validation clouds that a `DataConfig` names."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlpcm_jax.data import procedural
from mlpcm_jax.data.config import DataConfig
from mlpcm_jax.io.points import READABLE, read_points
from mlpcm_jax.schema import require

_BUILTIN_VALIDATION = 32
_SYNSETS = {"airplane": "02691156", "car": "02958343", "chair": "03001627"}
_SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


class Dataset(NamedTuple):
    """Lists of (N, 3) clouds in the data's units. N may differ."""

    train: list[np.ndarray]
    validation: list[np.ndarray]


def _builtin(classes: list[str], count: int, points: int) -> Dataset:
    for name in classes:
        require(name in procedural.CLASSES, f"no built-in class is named {name!r}: {', '.join(procedural.CLASSES)}")
    names = classes or list(procedural.CLASSES)
    clouds = [
        procedural.shape(names[i % len(names)], np.random.default_rng(i), points)
        for i in range(_BUILTIN_VALIDATION + count)
    ]
    return Dataset(clouds[_BUILTIN_VALIDATION:], clouds[:_BUILTIN_VALIDATION])


def _folder(root: Path, classes: list[str]) -> Dataset:
    """Every readable file below `root`. A folder on the way may name its split, and another its class."""
    if not root.is_dir():
        raise FileNotFoundError(f"config.data.path is {root}, which is not a folder")
    files = []
    for folder, subfolders, names in root.walk(follow_symlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        files += [(folder / name).relative_to(root) for name in names if not name.startswith(".")]
    files = sorted(file for file in files if file.suffix.lower() in READABLE)
    require(bool(files), f"{root} holds no point clouds ({', '.join(READABLE)} files)")

    if classes:
        present = {root.resolve().name}.union(*(file.parent.parts for file in files))
        wanted = {name: {name, _SYNSETS.get(name, name)} & present for name in classes}
        for name, folders in wanted.items():
            require(bool(folders), f"{root} has no folder for the class {name!r}; see config.data.classes")
        chosen = set().union(*wanted.values())
        files = [file for file in files if chosen & {root.resolve().name, *file.parent.parts}]

    splits: dict[str, list[Path]] = {"train": [], "val": [], "test": []}
    for file in files:
        named = (_SPLITS[part.lower()] for part in file.parent.parts if part.lower() in _SPLITS)
        splits[next(named, "train")].append(root / file)
    require(bool(splits["train"]), f"{root} holds only validation or test shapes")
    return Dataset(*([read_points(file) for file in splits[split]] for split in ("train", "val")))


def load(config: DataConfig, points: int) -> Dataset:
    """`points` is how many a training draw takes. Built-in shapes have several times as many."""
    require(bool(config.path), 'set --config.data.path to a folder of shapes, or to "builtin"')
    classes = [name.strip() for name in config.classes.split(",") if name.strip()]
    if config.path == "builtin":
        return _builtin(classes, config.builtin_shapes, max(2048, 4 * points))
    return _folder(Path(config.path).expanduser(), classes)
