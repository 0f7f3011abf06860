"""The CPU tables of docs/performance.md, on real clouds: searches beside their peers, and the rest beside 0.2.0.

    mkdir old && git archive c83d7c6 | tar -x -C old
    uv run --group peers benchmarks/cpu_tables.py CHAIRS SWEEPS --release=old

CHAIRS holds 64 or more .npy clouds of at least 2,048 points, and SWEEPS 40 or more of 45,000. Each release runs in
processes of its own, in turns, and a row is its best median.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

_ROUNDS = 3
# It uses only what both releases have.
_IN_A_RELEASE = """
import glob, json, os, sys
from mlpcm_jax.cli import process
process.tune(*["benchmark"][: process.tune.__code__.co_argcount])
import numpy as np
import mlpcm_jax as mj
import importlib.util
package = "mlpcm_jax.benchmark" if importlib.util.find_spec("mlpcm_jax.benchmark") else "mlpcm_jax.cli.benchmark"
training_rows = importlib.import_module(f"{package}.models").training_rows
milliseconds = importlib.import_module(f"{package}.timing").milliseconds
from mlpcm_jax import presets
release, config, *files = sys.argv[1:]
if not os.path.exists(config):  # The release runs first, and both then run its own model and recipe.
    json.dump(presets.load("compact:cpu").to_dict(), open(config, "w"))
chairs = np.stack([np.load(file)[:2048] for file in files]).astype("f4")
model = mj.load(glob.glob(f"{release}/mlpcm_jax/*/chair.safetensors")[0])
rows = {f"sample({n}, steps={s})": milliseconds(model.sample, n, 0, s) for s in (4, 1) for n in (1, 32)}
for name, kind, n in (("CD", "cd", 32), ("EMD", "lion", 6)):
    score = lambda: mj.metrics.pairwise(chairs[:n], chairs[32 : 32 + n], kind, progress=False)
    rows[f"All-pairs {name}, a pair"] = milliseconds(score) / n**2
print(json.dumps(rows | {row.name.rpartition(": ")[2]: row.ours for row in training_rows(config, {})}))
"""


def searches(chair_files: list[Path], sweep_files: list[Path]) -> Iterator[str]:
    from mlpcm_jax.cli.benchmark import operations

    chairs = np.stack([np.load(file)[:2048] for file in chair_files]).astype(np.float32)
    sweeps = np.stack([np.load(file)[:, :3] for file in sweep_files]).astype(np.float32)
    jitter = np.random.default_rng(0).normal(0, 0.01, (2, 900_000, 3)).astype(np.float32)
    maps = np.stack([np.concatenate(sweeps[i::2])[:900_000] for i in (0, 1)]) + jitter
    cases = [
        *map(operations.sampling, (chairs[:1], chairs[:32], sweeps[:1]), (1024, 1024, 4096)),
        operations.neighbours(chairs[:32, :1024], chairs[:32], 32),
        operations.neighbours(chairs[:32], chairs[:32, :1024], 3),
        *(operations.neighbours(clouds[:1], clouds[:1], 16) for clouds in (sweeps, maps)),
        *map(operations.chamfer, (chairs[:32], sweeps[:1], maps[:1]), (chairs[32:], sweeps[1:2], maps[1:])),
    ]
    for case in cases:
        row = operations.timed(case, with_reference=False)
        best, peer = min((time, name) for name, time in row.others.items())
        slower = max(row.ours, row.in_jit or 0)
        yield f"| {row.name} | {row.ours:.3g} | {row.in_jit:.3g} | {best:.3g}, {peer} | {best / slower:.1f} |"


def beside_release(chair_files: list[Path], release: Path) -> Iterator[str]:
    def run(root: Path) -> dict[str, float]:
        command = [sys.executable, "-c", _IN_A_RELEASE, release.resolve(), f"{folder}/config.json", *chair_files]
        variables = os.environ | {"PYTHONPATH": str(root)}
        return json.loads(subprocess.run(command, cwd=root, env=variables, check=True, capture_output=True).stdout)

    with tempfile.TemporaryDirectory() as folder:
        rounds = [(run(release.resolve()), run(Path(__file__).resolve().parent.parent)) for _ in range(_ROUNDS)]
    for name in rounds[0][0]:
        theirs, ours = (min(pair[side][name] for pair in rounds) for side in range(2))
        yield f"| {name} | {ours:.3g} | {theirs:.3g} | {theirs / ours:.1f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("chairs", type=Path)
    parser.add_argument("sweeps", type=Path)
    parser.add_argument("--release", type=Path, help="a checkout of the release to compare with")
    flags = parser.parse_args()
    chair_files = sorted(flags.chairs.resolve().rglob("*.npy"))[:64]
    for line in searches(chair_files, sorted(flags.sweeps.rglob("*.npy"))[:40]):
        print(line, flush=True)
    for line in beside_release(chair_files, flags.release) if flags.release else ():
        print(line)
