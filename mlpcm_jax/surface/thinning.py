"""Brings any cloud to what the network learned from: points that look like a surface among their 16 nearest.

A dense cloud is averaged in voxels, which takes out noise, evens out scan lines and bounds the work.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from mlpcm_jax.geometry.subsets import downsample
from mlpcm_jax.surface import cues

FEWEST_POINTS = cues.NEIGHBOURS + 1

_GAP = 0.25  # Of a cloud's longest side: parts with so much space between them are meshed apart.
_MOST_WORK = 50_000  # In points of even density.
_KEPT_WHOLE = 3000  # Points.
_FEWEST_VOXELS = 1000
_GROWTH = 1.3  # From one size of voxel to the next.
_VOXEL = 0.54  # In the units of the voxels' means.
_GOOD_ENOUGH = 0.8  # Of the best size's fraction of flat neighbourhoods.
_PROBES = 2000
# Voxels that lie along a flat face would leave a perfect lattice on it, which the network has never seen.
_SLANT = Rotation.from_rotvec([0.5, 0.7, 0.3]).as_matrix()
_SPARSE_PROBES = 300
_SLOPE = 0.08  # At which units may shrink along the surface.
_STEP = 2.5  # Between units, beyond which the network has seen none.


def groups(points: np.ndarray) -> Iterator[np.ndarray]:
    """The parts of (N, 3) that lie far apart, without those too small to have a surface."""
    waiting = [points]
    while waiting:
        points = waiting.pop()
        if len(points) < FEWEST_POINTS:
            continue
        ordered = np.sort(points.T)
        gaps = np.diff(ordered)
        axis, at = np.unravel_index(gaps.argmax(), gaps.shape)
        if gaps[axis, at] > _GAP * (ordered[:, -1] - ordered[:, 0]).max():
            is_before = points[:, axis] <= ordered[axis, at]
            waiting += [points[is_before], points[~is_before]]
        else:
            yield points


def finest(units: np.ndarray) -> float:
    """The unit that the grid is made for."""
    return float(np.quantile(units, 0.15))


def _spread(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """(C, 2): the two lesser variances of the points around each of `centres`, over the greatest."""
    near = points[KDTree(points).query(centres, FEWEST_POINTS)[1]]
    near = near - near.mean(1, keepdims=True)
    variances = np.linalg.eigvalsh(near.swapaxes(1, 2) @ near)
    return variances[:, :2] / variances[:, 2:]


def _without_dust(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Drops points that are both sparse and scattered in all directions. With the rest come their units."""
    units = cues.units(points)
    sparse = np.flatnonzero(units > 2.5 * np.median(units))
    if len(sparse) < FEWEST_POINTS:
        return points, units
    around = KDTree(points[sparse]).query(points[sparse], FEWEST_POINTS)[1]
    dust = sparse[np.median(_spread(points, points[sparse])[around, 0], 1) > 0.17]
    return np.delete(points, dust, 0), np.delete(units, dust)


def _graded(points: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Thins dense points that border on far sparser ones, whose neighbours would otherwise all lie to one side."""
    sparse = np.flatnonzero(units > _STEP * finest(units))
    if len(sparse) < 4 * FEWEST_POINTS:
        return points
    probes = downsample(sparse, min(len(sparse), _SPARSE_PROBES))
    wanted = (units[probes] - _SLOPE * cdist(points, points[probes])).max(1)
    # One point of each voxel, whose size goes with the unit. Thinning at random would open holes on the sparse side.
    crowded = np.flatnonzero(wanted > _GROWTH * units)
    levels = np.floor(np.log(_VOXEL * wanted[crowded, None]) / np.log(_GROWTH))
    firsts = np.unique(np.hstack([levels, points[crowded] // _GROWTH**levels]), axis=0, return_index=True)[1]
    return np.delete(points, np.delete(crowded, firsts), 0)


def _voxel_means(points: np.ndarray, side: float) -> np.ndarray:
    slanted = points @ _SLANT
    cells = ((slanted - slanted.min(0)) / side).astype(np.int64)
    _, voxel, counts = np.unique(cells @ (1 << 21 * np.arange(3)), return_inverse=True, return_counts=True)
    means = np.stack([np.bincount(voxel, column) for column in points.T], 1) / counts[:, None]
    # A voxel with far fewer points than one beside it holds only the tail of that one's noise, or a corner of it.
    beside = KDTree(means).query(means, 8, distance_upper_bound=side)[1]
    return means[8 * counts > np.append(counts, 0)[beside].max(1)]


def _choices(points: np.ndarray) -> Iterator[np.ndarray]:
    """Ever coarser versions of a cloud."""
    some = downsample(points, min(len(points), 2 * _MOST_WORK))
    if len(some) == len(points):
        yield points
    side = _VOXEL * finest(cues.units(some))
    for step in itertools.count(1):
        yield _voxel_means(points, side * _GROWTH**step)


def thinned(points: np.ndarray) -> np.ndarray:
    """(N, 3), all distinct -> (M, 3): the finest version that is affordable, and about as flat as any."""
    found: list[tuple[np.ndarray, Any]] = []
    for choice in _choices(points):
        if len(choice) < (_FEWEST_VOXELS if found else FEWEST_POINTS):
            break
        if len(choice) > 2 * _MOST_WORK:
            continue
        choice, units = _without_dust(choice)
        if ((units / finest(units)) ** 2).sum() > _MOST_WORK:
            continue
        if not found and len(choice) <= _KEPT_WHOLE:
            return _graded(choice, units)
        thinnest, middle = _spread(choice, downsample(choice, _PROBES)).T
        found.append((_graded(choice, units), np.mean((thinnest < 0.06) & (middle > 0.25))))
    best = max((flat for _, flat in found), default=0)
    return next((choice for choice, flat in found if flat >= _GOOD_ENOUGH * best), points[:0])
