"""`mlpcm reconstruct`."""

import argparse
import csv
import io
from collections.abc import Sequence

import numpy as np

from mlpcm_jax import ops
from mlpcm_jax.cli import output, sweeps
from mlpcm_jax.data.layouts import RECONSTRUCTION_FILES
from mlpcm_jax.geometry.axes import basis, direction
from mlpcm_jax.io import pictures
from mlpcm_jax.io.points import points_bytes
from mlpcm_jax.lila.model import LilaModel
from mlpcm_jax.loading import load_as
from mlpcm_jax.ops.transport import emd
from mlpcm_jax.runtime import limits
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.devices import cores

_MOST_DRAWN = 4


def _as_text(path: str) -> str:
    """The same path, in a form that no spreadsheet takes for a formula."""
    return path if path[0].isalnum() else f"./{path}"


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    sweeps.add_flags(parser)
    parser.add_argument("--no-emd", action="store_true", help="skip the exact EMD, which is slow on large clouds")
    parser.add_argument("--up", choices=("y", "z"), default="z", help="the upward axis in the picture (default: z)")
    output.add_flags(parser, "reconstructions", meshes=False)
    flags = parser.parse_args(arguments)
    most = limits.EXACT_EMD_POINTS
    require(flags.no_emd or (flags.points or 0) <= most, f"the exact EMD's limit is {most:,} points; pass --no-emd")
    model, files, out = load_as(LilaModel, flags.model), sweeps.find(flags), output.Output(flags)
    out.claim([*RECONSTRUCTION_FILES, *(f"{file.name}.{flags.format}" for file in files)])

    rows: list[dict] = []
    drawn: dict[str, list[np.ndarray]] = {"before": [], "after": []}
    for part in sweeps.read(files, flags, model, out, cores()):  # The exact EMD takes a core a cloud.
        names = [f"{shape.name}.{flags.format}" for shape, _, _ in part]
        out.claim(names)
        given = np.stack([shape.points for shape, _, _ in part])
        made, frame = model.reconstruct(given), model.frame(given)
        before, after = frame.apply(given), frame.apply(made)  # The paper scores in the unit sphere.
        scores = {"cd": np.asarray(ops.chamfer(before, after)), "radius": frame.scale.ravel()}
        if not flags.no_emd:
            scores["emd"] = np.asarray(emd(before, after, "exact"))
        for i, (shape, _, counts) in enumerate(part):
            out.write(names[i], points_bytes(f".{flags.format}", made[i]))
            rows.append(
                {"name": _as_text(shape.name)} | {name: float(values[i]) for name, values in scores.items()} | counts
            )
        for clouds, more in zip(drawn.values(), (before, after), strict=True):
            clouds.extend(more[: _MOST_DRAWN - len(clouds)] @ basis(direction(flags.up)))

    if not rows:
        return out.finish()
    table = io.StringIO()
    writer = csv.DictWriter(table, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    out.write("scores.csv", table.getvalue().encode("utf-8", "replace"))
    out.write("before_and_after.png", pictures.draw(drawn, cell=400))
    means = [f"{name.upper()} {np.mean([row[name] for row in rows]):.3g}" for name in ("cd", "emd") if name in rows[0]]
    print(f"mean of {len(rows)} in the unit sphere: {', '.join(means)}")
    print(f"wrote the clouds, scores.csv and before_and_after.png to {out.folder}")
    out.finish()
