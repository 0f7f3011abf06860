"""`mlpcm view`."""

import argparse
from collections.abc import Sequence

import numpy as np

from mlpcm_jax.cli import model_flags
from mlpcm_jax.io.points import read_shapes
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.extras import require_extra
from mlpcm_jax.runtime.storage import local_copy


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    add = parser.add_argument
    add("files", nargs="*", metavar="FILE", help="clouds or meshes to look at and edit, beside the model's samples")
    model_flags.add_model(parser)
    add("--up", choices=("y", "z"), default="y", help="the upward axis; z for sweeps (default: %(default)s)")
    add("--host", default="127.0.0.1", help="where to listen. There is no login (default: %(default)s, this machine)")
    add("--port", type=int, default=8080, help="the first port to try (default: %(default)s)")
    flags = parser.parse_args(arguments)
    require(0 < flags.port < 65536, f"--port must be from 1 to 65535, not {flags.port}")
    require_extra("view", "the viewer")
    from mlpcm_jax.cli.viewer import Viewer

    files: dict[str, np.ndarray] = {}
    for file in flags.files:
        clouds = read_shapes(local_copy(file))
        files |= {file + (f"#{i}" if len(clouds) > 1 else ""): cloud for i, cloud in enumerate(clouds)}
    viewer = Viewer(model_flags.generator(flags), files, flags.host, flags.port, flags.up)
    print(f"open http://{flags.host}:{viewer.server.get_port()} in a browser; Ctrl-C stops", flush=True)
    viewer.server.sleep_forever()
