"""The experiments of the LiLa-Net paper. Each trains what it needs, resumes if stopped, and prints a table."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlpcm_jax.cli import process

process.tune()

import jax
import numpy as np

import mlpcm_jax as mj
from mlpcm_jax import presets
from mlpcm_jax.cli.benchmark.timing import milliseconds
from mlpcm_jax.data import layouts, sources
from mlpcm_jax.data.config import Reading
from mlpcm_jax.data.reading import read_files
from mlpcm_jax.geometry.subsets import downsample
from mlpcm_jax.lila.network import LATENT_SIZE
from mlpcm_jax.metrics.probe import linear_svm

MODELNET10 = ("bathtub", "bed", "chair", "desk", "dresser", "monitor", "night_stand", "sofa", "table", "toilet")


def train(flags: argparse.Namespace, variants: str, name: str = "", **changes: Any) -> mj.LilaModel:
    config = presets.load(f"lila:{variants}" + ",cpu" * flags.cpu)
    config.data.path, config.report.pictures = flags.data, 0
    config.autoencoder.steps = flags.steps or config.autoencoder.steps
    config.update_from_flattened_dict({key.replace("__", "."): value for key, value in changes.items()})
    return mj.train(config, Path(flags.workdir, name or variants))


def unseen(flags: argparse.Namespace, model: mj.LilaModel) -> np.ndarray:
    """(count, M, 3): the validation sweeps, in the unit sphere."""
    files = [file for file in layouts.scan(Path(flags.data)) if file.split != "train"][: flags.sweeps]
    if not files:
        raise SystemExit(f"{flags.data} needs a train folder, and a val folder that holds other drives")
    clouds = np.stack([model.preprocess(shape.points) for shape in read_files(files, Reading(), [])])
    return model.frame(clouds).apply(clouds)


def errors(clouds: np.ndarray, made: np.ndarray) -> str:
    return f"{mj.metrics.chamfer(clouds, made).mean():.2e} | {mj.metrics.emd(clouds, made, 'exact').mean():.4f}"


def shipped(flags: argparse.Namespace) -> Iterator[str]:
    """The shipped `lila` on the validation sweeps, or on all of a folder without splits."""
    model = mj.load("lila")
    sweeps = sources.read_set(flags.data, "validation")[: flags.sweeps]
    clouds = np.stack([model.preprocess(sweep) for sweep in sweeps])
    clouds = model.frame(clouds).apply(clouds)
    swapped = model.reconstruct(clouds, np.roll(model.embed(clouds), len(clouds) // 2, 0))
    yield "CD | EMD | CD with another sweep's latent"
    yield f"{errors(clouds, model.reconstruct(clouds))} | {mj.metrics.chamfer(clouds, swapped).mean():.2e}"


def skips(flags: argparse.Namespace) -> Iterator[str]:
    """Tables I and II: each variant's size, time and errors, with its own latent and with one from N(0, I)."""
    yield "Variant | Parameters | ms | CD | EMD | CD, random latent | EMD, random latent"
    for variant in ("ss1", "ss2", "ss3", "ss4", "latent"):
        model = train(flags, variant)
        clouds, size = unseen(flags, model), sum(leaf.size for leaf in jax.tree.leaves(model.weights["lila"]))
        random = model.reconstruct(clouds, np.random.default_rng(0).normal(size=LATENT_SIZE))
        time = milliseconds(model.reconstruct, clouds[0])
        own = model.reconstruct(clouds)
        yield f"{variant} | {size:,} | {time:.3g} | {errors(clouds, own)} | {errors(clouds, random)}"


def sizes(flags: argparse.Namespace) -> Iterator[str]:
    """Table III: a model for each cloud size. The CPU recipe trains alike for all, so they share its weights."""
    yield "M | ms | CD | EMD"
    for points in (2048, 8192, 20_000):
        model = train(flags, f"ss4,{points}", "ss4" if flags.cpu or points == 2048 else "")
        clouds = unseen(flags, model)
        time = milliseconds(model.reconstruct, clouds[0])
        yield f"{points:,} | {time:.3g} | {errors(clouds, model.reconstruct(clouds))}"


def shares(flags: argparse.Namespace) -> Iterator[str]:
    """Fig. 3: random shares of the training sweeps, for the same number of steps."""
    yield "Share | Seed | CD | EMD"
    sweeps = sources.read_set(flags.data, "train")
    for share in flags.shares:
        for seed in range(flags.runs):
            with tempfile.TemporaryDirectory() as folder:
                for i in np.random.default_rng(seed).permutation(len(sweeps))[: max(1, round(share * len(sweeps)))]:
                    np.save(f"{folder}/{i}.npy", sweeps[i])
                model = train(flags, "ss4", f"share_{share}_{seed}", seed=seed, data__path=folder)
            clouds = unseen(flags, model)
            yield f"{share:.0%} | {seed} | {errors(clouds, model.reconstruct(clouds))}"


def svm(flags: argparse.Namespace) -> Iterator[str]:
    """Table VI, on a ModelNet40 folder: an untrained encoder, and the shipped ones."""
    yield "Encoder | ModelNet10 | ModelNet40 | ModelNet40, held-out training shapes"
    files, how = layouts.scan(Path(flags.data)), Reading(mesh_points=2048)
    sets = [list(read_files([file for file in files if file.split == name], how, [])) for name in ("train", "test")]
    points = min(2048, *(len(shape.points) for shapes in sets for shape in shapes))
    clouds = [np.stack([downsample(shape.points, points) for shape in shapes]) for shapes in sets]
    labels = [np.array([shape.label for shape in shapes]) for shapes in sets]
    ten = [np.isin(names, MODELNET10) for names in labels]
    still = {"autoencoder__steps": 1, "autoencoder__learning_rate": 1e-30}  # Only BatchNorm's statistics are measured.
    models = {
        "untrained": train(flags, "latent,objects", "untrained", model__symmetric=False, model__points=256, **still),
        "lila": mj.load("lila"),
        "lila-objects": mj.load("lila-objects"),
    }
    for name, model in models.items():
        seen, test = map(model.embed, clouds)
        small = linear_svm(seen[ten[0]], labels[0][ten[0]], test[ten[1]], labels[1][ten[1]])
        large = linear_svm(seen, labels[0], test, labels[1])
        yield f"{name} | {small.accuracy:.2%} | {large.accuracy:.2%} | {large.cross_validated:.2%}"


def main() -> None:
    experiments = {function.__name__: function for function in (shipped, skips, sizes, shares, svm)}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("experiment", choices=experiments, help=" ".join(f"{name}: {f.__doc__}" for name, f in experiments.items()))
    add("data", help="a folder of sweeps with train and val folders; for svm, ModelNet40")
    add("--workdir", default="runs/lila_tables", help="holds a workdir for each model (default: %(default)s)")
    add("--cpu", action="store_true", help="train by the short recipe for a CPU, and not by the paper's")
    add("--steps", type=int, help="training steps of each model (default: the recipe's)")
    add("--sweeps", type=int, default=32, help="the most validation sweeps to score (default: %(default)s)")
    add("--shares", type=float, nargs="+", default=[n / 10 for n in range(1, 11)], help="(default: 0.1 to 1)")
    add("--runs", type=int, default=1, help="seeds for each share; the paper has 50 (default: %(default)s)")
    flags = parser.parse_args()
    for line in experiments[flags.experiment](flags):
        print(f"| {line} |", flush=True)


if __name__ == "__main__":
    main()
