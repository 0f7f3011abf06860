"""Scores a generated set against a reference set."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from mlpcm_jax.data import sources
from mlpcm_jax.metrics import appearance, scores
from mlpcm_jax.metrics import protocol as protocols
from mlpcm_jax.metrics.pairwise import Distance, Matrix, compute
from mlpcm_jax.metrics.protocol import Protocol
from mlpcm_jax.ops.transport import EMDKind
from mlpcm_jax.runtime import limits
from mlpcm_jax.runtime.checks import require, whole_number

_DEFINITIONS = {
    "cd": "mean squared distance to the nearest point, each way, added",
    "lion": "approxmatch in 10 rounds, mean squared distance (LION and PVD)",
    "pointflow": "approxmatch in 9 rounds, mean distance (PointFlow)",
    "exact": "optimal assignment, mean distance",
    "jsd": "bits, on a 28³ lattice in the ball of radius 0.5",
}


class Scores(dict[str, float]):
    """{1nna,cov,mmd}_{cd,emd} and jsd, with percentages as fractions; and novelty, if training shapes were given."""

    uncertainty: dict[str, float]
    """The standard error of each score. Sets of fewer than 4 shapes have none."""
    baseline: dict[str, float]
    """What real training shapes score against the same reference, if they were given."""
    sides: dict[str, float]
    """1-NNA of the reference shapes and of the generated shapes alone."""
    appearance: dict[str, dict[str, float]]
    """The mean `whole`, `flat` and `uneven` of the "generated" shapes, and of the "reference" shapes."""
    settings: dict[str, Any]
    """Definitions, protocol, set sizes and seed."""

    def to_dict(self) -> dict[str, Any]:
        return {"scores": dict(self), **vars(self)}


def _subset(count: int, size: int, random: np.random.Generator) -> np.ndarray:
    return np.sort(random.permutation(count)[:size])


def _statistic(
    matrices: dict[str, Sequence[np.ndarray]], clouds: np.ndarray, reference: np.ndarray, units: dict[str, float]
) -> scores.Statistic:
    """All scores of `clouds`, as a function of which shapes take part."""
    own_counts, reference_counts = scores.occupancy(clouds), scores.occupancy(reference)

    def statistic(r: np.ndarray, g: np.ndarray) -> dict[str, float]:
        found: dict[str, float] = {}
        for label, (within_reference, across, within) in matrices.items():
            values = scores.set_scores(within_reference[np.ix_(r, r)], across[np.ix_(r, g)], within[np.ix_(g, g)])
            values["mmd"] *= units[label]
            found |= {f"{name}_{label}": value for name, value in values.items()}
        return found | {"jsd": scores.jensen_shannon(reference_counts[r].sum(0), own_counts[g].sum(0))}

    return statistic


def _headline(values: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in values.items() if name.count("_") < 2}


def evaluate(
    generated: Any,
    reference: Any,
    *,
    training: Any = None,
    distances: Sequence[Literal["cd", "emd"]] = ("cd", "emd"),
    emd: EMDKind = "lion",
    protocol: Protocol = "lion",
    normalization: Literal["auto", "global", "per_shape"] = "auto",
    points: int | None = None,
    seed: int = 0,
    allow_any_scale: bool = False,
    cache: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Scores:
    """Scores `generated` against `reference`. `docs/metrics.md` defines every score and option.

    A set is a (count, N, 3) array, a sequence of (N, 3) arrays, or the path of a folder or file of shapes.
    `generated` may also be a model. `training`, the shapes that the model learned from, adds the baseline and
    the novelty ratio.
    """
    for name, value, allowed in (
        ("emd", emd, get_args(EMDKind)),
        ("protocol", protocol, get_args(Protocol)),
        ("normalization", normalization, ("auto", "global", "per_shape")),
        *(("each of distances", label, ("cd", "emd")) for label in distances),
    ):
        require(value in allowed, f"{name} must be one of {allowed}, not {value!r}")
    require(seed >= 0, f"seed must be at least 0, not {seed}")
    sets = {"reference": _clouds("reference", reference, "validation")}
    if training is not None:
        sets["training"] = _clouds("training", training, "train")
        sets["reference"] = protocols.unseen(sets["reference"], sets["training"])
    if normalization == "auto":
        normalization = protocols.normalization_for(sets["reference"], getattr(generated, "normalization", None))
    if hasattr(generated, "sample"):
        generated = generated.sample(len(sets["reference"]), seed=seed)
    sets["generated"] = _clouds("generated", generated, "validation")

    # Each set has random numbers of its own, so the reference is the same whatever it is compared with.
    random = {name: np.random.default_rng([seed, i]) for i, name in enumerate(("reference", "generated", "training"))}
    sizes, points = {name: len(clouds) for name, clouds in sets.items()}, protocols.point_count(sets, points)
    count = min(sizes["reference"], sizes["generated"])
    if sizes["reference"] != sizes["generated"]:
        warnings.warn(
            f"there are {sizes['generated']} generated and {sizes['reference']} reference shapes. 1-NNA and COV need "
            f"equal sets, so {count} of each are scored, chosen by the seed",
            stacklevel=2,
        )
    require(sizes.get("training", count) >= count, f"training must hold at least the {count} shapes that are scored")
    whole_number("the number of shapes that are scored", count, 2, limits.SCORED_SHAPES)
    chosen, full = {}, {}
    for name, clouds in sets.items():
        full[name] = clouds if name == "training" else [clouds[i] for i in _subset(len(clouds), count, random[name])]
        chosen[name] = protocols.select(full[name], points, protocol if name == "reference" else None, random[name])
    if normalization == "per_shape":
        chosen = {name: protocols.per_shape(clouds, protocol, chosen["reference"]) for name, clouds in chosen.items()}
    for name in () if allow_any_scale else chosen:
        protocols.require_same_scale(name, chosen[name], chosen["reference"])
    frame = protocols.scoring_frame(chosen["reference"])
    chosen = {name: frame.apply(clouds) for name, clouds in chosen.items()}

    kinds: dict[str, Distance] = {label: "cd" if label == "cd" else emd for label in distances}
    result = _score(chosen, full, kinds, float(frame.scale), random, None if cache is None else Path(cache), progress)
    judged = ("generated", "reference") if points >= appearance.FEWEST_POINTS else ()
    result.appearance = {
        name: {score: float(values.mean()) for score, values in appearance.appearance(chosen[name]).items()}
        for name in judged
    }
    result.settings = {
        "definitions": {label: _DEFINITIONS[kind] for label, kind in (kinds | {"jsd": "jsd"}).items()},
        "emd": emd if "emd" in kinds else None,
        "protocol": protocol,
        "normalization": normalization,
        "points": points,
        "shapes_given": sizes,
        "shapes_scored": count,
        "scoring_frame": {"centre": frame.centre.tolist(), "scale": float(frame.scale)},
        "seed": seed,
    }
    return result


def _clouds(name: str, source: Any, split: Literal["train", "validation"]) -> list[np.ndarray]:
    if isinstance(source, str | os.PathLike):
        source = sources.read_set(source, split)
    return protocols.checked(name, source)


def _score(
    sets: dict[str, np.ndarray],
    full: dict[str, list[np.ndarray]],
    kinds: dict[str, Distance],
    scale: float,
    random: dict[str, np.random.Generator],
    cache: Path | None,
    progress: bool,
) -> Scores:
    reference, count = sets["reference"], len(sets["reference"])
    if "training" in sets:
        sets = sets | {"baseline": sets["training"][_subset(len(sets["training"]), count, random["training"])]}
    scored = [name for name in ("generated", "baseline") if name in sets]

    def needs(name: str, kind: Distance) -> list[tuple[str, str, Distance]]:
        return [("reference", "reference", kind), ("reference", name, kind), (name, name, kind)]

    wanted = [need for kind in kinds.values() for name in scored for need in needs(name, kind)]
    wanted += [(name, "training", "cd") for name in ("generated", "reference") if "training" in sets]
    plan = {
        (a, b, kind): Matrix(sets[a], None if a == b else sets[b], kind, "generated" not in (a, b), cache)
        for a, b, kind in dict.fromkeys(wanted)
    }
    found = dict(zip(plan, compute(list(plan.values()), progress), strict=True))

    units = {label: scale ** (2 if kind in ("cd", "lion") else 1) for label, kind in kinds.items()}
    statistics = {
        name: _statistic(
            {label: [found[need] for need in needs(name, kind)] for label, kind in kinds.items()},
            sets[name],
            reference,
            units,
        )
        for name in scored
    }
    nearest = {a: matrix.min(1) for (a, b, _), matrix in found.items() if b == "training"}
    if nearest:
        closest = found["reference", "training", "cd"].argmin(1)
        resampled = protocols.are_resampled(full["reference"], [full["training"][i] for i in closest])
        require(np.median(nearest["reference"]) > 1e-6 and not resampled, protocols.SEEN)

    def statistic(r: np.ndarray, g: np.ndarray) -> dict[str, float]:
        values = statistics["generated"](r, g)
        if nearest:
            values["novelty"] = float(np.median(nearest["generated"][g]) / np.median(nearest["reference"][r]))
        return values

    everyone = np.arange(count)
    values = statistic(everyone, everyone)
    result = Scores(_headline(values))
    result.uncertainty = _headline(scores.standard_errors(statistic, count, random["generated"]))
    result.baseline = _headline(statistics["baseline"](everyone, everyone)) if nearest else {}
    result.sides = {name: value for name, value in values.items() if name not in result}
    return result
