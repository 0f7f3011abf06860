"""The surface network's settings."""

from dataclasses import dataclass

from mlpcm_jax.data.config import DataConfig
from mlpcm_jax.ops import Implementation
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.settings import Count, Positive
from mlpcm_jax.training.config import RunConfig, StageConfig

STAGES = ("field",)


@dataclass(frozen=True)
class SurfaceConfig:
    points: Count = 768
    """Points of a patch in training, and as many queries."""
    width: Count = 64
    """Features of a point."""
    edge_width: Count = 32
    """Features of an edge between points."""
    strides: tuple[Count, ...] = (1, 4, 16, 4, 1, 1)
    """For each layer, a point's neighbours are among every so many points, which sets how far it sees."""
    neighbours: Count = 12
    """Edges into each point, and into each query."""
    query_width: Count = 24
    """Features of an edge into a query."""
    implementation: Implementation = "auto"
    """Of the operations: "auto", "cpu", "pallas" or "xla"."""

    def __post_init__(self) -> None:
        require(self.points % 2 == 0, f"points must be even, as queries come in pairs, not {self.points}")


@dataclass(frozen=True)
class FieldConfig(StageConfig):
    steps: Count = 26_000
    learning_rate: Positive = 4e-3
    batch: Count = 4


@dataclass(frozen=True)
class SurfaceRunConfig(RunConfig):
    data: DataConfig = DataConfig(path="builtin", builtin_shapes=6000, rotate="any", up="y")
    model: SurfaceConfig = SurfaceConfig()
    field: FieldConfig = FieldConfig()

    def __post_init__(self) -> None:
        require(
            self.data.path == "builtin", 'the surface network learns from procedural solids: data.path is "builtin"'
        )
