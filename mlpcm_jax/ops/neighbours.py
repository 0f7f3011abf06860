"""Sampling, neighbour search and what is built on them. Kernels find indices; plain JAX supplies the gradients."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from mlpcm_jax.ops import host, shapes
from mlpcm_jax.ops.batching import over_batch
from mlpcm_jax.ops.dispatch import Implementation, Kernel


def gather(rows: Array, index: Array) -> Array:
    """(B, N, C), (B, ...) -> (B, ..., C): each cloud's rows at its own indices."""
    mesh = jax.typeof(index).sharding.mesh
    whole = NamedSharding(mesh, PartitionSpec()) if mesh.explicit_axes else None  # No cloud is split over devices.

    def one_cloud(table: Array, where: Array) -> Array:
        return table.at[where].get(mode="clip", wrap_negative_indices=False, out_sharding=whole)

    return jax.vmap(one_cloud)(rows, index)


def safe_root(squares: Array) -> Array:
    """A square root whose gradient at 0 is 0, where the true slope is infinite."""
    return jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)


def _distances_only(found: tuple[Array, Array], queries: Array, points: Array) -> tuple[Array, Array]:
    """Backends may order equally near points differently, so indices are compared by the distances that they give."""
    distances, index = found
    return distances, ((queries[:, :, None] - gather(points, index)) ** 2).sum(-1)


_FPS = Kernel("fps", "farthest_point_sample")
_KNN = Kernel("knn", "knn", _distances_only)
_NEAREST = Kernel("chamfer", "nearest_both_ways")


@jax.custom_jvp
def _differentiable(distances: Array, index: Array, queries: Array, points: Array) -> Array:
    """A kernel's (B, M, k) squared distances, with the derivative that they have at fixed neighbours."""
    return distances


@_differentiable.defjvp
def _differentiable_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    offset, change = (q[:, :, None] - gather(p, primals[1]) for q, p in (primals[2:], tangents[2:]))
    return _differentiable(*primals), 2 * (offset * change).sum(-1)


def farthest_point_sample(points: ArrayLike, count: int, *, implementation: Implementation = "auto") -> Array:
    """(..., N, 3) -> (..., count) int32. Starts at 0, takes the lowest index on ties and never repeats."""
    (cloud,) = shapes.clouds(points=points)
    return _farthest_point_sample(cloud, shapes.whole_number("count", count, cloud.shape[-2]), implementation)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _farthest_point_sample(points: Array, count: int, implementation: Implementation) -> Array:
    return over_batch(lambda cloud: _FPS(implementation, stop_gradient(cloud), count=count), points=(points, 2))


def knn(
    queries: ArrayLike, points: ArrayLike, k: int, *, implementation: Implementation = "auto"
) -> tuple[Array, Array]:
    """(..., M, 3), (..., N, 3) -> squared distances and int32 indices, both (..., M, k). Exact, nearest first."""
    own, other = shapes.clouds(queries=queries, points=points)
    k = shapes.whole_number("k", k, other.shape[-2])
    return host.knn(own, other, k) if host.suits(implementation, own, other, k) else _knn(own, other, k, implementation)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _knn(queries: Array, points: Array, k: int, implementation: Implementation) -> tuple[Array, Array]:
    def search(queries: Array, points: Array) -> tuple[Array, Array]:
        distances, index = _KNN(implementation, stop_gradient(queries), stop_gradient(points), k=k)
        index = jnp.clip(index, 0, points.shape[1] - 1)  # Input that is not finite may have found padding.
        return _differentiable(distances, index, queries, points), index

    return over_batch(search, queries=(queries, 2), points=(points, 2))


def chamfer(a: ArrayLike, b: ArrayLike, *, squared: bool = True, implementation: Implementation = "auto") -> Array:
    """(..., N, 3), (..., M, 3) -> (...,): the mean squared distance to the nearest point each way, added.

    With `squared=False` the distances are plain. A cloud with a non-finite point gives NaN.
    """
    own, other = shapes.clouds(a=a, b=b)
    if host.suits(implementation, own, other, 1) and host.suits(implementation, other, own, 1):
        forward, backward = (host.knn(*pair, 1)[0] ** (1 if squared else 0.5) for pair in ((own, other), (other, own)))
        return forward.mean((-2, -1)) + backward.mean((-2, -1))
    return _chamfer(own, other, squared, implementation)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _chamfer(a: Array, b: Array, squared: bool, implementation: Implementation) -> Array:
    def one_way(found: tuple[Array, Array], queries: Array, points: Array) -> Array:
        distances = _differentiable(*found, queries, points)
        distances = distances if squared else safe_root(distances)
        return jnp.where(jnp.isfinite(queries).all((1, 2)), distances.mean((1, 2)), jnp.nan)

    def both_ways(a: Array, b: Array) -> Array:
        forward, backward = _NEAREST(implementation, stop_gradient(a), stop_gradient(b))
        return one_way(forward, a, b) + one_way(backward, b, a)

    return over_batch(both_ways, a=(a, 2), b=(b, 2))


def interpolate(
    queries: ArrayLike, points: ArrayLike, features: ArrayLike, *, implementation: Implementation = "auto"
) -> Array:
    """(..., M, 3), (..., N, 3), (..., N, C) -> (..., M, C): the three nearest points' features, weighted by 1/d².

    As in PVCNN, gradients reach the features only.
    """
    own, other = shapes.clouds(queries=queries, points=points)
    return _interpolate(own, other, shapes.point_features(features, other), implementation)


@functools.partial(jax.jit, static_argnums=3)
def _interpolate(queries: Array, points: Array, features: Array, implementation: Implementation) -> Array:
    def blend(queries: Array, points: Array, features: Array) -> Array:
        distances, index = _knn(stop_gradient(queries), stop_gradient(points), min(3, points.shape[1]), implementation)
        distances = jnp.maximum(distances, 1e-30)
        weights = distances[..., :1] / distances  # Relative to the nearest, so the unit of length does not matter.
        weights /= weights.sum(-1, keepdims=True)
        parts = [weights[..., i, None] * gather(features, index[..., i]) for i in range(index.shape[-1])]
        return sum(parts[1:], parts[0]).astype(features.dtype)

    return over_batch(blend, queries=(queries, 2), points=(points, 2), features=(features, 2))
