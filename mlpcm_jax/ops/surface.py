"""Surface normals from each point's neighbours."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from mlpcm_jax.ops import shapes
from mlpcm_jax.ops.batching import over_batch
from mlpcm_jax.ops.dispatch import Implementation
from mlpcm_jax.ops.neighbours import search
from mlpcm_jax.ops.rows import gather, is_finite, within

_SWEEPS = 4  # Jacobi's method converges quadratically: this reaches float32's precision for a 3 × 3 matrix.
_PAIRS = tuple(itertools.combinations_with_replacement(range(3), 2))

Matrix = dict[tuple[int, int], Array]


def _rotated(matrix: Matrix, axes: Matrix, p: int, q: int) -> tuple[Matrix, Matrix]:
    """The Jacobi rotation that zeroes entry (p, q) of symmetric matrices, given by their upper triangles."""
    half, off = (matrix[q, q] - matrix[p, p]) / 2, matrix[p, q]
    tangent = jnp.where(half < 0, -off, off) / (jnp.abs(half) + jnp.sqrt(half * half + off * off) + 1e-18)
    cosine = lax.rsqrt(1 + tangent * tangent)

    def turned(entries: Matrix, first: tuple[int, int], second: tuple[int, int]) -> Matrix:
        a, b = entries[first], entries[second]
        return {first: cosine * (a - tangent * b), second: cosine * (b + tangent * a)}

    r = 3 - p - q
    matrix = matrix | turned(matrix, (min(r, p), max(r, p)), (min(r, q), max(r, q)))
    matrix |= {(p, p): matrix[p, p] - tangent * off, (q, q): matrix[q, q] + tangent * off, (p, q): 0 * off}
    return matrix, axes | {key: value for i in range(3) for key, value in turned(axes, (i, p), (i, q)).items()}


def _thinnest_axis(covariance: Matrix) -> Array:
    """The eigenvector of the least eigenvalue. LAPACK would take each matrix on its own, and cannot be exported."""

    def sweep(_: Array, state: tuple[Matrix, Matrix]) -> tuple[Matrix, Matrix]:
        for p, q in itertools.combinations(range(3), 2):
            state = _rotated(*state, p, q)
        return state

    identity = {(i, j): jnp.full_like(covariance[0, 0], i == j) for i in range(3) for j in range(3)}
    diagonal, axes = lax.fori_loop(0, _SWEEPS, sweep, (covariance, identity))
    x, y, z = (diagonal[i, i] for i in range(3))
    columns = [
        jnp.where(z <= jnp.minimum(x, y), axes[i, 2], jnp.where(y <= x, axes[i, 1], axes[i, 0])) for i in range(3)
    ]
    return jnp.stack(columns, -1)


def normals(
    points: ArrayLike, k: int = 16, lengths: ArrayLike | None = None, *, implementation: Implementation = "auto"
) -> Array:
    """(..., N, 3) -> (..., N, 3): the unit direction in which each point's k nearest, itself included, vary least.

    Its sign is arbitrary, and it has no gradient. A row beyond `lengths` (...,) gets 0, and a point that is not
    finite gets NaN.
    """
    (cloud,), (lengths,) = shapes.padded_clouds({"points": points}, [lengths])
    if shapes.whole_number("k", k, cloud.shape[-2]) < 3:
        raise ValueError(f"k must be at least 3, the points that span a plane, not {k}")
    return _normals(cloud, lengths, int(k), implementation)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _normals(points: Array, lengths: Array | None, k: int, implementation: Implementation) -> Array:
    def estimate(points: Array, lengths: Array | None) -> Array:
        distances, index = search(points, points, lengths, None, k, implementation)
        found = (distances < np.inf)[..., None]
        offsets = jnp.where(found, gather(points, index) - points[:, :, None], 0)
        offsets /= jnp.abs(offsets).max((2, 3), keepdims=True) + 1e-36  # So that the unit of length does not matter.
        centre = offsets.sum(2, keepdims=True) / jnp.maximum(found.sum(2, jnp.float32, keepdims=True), 1)
        offsets = jnp.where(found, offsets - centre, 0)
        normal = _thinnest_axis({(i, j): (offsets[..., i] * offsets[..., j]).sum(2) for i, j in _PAIRS})
        return jnp.where(within(points, lengths)[..., None], jnp.where(is_finite(points)[..., None], normal, np.nan), 0)

    return over_batch(estimate, points=(lax.stop_gradient(points), 2), lengths=(lengths, 0))
