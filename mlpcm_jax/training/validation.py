"""How a stage is judged while it trains."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mlpcm_jax.data.reading import Shape

SHAPES_SHOWN = 8

Metric = Callable[[np.ndarray, np.ndarray], float]
"""A user's score of (samples or reconstructions, validation shapes), both (B, N, 3) in the data's units."""


class Report(NamedTuple):
    scores: dict[str, float]
    pictures: Mapping[str, Sequence[np.ndarray] | np.ndarray]
    """Titled groups of shapes, as `io.pictures.draw` takes them."""
    made: np.ndarray
    """(B, N, 3): what the model made, for a user's metrics."""

    def with_metrics(self, metrics: Mapping[str, Metric], unseen: np.ndarray) -> "Report":
        more = {name: float(metric(self.made, unseen)) for name, metric in metrics.items()}
        return self._replace(scores=self.scores | more)


def choose(shapes: Sequence[Shape], count: int, points: int) -> np.ndarray:
    """(count or fewer, points, 3): the same shapes and points in every run."""
    random = np.random.default_rng(0)
    indices = random.permutation(len(shapes))[:count].tolist()
    return np.stack([np.resize(random.permutation(shapes[i].points), (points, 3)) for i in indices])
