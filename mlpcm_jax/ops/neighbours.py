"""Sampling and neighbour search. Kernels find indices; plain JAX supplies the gradients."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from mlpcm_jax.kernels.fps.reference import with_first_gaps
from mlpcm_jax.ops import cpu, shapes
from mlpcm_jax.ops.batching import over_batch
from mlpcm_jax.ops.dispatch import Implementation, Kernel
from mlpcm_jax.ops.rows import gather, is_finite, without_padding


def distances_only(found: tuple[Array, Array], queries: Array, points: Array) -> tuple[Array, Array]:
    """Backends may order equally near points differently, so indices are compared by the distances that they give."""
    distances, index = found
    return distances, ((queries[:, :, None] - gather(points, index)) ** 2).sum(-1)


_FPS = Kernel("fps", "farthest_point_sample")
_KNN = Kernel("knn", "knn", distances_only)


@jax.custom_jvp
def differentiable(distances: Array, index: Array, queries: Array, points: Array) -> Array:
    """A kernel's (B, M, k) squared distances, with the derivative that the finite ones have at fixed neighbours."""
    return distances


@differentiable.defjvp
def _differentiable_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    offset, change = (q[:, :, None] - gather(p, primals[1]) for q, p in (primals[2:], tangents[2:]))
    found = jnp.isfinite(primals[0])
    return differentiable(*primals), jnp.where(found, 2 * (jnp.where(found[..., None], offset, 0) * change).sum(-1), 0)


def farthest_point_sample(
    points: ArrayLike,
    count: int,
    lengths: ArrayLike | None = None,
    start: ArrayLike = 0,
    *,
    implementation: Implementation = "auto",
) -> Array:
    """(..., N, 3) -> (..., count) int32. Begins at row `start` (...,), and takes the lowest index on ties.

    No row repeats, except in a cloud whose length (...,) is under `count`: its picks then begin again. Points that
    are not finite come last, and a `start` at one gives way to the first finite point.
    """
    (cloud,), (lengths,) = shapes.padded_clouds({"points": points}, [lengths])
    size = cloud.shape[-2]
    count = shapes.whole_number("count", count, size)
    return _farthest_point_sample(cloud, lengths, shapes.integers("start", start, size - 1), count, implementation)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _farthest_point_sample(
    points: Array, lengths: Array | None, start: Array, count: int, implementation: Implementation
) -> Array:
    def all_pairs(points: Array, start: Array, count: int) -> Array:
        return _FPS(implementation, with_first_gaps(points, start), count=count)

    def sample(points: Array, lengths: Array | None, start: Array) -> Array:
        arrays = without_padding(stop_gradient(points), lengths), start.astype(jnp.int32)
        chosen = cpu.kernel_or(implementation, "fps.cpu.farthest_point_sample", all_pairs, *arrays, count=count)
        if lengths is None:
            return chosen
        return gather(chosen[..., None], jnp.arange(count) % jnp.maximum(lengths, 1)[:, None])[..., 0]

    return over_batch(sample, points=(points, 2), lengths=(lengths, 0), start=(start, 0))


def out_of_reach(points: Array) -> Array:
    """Moves points that are not finite to infinity, where the all-pairs kernels have their padding."""
    return jnp.where(is_finite(points)[..., None], points, np.inf)


def _search_all_pairs(
    implementation: Implementation, queries: Array, points: Array, limit: Array | None = None, *, k: int
) -> tuple[Array, Array]:
    asked = is_finite(queries)[..., None]
    distances, index = _KNN(implementation, jnp.where(asked, queries, 0), out_of_reach(points), k=k)
    found = asked & (distances < np.inf)
    nearest = jnp.where(found[..., :1], index[..., :1], is_finite(points).argmax(1).astype(jnp.int32)[:, None, None])
    if limit is not None:
        found &= distances <= limit[:, None, None]
    return jnp.where(found, distances, jnp.where(asked, np.float32(np.inf), np.nan)), jnp.where(found, index, nearest)


@functools.partial(jax.jit, static_argnums=(4, 5))
def search(
    queries: Array, points: Array, lengths: Array | None, radius: Any, k: int, implementation: Implementation
) -> tuple[Array, Array]:
    """`knn`, or with a radius `ball_query`, of checked arguments."""

    def one_batch(queries: Array, points: Array, lengths: Array | None, radius: Array | None) -> tuple[Array, Array]:
        arrays = [queries, without_padding(points, lengths)]
        arrays += [] if radius is None else [jnp.where(radius > 0, radius, 0).astype(jnp.float32) ** 2]
        all_pairs = functools.partial(_search_all_pairs, implementation)
        distances, index = cpu.kernel_or(implementation, "knn.cpu.knn", all_pairs, *stop_gradient(arrays), k=k)
        return differentiable(distances, index, queries, points), index

    return over_batch(one_batch, queries=(queries, 2), points=(points, 2), lengths=(lengths, 0), radius=(radius, 0))


def knn(
    queries: ArrayLike,
    points: ArrayLike,
    k: int,
    lengths: ArrayLike | None = None,
    *,
    implementation: Implementation = "auto",
) -> tuple[Array, Array]:
    """(..., M, 3), (..., N, 3) -> squared distances and int32 indices, both (..., M, k). Exact, nearest first.

    Only the finite points among the first `lengths` (...,) rows are found. If they are fewer than k, the other slots
    have distance inf and repeat the nearest index. A query that is not finite has distance NaN.
    """
    (own, other), (_, lengths) = shapes.padded_clouds({"queries": queries, "points": points}, [None, lengths])
    k = shapes.whole_number("k", k, other.shape[-2])
    return search(own, other, lengths, None, k, implementation)


def ball_query(
    queries: ArrayLike,
    points: ArrayLike,
    radius: ArrayLike,
    k: int,
    lengths: ArrayLike | None = None,
    *,
    implementation: Implementation = "auto",
) -> tuple[Array, Array]:
    """As `knn`, but a slot beyond `radius` (...,) has distance inf and repeats the nearest index."""
    (own, other), (_, lengths) = shapes.padded_clouds({"queries": queries, "points": points}, [None, lengths])
    k, radius = shapes.whole_number("k", k, other.shape[-2]), shapes.radius(radius)
    return search(own, other, lengths, radius, k, implementation)


def interpolate(
    queries: ArrayLike,
    points: ArrayLike,
    features: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    implementation: Implementation = "auto",
) -> Array:
    """(..., M, 3), (..., N, 3), (..., N, C) -> (..., M, C): the three nearest points' features, weighted by 1/d².

    `lengths` (...,) counts the rows of `points`. A query that is not finite, or has no point to draw on, gets 0. As
    in PVCNN, gradients reach the features only.
    """
    (own, other), (_, lengths) = shapes.padded_clouds({"queries": queries, "points": points}, [None, lengths])
    return _interpolate(own, other, shapes.point_features(features, other), lengths, implementation)


@functools.partial(jax.jit, static_argnums=4)
def _interpolate(
    queries: Array, points: Array, features: Array, lengths: Array | None, implementation: Implementation
) -> Array:
    def blend(queries: Array, points: Array, features: Array, lengths: Array | None) -> Array:
        k = min(3, points.shape[1])
        distances, index = search(stop_gradient(queries), stop_gradient(points), lengths, None, k, implementation)
        distances = jnp.maximum(distances, 1e-30)
        weights = distances[..., :1] / distances  # Relative to the nearest, so the unit of length does not matter.
        found = distances[..., :1] < np.inf
        weights = jnp.where(found, weights / weights.sum(-1, keepdims=True), 0)
        parts = [weights[..., i, None] * gather(features, index[..., i]) for i in range(k)]
        return jnp.where(found, sum(parts[1:], parts[0]), 0).astype(features.dtype)

    return over_batch(blend, queries=(queries, 2), points=(points, 2), features=(features, 2), lengths=(lengths, 0))
