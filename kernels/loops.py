"""Two ways for plain JAX to visit all pairs of queries and points in bounded memory."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .common import pad_axis

Update = Callable[[list[Array], list[Array], list[tuple[Array, list[Array]]]], list[Array]]
"""(state, a query's channels, [(index, a point's channels), ...]) -> state."""

_CHUNK = 4


def map_queries(function: Callable[[Array, Array], Any], queries: Array, clouds: Array, size: int) -> Any:
    """`function(query, cloud)` for (B, M, C) queries and their (B, ...) clouds of `size` points, in bounded memory.

    A CPU takes as many pairs at once as fit its cache, and an accelerator enough to fill it.
    """
    batch, count, _ = queries.shape
    rows = max(1, (1 << 18 if jax.default_backend() == "cpu" else 1 << 26) // size)

    def one_cloud(pair: tuple[Array, Array]) -> Any:
        if count <= rows:
            return jax.vmap(function, (0, None))(*pair)
        return lax.map(lambda query: function(query, pair[1]), pair[0], batch_size=rows)

    if batch * count <= rows:
        return jax.vmap(one_cloud)((queries, clouds))
    return lax.map(one_cloud, (queries, clouds), batch_size=max(1, rows // count))


def suits_streaming(queries: Array) -> bool:
    """Whether `stream` beats `map_queries`. On an accelerator each of its steps would be a launch."""
    return jax.default_backend() == "cpu" and queries.shape[1] >= 64


def stream(
    queries: Array, points: Array, start: Sequence[np.number], update: Update, padding: float | None
) -> list[Array]:
    """Folds `update` over `points` (B, N, D) for each of `queries` (B, M, C), as the GPU's `stream` does.

    A step is elementwise over the queries, which stay in a CPU's first cache.
    """
    points = pad_axis(points, 1, _CHUNK, padding)

    def one_cloud(pair: tuple[Array, Array]) -> list[Array]:
        query, cloud = [*pair[0]], pair[1].reshape(-1, _CHUNK, points.shape[2])

        def step(state: list[Array], chunk: tuple[Array, Array]) -> tuple[list[Array], None]:
            return update(state, query, [(chunk[0] + u, [*chunk[1][u]]) for u in range(_CHUNK)]), None

        state = [jnp.full_like(query[0] + cloud[0, 0, 0], value, value.dtype) for value in start]
        return lax.scan(step, state, (jnp.arange(0, points.shape[1], _CHUNK, jnp.int32), cloud))[0]

    return lax.map(one_cloud, (queries.swapaxes(1, 2), points))
