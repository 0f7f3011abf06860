"""The settings of a training run. `configs/base.py` explains each one."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from mlpcm_jax import schema
from mlpcm_jax.data.config import DataConfig
from mlpcm_jax.models.config import ModelConfig
from mlpcm_jax.models.lila import LilaConfig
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
class ClassConfig(StageConfig):
    steps: Natural
    draws: Count = 1


@dataclass(frozen=True)
class RefineConfig(StageConfig):
    steps: Natural
    critic_factor: Positive = 1.0
    latest: Annotated[float, ("from 5 to 1000", lambda value: 5 <= value <= 1000)] = 1000.0


@dataclass(frozen=True)
class AutoencoderConfig(StageConfig):
    squared: bool
    paired_steps: Natural


@dataclass(frozen=True)
class ReportConfig:
    log_every: Count
    checkpoints: Count
    pictures: Natural
    validation_shapes: Count


# A config may leave out an optional stage. It then has no steps.
_NO_STEPS: tuple[Any, ...] = (0, 1, 1, "adam", 1.0, 0, 0.0, 0.0, 0.0)
_NO_CLASSES, _NO_REFINING = ClassConfig(*_NO_STEPS), RefineConfig(*_NO_STEPS)


@dataclass(frozen=True)
class Config:
    seed: Natural
    data: DataConfig
    model: ModelConfig
    vae: VAEConfig
    prior: PriorConfig
    distill: DistillConfig
    report: ReportConfig
    classes: ClassConfig = _NO_CLASSES
    refine: RefineConfig = _NO_REFINING


@dataclass(frozen=True)
class LilaRunConfig:
    seed: Natural
    data: DataConfig
    model: LilaConfig
    autoencoder: AutoencoderConfig
    report: ReportConfig

    def __post_init__(self) -> None:
        kind = self.data.normalization
        schema.require(kind == "sphere", f"data.normalization must be 'sphere' for LiLa-Net, not {kind!r}")


AnyConfig = Config | LilaRunConfig


def check(settings: Any) -> Any:
    """A `ConfigDict` or nested mapping as an `AnyConfig`. A ValueError names any misspelt or impossible setting."""
    if isinstance(settings, AnyConfig):
        return settings
    values = settings.to_dict() if hasattr(settings, "to_dict") else settings
    return schema.parse(LilaRunConfig if "autoencoder" in values else Config, values, "config")
