"""The clouds that `reconstruct` and `embed` read, and the flags that say how."""

import argparse
import collections
import dataclasses
import itertools
import warnings
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from mlpcm_jax import lidar
from mlpcm_jax.cli import model_flags
from mlpcm_jax.cli.output import Output
from mlpcm_jax.data import layouts
from mlpcm_jax.data.config import Reading
from mlpcm_jax.data.reading import Shape, read_files
from mlpcm_jax.lidar.sweeps import KEEP_ALL, looks_like_a_sweep
from mlpcm_jax.lila.model import LilaModel
from mlpcm_jax.runtime import limits
from mlpcm_jax.runtime.checks import whole_number
from mlpcm_jax.runtime.storage import local_copy
from mlpcm_jax.runtime.terminal import console, progress_bar

_FILTERS = ("ground", "min_range", "max_range")
_FILES_AT_ONCE = 128
_POINTS_AT_ONCE = 2**18
_MOST_WARNINGS = 5


class Cloud(NamedTuple):
    shape: Shape
    split: str
    counts: dict[str, int]
    """As in `lidar.Sweep`."""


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
    if flags.points is not None:
        whole_number("--points", flags.points, 1, limits.NETWORK_POINTS)
    found = [layouts.scan(local_copy(path), layouts.parse_classes(flags.classes)) for path in flags.paths]
    files = list(itertools.chain(*found))
    if len({file.name for file in files}) == len(files):
        return files
    return [file._replace(name=str(PurePosixPath(str(i), file.name))) for i, part in enumerate(found) for file in part]


def _shapes(files: list[layouts.File], how: Reading, failures: list[str]) -> Iterator[tuple[Shape, str]]:
    with progress_bar() as bar:
        for split, group in itertools.groupby(bar.track(files, description="reading"), lambda file: file.split):
            for part in itertools.batched(group, _FILES_AT_ONCE):
                yield from ((shape, split) for shape in read_files(part, how, failures))


def _clouds(files: list[layouts.File], flags: argparse.Namespace, model: LilaModel, out: Output) -> Iterator[Cloud]:
    changes = {name: getattr(flags, name) for name in _FILTERS if getattr(flags, name) is not None}
    usual = model.config.filters if model.config.filters != KEEP_ALL else lidar.Filters()
    filters = {"sweeps": dataclasses.replace(usual, **changes), "objects": dataclasses.replace(KEEP_ALL, **changes)}
    how, notes = Reading(key=flags.key, bin_columns=flags.bin_columns, skip_damaged=True), 0
    taken: collections.Counter[str] = collections.Counter()
    for shape, split in _shapes(files, how, out.failures):
        kind = flags.input or ("sweeps" if changes or looks_like_a_sweep(shape.points) else "objects")
        count, sweep = flags.points or min(model.config.input_points, len(shape.points)), None
        with warnings.catch_warnings(record=True, action="always") as caught, out.trying(shape.name):
            sweep = lidar.preprocess(shape.points, count, filters[kind], flags.seed, shape.name)
        for note in caught[: max(0, _MOST_WARNINGS - notes)]:
            console.print(str(note.message))
        notes += len(caught)
        if sweep:
            taken[kind] += 1
            yield Cloud(shape._replace(points=sweep.points), split, sweep.counts)
    if notes > _MOST_WARNINGS:
        console.print(f"and {notes - _MOST_WARNINGS:,} more such notes")
    if taken and not flags.input:
        console.print(f"took {' and '.join(f'{n:,} as {kind}' for kind, n in taken.items())} (--input says otherwise)")


def read(
    files: list[layouts.File], flags: argparse.Namespace, model: LilaModel, out: Output, at_once: int
) -> Iterator[tuple[Cloud, ...]]:
    """Batches of preprocessed clouds of equally many points. What a file gives never depends on the others."""
    for size, group in itertools.groupby(_clouds(files, flags, model, out), lambda cloud: len(cloud.shape.points)):
        yield from itertools.batched(group, max(1, min(at_once, _POINTS_AT_ONCE // size)))
