"""What the network is told about each point beside its place: the local unit of length, and from where it is seen.

Neighbours cannot show which side of a wide flat face is inside. The open side can be seen from afar, a sheet is seen
from both, and an inner face from neither.
"""

import numpy as np
from scipy.spatial import KDTree

from mlpcm_jax.runtime.compiled import compiled

CHANNELS = 8
"""Of a row: the point, its unit, the mean direction from which it is seen, and the fraction of directions."""

NEIGHBOURS = 16
_SMOOTHING = 4  # Rounds of averaging over them.
_UNIT_RANGE = (0.5, 32.0)  # Beside the median.
_AXES = 24  # Each is looked along both ways.
_MOST_PIXELS = 1024  # Along a side.
# In units.
_PIXEL = 0.25
_DISC = 0.55  # The radius within which a point hides others.
_DEPTH = 1.0  # How far behind it they must be.


def units(points: np.ndarray) -> np.ndarray:
    """(N, 3) -> (N,): about the distance to the 16th neighbour, varying smoothly."""
    distances, index = KDTree(points).query(points, min(NEIGHBOURS + 1, len(points)))
    logs = np.log(np.maximum(distances[:, -1], 1e-9))
    logs = np.clip(logs, *(np.median(logs) + np.log(_UNIT_RANGE)))
    for _ in range(_SMOOTHING):
        logs = logs[index].mean(1)
    return np.exp(logs).astype(np.float32)


def _frames() -> np.ndarray:
    """(_AXES, 3, 3): rotations whose last columns spread evenly over a hemisphere, on a Fibonacci spiral."""
    height, angle = (np.arange(_AXES) + 0.5) / _AXES, np.arange(_AXES) * np.pi * (3 - 5**0.5)
    across = np.stack([-np.sin(angle), np.cos(angle), 0 * angle], -1)
    axis = np.stack([np.cos(angle), np.sin(angle), 0 * angle], -1) * np.sqrt(1 - height**2)[:, None]
    axis[:, 2] = height
    return np.stack([across, np.cross(axis, across), axis], -1).astype(np.float32)


@compiled
def _seen(places: np.ndarray, sizes: np.ndarray, side: int) -> np.ndarray:
    """(N, 3) in pixels, (N,) units in pixels -> (N, 2): whether each is seen from +Z, and from -Z."""
    fronts, seen = np.full((side, side, 2), -np.inf, np.float32), np.empty((len(places), 2), np.bool_)
    for i in range(len(places)):
        x, y, z = places[i]
        radius = _DISC * sizes[i]
        for row in range(max(0, int(x - radius)), min(side, int(x + radius) + 1)):
            half = np.sqrt(max(0.0, radius**2 - (row + 0.5 - x) ** 2))
            for column in range(max(0, int(y - half + 0.5)), min(side, int(y + half + 0.5))):
                fronts[row, column, 0] = max(fronts[row, column, 0], z)
                fronts[row, column, 1] = max(fronts[row, column, 1], -z)
    for i in range(len(places)):
        x, y, z = places[i]
        seen[i, 0] = z + _DEPTH * sizes[i] >= fronts[int(x), int(y), 0]
        seen[i, 1] = _DEPTH * sizes[i] - z >= fronts[int(x), int(y), 1]
    return seen


def seen_along(points: np.ndarray, unit: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """(N, 2): whether each point is seen from either end of the last column of `frame` (3, 3)."""
    places = points @ frame
    places -= places.min(0)
    pixel = max(_PIXEL * np.median(unit), places[:, :2].max() / _MOST_PIXELS)
    places = (places / pixel).astype(np.float32)
    return _seen(places, (unit / pixel).astype(np.float32), int(places[:, :2].max()) + 1)


def rows(points: np.ndarray) -> np.ndarray:
    """(N, 3) -> (N, `CHANNELS`) float32."""
    unit, frames = units(points), _frames()
    seen = np.stack([seen_along(points, unit, frame) for frame in frames], 1).astype(np.float32)
    towards = (seen[..., 0] - seen[..., 1]) @ frames[:, :, 2] / (2 * _AXES)
    return np.column_stack([points, unit, 4 * towards, 2 * seen.mean((1, 2))]).astype(np.float32)


def padded(rows: np.ndarray, count: int) -> np.ndarray:
    """(N, `CHANNELS`) -> (count, `CHANNELS`), followed by copies that are too far away to matter."""
    table = np.resize(rows, (count, CHANNELS))
    table[:, 0] += np.arange(count) // len(rows) * 4 * np.ptp(rows[:, :3], axis=0).max()
    return table
