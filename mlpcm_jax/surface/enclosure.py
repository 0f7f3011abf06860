"""The space that a cloud shuts in. The network sees only near the points, and one pinhole would leave that hollow."""

from collections.abc import Callable

import numpy as np
from scipy import ndimage

_MOST_CELLS = 96  # Along the cloud's longest side.
# In units.
_CELL = 0.6
_WALL = 1.25  # The radius of a ball that cannot get in.


def enclosure(points: np.ndarray, units: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """What says of places (Q, 3), a unit or more from the points (N, 3), whether they are shut in, (Q,)."""
    cell = max(_CELL * np.median(units), np.ptp(points, axis=0).max() / _MOST_CELLS)
    radii = np.clip(_WALL * units / cell, 1.5, _MOST_CELLS / 8)
    margin = np.ceil(radii.max()) + 1
    corner = points.min(0) - margin * cell
    cells = ((points - corner) / cell).astype(int)
    walls = np.zeros(cells.max(0) + int(margin) + 1, np.float32)
    walls[*cells.T] = radii
    gaps, nearest = ndimage.distance_transform_edt(walls == 0, return_indices=True)
    spaces = ndimage.label(gaps > walls[*nearest])[0]
    is_shut_in = (spaces > 0) & (spaces != spaces[0, 0, 0])
    if is_shut_in.any():  # It takes the inner half of the walls.
        is_shut_in = ndimage.distance_transform_edt(~is_shut_in) <= gaps

    def is_enclosed(places: np.ndarray) -> np.ndarray:
        return is_shut_in[*np.clip(((places - corner) / cell).astype(int), 0, np.array(walls.shape) - 1).T]

    return is_enclosed
