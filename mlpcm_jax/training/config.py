"""The settings that every training run has."""

from dataclasses import dataclass, field
from typing import Any, Literal

from mlpcm_jax.data.config import DataConfig
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.settings import DERIVED, Count, Fraction, Natural, NonNegative, Positive, Rate


@dataclass(frozen=True)
class StageConfig:
    steps: Count
    """Updates of the weights."""
    learning_rate: Positive
    """At its peak."""
    batch: Count = 128
    """Shapes a step, over all devices."""
    accumulate: Count = 1
    """Parts that the batch is cut into, run one after another, to save memory."""
    optimizer: Literal["adam", "muon"] = "adam"
    """Either "adam", or "muon", which learns more from each step of a small network."""
    warmup: Natural = 0
    """Steps over which the learning rate rises."""
    decay_share: Fraction = 0.0
    """The last fraction of the steps, over which it falls to 0."""
    weight_decay: NonNegative = 0.0
    """Each step shrinks every matrix by this times the learning rate, which keeps a long run learning."""
    clip: NonNegative = 0.0
    """The largest gradient norm; 0 does not clip."""
    ema: Rate = 0.9999
    """The decay of the average of the weights that is exported. It spans at most a tenth of the run."""

    def __post_init__(self) -> None:
        require(
            self.batch % self.accumulate == 0,
            f"accumulate must divide the batch of {self.batch}, and {self.accumulate} does not",
        )


@dataclass(frozen=True)
class ReportConfig:
    log_every: Count = 100
    """Steps that each logged value averages."""
    checkpoints: Count = 20
    """How many times a stage saves, evenly spaced. The last two are kept."""
    pictures: Natural = 10
    """How many times a stage validates and draws."""
    validation_shapes: Count = 256
    """The most that are scored each time."""


@dataclass(frozen=True)
class FinetuneConfig:
    init: str = ""
    """The model that every network starts from, as `--init` names it; "" trains from scratch."""
    steps_factor: Positive = 0.05
    """With `init`, the steps and warm-up of each stage are the preset's times this, unless you set them."""
    learning_rate_factor: Positive = 0.3
    """And likewise its learning rate."""
    most_passes: Positive = 50.0
    """Over shapes of a kind that `init` makes already. Beyond it, the rates of the VAE and the upper priors fall in
    proportion, as they would only learn the shapes by heart."""

    familiar_shapes: int = field(default=0, metadata=DERIVED)
    """How many there are, if they are of such a kind, and otherwise 0."""


@dataclass(frozen=True)
class Origin:
    """Tells the user's choices from a preset's, which a workdir does not follow when a later release changes them."""

    preset: str = ""
    """The preset that this config was made from."""
    chosen: tuple[str, ...] = ()
    """Settings that were given by name."""


@dataclass(frozen=True)
class RunConfig:
    """Each paper adds its `model`, and a `StageConfig` under the name of each stage."""

    seed: Natural = 0
    """Of the initial weights, the batches and all noise."""
    data: DataConfig = DataConfig()
    model: Any = None
    report: ReportConfig = ReportConfig()
    finetune: FinetuneConfig = FinetuneConfig()
    origin: Origin = Origin()
