"""`mlpcm locate`."""

import argparse
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from mlpcm_jax.cli import output, sweeps
from mlpcm_jax.cli.embed import embedded
from mlpcm_jax.lila.model import SweepModel
from mlpcm_jax.loading import load_as
from mlpcm_jax.runtime.checks import require, whole_number
from mlpcm_jax.runtime.storage import local_copy


def _saved(source: str) -> dict[str, Any] | None:
    """What `mlpcm embed` wrote, if `source` is that file or its folder."""
    path = local_copy(source)
    path = path / "latents.npz" if path.is_dir() else path
    if not zipfile.is_zipfile(path):
        return None
    with np.load(path, allow_pickle=False) as arrays:
        return dict(arrays) if {"latents", "names"} <= arrays.keys() else None


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    sweeps.add_flags(parser, "lila-places")
    add = parser.add_argument
    add("--among", required=True, help="a folder of sweeps, or the latents.npz that `mlpcm embed` made of one")
    add("--count", type=int, default=3, help="how many of the nearest to list (default: %(default)s)")
    flags = parser.parse_args(arguments)
    whole_number("--count", flags.count, 1)
    model, files, out = load_as(SweepModel, flags.model), sweeps.find(flags), output.Output(flags)
    known = _saved(flags.among) or embedded(sweeps.find(flags, [flags.among]), flags, model, out)
    require(
        not known or known.get("model") == model.fingerprint,
        f"{flags.among} was made by another model; make it with `mlpcm embed --model={flags.model}`",
    )
    if known and (queries := embedded(files, flags, model, out)):
        for name, latent in zip(queries["names"], queries["latents"], strict=True):
            distances = cdist(latent[None], known["latents"])[0]
            print(name)
            for row in np.argsort(distances, kind="stable")[: flags.count]:
                print(f"  {distances[row]:.3f}  {known['names'][row]}")
    out.finish()
