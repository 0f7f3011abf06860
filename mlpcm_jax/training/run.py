"""Takes a config through its stages, in a workdir."""

import functools
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mlpcm_jax import model_file
from mlpcm_jax.data import sources
from mlpcm_jax.data.batches import Batches
from mlpcm_jax.data.normalization import Normalization
from mlpcm_jax.data.summary import Summary
from mlpcm_jax.generation import Weights
from mlpcm_jax.model import Model, weights_path
from mlpcm_jax.schema import require
from mlpcm_jax.terminal import console
from mlpcm_jax.training.config import Config, check
from mlpcm_jax.training.loop import run_stage
from mlpcm_jax.training.stages import Stage, stages
from mlpcm_jax.training.validation import Report, choose
from mlpcm_jax.training.workdir import StageFolder, describe_run, differences, model_settings, weights_digest


def _earlier_weights(path: Path, earlier: list[Stage], config: Config) -> tuple[Normalization, Weights]:
    """The networks of the `earlier` stages from a model file, which must have been built as `config` says."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist: train the {earlier[-1].name} stage first, or name its weights")
    stored = model_file.read(path)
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
    return stage.validate(Model(stage.config.model, normalization, frozen | trained), unseen)


def _describe(config: Config, dataset: sources.Dataset, summary: Summary, normalization: Normalization) -> None:
    console.print(
        f"{len(dataset.train):,} training shapes ({'in memory' if isinstance(dataset.train, list) else 'streamed'}, "
        f"{normalization.kind} normalization) and {len(dataset.validation):,} for validation "
        f"({dataset.validation_source}), on {jax.device_count()} × {jax.devices()[0].device_kind}"
    )
    if short := np.sum(summary.sizes < config.model.points):
        console.print(f"{short} shapes have fewer than {config.model.points} points, so theirs are repeated")


def train(
    config: Any,
    workdir: str | os.PathLike[str],
    stage: str | None = None,
    weights: str | os.PathLike[str] | None = None,
) -> Model:
    """Runs every stage of `config`, or the one named, resuming whatever `workdir` holds.

    A lone stage reads the earlier stages from the model file `weights`, by default the one in `workdir`.
    """
    config, workdir = check(config), Path(workdir).expanduser()
    every = stages(config)
    names = [each.name for each in every]
    require(stage in (None, *names), f"the stages of this config are {', '.join(names)}, not {stage!r}")
    earlier = every[: names.index(stage)] if stage else []
    chosen = [every[len(earlier)]] if stage else every
    require(weights is None or bool(earlier), "weights are read by a lone later stage: name it, as in --stage=prior")
    for each in chosen:
        require(
            each.settings.batch % jax.device_count() == 0,
            f"config.{each.name}.batch is {each.settings.batch}, which {jax.device_count()} devices cannot share",
        )

    dataset = sources.load(config.data, config.model.points, config.seed)
    summary = Summary.of(dataset.train)
    if earlier:
        source = Path(weights).expanduser() if weights else weights_path(workdir, earlier[-1].name)
        normalization, frozen = _earlier_weights(source, earlier, config)
    else:
        normalization, frozen = summary.normalization(config.data.normalization), {}
    folders = [StageFolder(workdir, each, summary.digest) for each in chosen]
    for i, folder in enumerate(folders):  # All are checked now, and not after hours of an earlier stage.
        folder.check(earlier_will_train=not all(before.is_finished() for before in folders[:i]))
    _describe(config, dataset, summary, normalization)
    describe_run(workdir, config, {"source": dataset.validation_source, "shapes": [s.name for s in dataset.validation]})
    batches = Batches(dataset.train, normalization, config.data, config.seed)
    unseen = choose(dataset.validation or dataset.train, config.report.validation_shapes, config.model.sampling.points)
    del dataset

    for folder in folders:
        current, earlier_digest = folder.stage, weights_digest(frozen)
        folder.check(earlier_digest=earlier_digest)
        if folder.is_finished():
            console.print(f"{current.name}: already trained")
            frozen = model_file.read(folder.weights).weights
        else:
            folder.record(earlier_digest, folder.finished_steps())
            validate = functools.partial(_validate, current, normalization, frozen, unseen)
            frozen = frozen | run_stage(current, frozen, batches, folder.path, validate)
        # Written again even if trained, so that the file follows any change to `config.model.sampling`.
        model_file.write(folder.weights, model_file.Contents(config.model, normalization, frozen))
        folder.record(earlier_digest, current.settings.steps)
        console.print(f"{current.name}: wrote {folder.weights}")
    return Model(config.model, normalization, frozen)
