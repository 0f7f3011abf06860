"""Sums or minima over all pairs on a TPU, with queries along the lanes and points along the sublanes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from ..common import pad_axis, planar, term_count
from ..pair_reduce.reference import Reduction, Terms
from ..tpu_tiles import LANES, SUBLANES, channels, launch, tile_size

_MOST_POINTS = 512


def pair_reduce(
    queries: Array, points: Array, terms: Terms, reduction: Reduction, interpret: Any = False
) -> list[Array]:
    """(B, M, C), (B, N, D) -> a (B, M) array for each of `terms`, reduced over the N points."""
    (batch, count, _), outputs, adding = queries.shape, term_count(terms, queries, points), reduction == "sum"
    rows, columns = tile_size(points.shape[1], _MOST_POINTS, SUBLANES), tile_size(count, _MOST_POINTS, LANES)
    queries, points = planar(queries, columns), pad_axis(points, 1, rows, 0 if adding else None)

    def kernel(queries_ref: Any, points_ref: Any, *out_refs: Any) -> None:
        @pl.when(pl.program_id(2) == 0)
        def _() -> None:
            for ref in out_refs:
                ref[...] = jnp.full(ref.shape, 0 if adding else jnp.inf, jnp.float32)

        for ref, term in zip(out_refs, terms(channels(queries_ref, 0), channels(points_ref, 1)), strict=True):
            ref[...] = ref[...] + term.sum(0)[None] if adding else jnp.minimum(ref[...], term.min(0)[None])

    results = launch(
        kernel,
        ("parallel", "parallel", "arbitrary"),
        grid=(batch, queries.shape[2] // columns, points.shape[1] // rows),
        in_specs=[
            pl.BlockSpec((None, queries.shape[1], columns), lambda b, i, j: (b, 0, i)),
            pl.BlockSpec((None, rows, points.shape[2]), lambda b, i, j: (b, j, 0)),
        ],
        out_specs=[pl.BlockSpec((None, 1, columns), lambda b, i, j: (b, 0, i))] * outputs,
        out_shape=[jax.ShapeDtypeStruct((batch, 1, queries.shape[2]), jnp.float32)] * outputs,
        interpret=interpret,
    )(queries, points)
    return [result[:, 0, :count] for result in results]
