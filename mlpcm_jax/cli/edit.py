"""`mlpcm edit`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from mlpcm_jax.cli import model_flags, output
from mlpcm_jax.io.points import read_shape

_EDITS = {
    "vary": "make shapes like the one given",
    "interpolate": "pass smoothly from one shape to another",
    "complete": "add what a partial cloud lacks; it must be in the model's units and place",
    "upsample": "add points to a shape",
}


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    edits = parser.add_subparsers(dest="edit", required=True, metavar="EDIT")
    for name, purpose in _EDITS.items():
        edit = edits.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        add = edit.add_argument
        files = 2 if name == "interpolate" else 1
        add("files", nargs=files, metavar="FILE", help="a cloud or mesh, upright and facing as the model's shapes are")
        model_flags.add_model(edit)
        add("--seed", type=int, default=0, help="another seed gives another result (default: %(default)s)")
        if name in ("vary", "interpolate"):
            add("--count", type=int, default=8, help="how many shapes (default: %(default)s)")
        if name == "vary":
            add("--strength", type=float, default=0.3, help="0 is the shape itself, 1 any shape (default: %(default)s)")
        if name == "upsample":
            add("--points", type=int, default=20_000, help="how many in all (default: %(default)s)")
        output.add_flags(edit, "edits")
    flags = parser.parse_args(arguments)

    given = [read_shape(file) for file in flags.files]
    model = model_flags.generator(flags)
    if flags.edit == "vary":
        made = model.vary(given[0], flags.strength, flags.count, flags.seed)
    elif flags.edit == "interpolate":
        made = model.interpolate(given[0], given[1], flags.count, flags.seed)
    elif flags.edit == "complete":
        made = model.complete(given[0], flags.seed)[None]
    else:
        made = model.upsample(given[0], flags.points, flags.seed)[None]
    output.Output(flags).shapes(f"{Path(flags.files[0]).stem}_{flags.edit}", len(made), made, given)
