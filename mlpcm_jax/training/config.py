"""The settings of a training run. `configs/base.py` explains each one."""

from dataclasses import dataclass
from typing import Any, Literal

from mlpcm_jax import schema
from mlpcm_jax.data.config import DataConfig
from mlpcm_jax.models.config import ModelConfig
from mlpcm_jax.schema import Count, Natural, NonNegative, Positive, Rate, Share


@dataclass(frozen=True)
class StageConfig:
    steps: Count
    batch: Count
    accumulate: Count
    optimizer: Literal["adam", "muon"]
    learning_rate: Positive
    warmup: Natural
    decay_share: Share
    clip: NonNegative
    ema: Rate

    def __post_init__(self) -> None:
        schema.require(
            self.batch % self.accumulate == 0,
            f"accumulate must divide the batch of {self.batch}, and {self.accumulate} does not",
        )


@dataclass(frozen=True)
class VAEConfig(StageConfig):
    kl_weight: NonNegative
    anneal_share: Share
    coarse_weight: Positive


@dataclass(frozen=True)
class PriorConfig(StageConfig):
    time_power: Positive
    upper_draws: Count


@dataclass(frozen=True)
class DistillConfig(StageConfig):
    solver: Literal["ddim", "heun"]
    intervals: Count
    time_power: Positive
    huber: NonNegative
    target_ema: Rate


@dataclass(frozen=True)
class ReportConfig:
    log_every: Count
    checkpoints: Count
    pictures: Natural
    validation_shapes: Count


@dataclass(frozen=True)
class Config:
    seed: Natural
    data: DataConfig
    model: ModelConfig
    vae: VAEConfig
    prior: PriorConfig
    distill: DistillConfig
    report: ReportConfig


def check(settings: Any) -> Config:
    """A `ConfigDict` or nested mapping as a `Config`. A ValueError names any misspelt or impossible setting."""
    if isinstance(settings, Config):
        return settings
    return schema.parse(Config, settings.to_dict() if hasattr(settings, "to_dict") else settings, "config")
