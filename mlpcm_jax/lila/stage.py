"""How LiLa-Net is trained: one stage, on filtered sweeps."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mlpcm_jax import lidar, ops
from mlpcm_jax.data.reading import Shape
from mlpcm_jax.data.sources import Dataset
from mlpcm_jax.io.model_file import Weights
from mlpcm_jax.lidar import simulation
from mlpcm_jax.lidar.sweeps import filtered
from mlpcm_jax.lila.comparing import comparing
from mlpcm_jax.lila.config import LilaRunConfig
from mlpcm_jax.lila.model import LilaModel
from mlpcm_jax.lila.network import STATISTICS, Lila
from mlpcm_jax.ops.chamfer_distance import safe_root
from mlpcm_jax.surface import solids
from mlpcm_jax.trained import Trained
from mlpcm_jax.training import validation
from mlpcm_jax.training.config import RunConfig
from mlpcm_jax.training.recipe import Recipe
from mlpcm_jax.training.stage import Inputs, Metrics, Stage

_CALIBRATION_BATCHES = 32
_STRAY_NOISE = 0.1  # In the unit sphere, on half of them.
_SIMULATED_RAYS = 8192


@dataclass(frozen=True)
class NormalizedStage[Config: RunConfig](Stage[Config]):
    """Trains one network, `lila`, that has BatchNorm."""

    @property
    def networks(self) -> set[str]:
        return {"lila", "statistics"}

    @abstractmethod
    def forward(self, params: Weights, points: Array, key: Array) -> tuple[Any, Weights]:
        """What the loss needs, and the variables that hold this batch's statistics."""

    def finish(self, averaged: Weights, batch: Callable[[int], Array]) -> Weights:
        """Measures BatchNorm's statistics for the averaged weights. Running averages would describe other weights."""
        found = [jax.device_get(_statistics(self, averaged["lila"], batch(i), i)) for i in range(_CALIBRATION_BATCHES)]
        return averaged | {"statistics": jax.tree.map(lambda *values: np.mean(values, 0), *found)}


@functools.partial(jax.jit, static_argnums=0)
def _statistics(stage: NormalizedStage, params: Weights, points: Array, seed: int) -> Weights:
    return stage.forward(params, points, jax.random.key(seed))[1][STATISTICS]


class AutoencoderStage(NormalizedStage[LilaRunConfig]):
    name = "autoencoder"

    @property
    def model_groups(self) -> tuple[str, ...]:
        return ("points", "skips", "start", "symmetric", "filters")

    def init(self, frozen: Weights, points: Array, key: Array) -> Weights:
        params = Lila(self.config.model).init(key, points)["params"]
        return {"lila": comparing(params, key) if self.config.model.start == "comparing" else params}

    def forward(self, params: Weights, points: Array, key: Array) -> tuple[Any, Weights]:
        """The reconstruction, and with strays those and where they went."""
        apply: Any = functools.partial(Lila(self.config.model).apply, {"params": params}, points, mutable=STATISTICS)
        if not (count := round(self.config.autoencoder.strays * points.shape[1])):
            made, recorded = apply()
            return (made, None, None), recorded
        strays = jnp.roll(points, 1, 0)[:, :count]
        strays += _STRAY_NOISE * jax.random.normal(key, strays.shape) * (np.arange(count) % 2)[:, None]
        (made, moved), recorded = apply(strays, method=Lila.with_strays)
        return (made, strays, moved), recorded

    def loss(self, weights: Weights, inputs: Inputs) -> tuple[Array, Metrics]:
        """Eq. 2, or the same with plain distances. The first steps may pair each point with its own output."""
        settings, points, how = self.config.autoencoder, inputs.points, self.config.model.implementation
        (made, strays, moved), _ = self.forward(weights["lila"], points, inputs.key)

        def apart(a: Array, b: Array) -> Array:
            gaps = ((a - b) ** 2).sum(-1)
            return 2 * (gaps if settings.squared else safe_root(gaps)).mean()

        metrics = {"chamfer": ops.chamfer(made, points, squared=settings.squared, implementation=how).mean()}
        loss = jnp.where(inputs.step < settings.paired_steps, apart(made, points), metrics["chamfer"])
        if strays is not None:
            nearest = ops.gather(points, ops.knn(strays, points, 1, implementation=how)[1][..., 0])
            metrics |= {"strays_before": apart(strays, nearest), "strays_after": apart(moved, nearest)}
            loss += settings.stray_weight * metrics["strays_after"]
        return loss, metrics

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

    def _made_up(self) -> Iterator[Shape]:
        counts, model = self.config.made_up, self.config.model
        for i in range(counts.sweeps):
            random = np.random.default_rng([self.config.seed, 3, i])
            place, sensor = simulation.any_place(random), simulation.any_sensor(random, _SIMULATED_RAYS)
            sweep = simulation.scan(place, sensor, random, simulation.nearby(place, random, 3))[0]
            yield Shape(f"simulated#{i}", filtered(sweep, None, model.filters, 0, "a simulated sweep")[0].points)
        for i in range(counts.solids):
            random = np.random.default_rng([self.config.seed, 4, i])
            yield Shape(f"solid#{i}", solids.solid(random).sample(random, 2 * model.points, inner_faces=True))

    def dataset(self) -> Dataset:
        found, more = super().dataset(), list(self._made_up())
        return found._replace(train=[*found.train, *more]) if more else found

    def finetuning_changes(self, init: Trained) -> dict[str, Any]:
        kept = {f"model.{name}": getattr(init.config, name) for name in ("skips", "start", "symmetric")}
        return kept | {"autoencoder.paired_steps": 0}
