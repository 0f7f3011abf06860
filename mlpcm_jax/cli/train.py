"""`mlpcm train`."""

import argparse
from collections.abc import Sequence

import mlpcm_jax as mj
from mlpcm_jax import presets


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    parser.epilog = "Any setting of configs/base.py can be changed, as in --config.data.path=my_shapes."
    parser.add_argument(
        "--config",
        default="compact",
        help=f"a config file, or a preset ({', '.join(presets.names())}); an argument may follow a colon, "
        "as in shapenet:car (default: %(default)s)",
    )
    parser.add_argument("--workdir", required=True, help="the folder for checkpoints, metrics, pictures and models")
    parser.add_argument("--stage", choices=("vae", "prior", "distill"), help="train only this stage (default: all)")
    parser.add_argument("--weights", help="the model file that --stage builds on (default: the workdir's)")
    settings = dict.fromkeys(word.split("=")[0] for word in arguments if word.startswith("--config."))
    for flag in settings:
        parser.add_argument(flag, dest=flag, metavar="VALUE", help=argparse.SUPPRESS)
    flags = parser.parse_args(arguments)

    config = presets.load(flags.config)
    for flag in settings:
        presets.override(config, flag.removeprefix("--config."), getattr(flags, flag))
    mj.train(config, flags.workdir, flags.stage, flags.weights)
