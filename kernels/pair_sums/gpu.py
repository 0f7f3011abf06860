"""Sums over the pairs within reach on Mosaic GPU."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..common import pad_axis
from ..gpu_lanes import bits, floats
from ..gpu_walk import LEAF, Fold, State, walk
from .reference import Terms, added, term_count
from .terms import REACH


def pair_sums(queries: Array, points: Array, terms: Terms, interpret: bool = False) -> list[Array]:
    """As the reference."""

    def update(sums: State, query: list[Array], chunk: list[list[Array]]) -> State:
        return added(terms, sums, query, [[*map(floats, point)] for point in chunk])

    points, wanted = pad_axis(points, 1, LEAF), queries[..., 3] != 0  # Padding must weigh nothing.
    fold = Fold([np.float32(0)] * term_count(terms, points), update, 16, lambda *_: np.float32(REACH).view(np.int32))
    sums = walk(queries[..., :3], wanted, bits(points), (points[..., 3:] != 0).any(-1), fold, interpret)
    return [*jnp.unstack(jnp.where(wanted[..., None], floats(sums), 0), axis=-1)]
