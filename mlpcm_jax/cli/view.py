"""`mlpcm view`."""

import argparse
import importlib.util
from collections.abc import Sequence

import numpy as np

from mlpcm_jax import Model
from mlpcm_jax.cli import sampling
from mlpcm_jax.inference.loading import load_as
from mlpcm_jax.io.points import read_shapes
from mlpcm_jax.io.storage import local_copy
from mlpcm_jax.schema import require


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    add = parser.add_argument
    add("files", nargs="*", metavar="FILE", help="clouds or meshes to look at and edit, beside the model's samples")
    sampling.add_model(parser)
    add("--up", choices=("y", "z"), default="y", help="the upward axis; z for sweeps (default: %(default)s)")
    add("--host", default="127.0.0.1", help="where to listen. There is no login (default: %(default)s, this machine)")
    add("--port", type=int, default=8080, help="the first port to try (default: %(default)s)")
    flags = parser.parse_args(arguments)
    require(0 < flags.port < 65536, f"--port must be from 1 to 65535, not {flags.port}")
    require(
        importlib.util.find_spec("viser"), "the viewer needs the view extra, as in `uv run --extra view mlpcm view`"
    )
    from mlpcm_jax.viewer import Viewer

    files: dict[str, np.ndarray] = {}
    for file in flags.files:
        clouds = read_shapes(local_copy(file))
        files |= {file + (f"#{i}" if len(clouds) > 1 else ""): cloud for i, cloud in enumerate(clouds)}
    viewer = Viewer(load_as(Model, flags.model), files, flags.host, flags.port, flags.up)
    print(f"open http://{flags.host}:{viewer.server.get_port()} in a browser; Ctrl-C stops", flush=True)
    viewer.server.sleep_forever()
