"""The flags `--config` and `--config.<setting>`."""

import argparse
from collections.abc import Sequence

from ml_collections import ConfigDict

from mlpcm_jax import presets


def parse_with_config(
    parser: argparse.ArgumentParser, arguments: Sequence[str]
) -> tuple[argparse.Namespace, ConfigDict]:
    parser.epilog = "Any setting that `train --settings` lists can be changed, as in --config.data.classes=chair,table."
    parser.add_argument(
        "--config",
        default="compact",
        help=f"a config file, or a preset ({', '.join(presets.names())}); an argument may follow a colon, "
        "as in shapenet:car (default: %(default)s)",
    )
    settings = dict.fromkeys(word.split("=")[0] for word in arguments if word.startswith("--config."))
    for flag in settings:
        parser.add_argument(flag, dest=flag, metavar="VALUE", help=argparse.SUPPRESS)
    flags = parser.parse_args(arguments)
    config = presets.load(flags.config)
    for flag in settings:
        presets.override(config, flag.removeprefix("--config."), getattr(flags, flag))
    return flags, config
