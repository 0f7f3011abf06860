"""`mlpcm sample`."""

import argparse
import collections
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from etils import epath

import mlpcm_jax as mj
from mlpcm_jax import devices
from mlpcm_jax.cli import hosts
from mlpcm_jax.io.storage import location, write_bytes
from mlpcm_jax.schema import require
from mlpcm_jax.terminal import progress_bar

_MOST_DRAWN = 32


def _unused_folder(base: Path) -> Path:
    candidates = itertools.chain([base], (base.with_name(f"{base.name}_{n}") for n in itertools.count(2)))
    return next(folder for folder in candidates if not folder.exists())


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    add = parser.add_argument
    add("--model", default="chair", help="a shipped model, a .safetensors file or a workdir (default: %(default)s)")
    add("--count", type=int, default=8, help="how many shapes (default: %(default)s)")
    add("--seed", type=int, default=0, help="shape i depends only on this and on i (default: %(default)s)")
    add("--steps", type=int, help="1 to 8 for the student (default: 4); the teacher's samplers take up to 1000")
    add("--sampler", choices=("consistency", "ddim", "heun", "ddpm"), help="the student (default), or the teacher's")
    add(
        "--format",
        choices=("ply", "npy", "xyz", "pcd"),
        default="ply",
        help="of each shape's file (default: %(default)s)",
    )
    add("--out", help="the folder to write to (default: samples, or samples_2 and so on if that exists)")
    add("--overwrite", action="store_true", help="replace files of the same names in --out")
    hosts.add_flags(parser)
    flags = parser.parse_args(arguments)
    hosts.join(flags)
    require(flags.count >= 1, f"--count must be at least 1, not {flags.count}")

    out = location(flags.out or _unused_folder(Path("samples")))
    picture = out / f"seed{flags.seed}.png"

    def path(number: int) -> epath.Path:
        return out / f"seed{flags.seed}_{number:04d}.{flags.format}"

    batches = mj.load(flags.model).sample_batches(flags.count, flags.seed, flags.steps, flags.sampler)
    if not devices.is_main():  # It computes its share, and the main process writes all.
        collections.deque(batches, 0)
        return
    for target in () if flags.overwrite else itertools.chain(map(path, range(flags.count)), [picture]):
        if target.exists():
            raise FileExistsError(f"{target} exists; choose another --out or --seed, or pass --overwrite")
    out.mkdir(parents=True, exist_ok=True)

    drawn = []
    with progress_bar() as bar:
        shapes = bar.track(itertools.chain.from_iterable(batches), flags.count, description="sampling")
        for number, shape in enumerate(shapes):
            mj.io.write_points(path(number), shape)
            if number < _MOST_DRAWN:
                drawn.append(shape)

    from mlpcm_jax.io import pictures  # Matplotlib is slow to import, and `--help` should not wait for it.

    write_bytes(picture, pictures.draw({"": np.stack(drawn)}))
    print(f"wrote {flags.count} shapes to {out}, and a picture to {picture}")
