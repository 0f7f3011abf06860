"""`mlpcm view`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from mlpcm_jax.cli import model_flags
from mlpcm_jax.cli.view.server import listen
from mlpcm_jax.cli.view.studio import Studio
from mlpcm_jax.io.points import read_shapes
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.storage import local_copy


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    add = parser.add_argument
    add("files", nargs="*", metavar="FILE", help="clouds or meshes to look at and edit, beside the model's samples")
    model_flags.add_model(parser)
    add("--up", choices=("x", "y", "z"), help="the upward axis of those files (default: it is found)")
    add("--host", default="127.0.0.1", help="where to listen. There is no login (default: %(default)s, this machine)")
    add("--port", type=int, default=8080, help="the first port to try (default: %(default)s)")
    flags = parser.parse_args(arguments)
    require(0 < flags.port < 65536, f"--port must be from 1 to 65535, not {flags.port}")
    files = []
    for file in flags.files:
        clouds = read_shapes(local_copy(file))
        files += [(Path(file).stem + (f"_{i}" if len(clouds) > 1 else ""), cloud) for i, cloud in enumerate(clouds)]
    studio = Studio(flags.model, model_flags.generator(flags), files, flags.up)
    with listen(studio, flags.host, flags.port) as server:
        print(f"open http://{flags.host}:{server.server_port} in a browser; Ctrl-C stops", flush=True)
        server.serve_forever()
