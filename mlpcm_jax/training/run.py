"""Takes a config through its stages, in a workdir."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mlpcm_jax import model_file, ops
from mlpcm_jax.data import sources
from mlpcm_jax.data.batches import Batches
from mlpcm_jax.data.normalization import Normalization
from mlpcm_jax.generation import Weights
from mlpcm_jax.io.atomic import write_bytes
from mlpcm_jax.model import Model, weights_path
from mlpcm_jax.schema import require
from mlpcm_jax.training.config import Config, check
from mlpcm_jax.training.loop import Preview, run_stage
from mlpcm_jax.training.reporting import console
from mlpcm_jax.training.stages import Stage, stages
from mlpcm_jax.training.workdir import StageFolder, differences, model_settings, weights_digest

_SHAPES_SHOWN = 8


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
    require(kind == config.data.normalization, f"{path} was trained with config.data.normalization={kind}")
    return stored.normalization, {name: stored.weights[name] for name in sorted(names)}


def _preview(stage: Stage, normalization: Normalization, frozen: Weights, shown: np.ndarray) -> Preview:
    def preview(trained: Weights) -> tuple[dict[str, float], dict[str, np.ndarray]]:
        model = Model(stage.config.model, normalization, frozen | trained)
        groups = stage.show(model, shown)
        # Groups that start from the validation shapes are scored against them.
        compared = [name for name in ("reconstruction", "sketch") if name in groups]
        distances = {name: ops.chamfer(groups[name], groups["data"], implementation="xla") for name in compared}
        return {f"validation_{name}_chamfer": float(np.mean(value)) for name, value in distances.items()}, groups

    return preview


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

    dataset = sources.load(config.data, config.model.points)
    if earlier:
        source = Path(weights).expanduser() if weights else weights_path(workdir, earlier[-1].name)
        normalization, frozen = _earlier_weights(source, earlier, config)
    else:
        normalization, frozen = Normalization.fit(config.data.normalization, dataset.train), {}
    batches = Batches(dataset.train, normalization, config.data, config.seed)
    unseen = dataset.validation or dataset.train
    unseen = unseen[:: max(1, len(unseen) // _SHAPES_SHOWN)][:_SHAPES_SHOWN]
    random, points = np.random.default_rng(0), config.model.sampling.points
    shown = np.stack([np.resize(random.permutation(cloud), (points, 3)) for cloud in unseen])

    digest = batches.digest()
    folders = [StageFolder(workdir, each, digest) for each in chosen]
    for i, folder in enumerate(folders):  # All are checked now, and not after hours of an earlier stage.
        folder.check(earlier_will_train=not all(before.is_finished() for before in folders[:i]))
    console.print(
        f"{len(dataset.train)} training and {len(dataset.validation)} validation shapes, "
        f"on {jax.device_count()} × {jax.devices()[0].device_kind}"
    )
    if short := sum(len(cloud) < config.model.points for cloud in dataset.train):
        console.print(f"{short} shapes have fewer than {config.model.points} points, so theirs are repeated")
    del dataset
    write_bytes(workdir / "config.json", json.dumps(dataclasses.asdict(config), indent=1).encode())

    for folder in folders:
        current, earlier_digest = folder.stage, weights_digest(frozen)
        folder.check(earlier_digest=earlier_digest)
        if folder.is_finished():
            console.print(f"{current.name}: already trained")
            frozen = model_file.read(folder.weights).weights
        else:
            folder.record(earlier_digest, folder.finished_steps())
            preview = _preview(current, normalization, frozen, shown)
            frozen = frozen | run_stage(current, frozen, batches, folder.path, preview)
        # Written again even if trained, so that the file follows any change to `config.model.sampling`.
        model_file.write(folder.weights, model_file.Contents(config.model, normalization, frozen))
        folder.record(earlier_digest, current.settings.steps)
        console.print(f"{current.name}: wrote {folder.weights}")
    return Model(config.model, normalization, frozen)
