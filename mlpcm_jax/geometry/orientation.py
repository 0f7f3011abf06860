"""Which way shapes stand and face."""

import numpy as np
from scipy import ndimage, sparse
from scipy.spatial import ConvexHull, KDTree, QhullError

from mlpcm_jax.geometry.axes import Axis, about_y, basis, direction
from mlpcm_jax.geometry.frames import moment_frame

_FLAT = 0.25  # A scene this thin along Y or Z, beside its other spreads, lies on that axis.
_SYMMETRIC = 0.6  # A ratio of two axes' distances to the mirror image.
_BASE = 0.03  # The lowest fraction of a shape's height, on which it rests.
_SMALL_TURNS = np.radians(np.arange(-15, 15.1, 1.5))
_MIRRORED = 192  # Points.
_CLEARLY = 0.85  # The distance to the mirror image at the best turn, beside that at the widest.
_SIMILAR = 5  # Other shapes for each.
_BETTER_TURNED = 0.5  # A ratio of distances between two shapes, with one turned and as they are.


class Grid:
    """Cells over the cube from -`reach` to `reach`, in which clouds are compared as densities."""

    def __init__(self, side: int, reach: float) -> None:
        self.side, self.reach = side, reach

    def weights(self, clouds: np.ndarray, smooth: bool = True) -> sparse.csr_array:
        """(C, N, 3) -> (C, cells): each cloud's fraction in each cell, trilinear if `smooth` and else the nearest."""
        place = np.clip((clouds / self.reach + 1) * ((self.side - 1) / 2), 0, self.side - 1.001).astype(np.float32)
        low, strides = (place if smooth else place + 0.5).astype(np.int32), (self.side**2, self.side, 1)
        cells, shares = (
            (low @ np.array(strides, np.int32))[..., None],
            np.full((*low.shape[:2], 1), 1 / low.shape[1], "f4"),
        )
        for axis in range(3 * smooth):
            upper = shares * (place[..., axis, None] % 1)
            cells, shares = np.dstack([cells, cells + strides[axis]]), np.dstack([shares - upper, upper])
        starts = np.arange(len(clouds) + 1) * cells[0].size
        return sparse.csr_array((shares.ravel(), cells.ravel(), starts), (len(clouds), self.side**3))

    def densities(self, clouds: np.ndarray, blur: float) -> np.ndarray:
        """(C, N, 3) -> (C, cells), each adding up to about 1. `blur` is in cells."""
        counts = self.weights(clouds).toarray().reshape(-1, *[self.side] * 3)
        return ndimage.gaussian_filter(counts, blur, mode="constant", truncate=3, axes=(1, 2, 3)).reshape(
            len(clouds), -1
        )


def _area(points: np.ndarray) -> float:
    try:
        return ConvexHull(points).volume
    except QhullError:  # Too few, or all on a line.
        return 0.0


def _signs_of_up(cloud: np.ndarray, axis: int) -> tuple[float, float, float]:
    """Its thinness along `axis`, its distance from its mirror image, and how much of its outline it would rest on."""
    spreads, heights = np.subtract(*np.quantile(cloud, [0.95, 0.05], axis=0)), cloud[:, axis]
    outline, base = np.delete(cloud, axis, 1), heights <= heights.min() + _BASE * np.ptp(heights)
    mirrored = cloud * np.where(np.arange(3) == axis, -1, 1)
    thinness = spreads[axis] / (np.delete(spreads, axis).min() + 1e-9)
    return thinness, KDTree(cloud).query(mirrored)[0].mean(), _area(outline[base]) / (_area(outline) + 1e-9)


def guess_up(clouds: np.ndarray) -> Axis:
    """(S, N, 3) -> "y" or "z", which are what files use. A scene is thin that way, and an object is not symmetric."""
    signs = [[_signs_of_up(cloud, axis) for axis in (1, 2)] for cloud in moment_frame(clouds).apply(clouds)]
    thinness, asymmetry, support = np.median(signs, 0).T
    if thinness.min() < _FLAT:
        return "y" if thinness.argmin() == 0 else "z"
    if asymmetry.min() < _SYMMETRIC * asymmetry.max():
        return "y" if asymmetry.argmax() == 0 else "z"
    return "z" if support[1] > 1.2 * support[0] else "y"


def turn_to_mirror(cloud: np.ndarray) -> float:
    """The small turn about Y, in radians, that makes (N, 3) symmetric along X or Z, or 0 if none does."""
    centred, turns = cloud - cloud.mean(0), about_y(_SMALL_TURNS)
    mirrors = turns[:, None] * np.array([[-1, 1, 1], [1, 1, -1]])[:, None] @ turns[:, None].swapaxes(-1, -2)
    gaps = KDTree(centred).query(centred[:_MIRRORED] @ mirrors)[0].mean(-1)
    turn, plane = np.unravel_index(gaps.argmin(), gaps.shape)
    return float(_SMALL_TURNS[turn]) if gaps[turn, plane] < _CLEARLY * gaps[[0, -1], plane].min() else 0.0


def turned_apart(clouds: np.ndarray) -> float:
    """(S, N, 3) -> the fraction of pairs of similar shapes that would match clearly better if one were turned."""
    clouds, grid = moment_frame(clouds).apply(clouds), Grid(12, 3.0)
    headings = about_y(np.arange(12) * np.pi / 6)
    turns = [
        basis(direction(up)) @ turn @ basis(direction(to)).T for up, to in ("yy", "zz", "yz", "zy") for turn in headings
    ]
    given = np.sqrt(grid.densities(clouds, 0.7))
    # Hellinger's squared distance, by turn, shape and other shape. The first turn is none.
    distances = np.stack([1 - np.sqrt(grid.densities(clouds @ turn, 0.7)) @ given.T for turn in turns])
    best = distances.min(0) + np.diag(np.full(len(clouds), np.inf))
    pairs = np.arange(len(clouds))[:, None], best.argsort(1)[:, :_SIMILAR]
    return float(np.mean(best[pairs] + 1e-3 < _BETTER_TURNED * distances[0][pairs]))
