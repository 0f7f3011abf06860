"""What a stage's folder records about its run, so that nothing is resumed or reused under different conditions."""

import dataclasses
import hashlib
import json
from typing import Any

import numpy as np
from etils import epath
from flax.traverse_util import flatten_dict

from mlpcm_jax import devices, schema
from mlpcm_jax.inference.loading import weights_path
from mlpcm_jax.inference.model_file import Weights
from mlpcm_jax.io.storage import write_bytes
from mlpcm_jax.training.config import AnyConfig
from mlpcm_jax.training.stage import Stage

FORMAT_VERSION = 1
# These may change between runs, as may the number of steps: the digest knows the shapes wherever they lie.
_WHERE_DATA_LIES = ("data.path", "data.prepared_path", "data.memory_gb", "data.skip_damaged")


def model_settings(stage: Stage, model: Any) -> dict[str, Any]:
    """The settings of `model` that define the networks of `stage`."""
    flat = schema.flatten(model)
    return {f"model.{name}": value for name, value in flat.items() if name.split(".")[0] in stage.model_settings}


def differences(before: dict[str, Any], now: dict[str, Any]) -> str:
    before, now = json.loads(json.dumps([before, now]))
    changed = [name for name in before if name in now and before[name] != now[name]]
    return "; ".join(f"config.{name} was {before[name]} and is now {now[name]}" for name in changed)


def weights_digest(weights: Weights) -> str:
    digest = hashlib.sha256()
    for _, array in sorted(flatten_dict(weights).items()):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def describe_run(workdir: epath.Path, config: AnyConfig, validation: dict[str, Any]) -> None:
    """Writes the resolved config and which shapes validate it, unless files of those names are someone else's."""
    files = {workdir / "config.json": dataclasses.asdict(config), workdir / "validation.json": validation}
    for path, content in files.items():
        # The first few keys have been there in every release, and tell the two kinds of model apart.
        if path.exists() and not all(f'"{key}"'.encode() in path.read_bytes() for key in list(content)[:4]):
            raise FileExistsError(f"{path} was not written by a training run of this kind; use another workdir")
    for path, content in files.items():
        write_bytes(path, json.dumps(content, indent=1).encode())


class StageFolder:
    """`<workdir>/<stage>/` and the stage's weights file beside it."""

    def __init__(self, workdir: epath.Path, stage: Stage, data_digest: str) -> None:
        self.stage, self.path, self.weights = stage, workdir / stage.name, weights_path(workdir, stage.name)
        self._record_path, self._data_digest = self.path / "run.json", data_digest
        self._settings = model_settings(stage, stage.config.model) | {
            name: value
            for name, value in schema.flatten(stage.config).items()
            if name.split(".")[0] in ("seed", "data", stage.name)
            and name not in (*_WHERE_DATA_LIES, f"{stage.name}.steps")
        }

    def _refuse(self, reason: str) -> None:
        raise ValueError(
            f"{self.path} belongs to another run: {reason}. Use a new workdir, or delete that folder and "
            f"{self.weights.name} to train the {self.stage.name} stage again"
        )

    def check(self, *, earlier_digest: str | None = None, earlier_will_train: bool = False) -> None:
        """Raises if the folder was trained with other settings or data, or on other weights than `earlier_digest`."""
        if not self._record_path.exists():
            if self.weights.exists():
                self._refuse(f"{self.weights.name} exists, but there is no record of how it was trained")
            return
        record = json.loads(self._record_path.read_bytes())
        if record["format"] > FORMAT_VERSION:
            self._refuse("a later release wrote it")
        # A stage that diverged or ran out of memory can go on with these changed.
        adjustable = (
            ()
            if self.is_finished()
            else [f"{self.stage.name}.{name}" for name in ("learning_rate", "clip", "accumulate")]
        )
        if changes := differences(record["settings"], {k: v for k, v in self._settings.items() if k not in adjustable}):
            self._refuse(changes)
        if record["data"] != self._data_digest:
            self._refuse("the training shapes have changed")
        if earlier_will_train or earlier_digest not in (None, record["earlier_stages"]):
            self._refuse("it was trained on other weights of an earlier stage")
        name, steps = self.stage.name, self.stage.settings.steps
        if steps < self.finished_steps():
            self._refuse(f"config.{name}.steps is {steps}, but it has had {self.finished_steps()}")

    def is_finished(self) -> bool:
        return self.finished_steps() == self.stage.settings.steps

    def finished_steps(self) -> int:
        """How many steps the weights file has had, or 0 without one."""
        if not (self.weights.exists() and self._record_path.exists()):
            return 0
        return json.loads(self._record_path.read_bytes())["finished_steps"]

    def record(self, earlier_digest: str, finished_steps: int) -> None:
        record = {
            "format": FORMAT_VERSION,
            "settings": self._settings,
            "data": self._data_digest,
            "earlier_stages": earlier_digest,
            "finished_steps": finished_steps,
        }
        devices.on_main(lambda: write_bytes(self._record_path, json.dumps(record, indent=1).encode()))
