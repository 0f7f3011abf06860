"""How the surface network is trained: one stage, on patches of procedural solids."""

import contextlib
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mlpcm_jax.data.normalization import Normalization
from mlpcm_jax.data.reading import Shape
from mlpcm_jax.data.sources import Dataset
from mlpcm_jax.io.model_file import Weights
from mlpcm_jax.surface import cues, examples
from mlpcm_jax.surface.config import SurfaceRunConfig
from mlpcm_jax.surface.model import SurfaceModel
from mlpcm_jax.surface.network import TRUNCATION, Decoder, Encoder
from mlpcm_jax.trained import Trained
from mlpcm_jax.training.recipe import Recipe
from mlpcm_jax.training.stage import Inputs, Metrics, Stage
from mlpcm_jax.training.validation import SHAPES_SHOWN, Report

_HOLES = 0.8
_LUMPS = 1.0
_SHOWN = 16  # Examples that stand for the data in the run's records.


@dataclass(frozen=True)
class _Patches:
    """As `Batches`, but each row also holds a query."""

    count: int
    seed: int

    def draw(self, step: int, batch: int, points: int, shard: slice = slice(None)) -> np.ndarray:
        randoms = (np.random.default_rng([self.seed, step, row]) for row in range(batch)[shard])
        return np.stack(
            [examples.patch(_SHOWN + int(random.integers(self.count)), points, random) for random in randoms]
        )


class FieldStage(Stage[SurfaceRunConfig]):
    name, channels = "field", examples.CHANNELS

    @property
    def model_groups(self) -> tuple[str, ...]:
        return ("points", "width", "edge_width", "strides", "neighbours", "query_width")

    @property
    def networks(self) -> set[str]:
        return {"encoder", "decoder"}

    def init(self, frozen: Weights, points: Array, key: Array) -> Weights:
        model, keys = self.config.model, jax.random.split(key)
        encoding, encoder = Encoder(model).init_with_output(keys[0], points[..., : cues.CHANNELS])
        return {
            "encoder": encoder["params"],
            "decoder": Decoder(model).init(keys[1], encoding, points[..., :3])["params"],
        }

    def loss(self, weights: Weights, inputs: Inputs) -> tuple[Array, Metrics]:
        """The error of the truncated signed distance, as a fraction of the truncation."""
        model, (rows, queries, wanted) = self.config.model, jnp.split(inputs.points, [cues.CHANNELS, -1], -1)
        encoding = Encoder(model).bind({"params": weights["encoder"]})(rows)
        found, unit, _ = Decoder(model).bind({"params": weights["decoder"]})(encoding, queries)
        found, wanted = (x * (1 / (TRUNCATION * unit)) for x in (found, wanted[..., 0]))
        # Past the truncation any value of the right sign will do, and one of the wrong sign is still pulled back.
        error = found - jnp.clip(wanted, -1, 1)
        error = jnp.where((jnp.abs(wanted) > 1) & (error * wanted > 0), 0, error)
        # A hole is worse than a bump, so in doubt the solid is thicker.
        missed = jnp.abs(error) + _HOLES * jnp.maximum(error, 0) * (wanted < 0)
        # The difference within a pair is an error of slope, which shows as lumps.
        lumps = jnp.abs(error[:, ::2] - error[:, 1::2])
        return missed.mean() + _LUMPS * lumps.mean(), {"wrong_sign": (found * wanted < 0).mean()}

    def validate(self, model: SurfaceModel, unseen: np.ndarray) -> Report:
        wrong = []
        for rows, queries in map(examples.example, range(_SHOWN)):
            wrong.append(np.mean(model.field(rows)(queries[:, 0, :3])[0] * queries[:, 0, 3] < 0))
        pictures = {"points": list(unseen[:SHAPES_SHOWN])}
        with contextlib.suppress(ValueError):  # An untrained network may find no surface.
            pictures["meshes"] = [model.mesh(cloud).corners() for cloud in pictures["points"]]
        return Report({"wrong_sign": float(np.mean(wrong))}, pictures, unseen)


class SurfaceRecipe(Recipe[SurfaceRunConfig]):
    config_type, model_type = SurfaceRunConfig, SurfaceModel

    def stages(self) -> list[Stage]:
        return [FieldStage(self.config)]

    @property
    def validation_points(self) -> int:
        return 2048

    def dataset(self) -> Dataset:
        shown = [Shape(f"solid#{i}", examples.example(i)[0][:, :3], "") for i in range(_SHOWN)]
        return Dataset(shown, shown, "procedural solids")

    def batches(self, shapes: Any, normalization: Normalization) -> Any:
        return _Patches(self.config.data.builtin_shapes, self.config.seed)

    def finetuning_changes(self, init: Trained) -> dict[str, Any]:
        return {f"model.{name}": getattr(init.config, name) for name in self.stages()[0].model_groups}
