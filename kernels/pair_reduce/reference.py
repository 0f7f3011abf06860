"""Sums or minima, over a cloud, of any elementwise function of a query and a point. No pair is stored."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from .. import loops
from ..common import term_count

Terms = Callable[[Sequence[Array], Sequence[Array]], list[Array]]
"""(a query's channels, a point's channels) -> values. In a sum, each must be 0 for a point that is all zeros."""

Reduction = Literal["sum", "min"]


def fold(queries: Array, points: Array, terms: Terms, reduction: Reduction) -> dict[str, Any]:
    """The reduction as the arguments of a `stream`."""
    adding = reduction == "sum"
    combine = jnp.add if adding else jnp.minimum

    def update(state: list[Array], query: list[Array], chunk: list[tuple[Array, list[Array]]]) -> list[Array]:
        for _, point in chunk:
            state = [combine(kept, term) for kept, term in zip(state, terms(query, point), strict=True)]
        return state

    start = [np.float32(0 if adding else np.inf)] * term_count(terms, queries, points)
    return {"start": start, "update": update, "padding": 0 if adding else None}


def pair_reduce(queries: Array, points: Array, terms: Terms, reduction: Reduction) -> list[Array]:
    """(B, M, C), (B, N, D) -> a (B, M) array for each of `terms`, reduced over the N points."""
    if loops.suits_streaming(queries):
        return loops.stream(queries, points, **fold(queries, points, terms, reduction))
    reduce = jnp.sum if reduction == "sum" else jnp.min

    def one_query(query: Array, cloud: Array) -> list[Array]:
        return [reduce(term) for term in terms([*query], [*cloud])]

    return loops.map_queries(one_query, queries, points.swapaxes(1, 2), points.shape[1])
