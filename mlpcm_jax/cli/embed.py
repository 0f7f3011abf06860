"""`mlpcm embed`."""

import argparse
import collections
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlpcm_jax.cli import output, sweeps
from mlpcm_jax.data.layouts import File
from mlpcm_jax.lila.model import SweepModel
from mlpcm_jax.loading import load_as
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.extras import require_extra

_CLOUDS_AT_ONCE = 32


def _probe(latents: np.ndarray, labels: np.ndarray, splits: np.ndarray) -> str:
    unseen = next((name for name in ("test", "validation") if name in splits), None)
    require(unseen and "train" in splits, "it needs each class to have a train folder, and a test or val folder")
    require_extra("svm", "it")
    from mlpcm_jax.metrics.probe import linear_svm  # scikit-learn is slow to import.

    train, test = splits == "train", splits == unseen
    probe = linear_svm(latents[train], labels[train], latents[test], labels[test])
    return (
        f"linear SVM: {probe.accuracy:.2%} of {test.sum():,} {unseen} shapes in {len(set(labels[test]))} classes "
        f"(C = {probe.c:g}, chosen at {probe.cross_validated:.2%} on {train.sum():,} training shapes)"
    )


def embedded(files: list[File], flags: argparse.Namespace, model: SweepModel, out: output.Output) -> dict[str, Any]:
    """The arrays of latents.npz, or none if no file could be read."""
    parts = collections.defaultdict(list)
    for part in sweeps.read(files, flags, model, out, _CLOUDS_AT_ONCE):
        shapes, splits, _ = zip(*part, strict=True)
        names, clouds, labels = map(np.array, zip(*shapes, strict=True))
        centres, radii = model.frame(clouds)
        found = {"latents": model.embed(clouds), "centres": centres, "radii": radii}
        for key, rows in (found | {"names": names, "labels": labels, "splits": splits}).items():
            parts[key].append(rows)
    arrays = {key: np.concatenate(rows) for key, rows in parts.items()}
    return arrays and arrays | {"model": np.array(model.fingerprint)}


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    sweeps.add_flags(parser)
    parser.add_argument("--no-svm", action="store_true", help="skip the linear SVM that class folders get")
    output.add_flags(parser, "embeddings", clouds=False, meshes=False)
    flags = parser.parse_args(arguments)
    model, files, out = load_as(SweepModel, flags.model), sweeps.find(flags), output.Output(flags)
    out.claim(["latents.npz"])

    if not (arrays := embedded(files, flags, model, out)):
        return out.finish()
    content = io.BytesIO()
    np.savez(content, allow_pickle=False, **arrays)
    print(f"wrote {len(arrays['names']):,} latents to {out.write('latents.npz', content.getvalue())}")

    if len(set(arrays["labels"])) > 1 and not flags.no_svm:
        try:
            print(_probe(*(arrays[key] for key in ("latents", "labels", "splits"))))
        except ValueError as error:
            print(f"no linear SVM: {error}")
    out.finish()
