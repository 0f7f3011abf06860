"""Training batches, which depend only on the seed and the step, whether the shapes are in memory or on disk."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from mlpcm_jax.data.config import DataConfig
from mlpcm_jax.data.normalization import Normalization
from mlpcm_jax.data.reading import Shape


@functools.lru_cache(maxsize=4)
def _epoch_order(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(size)


class Batches:
    def __init__(self, shapes: Sequence[Shape], normalization: Normalization, config: DataConfig, seed: int) -> None:
        def shuffled(index: int) -> np.ndarray:
            cloud = shapes[index].points
            normalized = normalization.frame(cloud).apply(cloud[: config.pool or None])
            return normalized.take(np.random.default_rng([seed, 1, index]).permutation(len(normalized)), 0)

        self._cloud = [*map(shuffled, range(len(shapes)))].__getitem__ if isinstance(shapes, list) else shuffled
        self._count, self._config, self._seed = len(shapes), config, seed

    def _augmentations(self, random: np.random.Generator, batch: int) -> np.ndarray:
        """(batch, 3, 3): stretch, mirror, then turn."""
        config = self._config
        factors = 1 + config.stretch * random.uniform(-1, 1, (batch, 3))
        if config.mirror != "none":
            factors[:, "xyz".index(config.mirror)] *= random.choice([-1, 1], batch)
        turns = np.tile(np.eye(3), (batch, 1, 1))
        if config.rotate == "any":
            turns = Rotation.from_quat(random.normal(size=(batch, 4))).as_matrix()
        elif config.rotate != "none":
            i, j = np.delete(np.arange(3), "xyz".index(config.rotate))
            angle = random.uniform(0, 2 * np.pi, batch)
            turns[:, i, i] = turns[:, j, j] = np.cos(angle)
            turns[:, i, j], turns[:, j, i] = np.sin(angle), -np.sin(angle)
        return (factors[:, :, None] * turns).astype(np.float32)

    def shapes(self, step: int, batch: int, shard: slice = slice(None)) -> list[int]:
        """Which shapes make the rows `shard` of that step's batch. Every shape comes once an epoch."""
        positions = (divmod(step * batch + row, self._count) for row in range(batch)[shard])
        return [int(_epoch_order(self._seed, epoch, self._count)[position]) for epoch, position in positions]

    def draw(self, step: int, batch: int, points: int, shard: slice = slice(None)) -> np.ndarray:
        """The rows `shard` of a (batch, points, 3) float32 batch; only their shapes are read.

        A shape comes each time as a fresh subset of its points.
        """
        random = np.random.default_rng([self._seed, 2, step])
        choices, matrices = random.random((batch, 2)).tolist(), self._augmentations(random, batch)
        rows, steps = range(batch)[shard], np.arange(points)
        drawn = np.empty((len(rows), points, 3), np.float32)
        for out, row, index in zip(drawn, rows, self.shapes(step, batch, shard), strict=True):
            cloud = self._cloud(index)
            # The cloud is shuffled already, so a stride coprime to its size draws without replacement, and without
            # a sort. A cloud with too few points gives all of them and then repeats.
            start, stride = (int(choice * len(cloud)) for choice in choices[row])
            while math.gcd(stride, len(cloud)) > 1:
                stride += 1
            np.matmul(cloud.take((start + stride * steps) % len(cloud), 0), matrices[row], out=out)
        return drawn
