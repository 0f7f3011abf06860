"""How LiLa-Net is trained: one stage, on filtered sweeps."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mlpcm_jax import lidar, ops
from mlpcm_jax.data.reading import Shape
from mlpcm_jax.io.model_file import Weights
from mlpcm_jax.lila.config import LilaConfig, LilaRunConfig
from mlpcm_jax.lila.model import LilaModel
from mlpcm_jax.lila.network import STATISTICS, Lila
from mlpcm_jax.ops.chamfer_distance import safe_root
from mlpcm_jax.trained import Trained
from mlpcm_jax.training import validation
from mlpcm_jax.training.recipe import Recipe
from mlpcm_jax.training.stage import Inputs, Metrics, Stage

_CALIBRATION_BATCHES = 32


@functools.partial(jax.jit, static_argnums=0)
def _with_batch_statistics(config: LilaConfig, params: Weights, points: Array) -> tuple[Array, Weights]:
    """(B, M, 3) -> its reconstruction, and the statistics of this batch, by which it was normalised."""
    made, recorded = Lila(config).apply({"params": params}, points, mutable=STATISTICS)
    return made, recorded[STATISTICS]


class AutoencoderStage(Stage[LilaRunConfig]):
    name = "autoencoder"

    @property
    def model_groups(self) -> tuple[str, ...]:
        return ("points", "skips", "filters")

    @property
    def networks(self) -> set[str]:
        return {"lila", "statistics"}

    def init(self, frozen: Weights, points: Array, key: Array) -> Weights:
        return {"lila": Lila(self.config.model).init(key, points)["params"]}

    def loss(self, weights: Weights, inputs: Inputs) -> tuple[Array, Metrics]:
        """Eq. 2, or the same with plain distances. The first steps may pair each point with its own output."""
        model, settings = self.config.model, self.config.autoencoder
        made, _ = _with_batch_statistics(model, weights["lila"], inputs.points)
        chamfer = ops.chamfer(made, inputs.points, squared=settings.squared, implementation=model.implementation).mean()
        gaps = ((made - inputs.points) ** 2).sum(-1)
        paired = 2 * (gaps if settings.squared else safe_root(gaps)).mean()
        return jnp.where(inputs.step < settings.paired_steps, paired, chamfer), {"chamfer": chamfer}

    def finish(self, averaged: Weights, batch: Callable[[int], Array]) -> Weights:
        """Measures BatchNorm's statistics for the averaged weights. Running averages would describe other weights."""
        found = [
            jax.device_get(_with_batch_statistics(self.config.model, averaged["lila"], batch(step))[1])
            for step in range(_CALIBRATION_BATCHES)
        ]
        return averaged | {"statistics": jax.tree.map(lambda *values: np.mean(values, 0), *found)}

    def validate(self, model: LilaModel, unseen: np.ndarray) -> validation.Report:
        frame, made = model.frame(unseen), model.reconstruct(unseen)
        groups = {"data": frame.apply(unseen), "reconstruction": frame.apply(made)}
        pictures = {name: clouds[: validation.SHAPES_SHOWN] for name, clouds in groups.items()}
        return validation.Report(
            {"chamfer": float(ops.chamfer(groups["data"], groups["reconstruction"]).mean())}, pictures, made
        )


class LilaRecipe(Recipe[LilaRunConfig]):
    config_type, model_type = LilaRunConfig, LilaModel

    def stages(self) -> list[Stage]:
        return [AutoencoderStage(self.config)]

    @property
    def validation_points(self) -> int:
        return self.config.model.input_points

    @property
    def preprocess(self) -> Callable[[Shape], Shape]:
        filters = self.config.model.filters
        return lambda shape: shape._replace(
            points=lidar.preprocess(shape.points, None, filters, name=shape.name).points
        )

    def finetuning_changes(self, init: Trained) -> dict[str, Any]:
        return {"model.skips": init.config.skips, "autoencoder.paired_steps": 0}
