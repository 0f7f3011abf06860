"""The space that a cloud shuts in. The network sees only near the points, and one pinhole would leave that hollow."""

from collections.abc import Callable

import numpy as np
from scipy import ndimage

_MOST_CELLS = 96  # Along the cloud's longest side.
# In units.
_CELL = 0.6
_WALL = 1.25  # The radius of a ball that cannot get in.


def enclosure(points: np.ndarray, units: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """What says of places (Q, 3) whether the points (N, 3) shut them in, (Q,)."""
    cell = max(_CELL * np.median(units), np.ptp(points, axis=0).max() / _MOST_CELLS)
    radii = np.clip(_WALL * units / cell, 1.5, _MOST_CELLS / 8)
    margin = np.ceil(radii.max()) + 1
    corner = points.min(0) - margin * cell
    cells = ((points - corner) / cell).astype(int)
    walls = np.zeros(cells.max(0) + int(margin) + 1, np.float32)
    walls[*cells.T] = radii
    gaps, nearest = ndimage.distance_transform_edt(walls == 0, return_indices=True)
    spaces = ndimage.label(gaps > walls[*nearest], np.ones((3, 3, 3)))[0]
    # A cell in a wall goes with the nearest space.
    nearest = ndimage.distance_transform_edt(spaces == 0, return_distances=False, return_indices=True)
    is_shut_in = spaces[*nearest] != spaces[0, 0, 0]

    def is_enclosed(places: np.ndarray) -> np.ndarray:
        return is_shut_in[*np.clip(((places - corner) / cell).astype(int), 0, np.array(walls.shape) - 1).T]

    return is_enclosed
