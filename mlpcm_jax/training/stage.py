"""What a stage of training supplies: what to train, and on what loss. `loop` does the rest."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jax import Array

from mlpcm_jax.inference.model_file import Weights
from mlpcm_jax.training.config import AnyConfig, StageConfig
from mlpcm_jax.training.validation import Report

Metrics = dict[str, Array]


class Inputs(NamedTuple):
    """What a loss is given beside the weights."""

    points: Array
    """(B, N, 3)."""
    labels: Any
    """(B,) int32 places in `Stage.classes`, or None if that is empty."""
    key: Array
    step: Array
    target: Weights
    """The slow copy of the parameters, in a stage with a `target_ema`."""


@dataclass(frozen=True)
class Stage[Config: AnyConfig](ABC):
    config: Config

    name: ClassVar[str]
    model_settings: ClassVar[tuple[str, ...]]
    """The groups under `config.model` that define the networks that this stage adds."""

    @property
    def settings(self) -> StageConfig:
        return getattr(self.config, self.name)

    @property
    def target_ema(self) -> float | None:
        """The rate of a slow copy of the parameters that the loss reads, if it has one."""
        return None

    @property
    def classes(self) -> tuple[str, ...]:
        """The labels that the loss tells apart, if it reads them."""
        return ()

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
