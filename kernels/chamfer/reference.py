"""Nearest points between two clouds, both ways, in plain JAX."""

from jax import Array

from .. import loops
from ..common import squared_distance
from ..knn.reference import knn


def nearest_both_ways(a: Array, b: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """(B, N, 3), (B, M, 3) -> (squared distance, index) from a to b, (B, N, 1), and from b to a, (B, M, 1)."""
    return knn(a, b, 1), knn(b, a, 1)


def nearest_distances(queries: Array, points: Array) -> Array:
    """(B, M, 3), (B, N, 3), both finite -> (B, M) squared distances. Kernels are quick on clouds in `spatial_order`."""
    return loops.map_queries(
        lambda query, cloud: squared_distance([*query], [*cloud]).min(), queries, points.swapaxes(1, 2), points.shape[1]
    )
