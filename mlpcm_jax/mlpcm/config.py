"""The settings that define an MLPCM model, which its file stores. Defaults are the paper's, or else LION's."""

import itertools
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from mlpcm_jax.data.conditions import Condition
from mlpcm_jax.diffusion.schedule import STEPS
from mlpcm_jax.layers import Precision
from mlpcm_jax.ops import Implementation
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.settings import DERIVED, TRANSIENT, Count, Fraction, Natural, Positive, Rate

SpatialBias = Literal["squared", "distance", "none"]
Time = Annotated[float, (f"from 5 to {STEPS}", lambda value: 5 <= value <= STEPS)]
VOXEL_GROUPS = 8  # Of the voxel branch's GroupNorm.


def _require_decreasing(centres: tuple[int, ...]) -> None:
    require(all(a > b for a, b in itertools.pairwise(centres)), f"centres must decrease, but is {centres}")


@dataclass(frozen=True)
class UNetConfig:
    """The point-voxel U-Net. Its tuples have one entry a level, from the input points down."""

    width: Count = 32
    """Features at the input points."""
    frequencies: Natural = 4
    """Octaves of Fourier features of the coordinates."""
    condition_width: Count = 128
    """The embedding of the shape code, the time and the condition."""
    local_width: Natural = 32
    """The embedding of the super-points and the coarse cloud at each point; 0 leaves it out."""
    centres: tuple[Count, ...] = (1024, 256, 64, 16)
    """Points kept by each set abstraction."""
    neighbours: Count = 32
    """Points that a set abstraction pools around each centre."""
    grids: tuple[Natural, ...] = (32, 16, 8, 8)
    """Voxels a side in the point-voxel blocks; 0 leaves their voxel branch out."""
    down_blocks: tuple[Natural, ...] = (2, 1, 1, 1)
    """Point-voxel blocks before each set abstraction."""
    group_widths: tuple[tuple[Count, ...], ...] = ((32, 64), (64, 128), (128, 128), (128, 128, 128))
    """The MLP of each set abstraction."""
    up_widths: tuple[tuple[Count, ...], ...] = ((128, 128, 64), (128, 128), (128, 128), (128, 128))
    """The MLP of each feature propagation."""
    up_blocks: tuple[Natural, ...] = (2, 2, 3, 3)
    """Point-voxel blocks after each feature propagation."""
    head_blocks: Natural = 0
    """Further latent integrations before the output."""
    head_width: Count = 128
    """The last hidden layer."""
    head_size: Count = 64
    """Channels of an attention head."""
    spatial_bias: SpatialBias = "squared"
    """Eq. 9: "squared" can be fused, "distance" is as printed, and "none" is Table 5's ablation."""
    dropout: Rate = 0.1
    """In the voxel branches and before the output."""

    def __post_init__(self) -> None:
        for name in ("grids", "down_blocks", "group_widths", "up_widths", "up_blocks"):
            found = len(getattr(self, name))
            require(found == len(self.centres), f"{name} has {found} entries, but centres has {len(self.centres)}")
        require(all(self.group_widths + self.up_widths), "group_widths and up_widths need a width at every level")
        _require_decreasing(self.centres)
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
class GraphConfig:
    """The U-Net of graph layers. Its tuples have one entry a level, from the input points down."""

    centres: tuple[Count, ...] = (384, 96)
    """Points of each level below the first, by farthest point sampling."""
    widths: tuple[Count, ...] = (48, 80, 128)
    """Features of a point."""
    edge_widths: tuple[Count, ...] = (32, 48, 64)
    """Features of an edge into that level."""
    layers: tuple[Count, ...] = (1, 1, 3)
    """Graph layers within a level, both on the way down and up. In the last level, attention blocks."""
    neighbours: Count = 12
    """Edges into each point from its own level."""
    mirror: Literal["none", "x", "y", "z"] = "none"
    """For shapes that are often symmetric along this axis: points also read those near their mirror image."""
    condition_width: Count = 64
    """The embedding of the shape code, the time and the condition."""

    def __post_init__(self) -> None:
        require(self.centres, "centres must have at least one entry")
        for name in ("widths", "edge_widths", "layers"):
            require(len(getattr(self, name)) == len(self.centres) + 1, f"{name} needs one more entry than centres")
        _require_decreasing(self.centres)


@dataclass(frozen=True)
class LatentConfig:
    point_level: bool = True
    """Whether there is a Z⁰. Without it the coarse cloud is the shape (Table 5)."""
    extra_channels: Natural = 1
    """D_h: channels of Z⁰ beside the coordinates (Table 6)."""
    code_size: Natural = 128
    """The shape-level latent; 0 leaves out every upper level (Table 5)."""
    super_points: tuple[Count, ...] = (64, 256)
    """N_l, from coarse to fine."""
    super_channels: Count = 4
    """C_l."""
    sketch_points: Count = 1024
    """Points of the coarse cloud, which the finest upper level decodes into."""
    code_width: Count = 512
    """Of the shape code's encoder and decoder."""
    width: Count = 128
    """Of the super-points' encoders and decoders."""
    attention_blocks: Natural = 0
    """Attention among the super-points, in each of those."""
    encoder_points: Natural = 0
    """Points that the upper levels' encoders read, by farthest point sampling; 0 reads all."""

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
    kind: Literal["learned", "normal"] = "learned"
    """A "learned" diffusion model for each upper level, or "normal", which is Eq. 3 as printed."""
    code_width: Count = 512
    """Of the shape code's prior."""
    width: Count = 128
    """Of the super-points' priors."""
    blocks: Count = 2
    """Residual blocks of each."""


@dataclass(frozen=True)
class SamplingConfig:
    points: Count = 2048
    """Points a sampled shape."""
    upper_steps: Count = 16
    """DDIM steps for each upper level."""
    upper_spread: Positive = 1.0
    """Scales their result, to give back the variance that few DDIM steps lose."""
    single_step_time: Time = 1000.0
    """Where a single step starts, if before `start_time`: no later step is there to fetch points that the noise threw
    far. The start rises to `start_time` at four steps."""
    first_renoise: Positive = 400.0
    """The time of the student's second step."""
    last_renoise: Positive = 80.0
    """The time of its last step."""
    refined_renoise: Fraction = 0.1
    """Multiplies both for a refined student, whose first step leaves less to mend."""

    def __post_init__(self) -> None:
        require(
            self.last_renoise <= self.first_renoise < STEPS,
            f"first_renoise must be from last_renoise ({self.last_renoise}) to below {STEPS}, not {self.first_renoise}",
        )


@dataclass(frozen=True)
class ModelConfig:
    points: Count = 2048
    """Points a shape in training."""
    latents: LatentConfig = LatentConfig()
    vae: UNetConfig = UNetConfig()
    decoder_layers: Natural = 0
    """Above 0, Z⁰'s decoder is this many graph layers, which remove its noise, in place of a second `vae` U-Net."""
    backbone: Literal["unet", "graph"] = "unet"
    """The network that denoises Z⁰: the paper's "unet", set under `denoiser`, or the one set under `graph`."""
    denoiser: UNetConfig = UNetConfig()
    graph: GraphConfig = GraphConfig()
    upper_prior: UpperPriorConfig = UpperPriorConfig()
    prediction: Literal["v", "epsilon", "mixed"] = "v"
    """What the denoiser's network predicts: "v", "epsilon", or LION's "mixed" score."""
    start_time: Time = 1000.0
    """Where Z⁰'s diffusion ends. Below 1000, sampling starts from the coarse cloud noised to this time."""
    conditioning: Literal["all", "code", "none"] = "all"
    """What reads a shape's class or vector: "all" priors and the student, or only a further prior over the shape
    "code", which the `classes` stage adds to an unconditional model, or "none"."""
    sampling: SamplingConfig = SamplingConfig()
    precision: Precision = "auto"
    """The type that layers compute in. "auto" is "bfloat16" on a TPU and on GPUs since Ampere, and else "float32"."""
    implementation: Implementation = "auto"
    """Of the operations: "auto", "cpu", "pallas" or "xla"."""
    remat: bool = False
    """Recompute the point-voxel blocks or graph layers in the backward pass, to save memory."""

    condition: Condition = field(default=Condition(), metadata=DERIVED)
    custom_backbone: str = field(default="", metadata=DERIVED)
    """Describes the user's own module, which then replaces `backbone`."""
    module: Any = field(default=None, metadata=TRANSIENT)
    """That module."""
    fused: bool = field(default=True, metadata=TRANSIENT)
    """Off where the caller may differentiate or map the result, which a CPU's fused layers do not allow."""

    def __post_init__(self) -> None:
        is_graph = self.backbone == "graph"
        fewest = max(self.vae.fewest_points, self.graph.centres[0] if is_graph else self.denoiser.fewest_points)
        for name, points in (("points", self.points), ("sampling.points", self.sampling.points)):
            require(points >= fewest, f"{name} is {points}, but the networks' centres and neighbours need {fewest}")
        require(
            not is_graph or self.denoiser == UNetConfig(),
            'denoiser sets the "unet" backbone, but the backbone is "graph": change model.graph, or model.backbone',
        )
        require(
            not is_graph or self.sampling.points == self.points,
            f"sampling.points must be the {self.points} that the graph backbone is trained on; `sample` can add more",
        )
        require(
            self.latents.point_level or self.latents.sketch_points == self.sampling.points,
            "latents.sketch_points must equal sampling.points when point_level is off: the coarse cloud is the shape",
        )
        require(
            self.start_time == STEPS or (self.latents.code_size and self.sampling.first_renoise <= self.start_time),
            f"start_time must be {STEPS} without a shape code, and at least sampling.first_renoise",
        )
        require(
            self.start_time < STEPS or self.sampling.single_step_time == STEPS,
            f"sampling.single_step_time must be {STEPS} where start_time is, as sampling then starts from pure noise",
        )

    def first_time(self, steps: int) -> float:
        """Of a student that takes this many steps."""
        earliest = min(self.sampling.single_step_time, self.start_time)
        return earliest + (self.start_time - earliest) * min(1, (steps - 1) / 3)

    @property
    def condition_size(self) -> int:
        """Of the condition that every prior and the student read."""
        return self.condition.size if self.conditioning == "all" else 0

    @property
    def fusion(self) -> Implementation:
        """What `ops.fusion` is told."""
        return self.implementation if self.fused else "xla"
