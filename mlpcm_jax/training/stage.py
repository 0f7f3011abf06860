"""What a stage of training supplies: what to train, and on what loss. `loop` does the rest."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jax import Array

from mlpcm_jax.io.model_file import Weights
from mlpcm_jax.runtime import settings
from mlpcm_jax.training.config import RunConfig, StageConfig
from mlpcm_jax.training.validation import Report

Metrics = dict[str, Array]


class Inputs(NamedTuple):
    """What a loss is given beside the weights."""

    points: Array
    """(B, N, 3)."""
    condition: Any
    """(B, `Stage.condition_size`), or None if that is 0."""
    key: Array
    step: Array
    target: Weights
    """The target network, in a stage with a `target_ema`."""


@dataclass(frozen=True)
class Stage[Config: RunConfig](ABC):
    config: Config

    name: ClassVar[str]
    channels: ClassVar[int] = 3
    """Of each point of a batch."""
    part_of: ClassVar[str] = ""
    """A later stage that does not read this one's networks, and with which `--stage` runs it."""

    @property
    def settings(self) -> StageConfig:
        return getattr(self.config, self.name)

    @property
    def settings_name(self) -> str:
        return self.part_of or self.name

    @property
    @abstractmethod
    def model_groups(self) -> tuple[str, ...]:
        """The names under `config.model` that define the networks that this stage adds."""

    def model_settings(self, model: Any) -> dict[str, Any]:
        """Their values in `model`, by dotted name."""
        flat = settings.flatten(model)
        return {f"model.{name}": value for name, value in flat.items() if name.split(".")[0] in self.model_groups}

    def loss_settings(self) -> dict[str, Any]:
        """The settings that decide what this stage learns, by dotted name."""
        return {f"{self.settings_name}.{name}": value for name, value in settings.flatten(self.settings).items()}

    @property
    def target_ema(self) -> float | None:
        """The decay of a target network, a slow copy of the parameters that the loss reads, if it has one."""
        return None

    @property
    def condition_size(self) -> int:
        """Of each shape's condition, or 0 if the loss reads none."""
        return 0

    @property
    def rate_factors(self) -> dict[str, float]:
        """Of the learning rate, for networks that have their own."""
        return {}

    @property
    @abstractmethod
    def networks(self) -> set[str]:
        """The names of the weights that this stage adds to the model."""

    @abstractmethod
    def init(self, frozen: Weights, points: Array, key: Array) -> Weights:
        """The networks to train, given the earlier stages' and a batch (B, N, 3)."""

    @abstractmethod
    def loss(self, weights: Weights, inputs: Inputs) -> tuple[Array, Metrics]:
        """A mean over the batch. `weights` holds the frozen and the trained networks."""

    def finish(self, averaged: Weights, batch: Callable[[int], Array]) -> Weights:
        """The `networks`, from the averaged parameters. `batch(step)` gives that step's points."""
        return {name: averaged[name] for name in sorted(self.networks)}

    @abstractmethod
    def validate(self, model: Any, unseen: np.ndarray) -> Report:
        """How well the model does, given validation shapes (B, N, 3)."""
