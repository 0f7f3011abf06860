"""Training batches, which depend only on the seed and the step."""

import functools
import hashlib
from collections.abc import Sequence

import numpy as np

from mlpcm_jax.data.config import DataConfig
from mlpcm_jax.data.normalization import Normalization


@functools.lru_cache(maxsize=4)
def _epoch_order(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(size)


class Batches:
    """Normalised clouds of any sizes, held in memory."""

    def __init__(
        self, clouds: Sequence[np.ndarray], normalization: Normalization, config: DataConfig, seed: int
    ) -> None:
        shuffle = np.random.default_rng([seed, 1])
        kept = [normalization.frame(cloud).apply(cloud[: config.pool or None]) for cloud in clouds]
        self._points = np.concatenate([cloud[shuffle.permutation(len(cloud))] for cloud in kept])
        self._sizes = np.array([len(cloud) for cloud in kept])
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._config, self._seed = config, seed

    def digest(self) -> str:
        """Changes whenever the shapes do."""
        return hashlib.sha256(self._points.data).hexdigest()

    def draw(self, step: int, batch: int, points: int) -> np.ndarray:
        """(batch, points, 3) float32. Every shape comes once an epoch, each time as a fresh subset of its points."""
        count, random = len(self._sizes), np.random.default_rng([self._seed, 2, step])
        positions = range(step * batch, (step + 1) * batch)
        shapes = [_epoch_order(self._seed, position // count, count)[position % count] for position in positions]
        sizes = self._sizes[shapes, None]
        # Rows are shuffled already, so a stride coprime to the size draws without replacement, and without a sort.
        # A cloud with too few points gives all of them and then repeats.
        stride = random.integers(1, sizes + 1)
        while (shared := np.gcd(stride, sizes) > 1).any():
            stride += shared
        rows = (random.integers(sizes) + stride * np.arange(points)) % sizes + self._starts[shapes, None]

        factors = 1 + self._config.stretch * random.uniform(-1, 1, (batch, 1, 3))
        if self._config.mirror != "none":
            factors[:, 0, "xyz".index(self._config.mirror)] *= random.choice([-1, 1], batch)
        return self._points.take(rows, 0) * factors.astype(np.float32)
