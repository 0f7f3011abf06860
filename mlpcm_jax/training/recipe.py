"""What a paper supplies to a training run, beside its stages."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
import numpy as np

from mlpcm_jax.data import sources
from mlpcm_jax.data.batches import Batches
from mlpcm_jax.data.normalization import Normalization
from mlpcm_jax.data.reading import Shape
from mlpcm_jax.data.summary import Summary
from mlpcm_jax.io.model_file import Weights
from mlpcm_jax.trained import Trained
from mlpcm_jax.training.config import RunConfig
from mlpcm_jax.training.stage import Stage


@dataclass(frozen=True)
class Recipe[Config: RunConfig](ABC):
    config: Config

    config_type: ClassVar[type[RunConfig]]
    model_type: ClassVar[type[Trained]]

    @abstractmethod
    def stages(self) -> list[Stage]:
        """Those that this config has, in order."""

    @property
    @abstractmethod
    def validation_points(self) -> int:
        """Of each validation shape."""

    @property
    def preprocess(self) -> Callable[[Shape], Shape] | None:
        """What is done to each shape that is read."""
        return None

    def dataset(self) -> sources.Dataset:
        return sources.load(self.config.data, self.config.model.points, self.config.seed, self.preprocess)

    def batches(self, shapes: Sequence[Shape], normalization: Normalization) -> Batches:
        return Batches(shapes, normalization, self.config.data, self.config.seed)

    def with_data(self, summary: Summary) -> tuple[Self, np.ndarray]:
        """This recipe with what it derives from the training shapes, and each one's condition, (S, size)."""
        return self, np.zeros((len(summary.names), 0), np.float32)

    def with_backbone(self, backbone: Any) -> Self:
        """This recipe with the user's own network, if that is not None."""
        if backbone is not None:
            raise ValueError(f"{self.model_type.description} takes no backbone")
        return self

    @abstractmethod
    def finetuning_changes(self, init: Trained) -> dict[str, Any]:
        """The settings, by dotted name, that starting from `init` decides: its architecture, above all."""

    def with_start(self, init: Trained, some: np.ndarray, count: int) -> Self:
        """This recipe for fine-tuning `init` on `count` shapes, of which `some` (S, N, 3) are given in its frame."""
        return self

    def initial_weights(self, init: Trained) -> Weights:
        """The networks of `init`, fitted to this config."""
        return init.weights

    def parameter_shapes(self) -> Weights:
        """Of every network that the stages train, as `jax.ShapeDtypeStruct`."""
        shapes: Weights = {}
        for stage in self.stages():
            points = jax.ShapeDtypeStruct((1, self.config.model.points, stage.channels), np.float32)
            shapes |= jax.eval_shape(stage.init, shapes, points, jax.eval_shape(jax.random.key, 0))
        return shapes
