"""`mlpcm evaluate`."""

import argparse
import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlpcm_jax.cli import hosts, model_flags
from mlpcm_jax.data import layouts
from mlpcm_jax.data.config import Reading
from mlpcm_jax.data.reading import Shape, read_files
from mlpcm_jax.data.sources import split_files
from mlpcm_jax.data.synsets import class_name
from mlpcm_jax.loading import is_model
from mlpcm_jax.metrics import Scores, evaluate
from mlpcm_jax.metrics.protocol import normalization_for
from mlpcm_jax.runtime import devices
from mlpcm_jax.runtime.caches import cache_folder
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.storage import local_copy, location
from mlpcm_jax.runtime.terminal import progress_bar

# Name: (label, factor), as the published tables print them.
_ROWS = {
    "1nna_cd": ("1-NNA, CD (%; 50 is ideal)", 100),
    "1nna_emd": ("1-NNA, EMD (%; 50 is ideal)", 100),
    "cov_cd": ("COV, CD (%)", 100),
    "cov_emd": ("COV, EMD (%)", 100),
    "mmd_cd": ("MMD, CD (× 1000)", 1000),
    "mmd_emd": ("MMD, EMD (× 100)", 100),
    "jsd": ("JSD", 1),
    "novelty": ("Novelty (0 is copying)", 1),
}
_APPEARANCE = {"whole": "Shapes in one piece", "flat": "Points on flat faces", "uneven": "Unevenness of spacing"}


def _table(scores: Scores) -> str:
    lines = [f"{'':28}{'score':>10}{'± error':>10}" + ("   training shapes" if scores.baseline else "")]
    for name, (label, factor) in _ROWS.items():
        if name in scores:
            error = f"{factor * scores.uncertainty[name]:.2g}" if scores.uncertainty else "-"
            real = f"{factor * scores.baseline[name]:18.4g}" if name in scores.baseline else ""
            lines.append(f"{label:28}{factor * scores[name]:10.4g}{error:>10}{real}")
    if scores.appearance:
        lines.append(f"\n{'':28}{'generated':>10}{'real':>10}")
        for name, label in _APPEARANCE.items():
            lines.append(f"{label:28}" + "".join(f"{values[name]:10.2f}" for values in scores.appearance.values()))
    template = "\n{shapes_scored} shapes a side, {points} points, {protocol} protocol, {normalization}, seed {seed}"
    lines.append(template.format_map(scores.settings))
    return "\n".join(lines + [f"{name.upper()}: {text}" for name, text in scores.settings["definitions"].items()])


def _held_out(model: str) -> set[str]:
    """The names of the shapes that a workdir's run set aside from a folder without splits."""
    path = location(model.removeprefix("hf://"))
    record = (path if path.is_dir() else path.parent) / "validation.json"
    held = json.loads(record.read_bytes()) if is_model(model) and record.exists() else {}
    return set(held["shapes"]) if "held out" in held.get("source", "") else set()


def _real_shapes(flags: argparse.Namespace) -> tuple[list[Shape], list[np.ndarray] | None]:
    """The reference, and the training shapes if they were named."""

    def read(path: str, split: Any) -> list[Shape]:
        classes = flags.classes
        if flags.label and not classes:
            folders = {file.label for file in layouts.scan(local_copy(path))}
            classes = flags.label if class_name(flags.label) in folders or len(folders) > 1 else ""
        return list(read_files(split_files(path, split, classes), Reading(), []))

    reference, held = read(flags.reference, "validation"), _held_out(flags.generated)
    training = read(flags.training, "train") if flags.training else None
    if held and {name.partition("#")[0] for name in held} <= {
        x.name for x in layouts.scan(local_copy(flags.reference))
    }:
        reference = [shape for shape in reference if shape.name in held]
        training = training and [shape for shape in training if shape.name not in held]
    return reference, None if training is None else [shape.points for shape in training]


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    add = parser.add_argument
    add("generated", help="a folder or file of shapes, or a model: a shipped name, a .safetensors file or a workdir")
    add("reference", help="a folder or file of real shapes; of a dataset with splits, its validation shapes")
    add("--training", help="the shapes that the model learned from; adds their own score, and the novelty ratio")
    add("--classes", default="", help="take only these classes of the real shapes, joined by commas")
    add("--distances", nargs="+", choices=("cd", "emd"), default=("cd", "emd"), help="cd alone is far quicker")
    add("--emd", choices=("lion", "pointflow", "exact"), default="lion", help="which EMD (default: %(default)s)")
    add("--protocol", choices=("lion", "pvd"), default="lion", help="whose reference points (default: %(default)s)")
    add(
        "--normalization",
        choices=("auto", "global", "per_shape"),
        default="auto",
        help="score in the data's own units, or box each shape (default: as the model was trained, or would be)",
    )
    add("--points", type=int, help="points scored a shape (default: 2048)")
    add("--seed", type=int, default=0, help="of a model's samples and of every subset (default: %(default)s)")
    add("--count", type=int, help="shapes to sample, for a model (default: as many as the reference has)")
    model_flags.add_sampler(parser)
    model_flags.add_backbone(parser)
    add("--allow-any-scale", action="store_true", help="score sets whose sizes or positions plainly differ")
    add("--json", action="store_true", help="print JSON in place of the table")
    hosts.add_flags(parser)
    flags = parser.parse_args(arguments)
    hosts.join(flags)

    model = model_flags.generator(flags, flags.generated) if is_model(flags.generated) else None
    asked = flags.count or flags.steps or flags.sampler or flags.label or flags.condition
    require(
        model or not asked, f"--count, --steps, --sampler, --label and --condition need a model, not {flags.generated}"
    )
    require(flags.count is None or flags.count >= 2, f"--count must be at least 2, not {flags.count}")
    reference, training = _real_shapes(flags)
    generated: Any = flags.generated
    if model:
        # More samples than reference shapes would not be scored.
        shapes, options = reference[: flags.count], model_flags.sampler_options(flags)
        if flags.classes and model.classes and not (flags.label or flags.condition):
            options["condition"] = np.stack([model.config.condition.of_label(shape.label) for shape in shapes])
        batches = model.sample_batches(len(shapes), flags.seed, **options)
        with progress_bar() as bar:
            generated = list(bar.track(itertools.chain.from_iterable(batches), len(shapes), description="sampling"))
        if flags.normalization == "auto":
            flags.normalization = normalization_for([], model.normalization)
    clouds = [shape.points for shape in reference]
    names = ("distances", "emd", "protocol", "normalization", "points", "seed", "allow_any_scale")
    options = {name: getattr(flags, name) for name in names}
    scores = evaluate(generated, clouds, training=training, cache=cache_folder("distances"), **options)
    sources = ("generated", "reference", "training", "classes", "steps", "sampler", "label")
    scores.settings["sources"] = {name: getattr(flags, name) for name in sources}
    if devices.is_main():
        print(json.dumps(scores.to_dict(), indent=1) if flags.json else _table(scores))
