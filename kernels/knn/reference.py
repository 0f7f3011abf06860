"""Exact k nearest neighbours in plain JAX, in bounded memory."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from mlpcm_jax.kernels.common import planar, squared_distance

_PAIRS_AT_ONCE = 1 << 24


def _smallest(values: Array, k: int) -> tuple[Array, Array]:
    negated, index = lax.top_k(-values, k)
    return -negated, index


def _search(queries: Array, points: Array, k: int) -> tuple[Array, Array]:
    """(M, 3), (N, 3) -> (M, k) twice.

    Selection costs far more than arithmetic. The k nearest points lie in the k runs of points whose own nearest
    is closest, so two selections among about sqrt(N k) values replace one among N.
    """
    query = [queries[:, axis, None, None] for axis in range(3)]
    run = 1 << (len(points) // k).bit_length() // 2
    if run < 8:
        return _smallest(squared_distance(query, [*points.T])[:, 0], k)

    runs = planar(points[None], run, jnp.inf).reshape(3, -1, run)
    closest = squared_distance(query, [*runs.swapaxes(1, 2)]).min(1)
    chosen = jnp.sort(_smallest(closest, k)[1])  # In index order, so that ties go to the lowest index.
    distances, place = _smallest(squared_distance(query, [axis[chosen] for axis in runs]).reshape(-1, k * run), k)
    return distances, jnp.take_along_axis(chosen, place // run, 1) * run + place % run


def knn(queries: Array, points: Array, k: int) -> tuple[Array, Array]:
    """(B, M, 3), (B, N, 3) -> squared distances and int32 indices, both (B, M, k), nearest first."""
    (batch, count, _), size = queries.shape, points.shape[1]
    rows = max(1, _PAIRS_AT_ONCE // size)

    def one_cloud(clouds: tuple[Array, Array]) -> tuple[Array, Array]:
        own, other = clouds
        if count <= rows:
            return _search(own, other, k)
        distances, index = lax.map(lambda query: _search(query[None], other, k), own, batch_size=rows)
        return distances[:, 0], index[:, 0]

    if batch * count <= rows:
        return jax.vmap(one_cloud)((queries, points))
    return lax.map(one_cloud, (queries, points), batch_size=max(1, rows // count))
