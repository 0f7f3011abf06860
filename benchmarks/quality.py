"""Scores a shape generator over several sampling seeds, draws its shapes, or trains ablations."""

import argparse
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlpcm_jax.cli import process

process.tune()

import numpy as np

import mlpcm_jax as mj
from mlpcm_jax import presets
from mlpcm_jax.data.sources import read_set
from mlpcm_jax.geometry.subsets import downsample
from mlpcm_jax.io import pictures

SAMPLERS = {"teacher": ("ddim", 20), "4": ("consistency", 4), "2": ("consistency", 2), "1": ("consistency", 1)}
ABLATIONS: dict[str, dict[str, Any]] = {
    "full": {},
    "no_shape_latents": {"model.latents.code_size": 0, "model.latents.super_points": ()},
    "no_point_latents": {"model.latents.point_level": False, "model.latents.sketch_points": 2048},
    "no_spatial_bias": {"model.denoiser.spatial_bias": "none"},
    **{f"extra_channels_{count}": {"model.latents.extra_channels": count} for count in (0, 3, 5)},
}


def scored(flags: argparse.Namespace, name: str, sets: list[Any], label: str = "") -> str:
    """A row: the mean scores of several generated sets, and each one's 1-NNA."""
    reference, kind = read_set(flags.data, "validation", label), flags.distance
    runs = [mj.metrics.evaluate(made, reference, distances=[kind], points=flags.points) for made in sets]
    nna, cov, mmd = (np.array([run[f"{score}_{kind}"] for run in runs]) for score in ("1nna", "cov", "mmd"))
    looks = (np.mean([run.appearance["generated"][score] for run in runs]) for score in ("whole", "flat", "uneven"))
    each = ", ".join(f"{value:.1f}" for value in 100 * nna)
    cells = f"{100 * nna.mean():.1f} ({each})", f"{100 * cov.mean():.1f}", f"{1000 * mmd.mean():.2f}"
    return " | ".join([name, *cells, *(f"{value:.2f}" for value in looks)])


def sampled(flags: argparse.Namespace, name: str, model: mj.Model, sampler: Any, steps: int) -> str:
    count = len(read_set(flags.data, "validation"))
    return scored(flags, name, [model.sample(count, seed, steps, sampler) for seed in flags.seeds])


def training_subsets(flags: argparse.Namespace, label: str = "") -> list[list[np.ndarray]]:
    """For each seed, as many training shapes as there are validation shapes."""
    real, count = read_set(flags.data, "train", label), len(read_set(flags.data, "validation", label))
    return [[real[i] for i in np.random.default_rng(seed).permutation(len(real))[:count]] for seed in flags.seeds]


def scores(flags: argparse.Namespace) -> Iterator[str]:
    """Real training shapes, the teacher and the student; `normal` is one step with Eq. 3's upper prior as printed."""
    model = mj.load(flags.model)
    for row in flags.rows or ["real", *SAMPLERS, "normal"]:
        if row == "real":
            yield scored(flags, row, training_subsets(flags))
        elif row == "normal":  # No other network depends on this prior, so nothing needs training again.
            config = dataclasses.replace(
                model.config, upper_prior=dataclasses.replace(model.config.upper_prior, kind=row)
            )
            yield sampled(flags, row, mj.Model(config, model.normalization, model.weights), *SAMPLERS["1"])
        else:
            yield sampled(flags, row, model, *SAMPLERS[row])


def classes(flags: argparse.Namespace) -> Iterator[str]:
    """Each class in 4 steps, and the share of its shapes whose nearest validation shape is of that class."""
    model = mj.load(flags.model)
    real = [np.stack([downsample(x, 2048) for x in read_set(flags.data, "validation", name)]) for name in model.classes]
    owners = np.repeat(model.classes, list(map(len, real)))
    for name, own in zip(model.classes, real, strict=True):
        if flags.rows == ["real"]:
            sets = [np.stack([downsample(x, 2048) for x in shapes]) for shapes in training_subsets(flags, name)]
        else:
            sets = [model.sample(len(own), seed, label=name) for seed in flags.seeds]
        nearest = mj.metrics.pairwise(np.concatenate(sets), np.concatenate(real)).argmin(1)
        yield f"{scored(flags, f'{name}, {len(own)}', sets, name)} | {100 * np.mean(owners[nearest] == name):.0f}"


def ablations(flags: argparse.Namespace) -> Iterator[str]:
    """The paper's Tables 5 and 6: each variant's VAE and prior are trained, and its teacher scored."""
    for row in flags.rows or ABLATIONS:
        config = presets.load(flags.config)
        config.update_from_flattened_dict({"data.path": flags.data, "report.pictures": 0} | ABLATIONS[row])
        for name in ("vae", "prior"):
            config[name].steps = flags.steps or config[name].steps
            model = mj.train(config, Path(flags.workdir, row), name)
        yield sampled(flags, row, model, "ddim", 20)


def saved(flags: argparse.Namespace, name: str, groups: dict[str, Any]) -> str:
    path = Path(flags.workdir, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pictures.draw(groups))
    return str(path)


def gallery(flags: argparse.Namespace) -> Iterator[str]:
    """The first shape of seeds 0 to 15, or of seeds 0 to 7 in each class, as meshes."""
    model = mj.load(flags.model)
    seeds, labels = (range(8), model.classes) if model.classes else (range(16), [None])
    groups = {x or "": [mj.mesh(model.sample(1, seed, label=x)[0]).corners() for seed in seeds] for x in labels}
    yield saved(flags, "gallery.png", groups)


def picture(flags: argparse.Namespace) -> Iterator[str]:
    """The first shape of seeds 0 to 7 at 4 steps and at 1, over the training shape nearest to the first."""
    model, real = mj.load(flags.model), np.stack([downsample(x, 2048) for x in read_set(flags.data, "train")])
    four, one = (np.concatenate([model.sample(1, seed, steps) for seed in range(8)]) for steps in (4, 1))
    nearest = real[mj.metrics.pairwise(four, real).argmin(1)]
    yield saved(flags, "nearest.png", {"4 steps": four, "1 step": one, "nearest in training": nearest})


def main() -> None:
    jobs = {function.__name__: function for function in (scores, classes, ablations, picture, gallery)}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("job", choices=jobs, help=" ".join(f"{name}: {function.__doc__}" for name, function in jobs.items()))
    add("data", nargs="?", help="a folder of shapes with train and val folders; gallery needs none")
    add("--model", default="chair", help="for all but the ablations (default: %(default)s)")
    add("--rows", nargs="+", choices=["real", *SAMPLERS, "normal", *ABLATIONS], help="only these (default: all)")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2], help="of sampling (default: 0 1 2)")
    add("--distance", choices=("cd", "emd"), default="cd", help="to score under (default: %(default)s)")
    add("--points", type=int, default=2048, help="scored of each shape (default: %(default)s)")
    add("--config", default="compact", help="the preset that ablations start from (default: %(default)s)")
    add("--steps", type=int, help="of each stage of an ablation (default: the preset's)")
    add("--workdir", default="runs/quality", help="for the ablations and the pictures (default: %(default)s)")
    flags = parser.parse_args()
    if flags.data is None and flags.job != "gallery":
        parser.error(f"{flags.job} needs a folder of shapes")
    if flags.job not in ("picture", "gallery"):
        own_class = " Own class % |" if flags.job == "classes" else ""
        print(f"| | 1-NNA % (each seed) | COV % | MMD × 1000 | Whole | Flat | Uneven |{own_class}")
    for line in jobs[flags.job](flags):
        print(f"| {line} |", flush=True)


if __name__ == "__main__":
    main()
