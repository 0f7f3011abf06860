"""The vector that a shape is conditioned on: its class, or the user's own embedding of it."""

import io
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import ArrayLike

from mlpcm_jax.data.config import DataConfig
from mlpcm_jax.data.synsets import class_name
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.storage import local_copy, location


@dataclass(frozen=True)
class Condition:
    """What training found to condition on, and how that becomes the networks' input.

    The input has a length of about 1. Zeros stand for no condition, which is what guidance moves away from.
    """

    classes: tuple[str, ...] = ()
    counts: tuple[int, ...] = ()
    """Of the training shapes in each class."""
    mean: tuple[float, ...] = ()
    """Of the user's vectors."""
    spread: float = 1.0
    """Their root mean square distance from that."""

    @property
    def size(self) -> int:
        return len(self.mean) + 1 if self.mean else len(self.classes)

    @classmethod
    def fit(cls, labels: np.ndarray, vectors: np.ndarray | None) -> tuple["Condition", np.ndarray]:
        """From each shape's class (S,) or else, if it has one, its vector (S, C): also the inputs, (S, size)."""
        if vectors is not None:
            found = cls(mean=tuple(vectors.mean(0).tolist()), spread=float(np.sqrt(vectors.var(0).sum())) or 1.0)
            return found, found.of_vectors(vectors)
        classes, index, counts = np.unique(labels, return_inverse=True, return_counts=True)
        if not 1 < len(classes) < len(labels):  # A folder for each shape is a layout, and not a set of classes.
            return cls(), np.zeros((len(labels), 0), np.float32)
        return cls(tuple(classes.tolist()), tuple(counts.tolist())), np.eye(len(classes), dtype=np.float32)[index]

    def of_label(self, label: str) -> np.ndarray:
        """(size,), one-hot."""
        require(self.classes, f"this model has no classes to choose from, so it cannot sample {label!r}")
        name = label if label in self.classes else class_name(label)
        require(name in self.classes, f"the classes of this model are {', '.join(self.classes)}, not {label!r}")
        return (np.array(self.classes) == name).astype(np.float32)

    def of_vectors[Vectors: ArrayLike](self, vectors: Vectors) -> Vectors:
        """(..., C) -> (..., size), for NumPy or JAX arrays. For classes, a vector is their weights."""
        wanted, shape = len(self.mean) or len(self.classes), np.shape(vectors)
        require(wanted, "this model was trained without a condition, so it takes none")
        require(shape[-1:] == (wanted,), f"condition must have {wanted} values a shape, but has shape {shape}")
        arrays = vectors.__array_namespace__()  # type: ignore[union-attr]
        if self.mean:  # The last value tells the mean vector from no condition.
            centred = (vectors - np.array(self.mean)) / self.spread
            vectors = arrays.concat([centred, arrays.ones_like(centred[..., :1])], axis=-1) / 2**0.5
        return arrays.astype(vectors, np.float32)


def _file(config: DataConfig) -> Path | None:
    if config.conditions != "auto":
        return None if config.conditions == "none" else local_copy(config.conditions)
    if config.path == "builtin" or config.path.startswith("tfds:"):
        return None
    beside = location(config.path) / "conditions.npz"
    return local_copy(beside) if beside.exists() else None


def read_vectors(config: DataConfig, names: Sequence[str]) -> np.ndarray | None:
    """(len(names), C) float64, or None if the data has no vectors.

    An array is named as its shape's file is: by its path in the folder or its name alone, with or without the
    extension. A file of S shapes has an array (S, C).
    """
    if (path := _file(config)) is None:
        return None
    try:
        with np.load(io.BytesIO(path.read_bytes())) as file:
            arrays = {key.replace("\\", "/"): np.asarray(file[key], np.float64) for key in file}
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"cannot read {path} as an NPZ file of numbers: {error}") from None
    owners: dict[str, PurePosixPath] = {}

    def vector(name: str) -> np.ndarray:
        file, (_, _, row) = PurePosixPath(re.sub(r"#\d+$", "", name)), name.rpartition("#")
        key = next((x for x in (name, str(file), str(file.with_suffix("")), file.name, file.stem) if x in arrays), None)
        if key is None:
            raise ValueError(f"{path} has no vector for {name}")
        require(owners.setdefault(key, file) == file, f"{key} in {path} could be {owners[key]} or {file}; name paths")
        rows = np.atleast_2d(arrays[key])
        index = int(row) if len(rows) > 1 and row.isdigit() else 0
        fits = rows.ndim == 2 and rows.size and index < len(rows) and (len(rows) == 1 or row.isdigit())
        require(fits and np.isfinite(rows).all(), f"{key} in {path} must be a finite vector for each shape of {file}")
        return rows[index]

    vectors = [vector(name) for name in names]
    require(len(sizes := {len(row) for row in vectors}) == 1, f"{path} has vectors of sizes {sorted(sizes)}")
    return np.stack(vectors)
