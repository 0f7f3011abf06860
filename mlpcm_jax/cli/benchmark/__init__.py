"""`mlpcm benchmark`."""

import argparse
import json
from collections.abc import Iterator, Sequence

import jax

from mlpcm_jax import LilaModel
from mlpcm_jax.cli import model_flags
from mlpcm_jax.cli.benchmark import commands, h100, models, operations, peers
from mlpcm_jax.cli.benchmark.timing import Row
from mlpcm_jax.loading import load_as
from mlpcm_jax.runtime.checks import require

_GROUPS = {
    "ops": "the operations",
    "scoring": "all-pairs CD and EMD",
    "model": "sampling from --model",
    "lila": "LiLa-Net",
    "paper": "sampling at the paper's size",
    "training": "a step of each stage",
    "commands": "sampling and scoring from the command line",
}


def _rows(flags: argparse.Namespace, batch: int) -> Iterator[Row]:
    on_cpu = jax.default_backend() == "cpu"  # It needs seconds for one shape of the paper's size.
    groups, name, most_points = flags.only, flags.model, flags.most_points
    model = model_flags.generator(flags) if "model" in groups else None
    require(not model or "student" in model.weights, f"{name} has no few-step student to time yet")
    if "ops" in groups:
        yield from operations.operation_rows(batch, most_points)
    if "scoring" in groups:
        yield from operations.scoring_rows()
    if model:
        yield from models.model_rows(name, model, batch, (1, 2, 4))
    if "lila" in groups:
        yield from models.lila_rows(load_as(LilaModel, "lila"))
    if "paper" in groups:
        yield from models.model_rows("paper size", models.untrained("shapenet"), 1 if on_cpu else batch, (4,))
    if "training" in groups:
        for preset in ("compact:cpu", "lila:cpu") if on_cpu else ("compact", "lila"):
            yield from models.training_rows(preset, {})
        if not on_cpu:
            yield from models.training_rows("shapenet", {"vae": max(1, batch // 4), "prior": batch, "distill": batch})
    if "commands" in groups:
        yield from commands.command_rows()


def _line(row: Row, figures: h100.Figures | None) -> str:
    others = dict(row.others)
    if figures and figures.milliseconds:
        others[f"{figures.peer} on an H100"] = figures.milliseconds
    parts = [f"{name} {time:.4g} ({time / row.ours:.1f}x)" for name, time in others.items()]
    if row.in_jit:
        parts.insert(0, f"in jit {row.in_jit:.4g}")
    if figures:
        parts.append(f"H100 target {figures.target:.4g} ({'met' if row.ours <= figures.target else 'missed'})")
    if row.gibibytes:
        parts.append(f"{row.gibibytes:.3g} GiB")
    fraction = f"{row.least / row.ours:.0%}" if row.least else ""
    return f"{row.name:50}{row.ours:9.4g}{fraction:>6}   {'   '.join(parts)}".rstrip()


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    add = parser.add_argument
    groups = "; ".join(f"{name}: {what}" for name, what in _GROUPS.items())
    add("--only", nargs="+", choices=_GROUPS, default=list(_GROUPS), metavar="GROUP", help=f"{groups} (default: all)")
    model_flags.add_model(parser)
    add("--batch", type=int, help="clouds in the batched rows (default: 128, or 32 on a CPU)")
    add("--most-points", type=int, default=1_000_000, help="leave out searches of larger clouds (default: %(default)s)")
    add("--json", action="store_true", help="print one JSON object a row")
    flags = parser.parse_args(arguments)
    on_cpu = jax.default_backend() == "cpu"
    batch = (32 if on_cpu else 128) if flags.batch is None else flags.batch
    require(batch >= 1, f"--batch must be at least 1, not {batch}")

    device = f"{jax.devices()[0].device_kind}, jax {jax.__version__}"
    if not flags.json:
        print(f"{device}. Median milliseconds, and the fraction of this device's limit.")
        print("Then the peers' milliseconds, and in brackets how many times faster this library is.")
        if "ops" in flags.only and peers.missing():
            print(f"Not installed, so not timed: {', '.join(peers.missing())}. The `peers` dependency group has them.")
    for row in _rows(flags, batch):
        figures = None if on_cpu else h100.FIGURES.get(row.name)
        record = {"device": device, **row._asdict(), "h100": figures and figures._asdict()}
        print(json.dumps(record) if flags.json else _line(row, figures), flush=True)
