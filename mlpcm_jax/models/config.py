"""The settings that define a model. They are stored in its file; `configs/base.py` explains each one."""

import itertools
from dataclasses import dataclass
from typing import Literal

from mlpcm_jax.ops import Implementation
from mlpcm_jax.schema import Count, Natural, Positive, Rate, Share, require

SpatialBias = Literal["squared", "distance", "none"]
Precision = Literal["auto", "float32", "bfloat16"]
VOXEL_GROUPS = 8


@dataclass(frozen=True)
class UNetConfig:
    width: Count
    frequencies: Natural
    condition_width: Count
    local_width: Count
    centres: tuple[Count, ...]
    neighbours: Count
    grids: tuple[Natural, ...]
    down_blocks: tuple[Natural, ...]
    group_widths: tuple[tuple[Count, ...], ...]
    up_widths: tuple[tuple[Count, ...], ...]
    up_blocks: tuple[Natural, ...]
    head_blocks: Natural
    head_width: Count
    head_size: Count
    spatial_bias: SpatialBias
    dropout: Rate

    def __post_init__(self) -> None:
        for name in ("grids", "down_blocks", "group_widths", "up_widths", "up_blocks"):
            found = len(getattr(self, name))
            require(found == len(self.centres), f"{name} has {found} entries, but centres has {len(self.centres)}")
        require(all(self.group_widths + self.up_widths), "group_widths and up_widths need a width at every level")
        require(
            all(a > b for a, b in itertools.pairwise(self.centres)), f"centres must decrease, but is {self.centres}"
        )
        down = (self.width, *(widths[-1] for widths in self.group_widths))
        for level, grid in enumerate(self.grids):
            for width in (down[level], self.up_widths[level][-1]):
                require(
                    not grid or width % VOXEL_GROUPS == 0,
                    f"grids[{level}] needs that level's widths to be multiples of {VOXEL_GROUPS}, but one is {width}",
                )

    @property
    def fewest_points(self) -> int:
        return max(self.centres[0], self.neighbours) if self.centres else 1


@dataclass(frozen=True)
class LatentConfig:
    point_level: bool
    extra_channels: Natural
    code_size: Natural
    super_points: tuple[Count, ...]
    super_channels: Count
    sketch_points: Count
    code_width: Count
    width: Count

    def __post_init__(self) -> None:
        require(self.code_size > 0 or not self.super_points, "super_points must be () when code_size is 0")
        require(self.code_size > 0 or self.point_level, "code_size must be above 0 when point_level is off")
        require(
            all(b > a and b % a == 0 for a, b in itertools.pairwise((1, *self.super_points, self.sketch_points))),
            "super_points, then sketch_points, must each be a larger multiple of the one before, "
            f"but they are {(*self.super_points, self.sketch_points)}",
        )

    @property
    def upper_shapes(self) -> tuple[tuple[int, int], ...]:
        """(N_l, C_l) of each upper level, from the shape code down."""
        if not self.code_size:
            return ()
        return ((1, self.code_size), *((count, self.super_channels) for count in self.super_points))


@dataclass(frozen=True)
class UpperPriorConfig:
    kind: Literal["learned", "normal"]
    code_width: Count
    width: Count
    blocks: Count


@dataclass(frozen=True)
class SamplingConfig:
    points: Count
    upper_steps: Count
    first_renoise: Positive
    last_renoise: Positive
    upper_spread: Positive = 1.0
    refined_renoise: Share = 1.0

    def __post_init__(self) -> None:
        require(
            self.last_renoise <= self.first_renoise < 1000,
            f"first_renoise must be from last_renoise ({self.last_renoise}) to below 1000, not {self.first_renoise}",
        )


@dataclass(frozen=True)
class ModelConfig:
    points: Count
    latents: LatentConfig
    vae: UNetConfig
    denoiser: UNetConfig
    upper_prior: UpperPriorConfig
    prediction: Literal["v", "epsilon", "mixed"]
    sampling: SamplingConfig
    precision: Precision
    implementation: Implementation
    remat: bool = False
    classes: tuple[str, ...] = ()
    """Not a setting: training fills in those of the data."""

    def __post_init__(self) -> None:
        fewest = max(self.vae.fewest_points, self.denoiser.fewest_points)
        for name, points in (("points", self.points), ("sampling.points", self.sampling.points)):
            require(
                points >= fewest,
                f"{name} is {points}, but the networks' centres and neighbours need {fewest}",
            )
        require(
            self.latents.point_level or self.latents.sketch_points == self.sampling.points,
            "latents.sketch_points must equal sampling.points when point_level is off: the sketch is the shape",
        )
