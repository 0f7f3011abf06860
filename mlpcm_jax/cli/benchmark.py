"""`mlpcm benchmark`."""

import argparse
import json
from collections.abc import Iterator, Sequence

import jax

import mlpcm_jax as mj
from mlpcm_jax.benchmark import Row, model_rows, operation_rows
from mlpcm_jax.benchmark.models import untrained
from mlpcm_jax.schema import require

_GROUPS = ("ops", "model", "paper")


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    add = parser.add_argument
    add("--only", nargs="+", choices=_GROUPS, default=_GROUPS, help="the operations, --model, or the paper's networks")
    add("--model", default="chair", help="a shipped model, a .safetensors file or a workdir (default: %(default)s)")
    add("--batch", type=int, help="clouds in the batched rows (default: 128, or 32 on a CPU)")
    add("--json", action="store_true", help="print one JSON object a row")
    flags = parser.parse_args(arguments)
    on_cpu = jax.default_backend() == "cpu"
    batch = (32 if on_cpu else 128) if flags.batch is None else flags.batch
    require(batch >= 1, f"--batch must be at least 1, not {batch}")
    model = mj.load(flags.model) if "model" in flags.only else None

    def rows() -> Iterator[Row]:
        if "ops" in flags.only:
            yield from operation_rows(batch)
        if model is not None:
            yield from model_rows(flags.model, model, batch, (1, 4))
        if "paper" in flags.only:  # A CPU needs seconds for one shape of this size.
            yield from model_rows("paper size", untrained("shapenet"), 1 if on_cpu else batch, (4,))

    device = f"{jax.devices()[0].device_kind}, jax {jax.__version__}"
    if not flags.json:
        print(f"{device}. Median milliseconds; in brackets, how many times faster this library is.")
    for row in rows():
        others = "".join(f"   {name} {time:.4g} ({time / row.ours:.1f}x)" for name, time in row.others.items())
        line = (
            json.dumps({"device": device, **row._asdict()}) if flags.json else f"{row.name:44}{row.ours:10.4g}{others}"
        )
        print(line, flush=True)
