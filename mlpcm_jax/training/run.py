"""Takes a recipe through its stages, in a workdir."""

import contextlib
import dataclasses
import functools
import hashlib
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from mlpcm_jax.data import sources
from mlpcm_jax.data.normalization import Normalization
from mlpcm_jax.data.summary import Summary
from mlpcm_jax.geometry.orientation import guess_up, turned_apart
from mlpcm_jax.io import model_file
from mlpcm_jax.io.model_file import Weights
from mlpcm_jax.runtime import cards, devices, settings
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.terminal import console
from mlpcm_jax.trained import Trained
from mlpcm_jax.training import estimate, lock, stopping
from mlpcm_jax.training.config import RunConfig
from mlpcm_jax.training.loop import run_stage
from mlpcm_jax.training.recipe import Recipe
from mlpcm_jax.training.stage import Stage
from mlpcm_jax.training.validation import Metric, Report, choose
from mlpcm_jax.training.workdir import INIT_FILE, StageFolder, describe_run, differences, weights_digest, weights_path

_COMPARED_SHAPES = 32  # With each other for their poses, and with the samples of a model to fine-tune.
_MOST_TURNED = 0.35  # The fraction of their pairs that may seem to face another way, as some do in any aligned set.


class _Data(NamedTuple):
    dataset: sources.Dataset
    summary: Summary
    conditions: np.ndarray
    """(S, size), a row for each training shape."""
    some: np.ndarray
    """(a few, N, 3) of them."""

    def digest(self, stage: Stage) -> str:
        """Of all that `stage` reads. Classes are named in its settings."""
        if not stage.condition_size or (self.conditions.max(1) == 1).all():
            return self.summary.digest
        return hashlib.sha256(self.summary.digest.encode() + self.conditions.tobytes()).hexdigest()

    def describe(self, config: RunConfig, normalization: Normalization) -> str:
        (train, validation, source), points = self.dataset, config.model.points
        lines = [
            f"{len(train):,} training shapes ({'in memory' if isinstance(train, list) else 'streamed'}, "
            f"{normalization.kind} normalization, {normalization.up} up) and {len(validation):,} for validation "
            f"({source}), on {jax.device_count()} × {jax.devices()[0].device_kind}"
        ]
        if short := np.sum(self.summary.sizes < points):
            lines.append(f"{short} shapes have fewer than {points} points, so theirs are repeated")
        if config.data.rotate == "none" and (turned := turned_apart(self.some)) > _MOST_TURNED:
            lines.append(
                f"The shapes face different ways: {turned:.0%} of the similar pairs match better when turned. The "
                "model would have to learn every pose, and its samples would face anywhere. Align the files if you can."
            )
        return "\n".join(lines)


def _with_data(recipe: Recipe, init: Trained | None) -> tuple[Recipe, _Data]:
    dataset = recipe.dataset()
    summary = Summary.of(dataset.train)
    some = choose(dataset.train, _COMPARED_SHAPES, recipe.validation_points)
    if init:
        normalization = _frame(recipe, summary, init.normalization)
        recipe = recipe.with_start(init, normalization.frame(some).apply(some), len(dataset.train))
    recipe, conditions = recipe.with_data(summary)
    return recipe, _Data(dataset, summary, conditions, some)


def _plan(recipe: Recipe, name: str | None) -> tuple[list[Stage], list[Stage]]:
    """The stages to read from a weights file, and those to train."""
    every = recipe.stages()
    names = [stage.name for stage in every]
    require(name in (None, *names), f"the stages of this config are {', '.join(names)}, not {name!r}")
    chosen = [stage for stage in every if name in (None, stage.name, stage.part_of)]
    for stage in chosen:
        batch, parts = stage.settings.batch, stage.settings.accumulate
        require(
            batch // parts % jax.device_count() == 0,
            f"config.{stage.settings_name}.batch is {batch}, which {jax.device_count()} devices cannot share evenly"
            + (f" in each of {parts} parts" if parts > 1 else ""),
        )
    return every[: every.index(chosen[0])], chosen


def _earlier_weights(path: epath.Path, earlier: list[Stage], recipe: Recipe) -> tuple[Normalization, Weights]:
    """The networks of the `earlier` stages from a model file, which must have been built as `recipe` says."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist: train the {earlier[-1].name} stage first, or name its weights")
    stored, names = model_file.read(path), set()
    require(stored.kind == recipe.model_type.kind, f"{path} holds another kind of model")
    for stage in earlier:
        require(stage.networks <= stored.weights.keys(), f"{path} does not hold a trained {stage.settings_name} stage")
        changes = differences(stage.model_settings(stored.config), stage.model_settings(recipe.config.model))
        require(not changes, f"{path} holds another model: {changes}")
        names |= stage.networks
    normalization = settings.parse(Normalization, stored.normalization, "normalization")
    return normalization, {name: stored.weights[name] for name in sorted(names)}


def _frame(recipe: Recipe, summary: Summary, trained: Normalization | None) -> Normalization:
    """The data's own, or for networks that have been `trained` one that brings it to their frame."""
    wanted = recipe.config.data.normalization
    if trained is None:
        return summary.normalization(wanted)
    if {wanted, trained.kind} == {"global", "moments"}:
        return summary.normalization(wanted)
    require(wanted in (trained.kind, "auto"), f"the weights were trained with config.data.normalization={trained.kind}")
    return summary.normalization_like(trained)


def _normalization(recipe: Recipe, data: _Data, trained: Normalization | None) -> Normalization:
    config = recipe.config.data
    up = (
        config.up if config.up != "auto" else config.rotate if config.rotate in ("x", "y", "z") else guess_up(data.some)
    )
    front: Any = "+y" if config.front[1] == up == "x" else config.front
    require(front[1] != up, f"config.data.front is {front}, but {up} is up")
    return dataclasses.replace(_frame(recipe, data.summary, trained), up=up, front=front)


def _needed_by(stage: Stage, recipe: Recipe, weights: Weights) -> Weights:
    """The earlier networks whose change would undo `stage`."""
    apart = {name for each in recipe.stages() if each.part_of and each != stage for name in each.networks}
    return {name: network for name, network in weights.items() if name not in apart}


def run(
    recipe: Recipe,
    workdir: epath.Path,
    stage: str | None,
    weights: epath.Path | None,
    init: Trained | None,
    metrics: Mapping[str, Metric],
    time_limit: float | None,
    profile: bool,
) -> Any:
    """`mlpcm_jax.train`, for a checked config. It returns the trained model."""
    require(time_limit is None or time_limit > 0, f"the time limit must be above 0 minutes, not {time_limit}")
    deadline = None if time_limit is None else time.monotonic() + 60 * time_limit
    recipe, data = _with_data(recipe, init)
    config, (earlier, chosen) = recipe.config, _plan(recipe, stage)
    require(weights is None or earlier, "weights are read by a lone later stage: name it, as in --stage=prior")
    frozen: Weights = {}
    trained, start = (init.normalization, recipe.initial_weights(init)) if init else (None, {})
    if earlier:
        trained, frozen = _earlier_weights(weights or weights_path(workdir, earlier[-1].name), earlier, recipe)
    normalization = _normalization(recipe, data, trained)
    train, validation, source = data.dataset
    held_out = {"source": source, "shapes": [shape.name for shape in validation]}
    unseen = choose(validation or train, config.report.validation_shapes, recipe.validation_points)
    batches, conditions = recipe.batches(train, normalization), data.conditions
    folders = [StageFolder(workdir, each, data.digest(each)) for each in chosen]
    console.print(data.describe(config, normalization))
    del data, train, validation
    build = functools.partial(recipe.model_type, config.model, normalization)

    def validate(stage: Stage, weights: Weights) -> Report:
        report = stage.validate(build(frozen | weights), unseen).with_metrics(metrics, unseen)
        split = "validation" if held_out["shapes"] else "training"
        scores = {f"{split}_{name}": value for name, value in report.scores.items()}
        return Report(
            scores,
            {name: [x @ normalization.upright for x in shapes] for name, shapes in report.pictures.items()},
            report.made,
        )

    with lock.holding(workdir), stopping.watching(deadline) as stop_reason:
        for i, folder in enumerate(folders):  # All are checked now, and not after hours of an earlier stage.
            unfinished = [before for before in folders[:i] if not (before.is_finished() or before.stage.part_of)]
            folder.check(earlier_will_train=bool(unfinished))
        if init and not (workdir / INIT_FILE).exists():
            devices.on_main(functools.partial(init.save, workdir / INIT_FILE))
        devices.on_main(lambda: describe_run(workdir, config, held_out))

        for folder in folders:
            current, earlier_digest = folder.stage, weights_digest(_needed_by(folder.stage, recipe, frozen))
            folder.check(earlier_digest=earlier_digest)
            if folder.is_finished():
                console.print(f"{current.name}: already trained")
                stored = model_file.read(folder.weights).weights
                frozen = frozen | {name: stored[name] for name in sorted(current.networks)}
            else:
                folder.record(earlier_digest, folder.finished_steps())
                frozen = frozen | run_stage(
                    current, frozen, start, batches, conditions, folder.path, validate, stop_reason, profile
                )
            # Written again even if trained, so that the file follows any change to `config.model.sampling`.
            devices.on_main(functools.partial(build(frozen).save, folder.weights))
            folder.record(earlier_digest, current.settings.steps)
            console.print(f"{current.name}: wrote {folder.weights}")
    return build(frozen)


def dry_run(recipe: Recipe, stage: str | None, init: Trained | None, card: str | None) -> Iterator[str]:
    """Lines on the data that `run` would find, and on each stage's size and cost. Nothing is trained."""
    recipe, data = _with_data(recipe, init)
    earlier, chosen = _plan(recipe, stage)
    normalization = _normalization(recipe, data, init.normalization if init else None)
    yield data.describe(recipe.config, normalization)
    with cards.rehearsing(card) if card else contextlib.nullcontext(devices.mesh()) as mesh:
        yield from estimate.describe_stages(earlier, chosen, mesh)
