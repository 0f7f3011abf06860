"""Moving features between points and a voxel grid, in PVCNN's convention."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from mlpcm_jax.kernels.common import exactly
from mlpcm_jax.kernels.voxel_scatter import reference
from mlpcm_jax.ops import shapes
from mlpcm_jax.ops.batching import over_batch
from mlpcm_jax.ops.dispatch import Implementation, Kernel, accelerator
from mlpcm_jax.ops.rows import gather, is_finite, without_padding

_SCATTER = Kernel("voxel_scatter", "scatter_sum")
_MAX_RESOLUTION = 1290  # The last whose cells an int32 can number.


def _grid_coordinates(points: Array, resolution: int) -> tuple[Array, Array]:
    """(B, N, 3) -> (B, N, 3) in [0, r - 1], and which points are finite, (B, N, 1).

    The finite points are centred, with their bounding sphere inscribed in the grid.
    """
    points, finite = lax.stop_gradient(points), is_finite(points)[..., None]
    # Subtracting one of them is exact for a cloud far from the origin, whose mean would be rounded.
    points = jnp.where(finite, points - gather(points, finite.argmax(1)), 0)
    points = jnp.where(finite, points - points.sum(1, keepdims=True) / finite.sum(1, jnp.float32, keepdims=True), 0)
    radius = jnp.sqrt((points**2).sum(-1, keepdims=True).max(1, keepdims=True))
    return jnp.clip((points / jnp.where(radius > 0, 2 * radius, 1) + 0.5) * resolution, 0, resolution - 1), finite


def _cell_number(cell: Array, resolution: int) -> Array:
    x, y, z = jnp.moveaxis(cell.astype(jnp.int32), -1, 0)
    return (x * resolution + y) * resolution + z


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _scatter(features: Array, cells: Array, cell_count: int, implementation: Implementation) -> Array:
    return _SCATTER(implementation, features, cells, cell_count=cell_count)


_scatter.defvjp(
    lambda features, cells, *static: (_scatter(features, cells, *static), cells),
    lambda _count, _implementation, cells, cotangent: (gather(cotangent, cells), None),
)


def voxelize(
    points: ArrayLike,
    features: ArrayLike,
    resolution: int,
    lengths: ArrayLike | None = None,
    *,
    implementation: Implementation = "auto",
) -> Array:
    """(..., N, 3), (..., N, C) -> (..., r, r, r, C): each cell's mean feature, and 0 in empty cells.

    Only the finite points among the first `lengths` (...,) rows count. Gradients reach the features only.
    """
    (cloud,), (lengths,) = shapes.padded_clouds({"points": points}, [lengths])
    if shapes.whole_number("resolution", resolution) > _MAX_RESOLUTION:
        raise ValueError(f"resolution must be at most {_MAX_RESOLUTION}, not {resolution}")
    return _voxelize(cloud, shapes.point_features(features, cloud), lengths, int(resolution), implementation)


def _contributions(points: Array, features: Array, resolution: int) -> tuple[Array, Array]:
    """Each point's cell (B, N, 3), and its contribution (B, N, C) to that cell's mean.

    Dividing at the points, not in the far larger grid, means that the grid is written once.
    """
    coordinates, finite = _grid_coordinates(points, resolution)
    indices = jnp.round(coordinates)
    cells = _cell_number(indices, resolution)
    occupancy = gather(reference.scatter_sum(finite.astype(jnp.float32), cells, resolution**3), cells)
    return indices, jnp.where(finite, features.astype(jnp.float32), 0) / jnp.maximum(occupancy, 1)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _voxelize(
    points: Array, features: Array, lengths: Array | None, resolution: int, implementation: Implementation
) -> Array:
    def average(points: Array, features: Array, lengths: Array | None) -> Array:
        indices, contributions = _contributions(without_padding(points, lengths), features, resolution)
        grid = _scatter(contributions, _cell_number(indices, resolution), resolution**3, implementation)
        return grid.astype(features.dtype).reshape(len(grid), *[resolution] * 3, features.shape[-1])

    return over_batch(average, points=(points, 2), features=(features, 2), lengths=(lengths, 0))


def _suits_a_cpu(implementation: Implementation) -> bool:
    """Accelerators have dense convolutions near their peak, and no other form has been timed on one."""
    return implementation in ("auto", "cpu") and not accelerator()


def convolve(grid: Array, kernel: Array, implementation: Implementation = "auto") -> Array:
    """(B, r, r, r, C), (3, 3, 3, C, D) -> (B, r, r, r, D), with zeros beyond the grid."""
    if not _suits_a_cpu(implementation):
        axes = ("NDHWC", "DHWIO", "NDHWC")
        return lax.conv_general_dilated(
            grid, kernel, (1, 1, 1), "SAME", dimension_numbers=axes, precision=exactly(grid)
        )
    # XLA's CPU convolution is far quicker in two dimensions, so each slice takes its two neighbours as channels.
    padded, side = jnp.pad(grid, [(0, 0), (1, 1), (0, 0), (0, 0), (0, 0)]), grid.shape[1]
    slices = jnp.concatenate([padded[:, i : i + side] for i in range(3)], -1).reshape(
        -1, side, side, 3 * grid.shape[-1]
    )
    flat = lax.conv_general_dilated(
        slices, jnp.concatenate([*kernel], -2), (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return flat.reshape(*grid.shape[:-1], -1)


@functools.partial(jax.jit, static_argnums=(3, 4))
def voxelize_and_convolve(
    points: Array, features: Array, kernel: Array, resolution: int, implementation: Implementation = "auto"
) -> Array:
    """`convolve` of `voxelize`, for (B, N, 3) points. The grid is mostly empty, so a CPU multiplies at the points."""
    if not _suits_a_cpu(implementation) or points.shape[1] > resolution**3:
        return convolve(_voxelize(points, features, None, resolution, implementation), kernel, implementation)
    indices, contributions = _contributions(points, features, resolution)
    reached = indices[:, :, None] + 1 - np.indices((3, 3, 3)).reshape(3, -1).T
    # A cell number beyond the last is dropped by the scatter.
    cells = jnp.where(
        ((reached >= 0) & (reached < resolution)).all(-1), _cell_number(reached, resolution), resolution**3
    )
    terms = jnp.einsum("bnc,kcd->bnkd", contributions, kernel.reshape(27, *kernel.shape[3:]))
    grid = reference.scatter_sum(
        terms.reshape(len(points), -1, terms.shape[-1]), cells.reshape(len(points), -1), resolution**3
    )
    return grid.astype(features.dtype).reshape(len(points), *[resolution] * 3, -1)


def devoxelize(
    points: ArrayLike, grid: ArrayLike, lengths: ArrayLike | None = None, *, implementation: Implementation = "auto"
) -> Array:
    """(..., N, 3), (..., r, r, r, C) -> (..., N, C) by trilinear interpolation. Gradients reach the grid only.

    A point that is not finite, or beyond `lengths` (...,), gets 0. XLA fuses the eight gathers, so it has no kernel.
    """
    if implementation not in ("auto", "xla"):
        raise ValueError(f'devoxelize has the implementations "auto" and "xla", not {implementation!r}')
    cube = shapes.floating(jnp.asarray(grid))
    if cube.ndim < 4 or len(set(cube.shape[-4:-1])) > 1 or cube.shape[-2] == 0:
        raise ValueError(f"grid must have shape (..., r, r, r, C), not {cube.shape}")
    (cloud,), (lengths,) = shapes.padded_clouds({"points": points}, [lengths])
    return _devoxelize(cloud, cube, lengths)


@jax.jit
def _devoxelize(points: Array, grid: Array, lengths: Array | None) -> Array:
    return over_batch(_trilinear, points=(points, 2), grid=(grid, 4), lengths=(lengths, 0))


@jax.custom_jvp
def _blend(rows: Array, cells: list[Array], weights: list[Array]) -> Array:
    """(B, cells, C), and for each corner (B, N) and (B, N, 1) -> (B, N, C). XLA fuses these gathers."""
    return sum((weight * gather(rows, cell) for cell, weight in zip(cells, weights, strict=True)), jnp.zeros(()))


@_blend.defjvp
def _blend_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """One gather here, as its transpose is then one scatter. Eight would each write a whole grid."""
    cells, weights = (jnp.stack(corners, 2) for corners in primals[1:])
    return _blend(*primals), (weights * gather(tangents[0], cells)).sum(2)


def _trilinear(points: Array, grid: Array, lengths: Array | None) -> Array:
    resolution = grid.shape[1]
    where, finite = _grid_coordinates(without_padding(points, lengths), resolution)
    low, high = jnp.floor(where), jnp.ceil(where)
    fraction, corners = where - low, np.array(list(itertools.product((False, True), repeat=3)))
    weights = [finite * jnp.where(upper, fraction, 1 - fraction).prod(-1, keepdims=True) for upper in corners]
    cells = [_cell_number(jnp.where(upper, high, low), resolution) for upper in corners]
    return _blend(grid.reshape(len(grid), resolution**3, grid.shape[-1]), cells, weights).astype(grid.dtype)
