"""What every trained model is: a config, the frame of its data, and weights."""

from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from mlpcm_jax.data.normalization import Normalization
from mlpcm_jax.io import model_file
from mlpcm_jax.io.model_file import Weights
from mlpcm_jax.runtime import devices, settings
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.storage import AnyPath, location

SHIPPED = Path(__file__).parent / "shipped"


class Trained[Config]:
    """Its weights are on every device."""

    kind: ClassVar[str]
    """Its name in a model file."""
    description: ClassVar[str]
    """Its name in a message."""
    config_type: ClassVar[type]

    def __init__(self, config: Config, normalization: Normalization, weights: Weights) -> None:
        self.config: Config = config
        self.normalization, self.weights = normalization, devices.replicate(weights)

    @classmethod
    def of(cls, contents: model_file.Contents, backbone: Any = None) -> Self:
        """The model in a file's `contents`. `backbone` is the user's own network, for a model that has one."""
        require(contents.kind == cls.kind, f"it is not {cls.description}")
        config = cls._with_backbone(settings.parse(cls.config_type, contents.config, "config"), contents, backbone)
        return cls(config, settings.parse(Normalization, contents.normalization, "normalization"), contents.weights)

    @classmethod
    def _with_backbone(cls, config: Config, contents: model_file.Contents, backbone: Any) -> Config:
        require(backbone is None, f"{cls.description} takes no backbone")
        return config

    def save(self, path: AnyPath, half: bool = False) -> None:
        """Writes one safetensors file that `load` reads. With `half`, weights are rounded to float16."""
        config, normalization = map(settings.to_dict, (self.config, self.normalization))
        contents = model_file.Contents(self.kind, config, normalization, self.weights)
        model_file.write(location(path), contents, np.float16 if half else np.float32)
