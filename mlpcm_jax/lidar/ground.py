"""Ground segmentation, for any sensor and without its height. Lengths are metres.

RANSAC finds the dominant plane, as in the paper. By default the ground then grows outwards from it, a region at a time.
"""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from mlpcm_jax.runtime.checks import require

_FARTHEST_SENSOR = 70.0  # From the origin. A cloud that lies mostly farther out is in map coordinates.
_MOST_TILT = 0.5  # The slope of the dominant plane.
_HYPOTHESES = 128  # Planes that RANSAC tries.
_VOTERS = 512  # Cells that judge them.
_ON_PLANE = 0.1  # How far from a plane a cell votes for it.
_OFF_PLANE = 0.35  # And how far under or over it a cell lies clear of it.
_FEWEST_SEEDS = 20
_LEAST_SPREADS = (0.2, 1.0)  # The standard deviations of ground along its narrower and wider direction.


def _dominant_plane(lowest: np.ndarray, is_open: np.ndarray) -> np.ndarray | None:
    """(a, b, c) of z = a x + b y + c, from each cell's lowest point (C, 3), or None if no plane is level enough."""
    random = np.random.default_rng(0)
    chosen = random.integers(len(lowest), size=_VOTERS)
    voters, seeds = lowest[chosen], lowest.compress(is_open, 0) if is_open.any() else lowest
    # A ceiling may have most of the cells, so the hypotheses come from ever lower ones.
    seeds = seeds[np.argsort(seeds[:: -(-len(seeds) // 2048), 2]) * -(-len(seeds) // 2048)]
    first, second, third = seeds[
        (random.random((3, _HYPOTHESES)) * np.geomspace(0.03, 1, _HYPOTHESES) * len(seeds)).astype(int)
    ]
    normals = np.cross(second - first, third - first)
    level = np.hypot(*normals.T[:2]) < _MOST_TILT * np.abs(normals[:, 2])
    if not level.any():
        return None
    normals = normals[level] / normals[level, 2:]
    heights = np.einsum("hc,cv->hv", normals, voters.T.copy()) - (normals * first[level]).sum(1, keepdims=True)
    on = (np.abs(heights) < _ON_PLANE) & is_open[chosen]
    under, over = (heights < -_OFF_PLANE).sum(1), ((heights > _OFF_PLANE) & ~is_open[chosen]).sum(1)
    # Things stand on the ground, and hang under a ceiling.
    votes = np.where(under > 5 * over + _VOTERS / 20, -np.inf, on.sum(1) - under)
    best = votes.argmax()
    inliers = seeds[np.abs((seeds - first[level][best]) @ normals[best]) < _ON_PLANE].astype(np.float64)
    return np.linalg.lstsq(np.c_[inliers[:, :2], np.ones(len(inliers))], inliers[:, 2])[0]


def _is_wide(seeds: np.ndarray) -> bool:
    enough = len(seeds) >= _FEWEST_SEEDS
    return enough and bool((np.linalg.eigvalsh(np.cov(seeds[:, 0], seeds[:, 1])) > np.square(_LEAST_SPREADS)).all())


def _is_ground(x: np.ndarray, y: np.ndarray, z: np.ndarray, method: str) -> np.ndarray:
    from mlpcm_jax.lidar import cells  # Numba is slow to import.

    cell_of, rows, regions, is_open = cells.fill(cells.grid_indices(x, y), x, y, z)
    lowest, nothing = rows[:, :3], np.zeros(len(x), bool)
    if (plane := _dominant_plane(lowest, is_open)) is None:
        return nothing
    if method == "plane":
        a, b, c = plane.tolist()
        found = _is_wide(lowest[is_open & (np.abs(lowest @ [-a, -b, 1] - c) < _ON_PLANE)])
        return z - (a * x + b * y + c) < cells.THICKNESS if found else nothing
    planes, is_seed = cells.grow(rows, regions, is_open, plane)
    found = _is_wide(lowest.compress(is_seed, 0))
    return cells.on_surface(x, y, z, cell_of, rows, regions, is_open, planes, is_seed) if found else nothing


def ground_mask(points: ArrayLike, method: Literal["regions", "plane"] = "regions") -> np.ndarray:
    """(N, 3) or (N, 3 + C) -> (N,) bool: the points on the ground. A cloud without ground has none.

    "plane" is the paper's single RANSAC plane. "regions" follows slopes, camber and kerbs. Missing returns, at the
    origin or not finite, are never ground.
    """
    cloud = np.asarray(points)
    require(cloud.ndim == 2 and cloud.shape[1] >= 3, f"points must have shape (N, 3) or (N, 3 + C), not {cloud.shape}")
    require(method in ("regions", "plane"), f'method must be "regions" or "plane", not {method!r}')
    mask = np.zeros(len(cloud), bool)
    x, y, z = (np.ascontiguousarray(cloud[:, i], np.result_type(cloud.dtype, np.float32)) for i in range(3))
    size = np.abs(x) + np.abs(y) + np.abs(z)
    returned = (size > 0) & (size < np.inf)
    if not (complete := returned.all()):
        x, y, z = x[returned], y[returned], z[returned]
    if len(x) < _FEWEST_SEEDS:
        return mask
    if 2 * np.count_nonzero(size > _FARTHEST_SENSOR) > len(x):
        x, y, z = (values - np.median(values) for values in (x, y, z))
    x, y, z = (values.astype(np.float32, copy=False) for values in (x, y, z))
    found = _is_ground(x, y, z, method)
    if complete:
        return found
    mask[returned] = found
    return mask
