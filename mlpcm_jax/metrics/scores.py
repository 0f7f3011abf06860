"""Scores of a generated set against a reference set, from distances or occupancy counts."""

import functools
from collections.abc import Callable

import numpy as np
from scipy.spatial import KDTree
from scipy.special import entr

_LATTICE = 28
_RESAMPLES = 100

Statistic = Callable[[np.ndarray, np.ndarray], dict[str, float]]
"""(which reference shapes, which generated shapes) -> scores."""


def set_scores(within_reference: np.ndarray, across: np.ndarray, within_generated: np.ndarray) -> dict[str, float]:
    """1-NNA, COV and MMD from (R, R), (R, G) and (G, G) distances, with LION's conventions for asymmetric ones."""
    count = len(across)
    pooled = np.block([[within_reference, across], [across.T, within_generated]])
    np.fill_diagonal(pooled, np.inf)
    is_reference = np.arange(len(pooled)) < count
    right = is_reference[pooled.argmin(0)] == is_reference
    return {
        "1nna": float(right.mean()),
        "cov": len(np.unique(across.argmin(0))) / count,
        "mmd": float(across.min(1).mean()),
        "1nna_reference": float(right[:count].mean()),
        "1nna_generated": float(right[count:].mean()),
    }


@functools.cache
def _lattice() -> KDTree:
    nodes = np.indices((_LATTICE,) * 3).reshape(3, -1).T / (_LATTICE - 1) - 0.5
    # In float32, as the peers have them: that decides where a coordinate of exactly 0, between two nodes, goes.
    return KDTree(nodes[np.linalg.norm(nodes, axis=1) <= 0.5].astype(np.float32))


def occupancy(clouds: np.ndarray) -> np.ndarray:
    """(S, N, 3) -> (S, nodes): how many points are nearest to each node of a lattice in the ball of radius 0.5."""
    nearest = _lattice().query(clouds, workers=-1)[1]
    return np.stack([np.bincount(row, minlength=_lattice().n).astype(np.int32) for row in nearest])


def jensen_shannon(a: np.ndarray, b: np.ndarray) -> float:
    """The divergence in bits between two histograms."""
    p, q = a / a.sum(), b / b.sum()
    return max(0.0, float((entr((p + q) / 2) - (entr(p) + entr(q)) / 2).sum() / np.log(2)))


def standard_errors(statistic: Statistic, count: int, random: np.random.Generator) -> dict[str, float]:
    """How much each score would vary between draws of `count` shapes a side.

    Disjoint halves of the sets are independent draws, each with twice the variance, so their scores differ by two
    standard errors. The bootstrap cannot be used, because a shape drawn twice is its own nearest neighbour.
    """
    if count < 4:
        return {}
    gaps = []
    for _ in range(_RESAMPLES):
        halves = (np.sort(random.permutation(count)[: count // 2 * 2].reshape(2, -1)) for _ in range(2))
        first, second = map(statistic, *halves)
        gaps.append([first[name] - second[name] for name in first])
    return dict(zip(first, (np.sqrt(np.mean(np.square(gaps), 0)) / 2).tolist(), strict=True))
