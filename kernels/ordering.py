"""Puts points that lie near each other into consecutive rows, so that a run of rows has a small box. In plain JAX."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .common import pad_axis

_BITS = 10  # Of a cell's number along each axis.


def _hilbert(cells: list[Array]) -> Array:
    """Three arrays of uint32 cell numbers -> their place along a Hilbert curve, by Skilling's transform (2004).

    Unlike a Z-order, the curve never jumps, and its runs have smaller boxes.
    """
    for level in range(_BITS - 1, 0, -1):
        below = np.uint32((1 << level) - 1)
        for axis in range(3):
            is_set = (cells[axis] >> level) & 1 == 1
            swapped = jnp.where(is_set, 0, (cells[0] ^ cells[axis]) & below)
            cells[axis] ^= swapped
            cells[0] ^= jnp.where(is_set, below, swapped)
    code = jnp.zeros_like(cells[0])
    for cell in cells:
        for shift, mask in ((16, 0x030000FF), (8, 0x0300F00F), (4, 0x030C30C3), (2, 0x09249249)):
            cell = (cell | cell << shift) & mask
        code = code << 1 | cell
    for shift in (1, 2, 4, 8, 16):  # From the Gray code.
        code ^= code >> shift
    return code


def is_present(points: Array) -> Array:
    """(B, N, ≥ 3) -> (B, N): which points are finite."""
    return jnp.isfinite(points[..., 0]) & jnp.isfinite(points[..., 1]) & jnp.isfinite(points[..., 2])


def boxes(points: Array, present: Array, run: int) -> Array:
    """(B, N, ≥ 3), (B, N) -> (B, 6, ⌈N / run⌉): the box around the present points of each run of rows.

    A box is its low corner and minus its high one, so that a minimum joins boxes. An empty one is all inf.
    """
    sides = [jnp.where(present, sign * points[..., axis], np.inf) for sign in (1, -1) for axis in range(3)]
    return joined(jnp.stack(sides, 1), run)


def joined(boxes: Array, run: int) -> Array:
    """(B, 6, N) -> (B, 6, ⌈N / run⌉)."""
    return pad_axis(boxes, 2, run, np.inf).reshape(len(boxes), 6, -1, run).min(-1)


def spatial_order(points: Array) -> Array:
    """(B, N, 3) -> (B, N) int32: the rows along a space-filling curve, and then those that are not finite."""
    present = is_present(points)
    box = jnp.unstack(boxes(points, present, points.shape[1]), axis=1)
    side = -jnp.minimum(jnp.minimum(box[0] + box[3], box[1] + box[4]), box[2] + box[5])
    places = [jnp.nan_to_num((points[..., axis] - box[axis]) / side) for axis in range(3)]
    cells = [jnp.clip(place * 2**_BITS, 0, 2**_BITS - 1).astype(jnp.uint32) for place in places]
    code = jnp.where(present, _hilbert(cells), np.uint32(2**32 - 1))
    return lax.sort((code, lax.broadcasted_iota(jnp.int32, code.shape, 1)), num_keys=1, is_stable=False)[1]


def rows(array: Array, order: Array) -> Array:
    """(B, N, C), (B, M) -> (B, M, C)."""
    return jnp.take_along_axis(array, order[..., None], 1, mode="promise_in_bounds")


def for_search(
    queries: Array, points: Array, fewest_pairs: int
) -> tuple[Array, Array, Array, Callable[[Array], Array]]:
    """Both clouds in spatial order, if they have enough pairs to pay for it.

    Also each point's own row (B, N), and what takes results (B, M, C) back to the queries' own order.
    """
    if queries.shape[1] * points.shape[1] < fewest_pairs:
        return queries, points, lax.broadcasted_iota(jnp.int32, points.shape[:2], 1), lambda found: found
    order, index = spatial_order(queries), spatial_order(points)
    back = lax.sort((order, lax.broadcasted_iota(jnp.int32, order.shape, 1)), num_keys=1, is_stable=False)[1]
    return rows(queries, order), rows(points, index), index, lambda found: rows(found, back)
