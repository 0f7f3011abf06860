"""Nearest points between two clouds on Mosaic GPU."""

import jax.numpy as jnp
from jax import Array

from ..gpu_lanes import INFINITE, bits, distance_bits, floats
from ..gpu_walk import Fold, State, walk
from ..knn.gpu import knn
from ..ordering import is_present


def nearest_both_ways(a: Array, b: Array, interpret: bool = False) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """As the reference. Each way is a walk of its own, and XLA sorts each cloud once for both."""
    return knn(a, b, 1, interpret), knn(b, a, 1, interpret)


def _keep_least(state: State, query: list[Array], chunk: list[list[Array]]) -> State:
    (least,) = state
    for point in chunk:
        least = jnp.minimum(least, distance_bits(query, [*map(floats, point)]))
    return [least]


def nearest_distances(queries: Array, points: Array, interpret: bool = False) -> Array:
    """As the reference."""
    fold = Fold([INFINITE], _keep_least, 32, lambda state, _: state[0])
    return floats(walk(queries, is_present(queries), bits(points), is_present(points), fold, interpret)[..., 0])
