"""Sums or minima over all pairs on Mosaic GPU."""

from jax import Array

from ..gpu_stream import LANES, stream
from ..pair_reduce.reference import Reduction, Terms, fold


def pair_reduce(
    queries: Array, points: Array, terms: Terms, reduction: Reduction, interpret: bool = False
) -> list[Array]:
    """(B, M, C), (B, N, D) -> a (B, M) array for each of `terms`, reduced over the N points."""
    block = 8 * LANES  # Eight queries a lane share each load of a point.
    return stream(queries, points, **fold(queries, points, terms, reduction), block=block, chunk=8, interpret=interpret)
