"""`mlpcm edit`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from mlpcm_jax.cli import model_flags, output
from mlpcm_jax.io.points import read_shape
from mlpcm_jax.runtime import limits
from mlpcm_jax.runtime.checks import whole_number

_EDITS = {
    "vary": "make shapes like the one given",
    "interpolate": "pass smoothly from one shape to another",
    "complete": "add what a view or a part of a shape lacks",
    "upsample": "add points to a shape",
}


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    edits = parser.add_subparsers(dest="edit", required=True, metavar="EDIT")
    for name, purpose in _EDITS.items():
        edit = edits.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        add = edit.add_argument
        files = 2 if name == "interpolate" else 1
        add("files", nargs=files, metavar="FILE", help="a cloud or mesh, in any units, place and pose")
        model_flags.add_model(edit)
        add("--seed", type=int, default=0, help="another seed gives another result (default: %(default)s)")
        add("--up", metavar="AXIS", help="the file's upward direction, as in --up=z or --up=-y (default: it is found)")
        add("--front", metavar="AXIS", help="where it faces (default: it is found)")
        add("--label", help="its class, for a model that has several (default: it is found)")
        if name in ("vary", "interpolate"):
            add("--count", type=int, default=8, help="how many shapes (default: %(default)s)")
        if name == "vary":
            add("--strength", type=float, default=0.3, help="0 is the shape itself, 1 any shape (default: %(default)s)")
        if name == "upsample":
            add("--points", type=int, default=20_000, help="how many in all (default: %(default)s)")
        output.add_flags(edit, "edits")
    flags = parser.parse_args(arguments)
    for name, most in (("count", limits.EDITED_SHAPES), ("points", limits.SHAPE_POINTS)):  # Before the slow search.
        whole_number(f"--{name}", getattr(flags, name, 1), 1, most)

    given = [read_shape(file) for file in flags.files]
    model = model_flags.generator(flags)
    known, poses = {name: getattr(flags, name) for name in ("up", "front", "label")}, []
    for file, cloud in zip(flags.files, given, strict=True):
        try:
            poses.append(model.find_pose(cloud, partial=flags.edit == "complete", **known))
        except ValueError as error:
            raise ValueError(f"{file}: {error}") from None
        print(f"{file}: {poses[-1]}")
    if flags.edit == "vary":
        made = model.vary(given[0], flags.strength, flags.count, flags.seed, pose=poses[0])
    elif flags.edit == "interpolate":
        made = model.interpolate(given[0], given[1], flags.count, flags.seed, pose=poses[0], **known)
    elif flags.edit == "complete":
        made = model.complete(given[0], flags.seed, pose=poses[0])[None]
    else:
        made = model.upsample(given[0], flags.points, flags.seed, pose=poses[0])[None]
    shown = [poses[0].undo(pose.apply(cloud)) @ poses[0].upright for pose, cloud in zip(poses, given, strict=True)]
    output.Output(flags).shapes(f"{Path(flags.files[0]).stem}_{flags.edit}", len(made), made, poses[0].upright, shown)
