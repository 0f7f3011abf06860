"""`mlpcm sample`."""

import argparse
import collections
import itertools
from collections.abc import Sequence

from mlpcm_jax.cli import hosts, model_flags, output
from mlpcm_jax.runtime import devices, limits
from mlpcm_jax.runtime.checks import whole_number


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    add = parser.add_argument
    model_flags.add_model(parser)
    add("--count", type=int, default=8, help="how many shapes (default: %(default)s)")
    add("--seed", type=int, default=0, help="shape i depends only on this and on i (default: %(default)s)")
    add("--points", type=int, help="points a shape; more add to the same shape (default: the model's)")
    model_flags.add_sampler(parser)
    output.add_flags(parser, "samples")
    hosts.add_flags(parser)
    flags = parser.parse_args(arguments)
    hosts.join(flags)
    whole_number("--count", flags.count, 1, limits.WRITTEN_SHAPES)

    model = model_flags.generator(flags)
    batches = model.sample_batches(flags.count, flags.seed, points=flags.points, **model_flags.sampler_options(flags))
    if devices.is_main():
        output.Output(flags).shapes(
            f"seed{flags.seed}", flags.count, itertools.chain.from_iterable(batches), model.normalization.upright
        )
    else:  # It computes its rows, and the main process writes all.
        collections.deque(batches, 0)
    devices.wait_for_all()  # A host that left early would time out at JAX's last barrier, and end the others.
