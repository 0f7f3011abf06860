"""Takes a config through its stages, in a workdir."""

import dataclasses
import functools
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from etils import epath

from mlpcm_jax import devices, lidar
from mlpcm_jax.data import sources
from mlpcm_jax.data.batches import Batches
from mlpcm_jax.data.normalization import Normalization
from mlpcm_jax.data.reading import Shape
from mlpcm_jax.data.summary import Summary
from mlpcm_jax.inference import model_file
from mlpcm_jax.inference.loading import build, weights_path
from mlpcm_jax.inference.model_file import Weights
from mlpcm_jax.io.storage import AnyPath, location
from mlpcm_jax.schema import require
from mlpcm_jax.terminal import console
from mlpcm_jax.training import estimate, lock, stopping
from mlpcm_jax.training.config import AnyConfig, LilaRunConfig, check
from mlpcm_jax.training.loop import run_stage
from mlpcm_jax.training.stage import Stage
from mlpcm_jax.training.stages import stages
from mlpcm_jax.training.validation import Report, choose
from mlpcm_jax.training.workdir import StageFolder, describe_run, differences, model_settings, weights_digest


def _earlier_weights(path: epath.Path, earlier: list[Stage], config: AnyConfig) -> tuple[Normalization, Weights]:
    """The networks of the `earlier` stages from a model file, which must have been built as `config` says."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist: train the {earlier[-1].name} stage first, or name its weights")
    stored = model_file.read(path)
    require(type(stored.config) is type(config.model), f"{path} holds another kind of model")
    names = set()
    for stage in earlier:
        changes = differences(model_settings(stage, stored.config), model_settings(stage, config.model))
        require(not changes, f"{path} holds another model: {changes}")
        require(stage.networks <= stored.weights.keys(), f"{path} does not hold a trained {stage.name} stage")
        names |= stage.networks
    kind = stored.normalization.kind
    require(config.data.normalization in (kind, "auto"), f"{path} was trained with config.data.normalization={kind}")
    return stored.normalization, {name: stored.weights[name] for name in sorted(names)}


def _validate(
    stage: Stage, normalization: Normalization, frozen: Weights, unseen: np.ndarray, trained: Weights
) -> Report:
    return stage.validate(build(model_file.Contents(stage.config.model, normalization, frozen | trained)), unseen)


def _describe(config: AnyConfig, dataset: sources.Dataset, summary: Summary, normalization: Normalization) -> str:
    short = np.sum(summary.sizes < config.model.points)
    return (
        f"{len(dataset.train):,} training shapes ({'in memory' if isinstance(dataset.train, list) else 'streamed'}, "
        f"{normalization.kind} normalization) and {len(dataset.validation):,} for validation "
        f"({dataset.validation_source}), on {jax.device_count()} × {jax.devices()[0].device_kind}"
    ) + (f"\n{short} shapes have fewer than {config.model.points} points, so theirs are repeated" if short else "")


def _with_data(config: AnyConfig) -> tuple[AnyConfig, sources.Dataset, Summary]:
    """Reads the data. LiLa-Net's sweeps are filtered, and MLPCM's config is told the classes found."""
    if isinstance(config, LilaRunConfig):
        filters = config.model.filters

        def filtered(shape: Shape) -> Shape:
            return shape._replace(points=lidar.preprocess(shape.points, None, filters, name=shape.name).points)

        dataset = sources.load(config.data, config.model.points, config.seed, filtered)
        return config, dataset, Summary.of(dataset.train)
    dataset = sources.load(config.data, config.model.points, config.seed)
    summary = Summary.of(dataset.train)
    classes = tuple(np.unique(summary.labels).tolist())
    # A folder for each shape is a layout, and not a set of classes.
    model = dataclasses.replace(config.model, classes=classes if 1 < len(classes) < len(dataset.train) else ())
    return dataclasses.replace(config, model=model), dataset, summary


def _plan(config: AnyConfig, stage: str | None) -> tuple[list[Stage], list[Stage]]:
    """The stages to read from a weights file, and those to train."""
    every = stages(config)
    names = [each.name for each in every]
    require(stage in (None, *names), f"the stages of this config are {', '.join(names)}, not {stage!r}")
    earlier = every[: names.index(stage)] if stage else []
    chosen = [every[len(earlier)]] if stage else every
    for each in chosen:
        batch, parts = each.settings.batch, each.settings.accumulate
        require(
            batch // parts % jax.device_count() == 0,
            f"config.{each.name}.batch is {batch}, which {jax.device_count()} devices cannot share evenly"
            + (f" in each of {parts} parts" if parts > 1 else ""),
        )
    return earlier, chosen


def train(
    config: Any,
    workdir: AnyPath,
    stage: str | None = None,
    weights: AnyPath | None = None,
    *,
    time_limit: float | None = None,
    profile: bool = False,
) -> Any:
    """Runs every stage of `config`, or the one named, resuming whatever `workdir` holds.

    A lone stage reads the earlier stages from the model file `weights`, by default the one in `workdir`. On SIGTERM,
    Ctrl-C or after `time_limit` minutes, it saves and raises `Stopped`. `profile` traces a few steps of each stage.
    """
    started, config, workdir = time.monotonic(), check(config), location(workdir)
    require(time_limit is None or time_limit > 0, f"the time limit must be above 0 minutes, not {time_limit}")
    config, dataset, summary = _with_data(config)
    earlier, chosen = _plan(config, stage)
    require(weights is None or earlier, "weights are read by a lone later stage: name it, as in --stage=prior")
    if earlier:
        source = location(weights) if weights else weights_path(workdir, earlier[-1].name)
        normalization, frozen = _earlier_weights(source, earlier, config)
    else:
        normalization, frozen = summary.normalization(config.data.normalization), {}
    held_out = {"source": dataset.validation_source, "shapes": [shape.name for shape in dataset.validation]}
    points = config.model.input_points if isinstance(config, LilaRunConfig) else config.model.sampling.points
    unseen = choose(dataset.validation or dataset.train, config.report.validation_shapes, points)
    batches = Batches(dataset.train, normalization, config.data, config.seed)
    console.print(_describe(config, dataset, summary, normalization))
    del dataset

    deadline = None if time_limit is None else started + 60 * time_limit
    with lock.holding(workdir), stopping.watching(deadline) as stop_reason:
        folders = [StageFolder(workdir, each, summary.digest) for each in chosen]
        for i, folder in enumerate(folders):  # All are checked now, and not after hours of an earlier stage.
            folder.check(earlier_will_train=not all(before.is_finished() for before in folders[:i]))
        devices.on_main(lambda: describe_run(workdir, config, held_out))

        for folder in folders:
            current, earlier_digest = folder.stage, weights_digest(frozen)
            folder.check(earlier_digest=earlier_digest)
            if folder.is_finished():
                console.print(f"{current.name}: already trained")
                frozen = model_file.read(folder.weights).weights
            else:
                folder.record(earlier_digest, folder.finished_steps())
                validate = functools.partial(_validate, current, normalization, frozen, unseen)
                frozen = frozen | run_stage(
                    current, frozen, batches, summary.labels, folder.path, validate, stop_reason, profile
                )
            # Written again even if trained, so that the file follows any change to `config.model.sampling`.
            contents = model_file.Contents(config.model, normalization, frozen)
            devices.on_main(functools.partial(model_file.write, folder.weights, contents))
            folder.record(earlier_digest, current.settings.steps)
            console.print(f"{current.name}: wrote {folder.weights}")
    return build(model_file.Contents(config.model, normalization, frozen))


def dry_run(config: Any, stage: str | None = None) -> Iterator[str]:
    """Lines on the data that `train` would find, and on each stage's size and cost. Nothing is trained."""
    config, dataset, summary = _with_data(check(config))
    earlier, chosen = _plan(config, stage)
    yield _describe(config, dataset, summary, summary.normalization(config.data.normalization))
    frozen: Weights = {}
    for each in earlier + chosen:
        arguments = estimate.step_arguments(each, frozen, devices.everywhere().mesh)
        if each in chosen:
            yield estimate.describe(each, *arguments)
        frozen = frozen | arguments[0].params
