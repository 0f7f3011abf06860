"""Nearest points between two clouds, both ways, in plain JAX."""

from jax import Array

from ..knn.reference import knn


def nearest_both_ways(a: Array, b: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """(B, N, 3), (B, M, 3) -> (squared distance, index) from a to b, (B, N, 1), and from b to a, (B, M, 1)."""
    return knn(a, b, 1), knn(b, a, 1)
