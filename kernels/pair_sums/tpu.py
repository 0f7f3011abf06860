"""Sums over the pairs within reach on a TPU."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from ..tpu_walk import walk
from .reference import Terms, term_count
from .terms import REACH

_MOST_QUERIES = 512


def pair_sums(queries: Array, points: Array, terms: Terms, interpret: Any = False) -> list[Array]:
    """As the reference."""

    def update(refs: Sequence[Any], query: list[Array], point: list[Array], _: Array) -> None:
        for ref, term in zip(refs, terms(query, point), strict=True):
            ref[...] += term.sum(0, keepdims=True)

    wanted, present, start = (
        queries[..., 3] != 0,
        (points[..., 3:] != 0).any(-1),
        [(1, 0.0)] * term_count(terms, points),
    )
    sums = walk(queries[..., :3], wanted, points, present, start, update, lambda _: REACH, _MOST_QUERIES, interpret)
    return [jnp.where(wanted, total[:, 0], 0) for total in sums]
