"""The clouds that `reconstruct` and `embed` read, and the flags that say how."""

import argparse
import dataclasses
import itertools
import warnings
from collections.abc import Iterator
from pathlib import PurePosixPath

import numpy as np

from mlpcm_jax import LilaModel, lidar
from mlpcm_jax.cli import model_flags
from mlpcm_jax.data import layouts
from mlpcm_jax.data.config import Reading
from mlpcm_jax.data.reading import Shape, read_files
from mlpcm_jax.lidar.sweeps import KEEP_ALL, looks_like_a_sweep
from mlpcm_jax.runtime.storage import local_copy
from mlpcm_jax.runtime.terminal import console, progress_bar

_FILTERS = ("ground", "min_range", "max_range")
_FILES_AT_ONCE, _JUDGED, _MOST_WARNINGS = 128, 9, 5


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a file or folder of sweeps or shapes")
    model_flags.add_model(parser, "lila")
    add("--input", choices=("sweeps", "objects"), help="objects are not filtered (default: judged by their shape)")
    add("--ground", choices=("regions", "plane", "keep"), help="how a sweep's ground is removed (default: the model's)")
    add("--min-range", type=float, help="metres; nearer points are missing returns (default: the model's)")
    add("--max-range", type=float, help="metres; the radius kept, or 0 for all (default: the model's)")
    add("--points", type=int, help="points taken from each cloud (default: the model's)")
    add("--seed", type=int, default=0, help="of that choice (default: %(default)s)")
    add("--classes", default="", help="take only these class folders, joined by commas")
    add("--key", default="", help="the array of an NPZ or HDF5 file (default: one with a usual name)")
    add("--bin-columns", type=int, default=0, help="floats a point in .bin files (default: by name and values)")


def find(flags: argparse.Namespace) -> list[layouts.File]:
    """The files, each with a name of its own."""
    classes = [name.strip() for name in flags.classes.split(",") if name.strip()]
    found = [layouts.scan(local_copy(path), classes) for path in flags.paths]
    files = list(itertools.chain(*found))
    if len({file.name for file in files}) == len(files):
        return files
    return [file._replace(name=str(PurePosixPath(str(i), file.name))) for i, part in enumerate(found) for file in part]


def _shapes(files: list[layouts.File], how: Reading) -> Iterator[tuple[Shape, str]]:
    with progress_bar() as bar:
        for split, group in itertools.groupby(bar.track(files, description="reading"), lambda file: file.split):
            for part in itertools.batched(group, _FILES_AT_ONCE):
                yield from ((shape, split) for shape in read_files(part, how, []))


def read(files: list[layouts.File], flags: argparse.Namespace, model: LilaModel) -> Iterator[tuple[Shape, str, dict]]:
    """Each preprocessed cloud, its split, and the counts of `lidar.Sweep`. All have the same number of points."""
    shapes = _shapes(files, Reading(key=flags.key, bin_columns=flags.bin_columns))
    first = list(itertools.islice(shapes, _JUDGED))
    changes = {name: getattr(flags, name) for name in _FILTERS if getattr(flags, name) is not None}
    kind = flags.input
    if kind is None:
        kind = "sweeps" if changes or np.mean([looks_like_a_sweep(x.points) for x, _ in first]) >= 0.5 else "objects"
        console.print(f"taking these as {kind} (--input says otherwise)")
    filters = model.config.filters if model.config.filters != KEEP_ALL else lidar.Filters()
    filters = dataclasses.replace(filters if kind == "sweeps" else KEEP_ALL, **changes)
    most = max(len(shape.points) for shape, _ in first)
    count = min(model.config.input_points, most) if flags.points is None else flags.points

    notes = 0
    for shape, split in itertools.chain(first, shapes):
        with warnings.catch_warnings(record=True, action="always") as caught:
            sweep = lidar.preprocess(shape.points, count, filters, flags.seed, shape.name)
        for note in caught[: max(0, _MOST_WARNINGS - notes)]:
            console.print(str(note.message))
        notes += len(caught)
        yield shape._replace(points=sweep.points), split, sweep.counts
    if notes > _MOST_WARNINGS:
        console.print(f"and {notes - _MOST_WARNINGS:,} more such notes")
