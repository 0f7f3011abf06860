"""Which shapes to train on, and how to present them. `configs/base.py` explains each setting."""

from dataclasses import dataclass
from typing import Literal

from mlpcm_jax.schema import Count, Natural, NonNegative, Rate, require


@dataclass(frozen=True)
class DataConfig:
    path: str
    classes: str
    builtin_shapes: Count
    validation_share: Rate
    mesh_points: Count
    key: str
    bin_columns: Natural
    min_range: NonNegative
    skip_damaged: bool
    prepared_path: str
    memory_gb: NonNegative
    pool: Natural
    normalization: Literal["auto", "global", "per_shape", "sphere"]
    mirror: Literal["none", "x", "y", "z"]
    stretch: Rate
    rotate: Literal["none", "x", "y", "z", "any"]
    hold_out: Literal["shapes", "drives"] = "shapes"

    def __post_init__(self) -> None:
        require("://" not in self.prepared_path, "prepared_path must be a local folder")
