"""Fewer of a cloud's points."""

import numpy as np


def downsample(points: np.ndarray, count: int, seed: int = 0) -> np.ndarray:
    """(N, 3) -> (count, 3) at random, in their order. Too few points are all taken, and then repeated."""
    rows = np.sort(np.random.default_rng(seed).choice(len(points), min(count, len(points)), replace=False))
    return points[np.resize(rows, count)]
