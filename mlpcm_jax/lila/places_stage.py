"""How features of places are learned: two scans of one simulated place must lie nearer than those of any other."""

import dataclasses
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
from mlpcm_jax.lidar.sweeps import filtered, lowest_of_columns
from mlpcm_jax.lila.config import PlacesRunConfig
from mlpcm_jax.lila.network import STATISTICS
from mlpcm_jax.lila.places import Places, PlacesModel
from mlpcm_jax.lila.stage import NormalizedStage
from mlpcm_jax.trained import Trained
from mlpcm_jax.training.recipe import Recipe
from mlpcm_jax.training.stage import Inputs, Metrics, Stage
from mlpcm_jax.training.validation import SHAPES_SHOWN, Report

_RAYS = 16_000
_RANKING = 2.0
_TILT = 0.04  # Radians, of a sensor that is carried.


@functools.lru_cache(maxsize=100_000)
def _scan(config: PlacesRunConfig, number: int, which: int) -> np.ndarray:
    """(N, 3) without the ground. The first places are kept for validation."""
    seeds = [config.seed, number]
    place = simulation.any_place(np.random.default_rng([*seeds, 0]))
    sensor = simulation.any_sensor(np.random.default_rng([*seeds, 1, which // 2]), _RAYS)
    random = np.random.default_rng([*seeds, 2, which])
    position = simulation.nearby(place, random, config.places.reach)
    sweep = simulation.scan(place, sensor, random, position, random.uniform(0, 2 * np.pi))[0]
    filters = dataclasses.replace(config.model.filters, cell=0.0, max_range=0.0)
    return filtered(sweep, None, filters, 0, "a simulated sweep")[0].points


def _seen(config: PlacesRunConfig, scan: np.ndarray, count: int, seed: int = 0) -> np.ndarray:
    """The rest of the filters."""
    filters = config.model.filters
    scan = scan[np.hypot(scan[:, 0], scan[:, 1]) <= (filters.max_range or np.inf)]
    scan = scan if len(scan) else np.zeros((1, 3))
    return downsample(scan[lowest_of_columns(scan, filters.cell)] if filters.cell else scan, count, seed)


@dataclass(frozen=True)
class _Triples:
    """As `Batches`, but a row holds a scan, another of its place, and the first once more, moved and sampled anew."""

    config: PlacesRunConfig

    def _row(self, number: int, points: int, random: np.random.Generator) -> np.ndarray:
        config = self.config
        stretch = np.exp(random.normal(0, 0.2, 2))[[0, 0, 1]]  # Of all alike, which makes another place.
        first, second = (
            _scan(config, number, i) * stretch for i in random.permutation(config.places.scans)[:2].tolist()
        )
        # The second is tilted, and someone stands in its way.
        bearings = (np.arctan2(second[:, 1], second[:, 0]) - random.uniform(0, 2 * np.pi)) % (2 * np.pi)
        second = Rotation.from_rotvec(random.normal(0, _TILT, 3) * random.random()).apply(second)
        second = second[bearings > random.exponential(0.2)]
        again = first[random.random(len(first)) < random.uniform(0.5, 1)] + random.normal(0, [1.5, 1.5, 0])
        turned = (Rotation.from_euler("z", random.uniform(0, 7)).apply(x) for x in (first, second, again))
        return np.hstack([_seen(config, scan, points, int(random.integers(2**31))) for scan in turned])

    def draw(self, step: int, batch: int, points: int, shard: slice = slice(None)) -> np.ndarray:
        config, seeds = self.config, [self.config.seed, step]
        order = np.random.default_rng(seeds).permutation(config.data.builtin_shapes)
        numbers = (config.report.validation_shapes + np.resize(order, batch)).tolist()
        rows = [self._row(numbers[row], points, np.random.default_rng([*seeds, row])) for row in range(batch)[shard]]
        return np.array(rows, np.float32)


class PlacesStage(NormalizedStage[PlacesRunConfig]):
    name, channels = "places", 9

    @property
    def model_groups(self) -> tuple[str, ...]:
        return ("points", "filters")

    def init(self, frozen: Weights, points: Array, key: Array) -> Weights:
        return {"lila": Places().init(key, points[..., :3])["params"]}

    def forward(self, params: Weights, points: Array, key: Array) -> tuple[Any, Weights]:
        scans = points.reshape(*points.shape[:2], 3, 3).swapaxes(1, 2).reshape(-1, points.shape[1], 3)
        return Places().apply({"params": params}, scans, mutable=STATISTICS)  # type: ignore[return-value]

    def loss(self, weights: Weights, inputs: Inputs) -> tuple[Array, Metrics]:
        """InfoNCE (van den Oord et al., 2018) finds the place. A second term ranks the sweeps within it."""
        features, _ = self.forward(weights["lila"], inputs.points, inputs.key)
        first, second, again = features.reshape(-1, 3, features.shape[-1]).swapaxes(0, 1)
        logits, own = product(first, second.T) / self.config.places.temperature, np.arange(len(first))
        place = sum(optax.softmax_cross_entropy_with_integer_labels(x, own).mean() for x in (logits, logits.T)) / 2
        ratio = ((first - again) ** 2).sum(-1) / (((first - second) ** 2).sum(-1) + 1e-6)
        return place + _RANKING * jnp.log1p(ratio).mean(), {
            "found": (logits.argmax(1) == own).mean(),
            "ratio": ratio.mean(),
        }

    def validate(self, model: PlacesModel, unseen: np.ndarray) -> Report:
        """How often a scan finds its place among the unseen ones, with the same sensor and with another."""
        config, count = self.config, self.config.model.input_points
        first, *others = (
            model.embed([_seen(config, _scan(config, i, which), count) for i in range(config.report.validation_shapes)])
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
        shown = [Shape(f"place#{i}", _seen(self.config, _scan(self.config, i, 0), count)) for i in range(SHAPES_SHOWN)]
        return Dataset(shown, shown, "simulated places")

    def batches(self, shapes: Any, normalization: Normalization) -> Any:
        return _Triples(self.config)

    def finetuning_changes(self, init: Trained) -> dict[str, Any]:
        return {}
