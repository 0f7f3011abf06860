"""Which shapes to train on, and how to present them. `configs/base.py` explains each setting."""

from dataclasses import dataclass
from typing import Literal

from mlpcm_jax.schema import Count, Natural, Rate


@dataclass(frozen=True)
class DataConfig:
    path: str
    classes: str
    builtin_shapes: Count
    pool: Natural
    normalization: Literal["global", "per_shape"]
    mirror: Literal["none", "x", "y", "z"]
    stretch: Rate
