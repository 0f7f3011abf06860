"""`mlpcm sample`."""

import argparse
import collections
import itertools
from collections.abc import Sequence

from mlpcm_jax import Model, devices
from mlpcm_jax.cli import hosts, output, sampling
from mlpcm_jax.inference.loading import load_as
from mlpcm_jax.schema import require
from mlpcm_jax.terminal import progress_bar


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    add = parser.add_argument
    sampling.add_model(parser)
    add("--count", type=int, default=8, help="how many shapes (default: %(default)s)")
    add("--seed", type=int, default=0, help="shape i depends only on this and on i (default: %(default)s)")
    add("--points", type=int, help="points a shape; more add to the same shape (default: the model's)")
    sampling.add_sampler(parser)
    output.add_flags(parser, "samples")
    hosts.add_flags(parser)
    flags = parser.parse_args(arguments)
    hosts.join(flags)
    require(flags.count >= 1, f"--count must be at least 1, not {flags.count}")

    batches = load_as(Model, flags.model).sample_batches(
        flags.count, flags.seed, flags.steps, flags.sampler, label=flags.label, points=flags.points
    )
    if not devices.is_main():  # It computes its share, and the main process writes all.
        collections.deque(batches, 0)
        return
    with progress_bar() as bar:
        shapes = bar.track(itertools.chain.from_iterable(batches), flags.count, description="sampling")
        output.Output(flags).shapes(f"seed{flags.seed}", flags.count, shapes)
