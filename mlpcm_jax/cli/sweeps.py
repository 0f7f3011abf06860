"""The clouds that the LiDAR commands read, and the flags that say how."""

import argparse
import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from mlpcm_jax import lidar
from mlpcm_jax.cli import model_flags
from mlpcm_jax.cli.output import Output
from mlpcm_jax.data import layouts
from mlpcm_jax.data.config import Reading
from mlpcm_jax.data.reading import Shape, read_files
from mlpcm_jax.lidar.sweeps import KEEP_ALL, filtered, looks_like_a_sweep
from mlpcm_jax.lila.model import SweepModel
from mlpcm_jax.lila.places import PlacesModel
from mlpcm_jax.runtime import limits
from mlpcm_jax.runtime.ahead import read_ahead
from mlpcm_jax.runtime.checks import whole_number
from mlpcm_jax.runtime.storage import local_copy
from mlpcm_jax.runtime.terminal import console, progress_bar

_FILTERS = ("ground", "min_range", "max_range", "cell")
_FILES_AT_ONCE = 128  # Of the formats that are slow to read, which other processes share.
_QUICK = (".bin", ".pcd", ".ply", ".npy", ".npz")
_POINTS_AT_ONCE = 2**18
_MOST_WARNINGS = 5


class Cloud(NamedTuple):
    shape: Shape
    split: str
    counts: dict[str, int]
    """As in `lidar.Sweep`."""


def add_flags(parser: argparse.ArgumentParser, model: str = "lila") -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a file or folder of sweeps or shapes")
    if model:
        model_flags.add_model(parser, model)
        add("--input", choices=("sweeps", "objects"), help="objects are not filtered (default: judged by their shape)")
    usual = {name: "the model's" if model else getattr(lidar.Filters(), name, "all") for name in (*_FILTERS, "points")}
    add("--ground", choices=("regions", "plane", "keep"), help=f"how it is removed (default: {usual['ground']})")
    add("--min-range", type=float, help=f"metres; nearer points are missing returns (default: {usual['min_range']})")
    add("--max-range", type=float, help=f"metres; the radius kept, or 0 for all (default: {usual['max_range']})")
    add("--cell", type=float, help=f"metres; each column keeps its lowest point (default: {usual['cell']})")
    add("--points", type=int, help=f"points taken from each cloud (default: {usual['points']})")
    add("--seed", type=int, default=0, help="of that choice (default: %(default)s)")
    add("--classes", default="", help="take only these class folders, joined by commas")
    add("--key", default="", help="the array of an NPZ or HDF5 file (default: one with a usual name)")
    add("--bin-columns", type=int, default=0, help="floats a point in .bin files (default: by name and values)")


def find(flags: argparse.Namespace, paths: Sequence[str] = ()) -> list[layouts.File]:
    """The files of `paths`, or else of the flags', each with a name of its own."""
    if flags.points is not None:
        whole_number("--points", flags.points, 1, limits.NETWORK_POINTS)
    found = [layouts.scan(local_copy(path), layouts.parse_classes(flags.classes)) for path in paths or flags.paths]
    files = list(itertools.chain(*found))
    if len({file.name for file in files}) == len(files):
        return files
    return [file._replace(name=str(PurePosixPath(str(i), file.name))) for i, part in enumerate(found) for file in part]


def filter_changes(flags: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(flags, name) for name in _FILTERS if getattr(flags, name) is not None}


class Notes(contextlib.AbstractContextManager):
    """Prints the first few warnings about sweeps, and counts the rest."""

    count = 0

    def add(self, notes: list[str]) -> None:
        for note in notes[: max(0, _MOST_WARNINGS - self.count)]:
            console.print(note)
        self.count += len(notes)

    def __exit__(self, *_: object) -> None:
        if self.count > _MOST_WARNINGS:
            console.print(f"and {self.count - _MOST_WARNINGS:,} more such notes")


def _shapes(files: list[layouts.File], how: Reading, failures: list[str]) -> Iterator[tuple[Shape, str]]:
    are_quick = all(file.path.suffix.lower() in _QUICK for file in files)
    with progress_bar() as bar:
        for split, group in itertools.groupby(bar.track(files, description="reading"), lambda file: file.split):
            for part in itertools.batched(group, 1 if are_quick else _FILES_AT_ONCE):
                yield from ((shape, split) for shape in read_files(part, how, failures))


def _clouds(files: list[layouts.File], flags: argparse.Namespace, model: SweepModel, out: Output) -> Iterator[Cloud]:
    changes = filter_changes(flags)
    usual = model.config.filters if model.config.filters != KEEP_ALL else lidar.Filters()
    filters = {"sweeps": dataclasses.replace(usual, **changes), "objects": dataclasses.replace(KEEP_ALL, **changes)}
    how = Reading(key=flags.key, bin_columns=flags.bin_columns, skip_damaged=True)
    taken: collections.Counter[str] = collections.Counter()
    with Notes() as notes:
        for shape, split in _shapes(files, how, out.failures):
            is_sweep = changes or isinstance(model, PlacesModel) or looks_like_a_sweep(shape.points)
            kind = flags.input or ("sweeps" if is_sweep else "objects")
            count = flags.points or min(model.config.input_points, len(shape.points))
            with out.trying(shape.name):
                sweep, warnings = filtered(shape.points, count, filters[kind], flags.seed, shape.name)
                notes.add(warnings)
                taken[kind] += 1
                yield Cloud(shape._replace(points=sweep.points), split, sweep.counts)
    if taken and not flags.input:
        console.print(f"took {' and '.join(f'{n:,} as {kind}' for kind, n in taken.items())} (--input says otherwise)")


def read(
    files: list[layouts.File], flags: argparse.Namespace, model: SweepModel, out: Output, at_once: int
) -> Iterator[tuple[Cloud, ...]]:
    """Batches of preprocessed clouds of equally many points. What a file gives never depends on the others."""
    clouds = read_ahead(_clouds(files, flags, model, out), at_once + 2)
    for size, group in itertools.groupby(clouds, lambda cloud: len(cloud.shape.points)):
        yield from itertools.batched(group, max(1, min(at_once, _POINTS_AT_ONCE // size)))
