"""Reads many shape files, in parallel."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mlpcm_jax.data.config import Reading
from mlpcm_jax.data.layouts import File
from mlpcm_jax.io.points import read_shapes
from mlpcm_jax.runtime.terminal import console

_FEWEST_FOR_WORKERS = 32


class Shape(NamedTuple):
    name: str
    points: np.ndarray
    """(N, 3) in the data's units."""
    label: str = ""


def are_arrays(files: Sequence[File]) -> bool:
    """Arrays are read as fast as a prepared dataset, and faster than another process could hand them over."""
    return all(file.path.suffix.lower() in (".npy", ".npz") for file in files)


def _read(file: File, how: Reading) -> list[Shape] | ValueError:
    try:
        clouds = read_shapes(
            file.path, how.mesh_points, key=how.key, bin_columns=how.bin_columns, min_range=how.min_range
        )
    except (ValueError, PermissionError, FileNotFoundError) as error:
        return ValueError(str(error))
    return [
        Shape(file.name + (f"#{i}" if len(clouds) > 1 else ""), cloud, file.label) for i, cloud in enumerate(clouds)
    ]


def read_files(files: Sequence[File], how: Reading, skipped: list[str]) -> Iterator[Shape]:
    """The shapes of `files`, in order. If damaged files are to be skipped, their errors are added to `skipped`."""
    if len(files) < _FEWEST_FOR_WORKERS or are_arrays(files):
        results = (_read(file, how) for file in files)
    else:
        from joblib import Parallel, delayed

        results = Parallel(n_jobs=-1)(delayed(_read)(file, how) for file in files)
    for result in results:
        if not isinstance(result, ValueError):
            yield from result
        elif how.skip_damaged:
            skipped.append(str(result))
        else:
            raise result


def report_skipped(skipped: Sequence[str]) -> None:
    if skipped:
        console.print("\n  ".join([f"skipped {len(skipped)} damaged files:", *skipped]))
