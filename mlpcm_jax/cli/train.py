"""`mlpcm train`."""

import argparse
import logging
from collections.abc import Sequence

import jax

from mlpcm_jax import runs
from mlpcm_jax.cli import hosts, model_flags
from mlpcm_jax.cli.settings import parse_with_config
from mlpcm_jax.loading import STAGES
from mlpcm_jax.runtime.cards import CARDS
from mlpcm_jax.runtime.settings import explain


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    add = parser.add_argument
    add("--workdir", help="a folder or gs:// path for checkpoints, metrics, pictures and models")
    add(
        "--init", metavar="MODEL", help="fine-tune this model, on a short schedule: a shipped name, a file or a workdir"
    )
    add("--stage", choices=STAGES, help="train only this stage (default: all)")
    add("--weights", help="the model file that --stage builds on (default: the workdir's)")
    model_flags.add_backbone(parser)
    add("--time-limit", type=float, metavar="MINUTES", help="save and stop after this long")
    add("--settings", action="store_true", help="print every setting, its value in --config and its meaning")
    add("--dry-run", action="store_true", help="print the data found and each stage's size and cost; train nothing")
    add("--card", choices=CARDS, help="with --dry-run, compile for this card, which need not be attached")
    add("--profile", action="store_true", help="record a trace of a few steps of each stage, for TensorBoard")
    hosts.add_flags(parser)
    flags, config = parse_with_config(parser, arguments)
    if not (flags.workdir or flags.dry_run or flags.settings):
        parser.error("--workdir is required")
    if flags.card:
        if not flags.dry_run:
            parser.error("--card goes with --dry-run")
        jax.config.update("jax_platforms", "cpu")
    config = runs.recipe_of(config).config
    if flags.settings:
        print("\n".join(f"{name} = {value!r}\n    {meaning}" for name, value, meaning in explain(config)))
        return
    hosts.join(flags)
    for name in ("absl", "asyncio"):  # Orbax logs a traceback in each thread for an error that it then raises to us.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    start = {"init": flags.init, "backbone": model_flags.backbone(flags)}
    if flags.dry_run:
        for line in runs.dry_run(config, flags.stage, **start, card=flags.card):
            print(line, flush=True)
    else:
        limits = {"time_limit": flags.time_limit, "profile": flags.profile}
        runs.train(config, flags.workdir, flags.stage, flags.weights, **start, **limits)
