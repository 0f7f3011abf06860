"""Exact k nearest neighbours in plain JAX, in bounded memory."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .. import loops
from ..common import planar, squared_distance


def _smallest(values: Array, k: int) -> tuple[Array, Array]:
    negated, index = lax.top_k(-values, k)
    return -negated, index


def _keep_nearest(state: list[Array], query: list[Array], chunk: list[tuple[Array, list[Array]]]) -> list[Array]:
    least, nearest = state
    for index, point in chunk:
        distance = squared_distance(query, point)
        least, nearest = jnp.where(distance < least, distance, least), jnp.where(distance < least, index, nearest)
    return [least, nearest]


def knn(queries: Array, points: Array, k: int) -> tuple[Array, Array]:
    """(B, M, 3), (B, N, 3) -> squared distances and int32 indices, both (B, M, k), nearest first.

    Selection costs far more than arithmetic. The k nearest points lie in the k runs of points whose own nearest
    is closest, so two selections among about √(N k) values replace one among N.
    """
    if k == 1 and loops.suits_streaming(queries):
        least, nearest = loops.stream(queries, points, [np.float32(np.inf), np.int32(0)], _keep_nearest, np.inf)
        return least[..., None], nearest[..., None]
    batch, size, _ = points.shape
    run = 1 << (size // k).bit_length() // 2

    def among_all(query: Array, cloud: Array) -> tuple[Array, Array]:
        return _smallest(squared_distance([*query], [*cloud]), k)

    def by_runs(query: Array, runs: Array) -> tuple[Array, Array]:
        closest = squared_distance([*query], [*runs.swapaxes(1, 2)]).min(0)
        chosen = jnp.sort(_smallest(closest, k)[1])  # In index order, so that ties go to the lowest index.
        distances, place = _smallest(squared_distance([*query], [axis[chosen] for axis in runs]).ravel(), k)
        return distances, chosen[place // run] * run + place % run

    if run < 8:
        return loops.map_queries(among_all, queries, points.swapaxes(1, 2), size)
    return loops.map_queries(
        by_runs, queries, planar(points, run, jnp.inf).reshape(batch, 3, -(-size // run), run), size
    )
