"""Sums or minima, over a cloud, of any elementwise function of a query and a point. No pair is stored."""

from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

Terms = Callable[[Sequence[Array], Sequence[Array]], list[Array]]
"""(a query's channels, a point's channels) -> values. In a sum, each must be 0 for a point that is all zeros."""

Reduction = Literal["sum", "min"]

_PAIRS_AT_ONCE = 1 << 24


def pair_reduce(queries: Array, points: Array, terms: Terms, reduction: Reduction) -> list[Array]:
    """(B, M, C), (B, N, D) -> a (B, M) array for each of `terms`, reduced over the N points."""
    reduce = jnp.sum if reduction == "sum" else jnp.min
    rows = max(1, _PAIRS_AT_ONCE // points.shape[1])

    def one_cloud(clouds: tuple[Array, Array]) -> list[Array]:
        def one_query(query: Array) -> list[Array]:
            return [reduce(term) for term in terms([*query], [*clouds[1]])]

        if queries.shape[1] <= rows:
            return jax.vmap(one_query)(clouds[0])
        return lax.map(one_query, clouds[0], batch_size=rows)

    return lax.map(one_cloud, (queries, points.swapaxes(1, 2)))
