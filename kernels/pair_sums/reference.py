"""Sums, over a cloud, of an elementwise function of a query and a point. No pair is stored."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .. import loops

Terms = Callable[[Sequence[Array], Sequence[Array]], list[Array]]
"""(a query's coordinates, a point's channels) -> values, which are 0 for a point whose weights are."""


def term_count(terms: Terms, points: Array) -> int:
    return len(jax.eval_shape(terms, [0.0] * 3, [0.0] * points.shape[-1]))


def added(terms: Terms, sums: list[Array], query: list[Array], points: list[list[Array]]) -> list[Array]:
    for point in points:
        sums = [total + term for total, term in zip(sums, terms(query, point), strict=True)]
    return sums


def pair_sums(queries: Array, points: Array, terms: Terms) -> list[Array]:
    """(B, M, 4), (B, N, 3 + weights) -> a (B, M) array for each of `terms`, summed over the N points.

    A query whose fourth channel is 0 is not wanted, and gets 0. Kernels leave out pairs beyond `terms.REACH`, which
    they do best on clouds in `spatial_order`.
    """

    def update(sums: list[Array], query: list[Array], chunk: list[tuple[Array, list[Array]]]) -> list[Array]:
        return added(terms, sums, query, [point for _, point in chunk])

    def one_query(query: Array, cloud: Array) -> list[Array]:
        return [term.sum() for term in terms([*query], [*cloud])]

    if loops.suits_streaming(queries):
        sums = loops.stream(queries[..., :3], points, [np.float32(0)] * term_count(terms, points), update, 0)
    else:
        sums = loops.map_queries(one_query, queries[..., :3], points.swapaxes(1, 2), points.shape[1])
    return [jnp.where(queries[..., 3] != 0, total, 0) for total in sums]
