"""`mlpcm train`."""

import argparse
from collections.abc import Sequence

import mlpcm_jax as mj
from mlpcm_jax.cli.settings import parse_with_config


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("--workdir", required=True, help="the folder for checkpoints, metrics, pictures and models")
    parser.add_argument("--stage", choices=("vae", "prior", "distill"), help="train only this stage (default: all)")
    parser.add_argument("--weights", help="the model file that --stage builds on (default: the workdir's)")
    flags, config = parse_with_config(parser, arguments)
    mj.train(config, flags.workdir, flags.stage, flags.weights)
