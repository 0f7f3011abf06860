"""How features of places are learned: two scans of one simulated place must lie nearer than those of any other."""

import functools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from mlpcm_jax.data.normalization import Normalization
from mlpcm_jax.data.reading import Shape
from mlpcm_jax.data.sources import Dataset
from mlpcm_jax.geometry.subsets import downsample
from mlpcm_jax.io.model_file import Weights
from mlpcm_jax.layers import product
from mlpcm_jax.lidar import simulation
from mlpcm_jax.lidar.sweeps import filtered
from mlpcm_jax.lila.config import PlacesRunConfig
from mlpcm_jax.lila.network import STATISTICS
from mlpcm_jax.lila.places import Places, PlacesModel
from mlpcm_jax.lila.stage import NormalizedStage
from mlpcm_jax.trained import Trained
from mlpcm_jax.training.recipe import Recipe
from mlpcm_jax.training.stage import Inputs, Metrics, Stage
from mlpcm_jax.training.validation import SHAPES_SHOWN, Report

_RAYS = 12_000
_TILT = 0.04  # Radians, of a sensor that is carried.


@functools.lru_cache(maxsize=100_000)
def _scan(config: PlacesRunConfig, number: int, which: int) -> np.ndarray:
    """(N, 3), filtered. The first places are kept for validation."""
    seeds = [config.seed, number]
    place = simulation.any_place(np.random.default_rng([*seeds, 0]))
    sensor = simulation.any_sensor(np.random.default_rng([*seeds, 1, which // 2]), _RAYS)
    random = np.random.default_rng([*seeds, 2, which])
    position = simulation.nearby(place, random, config.places.reach)
    sweep = simulation.scan(place, sensor, random, position, random.uniform(0, 2 * np.pi))[0]
    return filtered(sweep, None, config.model.filters, 0, "a simulated sweep")[0].points


@dataclass(frozen=True)
class _Pairs:
    """As `Batches`, but a row holds two scans side by side."""

    config: PlacesRunConfig

    def _pair(self, number: int, points: int, random: np.random.Generator) -> np.ndarray:
        """Stretching both alike makes another place."""
        stretch, scans = np.exp(random.normal(0, 0.2, 3)), []
        for which in random.choice(self.config.places.scans, 2, replace=False).tolist():
            scan = _scan(self.config, number, which)
            # Someone stands in the way.
            seen = scan[
                (np.arctan2(scan[:, 1], scan[:, 0]) - random.uniform(0, 7)) % (2 * np.pi) > random.exponential(0.2)
            ]
            tilt = Rotation.from_rotvec(random.normal(0, _TILT, 3) * random.random()).as_matrix()
            scans.append(
                downsample(seen if len(seen) else scan, points, int(random.integers(2**31))) @ tilt * stretch[[0, 0, 2]]
            )
        return np.hstack(scans)

    def draw(self, step: int, batch: int, points: int, shard: slice = slice(None)) -> np.ndarray:
        config, seeds = self.config, [self.config.seed, step]
        order = np.random.default_rng(seeds).permutation(config.data.builtin_shapes)
        numbers = (config.report.validation_shapes + np.resize(order, batch)).tolist()
        pairs = [self._pair(numbers[row], points, np.random.default_rng([*seeds, row])) for row in range(batch)[shard]]
        return np.array(pairs, np.float32)


class PlacesStage(NormalizedStage[PlacesRunConfig]):
    name, channels = "places", 6

    @property
    def model_groups(self) -> tuple[str, ...]:
        return ("points", "filters")

    def init(self, frozen: Weights, points: Array, key: Array) -> Weights:
        return {"lila": Places().init(key, points[..., :3])["params"]}

    def forward(self, params: Weights, points: Array, key: Array) -> tuple[Any, Weights]:
        scans = points.reshape(*points.shape[:2], 2, 3).swapaxes(1, 2).reshape(-1, points.shape[1], 3)
        return Places().apply({"params": params}, scans, mutable=STATISTICS)  # type: ignore[return-value]

    def loss(self, weights: Weights, inputs: Inputs) -> tuple[Array, Metrics]:
        """InfoNCE (van den Oord et al., 2018). Each scan's partner is its neighbour in the batch."""
        features, _ = self.forward(weights["lila"], inputs.points, inputs.key)
        partners = np.arange(len(features)) ^ 1
        logits = product(features, features.T) / self.config.places.temperature - 1e4 * jnp.eye(len(features))
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, partners).mean()
        return loss, {"found": (logits.argmax(1) == partners).mean()}

    def validate(self, model: PlacesModel, unseen: np.ndarray) -> Report:
        """How often a scan finds its place among the unseen ones, with the same sensor and with another."""
        config, count = self.config, self.config.model.input_points
        first, *others = (
            model.embed([downsample(_scan(config, i, which), count) for i in range(config.report.validation_shapes)])
            for which in range(min(3, config.places.scans))
        )
        found = [float(np.mean(cdist(x, first).argmin(1) == np.arange(len(first)))) for x in others]
        scores = dict(zip(("found", "found_by_another_sensor"), found, strict=False))
        return Report(scores, {"places": model.frame(unseen).apply(unseen)[:SHAPES_SHOWN]}, unseen)


class PlacesRecipe(Recipe[PlacesRunConfig]):
    config_type, model_type = PlacesRunConfig, PlacesModel

    def stages(self) -> list[Stage]:
        return [PlacesStage(self.config)]

    @property
    def validation_points(self) -> int:
        return self.config.model.input_points

    def dataset(self) -> Dataset:
        count = self.config.model.input_points
        shown = [Shape(f"place#{i}", downsample(_scan(self.config, i, 0), count)) for i in range(SHAPES_SHOWN)]
        return Dataset(shown, shown, "simulated places")

    def batches(self, shapes: Any, normalization: Normalization) -> Any:
        return _Pairs(self.config)

    def finetuning_changes(self, init: Trained) -> dict[str, Any]:
        return {}
