"""`mlpcm train`."""

import argparse
import logging
from collections.abc import Sequence

from mlpcm_jax.cli import hosts
from mlpcm_jax.cli.settings import parse_with_config
from mlpcm_jax.inference.loading import STAGES
from mlpcm_jax.training.config import check
from mlpcm_jax.training.run import dry_run, train


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    add = parser.add_argument
    add("--workdir", help="a folder or gs:// path for checkpoints, metrics, pictures and models")
    add("--stage", choices=STAGES, help="train only this stage (default: all)")
    add("--weights", help="the model file that --stage builds on (default: the workdir's)")
    add("--time-limit", type=float, metavar="MINUTES", help="save and stop after this long")
    add("--dry-run", action="store_true", help="print the data found and each stage's size and cost; train nothing")
    add("--profile", action="store_true", help="record a trace of a few steps of each stage, for TensorBoard")
    hosts.add_flags(parser)
    flags, config = parse_with_config(parser, arguments)
    if not (flags.workdir or flags.dry_run):
        parser.error("--workdir is required")
    config = check(config)
    hosts.join(flags)
    for name in ("absl", "asyncio"):  # Orbax logs a traceback in each thread for an error that it then raises to us.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    if flags.dry_run:
        for line in dry_run(config, flags.stage):
            print(line, flush=True)
    else:
        train(config, flags.workdir, flags.stage, flags.weights, time_limit=flags.time_limit, profile=flags.profile)
