"""`mlpcm prepare`."""

import argparse
from collections.abc import Sequence

from mlpcm_jax.cli.settings import parse_with_config
from mlpcm_jax.data import sources
from mlpcm_jax.data.config import DataConfig
from mlpcm_jax.runtime import settings


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("folder", help="the shapes. Training on the same folder and settings finds the result")
    flags, config = parse_with_config(parser, arguments)
    config.data.path = flags.folder
    builder = sources.prepare(settings.parse(DataConfig, config.data.to_dict(), "config.data"))
    counts = ", ".join(f"{split.num_examples:,} {name}" for name, split in builder.info.splits.items())
    print(f"{counts} shapes are in {builder.data_dir}")
