"""Ground segmentation: one RANSAC plane, as in the paper, and by default a correction to it in each region."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from mlpcm_jax.runtime.checks import require

_THICKNESS = 0.15  # Metres above the surface that still count as ground.
_MOST_TILT = np.radians(25)
_HYPOTHESES = 256  # Planes that RANSAC tries.
_VOTERS = 2048  # Points that judge them.
_FEWEST_POINTS = 30
_LEAST_FRACTION = 0.1  # Of the voters, on the plane.
_LEAST_CONTRAST = 2.0  # Their ratio to those in the layer above.
_LEAST_SPREAD = 1.0  # Metres, across the plane's narrower direction.
_FITTED_POINTS = 32_768
# Regions are sectors of rings that widen with range, as the scan lines spread.
_FIRST_RING = 4.0  # Metres.
_RING_GROWTH = 1.3
_RINGS = 16
_SECTORS = 48
_KERB = 0.2  # Metres by which the ground may step up from one region to the next.
_GRADE = 0.12  # And the slope at which it may rise.


def _dominant_plane(points: np.ndarray) -> np.ndarray | None:
    """(N, 3) -> (a, b, c) of z = a x + b y + c, or None if no level plane is wide, well filled and at the bottom."""
    random = np.random.default_rng(0)
    voters = points[random.integers(len(points), size=_VOTERS)]
    low = voters[voters[:, 2] <= np.median(voters[:, 2])]
    first, second, third = low[random.integers(len(low), size=(3, _HYPOTHESES))]
    normals = np.cross(second - first, third - first)
    level = np.abs(normals[:, 2]) > np.cos(_MOST_TILT) * np.linalg.norm(normals, axis=1)
    if not level.any():
        return None
    normals = normals[level] / normals[level, 2:]
    heights = normals @ voters.T - (normals * first[level]).sum(1, keepdims=True)
    # Nothing lies under the ground, so points below a plane vote against it.
    votes = (np.abs(heights) < _THICKNESS).sum(1) - (heights < -3 * _THICKNESS).sum(1)
    height = heights[votes.argmax()]
    inliers = voters[np.abs(height) < _THICKNESS]
    # A cut through walls and cars also holds many points, but hardly more than the layer above it.
    above = np.sum(np.abs(height - 2 * _THICKNESS) < _THICKNESS)
    if votes.max() < _LEAST_FRACTION * _VOTERS or len(inliers) < _LEAST_CONTRAST * above:
        return None
    if np.linalg.eigvalsh(np.cov(inliers[:, :2].T))[0] < _LEAST_SPREAD**2:
        return None
    return np.linalg.lstsq(np.c_[inliers[:, :2], np.ones(len(inliers))], inliers[:, 2])[0]


def _fit_regions(region: np.ndarray, x: np.ndarray, y: np.ndarray, height: np.ndarray) -> np.ndarray:
    """(N,) each -> (3, regions): a, b and c of the ground's height, a x + b y + c, in each region."""
    count = _RINGS * _SECTORS
    sizes = np.bincount(region, minlength=count)
    # Each plane starts level at a low quantile, which a few reflections from under the road do not move.
    lowest = np.append(height[np.lexsort((height, region))], 0)[np.cumsum(sizes) - sizes + sizes // 20]
    a, b, c = np.zeros(count), np.zeros(count), lowest
    for _ in range(3):
        near = np.abs(height - a[region] * x - b[region] * y - c[region]) < _THICKNESS
        where, u, v, h = region[near], x[near], y[near], height[near]
        support = np.bincount(where, minlength=count)
        mu, mv, mh, uu, uv, vv, uh, vh = (
            np.bincount(where, term, count) / np.maximum(support, 1)
            for term in (u, v, h, u * u, u * v, v * v, u * h, v * h)
        )
        # The ridge keeps the plane level across a region that holds one scan line, or the foot of a wall.
        uu, uv, vv, uh, vh = uu - mu**2 + 0.02, uv - mu * mv, vv - mv**2 + 0.02, uh - mu * mh, vh - mv * mh
        a, b = np.array([vv * uh - uv * vh, uu * vh - uv * uh]) / (uu * vv - uv**2)
        c = mh - a * mu - b * mv

    # Outwards along each sector, a region whose lowest surface is too high to drive to is a roof or a hedge.
    planes = np.array([a, b, c]).reshape(3, _RINGS, _SECTORS)
    reach, level, found = (value.reshape(_RINGS, _SECTORS) for value in (np.hypot(mu, mv), mh, support >= 3))
    last_reach, last_level = np.full(_SECTORS, _FIRST_RING), np.zeros(_SECTORS)
    for ring in range(_RINGS):
        rise, allowed = level[ring] - last_level, _KERB + _GRADE * np.maximum(reach[ring] - last_reach, 0)
        sound = found[ring] & (rise < allowed) & (rise > -2 * allowed)
        last_reach, last_level = np.where(sound, reach[ring], last_reach), np.where(sound, level[ring], last_level)
        planes[:, ring] = np.where(sound, planes[:, ring], np.outer([0, 0, 1], last_level))
    return planes.reshape(3, count)


def ground_mask(points: ArrayLike, method: Literal["regions", "plane"] = "regions") -> np.ndarray:
    """(N, 3) -> (N,) bool: the points on or under the ground. A cloud without ground has none.

    "plane" is the paper's single plane. "regions" follows slopes, camber and kerbs. Neither needs the sensor's
    height. Missing returns, at the origin or not finite, are never ground.
    """
    cloud = np.asarray(points)
    require(cloud.ndim == 2 and cloud.shape[1] == 3, f"points must have shape (N, 3), not {cloud.shape}")
    require(method in ("regions", "plane"), f'method must be "regions" or "plane", not {method!r}')
    mask = np.zeros(len(cloud), bool)
    x, y, z = np.ascontiguousarray(cloud.T, np.result_type(cloud.dtype, np.float32))
    size = np.abs(x) + np.abs(y) + np.abs(z)
    returned = np.isfinite(size) & (size > 0)
    if not returned.all():
        x, y, z = x[returned], y[returned], z[returned]
    if len(x) < _FEWEST_POINTS:
        return mask
    some = slice(None, None, -(-len(x) // _FITTED_POINTS))
    middle = np.median(x[some]), np.median(y[some])
    if np.hypot(*middle) > _FIRST_RING * _RING_GROWTH ** (_RINGS // 2):  # In map coordinates, the sensor is there.
        x, y = x - middle[0], y - middle[1]
    plane = _dominant_plane(np.stack([x[some], y[some], z[some]], -1, dtype=np.float64))
    if plane is None:
        return mask
    a, b, c = plane.tolist()
    height = z - (a * x + b * y + c)
    if method == "regions":
        ring = np.log(np.maximum(x * x + y * y, 1) / _FIRST_RING**2) / float(2 * np.log(_RING_GROWTH))
        sector = ((np.arctan2(y, x) + np.pi) * (_SECTORS / (2 * np.pi))).astype(np.int32) % _SECTORS
        region = np.clip(ring, 0, _RINGS - 1).astype(np.int32) * _SECTORS + sector
        planes = _fit_regions(region[some], *(values[some].astype(np.float64) for values in (x, y, height)))
        a, b, c = planes.astype(np.float32).take(region, 1)
        height -= a * x + b * y + c
    mask[returned] = height < _THICKNESS
    return mask
