"""The one stage of LiLa-Net."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mlpcm_jax import ops
from mlpcm_jax.inference.lila import LilaModel
from mlpcm_jax.inference.model_file import Weights
from mlpcm_jax.io.pictures import Y_UP
from mlpcm_jax.models.lila import STATISTICS, Lila, LilaConfig
from mlpcm_jax.ops.chamfer_distance import safe_root
from mlpcm_jax.training import validation
from mlpcm_jax.training.config import LilaRunConfig
from mlpcm_jax.training.stage import Inputs, Metrics, Stage

_CALIBRATION_BATCHES = 32


@functools.partial(jax.jit, static_argnums=0)
def _with_batch_statistics(config: LilaConfig, params: Weights, points: Array) -> tuple[Array, Weights]:
    """(B, M, 3) -> its reconstruction, and the statistics of this batch, by which it was normalised."""
    made, recorded = Lila(config).apply({"params": params}, points, mutable=STATISTICS)
    return made, recorded[STATISTICS]


class AutoencoderStage(Stage[LilaRunConfig]):
    name = "autoencoder"
    model_settings = ("points", "skips", "filters")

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
        data = model.frame(unseen).apply(unseen)
        made = model.reconstruct(data)
        groups = {"data": data[: validation.SHAPES_SHOWN], "reconstruction": made[: validation.SHAPES_SHOWN]}
        scores = {"validation_chamfer": float(ops.chamfer(made, data).mean())}
        return scores, {name: clouds @ Y_UP["z"] for name, clouds in groups.items()}
