"""`mlpcm estimate`."""

import argparse
from collections.abc import Sequence

import jax
import numpy as np

from mlpcm_jax.cli.benchmark.operations import chairs
from mlpcm_jax.cli.estimate import rows
from mlpcm_jax.data import sources
from mlpcm_jax.data.config import Reading
from mlpcm_jax.data.reading import read_files
from mlpcm_jax.geometry.subsets import downsample
from mlpcm_jax.io import read_points
from mlpcm_jax.runtime.cards import CARDS
from mlpcm_jax.runtime.checks import require

_GROUPS = {
    "kernels": "each kernel's registers and inner loop, and an error if one is refused or spills",
    "times": "the operations' estimated times, for an H100 only",
    "models": "the launches and memory of sampling and training, which takes minutes",
}


def _shapes(folder: str | None) -> np.ndarray:
    if folder is None:
        return np.asarray(chairs(16, 2048))
    clouds = [shape.points for shape in read_files(sources.split_files(folder, "validation")[:16], Reading(), [])][:16]
    require(len(clouds) > 1 and min(map(len, clouds)) >= 2048, f"{folder} must hold two shapes of 2,048 points or more")
    return np.stack([downsample(cloud, 2048) for cloud in clouds]).astype(np.float32)


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    add = parser.add_argument
    add("--card", choices=CARDS, default="H100", help="the card to compile for (default: H100)")
    groups = "; ".join(f"{name}: {what}" for name, what in _GROUPS.items())
    add("--only", nargs="+", choices=_GROUPS, metavar="GROUP", help=f"{groups} (default: all that the card has)")
    add("--config", default="shapenet", help="the preset of the models (default: %(default)s, the paper's size)")
    add("--shapes", metavar="FOLDER", help="count visits on the first of these (default: built-in chairs)")
    add("--sweep", metavar="FILE", help="also estimate searches between two halves of this cloud")
    flags = parser.parse_args(arguments)
    require(flags.card == "H100" or "times" not in (flags.only or ()), "times are estimated for an H100 only")
    wanted = flags.only or [name for name in _GROUPS if name != "times" or flags.card == "H100"]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # A cached program leaves no PTX to read.

    shapes, sweep = _shapes(flags.shapes), flags.sweep and read_points(flags.sweep, min_range=1e-6).astype(np.float32)
    lines = {
        "times": rows.time_lines(shapes, sweep),
        "kernels": rows.kernel_lines(flags.card),
        "models": rows.model_lines(flags.card, flags.config),
    }
    print(f"Compiled for {flags.card} with jax {jax.__version__}. Nothing is run on a card, and times are estimates.")
    for name in (name for name in lines if name in wanted):
        for line in lines[name]:
            print(line, flush=True)
