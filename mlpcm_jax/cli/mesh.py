"""`mlpcm mesh`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from mlpcm_jax.cli import output
from mlpcm_jax.io.meshes import MESH_FORMATS
from mlpcm_jax.io.points import read_shape
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.surface.model import mesh


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="a cloud of one shape, in any readable format")
    parser.add_argument("--format", choices=MESH_FORMATS, default="glb", help="of each mesh (default: glb)")
    output.add_faces(parser.add_argument)
    output.add_flags(parser, "meshes", clouds=False, meshes=False)
    flags = parser.parse_args(arguments)
    out, sources = output.Output(flags), {f"{Path(file).stem}.{flags.format}": file for file in flags.files}
    require(
        len(sources) == len(flags.files), "two of the files have the same name, so one mesh would replace the other"
    )
    out.claim(sources)
    for name, file in sources.items():
        with out.trying(file):
            content = mesh(read_shape(file), flags.faces).to_bytes(flags.format)
            print(f"wrote {out.write(name, content)}")
    out.finish()
