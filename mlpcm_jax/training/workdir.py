"""What a workdir records about its run, so that nothing is resumed or reused under different conditions."""

import hashlib
import json
from typing import Any

import numpy as np
from etils import epath
from flax.traverse_util import flatten_dict

from mlpcm_jax.io import migration
from mlpcm_jax.io.model_file import Weights
from mlpcm_jax.runtime import devices, settings
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.storage import write_bytes
from mlpcm_jax.training.config import RunConfig
from mlpcm_jax.training.stage import Stage

INIT_FILE = "init.safetensors"
"""A copy of the model that a fine-tuning run starts from."""

# These may change between runs: the data's digest knows the shapes wherever they lie, and no loss reads their axes.
_WHERE_DATA_LIES = ("path", "conditions", "prepared_path", "memory_gb", "skip_damaged", "up", "front")
# A stage that diverged or ran out of memory can go on with these changed.
_ADJUSTABLE = ("learning_rate", "clip", "accumulate")


def weights_path(workdir: epath.Path, stage: str) -> epath.Path:
    return workdir / f"{stage}.safetensors"


def differences(before: dict[str, Any], now: dict[str, Any]) -> str:
    before, now = json.loads(json.dumps([before, now]))
    changed = [name for name in before if name in now and before[name] != now[name]]
    return "; ".join(f"config.{name} was {before[name]} and is now {now[name]}" for name in changed)


def weights_digest(weights: Weights) -> str:
    digest = hashlib.sha256()
    for _, array in sorted(flatten_dict(weights).items()):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def read_config(path: epath.Path) -> dict[str, Any]:
    """The settings in a run's config.json."""
    try:
        stored = json.loads(path.read_bytes())
        require(isinstance(stored, dict) and {"seed", "data", "model"} <= stored.keys(), "it lacks a run's settings")
        return migration.run_config(stored)
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a run's config: {error}") from None


def stored_config[Config: RunConfig](workdir: epath.Path, kind: type[Config]) -> Config | None:
    """That of the run in `workdir`, or None if it has none yet."""
    if not (path := workdir / "config.json").exists():
        return None
    try:
        return settings.parse(kind, read_config(path), "config")
    except ValueError as error:
        raise FileExistsError(f"{path} is not from a run of this kind ({error}); use another workdir") from None


def describe_run(workdir: epath.Path, config: RunConfig, validation: dict[str, Any]) -> None:
    """Writes the resolved config, and which shapes validate it."""
    if (path := workdir / "validation.json").exists() and not (workdir / "config.json").exists():
        raise FileExistsError(f"{path} was not written by a training run; use another workdir")
    stored = {"format": migration.WORKDIR_FORMAT, **settings.to_dict(config)}
    write_bytes(workdir / "config.json", json.dumps(stored, indent=1).encode())
    write_bytes(path, json.dumps(validation, indent=1).encode())


class StageFolder:
    """`<workdir>/<stage>/` and the stage's weights file beside it."""

    def __init__(self, workdir: epath.Path, stage: Stage, data_digest: str) -> None:
        self.stage, self.path, self.weights = stage, workdir / stage.name, weights_path(workdir, stage.name)
        self._record_path, self._data_digest, config = self.path / "run.json", data_digest, stage.config
        data = {f"data.{name}": x for name, x in settings.flatten(config.data).items() if name not in _WHERE_DATA_LIES}
        self._settings = {"seed": config.seed, **data, **stage.model_settings(config.model), **stage.loss_settings()}
        del self._settings[f"{stage.settings_name}.steps"]  # They may grow.

    def _refuse(self, reason: str) -> None:
        raise ValueError(
            f"{self.path} belongs to another run: {reason}. Use a new workdir, or delete that folder and "
            f"{self.weights.name} to train the {self.stage.name} stage again"
        )

    def _record(self) -> dict[str, Any]:
        try:
            return migration.stage_record(json.loads(self._record_path.read_bytes()))
        except ValueError as error:
            raise ValueError(f"cannot read {self._record_path}: {error}") from None

    def check(self, *, earlier_digest: str | None = None, earlier_will_train: bool = False) -> None:
        """Raises if the folder was trained with other settings or data, or on other weights than `earlier_digest`."""
        if not self._record_path.exists():
            if self.weights.exists():
                self._refuse(f"{self.weights.name} exists, but there is no record of how it was trained")
            return
        record, name, steps = self._record(), self.stage.settings_name, self.stage.settings.steps
        adjustable = () if self.is_finished() else [f"{name}.{setting}" for setting in _ADJUSTABLE]
        if changes := differences(record["settings"], {k: v for k, v in self._settings.items() if k not in adjustable}):
            self._refuse(changes)
        if record["data"] != self._data_digest:
            self._refuse("the training shapes have changed")
        if earlier_will_train or earlier_digest not in (None, record["earlier_stages"]):
            self._refuse("it was trained on other weights of an earlier stage")
        if steps < self.finished_steps():
            self._refuse(f"config.{name}.steps is {steps}, but it has had {self.finished_steps()}")

    def is_finished(self) -> bool:
        return self.finished_steps() == self.stage.settings.steps

    def finished_steps(self) -> int:
        """How many steps the weights file has had, or 0 without one."""
        return self._record()["finished_steps"] if self.weights.exists() and self._record_path.exists() else 0

    def record(self, earlier_digest: str, finished_steps: int) -> None:
        record = {
            "format": migration.WORKDIR_FORMAT,
            "settings": self._settings,
            "data": self._data_digest,
            "earlier_stages": earlier_digest,
            "finished_steps": finished_steps,
        }
        devices.on_main(lambda: write_bytes(self._record_path, json.dumps(record, indent=1).encode()))
