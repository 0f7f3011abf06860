"""`mlpcm embed`."""

import argparse
import collections
import io
import itertools
from collections.abc import Sequence

import numpy as np

from mlpcm_jax import LilaModel
from mlpcm_jax.cli import output, sweeps
from mlpcm_jax.loading import load_as
from mlpcm_jax.runtime.extras import lacks

_CLOUDS_AT_ONCE = 128


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    sweeps.add_flags(parser)
    parser.add_argument("--no-svm", action="store_true", help="skip the linear SVM that class folders get")
    output.add_flags(parser, "embeddings", clouds=False, meshes=False)
    flags = parser.parse_args(arguments)
    model, files, out = load_as(LilaModel, flags.model), sweeps.find(flags), output.Output(flags)
    out.claim(["latents.npz"])

    parts = collections.defaultdict(list)
    for part in itertools.batched(sweeps.read(files, flags, model), _CLOUDS_AT_ONCE):
        shapes, splits, _ = zip(*part, strict=True)
        names, clouds, labels = map(np.array, zip(*shapes, strict=True))
        centres, radii = model.frame(clouds)
        found = {"latents": model.embed(clouds), "centres": centres, "radii": radii}
        for key, rows in (found | {"names": names, "labels": labels, "splits": splits}).items():
            parts[key].append(rows)
    arrays, content = {key: np.concatenate(rows) for key, rows in parts.items()}, io.BytesIO()
    np.savez(content, allow_pickle=False, **arrays)
    print(f"wrote {len(arrays['names']):,} latents to {out.write('latents.npz', content.getvalue())}")

    if len(set(arrays["labels"])) > 1 and not flags.no_svm:
        if advice := lacks("svm"):
            print(f"no linear SVM: it {advice}")
            return
        from mlpcm_jax.metrics.probe import linear_svm  # scikit-learn is slow to import.

        latents, labels, splits = (arrays[key] for key in ("latents", "labels", "splits"))
        unseen = next((name for name in ("test", "validation") if name in splits), None)
        if unseen is None or "train" not in splits:
            print("no linear SVM: it needs each class to have a train folder, and a test or val folder")
            return
        train, test = splits == "train", splits == unseen
        probe = linear_svm(latents[train], labels[train], latents[test], labels[test])
        print(
            f"linear SVM: {probe.accuracy:.2%} of {test.sum():,} {unseen} shapes in {len(set(labels))} classes "
            f"(C = {probe.c:g}, chosen at {probe.cross_validated:.2%} on {train.sum():,} training shapes)"
        )
