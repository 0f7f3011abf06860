"""`mlpcm evaluate`."""

import argparse
import json
from collections.abc import Sequence

import mlpcm_jax as mj
from mlpcm_jax.cli import hosts, model_flags
from mlpcm_jax.data.sources import read_set
from mlpcm_jax.loading import is_model
from mlpcm_jax.metrics import Scores
from mlpcm_jax.runtime import devices
from mlpcm_jax.runtime.caches import cache_folder
from mlpcm_jax.runtime.checks import require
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


def _table(scores: Scores) -> str:
    lines = [f"{'':28}{'score':>10}{'± error':>10}" + ("   training shapes" if scores.baseline else "")]
    for name, (label, factor) in _ROWS.items():
        if name in scores:
            error = f"{factor * scores.uncertainty[name]:.2g}" if scores.uncertainty else "-"
            real = f"{factor * scores.baseline[name]:18.4g}" if name in scores.baseline else ""
            lines.append(f"{label:28}{factor * scores[name]:10.4g}{error:>10}{real}")
    template = "\n{shapes_scored} shapes a side, {points} points, {protocol} protocol, {normalization}, seed {seed}"
    lines.append(template.format_map(scores.settings))
    return "\n".join(lines + [f"{name.upper()}: {text}" for name, text in scores.settings["definitions"].items()])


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
        choices=("global", "per_shape"),
        default="global",
        help="score in the data's own units (default), or box each shape",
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

    reference = read_set(flags.reference, "validation", flags.classes)
    training = read_set(flags.training, "train", flags.classes) if flags.training else None
    generated = flags.generated
    if is_model(generated):
        count = flags.count or len(reference)
        batches = model_flags.generator(flags, generated).sample_batches(
            count, flags.seed, **model_flags.sampler_options(flags)
        )
        with progress_bar() as bar:
            generated = list(bar.track((x for batch in batches for x in batch), count, description="sampling"))
    else:
        require(
            not (flags.count or flags.steps or flags.sampler or flags.label or flags.condition),
            f"--count, --steps, --sampler, --label and --condition need a model, not {generated}",
        )
    names = ("distances", "emd", "protocol", "normalization", "points", "seed", "allow_any_scale")
    options = {name: getattr(flags, name) for name in names}
    scores = mj.metrics.evaluate(generated, reference, training=training, cache=cache_folder("distances"), **options)
    sources = ("generated", "reference", "training", "classes", "steps", "sampler", "label")
    scores.settings["sources"] = {name: getattr(flags, name) for name in sources}
    if devices.is_main():
        print(json.dumps(scores.to_dict(), indent=1) if flags.json else _table(scores))
