"""`mlpcm export`."""

import argparse
from collections.abc import Sequence

from mlpcm_jax.cli import model_flags
from mlpcm_jax.runtime.storage import location, write_bytes


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    add = parser.add_argument
    add("file", help="where to write the program, which jax.export.deserialize reads")
    model_flags.add_model(parser)
    add("--count", type=int, default=1, help="shapes that one call returns (default: %(default)s)")
    model_flags.add_sampler(parser)
    add("--platforms", nargs="+", choices=("cpu", "cuda", "tpu"), help="where it can run (default: as here)")
    add("--overwrite", action="store_true", help="replace the file if it exists")
    flags = parser.parse_args(arguments)
    path = location(flags.file)
    if path.exists() and not flags.overwrite:
        raise FileExistsError(f"{path} exists; choose another name, or pass --overwrite")
    model = model_flags.generator(flags)
    write_bytes(path, model.export(flags.count, platforms=flags.platforms, **model_flags.sampler_options(flags)))
    print(f"wrote {path}")
