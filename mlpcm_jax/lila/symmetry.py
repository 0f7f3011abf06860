"""What lets features of an upright object ignore which of its four sides is the front, and whether it is mirrored."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from mlpcm_jax import ops

POSES = np.array(
    [[[c, s, 0], [-s * m, c * m, 0], [0, 0, 1]] for c, s in ((1, 0), (0, 1), (-1, 0), (0, -1)) for m in (1, -1)], "f4"
)
"""(8, 3, 3): the quarter turns about Z, each also mirrored."""

_POINTS_A_NEIGHBOUR = 48  # So that a neighbourhood has the same size in a cloud of any number of points.


def posed(vectors: Array, poses: np.ndarray = POSES) -> Array:
    """(B, M, 3) -> (B, 8, M, 3)."""
    return (vectors[:, None, :, :, None] * poses[:, None]).sum(-2)


def point_inputs(points: Array, implementation: ops.Implementation) -> Array:
    """(B, M, 3) -> (B, 8, M, 12): in each pose, a point's place in the sphere and in the box, and its local shape."""
    k = min(int(np.clip(points.shape[1] // _POINTS_A_NEIGHBOUR, 6, 48)), points.shape[1])
    near = ops.gather(points, ops.knn(points, points, k, implementation=implementation)[1])
    near -= near.mean(2, keepdims=True)
    spread, mixed = (near**2).sum(2), (jnp.roll(near, 1, -1) * jnp.roll(near, 2, -1)).sum(2)
    # The diagonal of the covariance's adjugate is, on a plane, the squares of its normal.
    facing = jnp.maximum(jnp.roll(spread, 1, -1) * jnp.roll(spread, 2, -1) - mixed**2, 0)
    total = spread.sum(-1, keepdims=True) + 1e-12
    local = spread / total, facing / (facing.sum(-1, keepdims=True) + 0.01 * total**2)
    low, high = points.min(1, keepdims=True), points.max(1, keepdims=True)
    places = 2 * points, (2 * points - low - high) / (high - low + 0.02)
    return jnp.concatenate([*map(posed, places), *(posed(x, np.abs(POSES)) for x in local)], -1)


def ranked(features: Array, count: int) -> Array:
    """(B, 8, C) -> (B, count · C): each channel's values in order, averaged in `count` runs. No pose changes them."""
    return (
        jnp.sort(features, 1).reshape(len(features), count, -1, features.shape[-1]).mean(2).reshape(len(features), -1)
    )
