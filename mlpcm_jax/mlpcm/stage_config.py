"""The settings of MLPCM's training. Defaults are the paper's, or LION's where the paper is silent."""

from dataclasses import dataclass
from typing import Literal

from mlpcm_jax.mlpcm.config import ModelConfig, Time
from mlpcm_jax.runtime.settings import Count, Fraction, Natural, NonNegative, Positive, Rate
from mlpcm_jax.training.config import RunConfig, StageConfig

STAGES = ("vae", "upper", "prior", "distill", "classes", "refine")


@dataclass(frozen=True)
class VAEConfig(StageConfig):
    steps: Count = 288_000
    learning_rate: Positive = 1e-3
    ema: Rate = 0.0
    kl_weight: NonNegative = 1 / 64
    """λ of Eq. 2."""
    anneal_share: Fraction = 0.5
    """The first fraction of the steps, over which λ rises from 0."""
    coarse_weight: Positive = 64.0
    """Of the upper levels' Chamfer loss. More puts more detail into them."""


@dataclass(frozen=True)
class PriorConfig(StageConfig):
    steps: Count = 864_000
    learning_rate: Positive = 2e-4
    warmup: Natural = 720
    time_power: Positive = 1.0
    """Times are `model.start_time` · uᵖ for uniform u, so above 1 favours fine detail."""
    condition_dropout: Fraction = 0.1
    """The fraction of shapes whose condition is hidden, here and in later stages, for classifier-free guidance."""
    upper_draws: Count = 4
    """Times that each shape is noised for the upper priors."""
    upper_steps_factor: NonNegative = 0.0
    """Above 0, the upper priors have a stage of their own, `upper`, with this many times the steps."""
    upper_batch_factor: Count = 1
    """And this many times the batch."""


@dataclass(frozen=True)
class DistillConfig(StageConfig):
    steps: Count = 100_000
    learning_rate: Positive = 2e-4
    clip: NonNegative = 1.0
    ema: Rate = 0.99995
    solver: Literal["ddim", "heun"] = "ddim"
    """The teacher's step: "ddim" or "heun"."""
    intervals: Count = 50
    """How many such steps lead from noise to data."""
    time_power: Positive = 1.0
    """Their spacing, as for the prior."""
    huber: NonNegative = 0.0
    """The scale of the pseudo-Huber distance; 0 is the paper's squared distance."""
    target_ema: Rate = 0.95
    """The decay of the target network; at 0 it is the student itself."""


@dataclass(frozen=True)
class ClassConfig(StageConfig):
    """A prior over the shape code given the condition, where `model.conditioning` is "code"."""

    steps: Natural = 20_000
    """0 leaves this stage out."""
    learning_rate: Positive = 1e-3
    warmup: Natural = 100
    decay_share: Fraction = 0.6
    clip: NonNegative = 1.0
    ema: Rate = 0.998
    draws: Count = 8
    """Times that each shape's code is noised."""


@dataclass(frozen=True)
class RefineConfig(StageConfig):
    """Distribution matching for few-step samples, which is not in the paper."""

    steps: Natural = 0
    """0 leaves this stage out."""
    learning_rate: Positive = 2e-4
    warmup: Natural = 20
    decay_share: Fraction = 0.5
    clip: NonNegative = 1.0
    ema: Rate = 0.99
    critic_factor: Positive = 5.0
    """Of the critic's learning rate, as it must keep up with the generator."""
    latest: Time = 300.0
    """The latest time at which samples are compared with the teacher's, or noised again."""


@dataclass(frozen=True)
class Config(RunConfig):
    model: ModelConfig = ModelConfig()
    vae: VAEConfig = VAEConfig()
    prior: PriorConfig = PriorConfig()
    distill: DistillConfig = DistillConfig()
    classes: ClassConfig = ClassConfig()
    refine: RefineConfig = RefineConfig()
