"""Nearest points between two clouds, both ways, on Mosaic GPU."""

from jax import Array

from ..knn.gpu import knn


def nearest_both_ways(a: Array, b: Array, interpret: bool = False) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """As the reference. Each way is a pass of its own: sharing the distances would need a reduction across lanes."""
    return knn(a, b, 1, interpret), knn(b, a, 1, interpret)
