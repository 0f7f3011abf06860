"""LiLa-Net's settings. The defaults are the paper's sizes and budget."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from mlpcm_jax.data.config import DataConfig
from mlpcm_jax.layers import Precision, compute_type
from mlpcm_jax.lidar import Filters
from mlpcm_jax.ops import Implementation
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.settings import Count, Natural, Positive, Rate
from mlpcm_jax.training.config import RunConfig, StageConfig

STAGES = ("autoencoder", "places")


@dataclass(frozen=True)
class LilaConfig:
    points: Count = 2048
    """Points a cloud in training."""
    input_points: Count = 2048
    """M: what preprocessing downsamples a sweep to."""
    skips: Literal["ss1", "ss2", "ss3", "ss4", "none"] = "ss4"
    """Which encoder features the decoder reads, as the paper names them. With "none" it reads the latent alone."""
    start: Literal["random", "comparing"] = "random"
    """For ss4, "comparing" starts the decoder as one that compares each point's features with the latent. Only the
    layers after that comparison are then trained, and BatchNorm's statistics stay fixed."""
    symmetric: bool = False
    """For upright objects, without skips: all but 8 of the features ignore quarter turns about Z, and mirroring."""
    filters: Filters = Filters()
    precision: Precision = "auto"
    """The type that layers compute in. "auto" is "float32" on every device, as "bfloat16" blurs the points."""
    implementation: Implementation = "auto"
    """Of the operations: "auto", "cpu", "pallas" or "xla"."""

    def __post_init__(self) -> None:
        require(self.skips == "none" or not self.symmetric, 'a symmetric model has no skips: set skips to "none"')
        require(self.skips == "ss4" or self.start == "random", f'start must be "random" for {self.skips}')

    @property
    def dtype(self) -> np.dtype:
        return compute_type("float32" if self.precision == "auto" else self.precision)


@dataclass(frozen=True)
class AutoencoderConfig(StageConfig):
    steps: Count = 14_000  # 100 epochs of the paper's 4,460 sweeps.
    learning_rate: Positive = 5e-4
    batch: Count = 32
    ema: Rate = 0.998
    squared: bool = True
    """Eq. 2's squared distances. Plain ones keep pressing on errors that are already small."""
    paired_steps: Natural = 500
    """Steps at the start that pull each output towards its own input point. Chamfer's loss alone can settle on a map
    that covers the cloud but moves its mass, which EMD shows. The paper has none."""
    strays: Rate = 0.0
    """Beside a cloud's own points the decoder is given this many again from elsewhere, and must move them onto the
    cloud, which only the latent describes. Without them, as in the paper, it learns to pass its skips through."""
    stray_weight: Positive = 0.1
    """Of their loss."""


@dataclass(frozen=True)
class MadeUp:
    """Procedural clouds that are added to the training set."""

    sweeps: Natural = 0
    """Simulated, of many sensors and places."""
    solids: Natural = 0
    """Objects of a few parts."""


@dataclass(frozen=True)
class LilaRunConfig(RunConfig):
    data: DataConfig = DataConfig(normalization="sphere", hold_out="drives", rotate="z", mirror="y")
    made_up: MadeUp = MadeUp()
    model: LilaConfig = LilaConfig()
    autoencoder: AutoencoderConfig = AutoencoderConfig()

    def __post_init__(self) -> None:
        kind = self.data.normalization
        require(kind == "sphere", f"data.normalization must be 'sphere' for LiLa-Net, not {kind!r}")


@dataclass(frozen=True)
class PlacesConfig:
    points: Count = 1024
    """Points a sweep in training."""
    input_points: Count = 2048
    """What preprocessing downsamples a sweep to."""
    filters: Filters = Filters(cell=0.5)
    implementation: Implementation = "auto"
    """Of the operations: "auto", "cpu", "pallas" or "xla"."""


@dataclass(frozen=True)
class PlacesStageConfig(StageConfig):
    steps: Count = 1000
    learning_rate: Positive = 2e-3
    batch: Count = 12
    scans: Count = 4
    """Simulated of each place, in pairs that share a sensor."""
    reach: Positive = 3.0
    """Metres from the middle of its place at which a scan may be."""
    temperature: Positive = 0.15
    """Of the contrastive loss."""


@dataclass(frozen=True)
class PlacesRunConfig(RunConfig):
    data: DataConfig = DataConfig(path="builtin", builtin_shapes=500, normalization="sphere", rotate="z")
    model: PlacesConfig = PlacesConfig()
    places: PlacesStageConfig = PlacesStageConfig()

    def __post_init__(self) -> None:
        require(self.data.path == "builtin", 'places are learned from simulated scans: data.path is "builtin"')
        require(self.places.scans > 1, "places.scans must be at least 2")
