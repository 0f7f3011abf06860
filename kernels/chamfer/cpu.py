"""Chamfer distances on a CPU. Where no gradient is wanted, nothing is kept of a search but its sums."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from mlpcm_jax.kernels.knn.cpu import knn
from mlpcm_jax.kernels.native import tree as trees
from mlpcm_jax.kernels.native.frame import floats, ints, row_of, size
from mlpcm_jax.kernels.native.lanes import INFINITY, WIDTH, lane_numbers, lane_sum, maximum, minimum, row, where
from mlpcm_jax.kernels.native.loader import custom_call, launch, workers_for
from mlpcm_jax.kernels.native.maths import sqrt
from mlpcm_jax.kernels.native.search import candidates, parts_a_cloud, ranked_distances, scratch_words, search
from mlpcm_jax.kernels.native.tree import FINITE
from mlpcm_jax.kernels.native.values import Span, traced


def nearest_both_ways(a: Array, b: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """As the reference."""
    return knn(a, b, k=1), knn(b, a, k=1)


@traced
def _tree_of(frame: Any, pair: Any, side: Any) -> Span:
    return row_of(frame, side, maximum(0, minimum(ints(frame, 2)[2 * pair + side], size(frame, side, 0) - 1)))


def _chamfer(frame: int, number: int, worker: int) -> int:
    """A task is a run of leaves of both clouds of a pair. Each leaf gets the sum of its points' distances."""
    parts, squared, scratch = ints(frame, 3)[0], ints(frame, 3)[1], row_of(frame, 6, worker)
    pair, share = number // parts, number % parts
    for side in range(2):
        own, tree, leaves = _tree_of(frame, pair, side), _tree_of(frame, pair, 1 - side), size(frame, 4 + side, 1)
        sums = row(floats(frame, 4 + side), pair, leaves)
        for leaf in range(leaves * share // parts, leaves * (share + 1) // parts):
            sums[leaf], finite = 0.0, own[FINITE] - leaf * WIDTH
            if finite > 0:
                search(own, leaf, tree, 1, INFINITY, scratch)
                distances = where(lane_numbers() < finite, ranked_distances(candidates(scratch), 0), 0.0)
                sums[leaf] = lane_sum(distances if squared else sqrt(distances))
    return 0


TARGET = custom_call(_chamfer)


def between_trees(a: Array, b: Array, pairs: Array, sizes: tuple[int, int], squared: bool = True) -> Array:
    """The trees of clouds of `sizes` points, and (P, 2) rows of each -> (P,), over the clouds' finite points."""
    workers = workers_for(len(pairs) * trees.leaf_count(max(sizes)), 120 * len(pairs) * sum(sizes))
    parts = parts_a_cloud(len(pairs), max(sizes), workers)
    results = [((len(pairs), trees.leaf_count(count)), np.float32) for count in sizes]
    forward, backward, _ = launch(
        TARGET,
        [len(pairs) * parts],
        workers,
        [a, b, pairs, np.int32([parts, squared])],
        [*results, ((workers, scratch_words(1)), np.int32)],
    )
    return forward.sum(1) / a[:, FINITE][pairs[:, 0]] + backward.sum(1) / b[:, FINITE][pairs[:, 1]]


def chamfer(a: Array, b: Array, a_lengths: Array, b_lengths: Array, squared: bool) -> Array:
    """(B, N, 3), (B, M, 3) -> (B,), or NaN where a cloud does not have as many finite points as its length (B,)."""
    own, other, pairs = trees.build(a), trees.build(b), jnp.arange(2 * len(a), dtype=np.int32).reshape(-1, 2) // 2
    whole = (own[:, FINITE] == a_lengths) & (other[:, FINITE] == b_lengths)
    return jnp.where(whole, between_trees(own, other, pairs, (a.shape[1], b.shape[1]), squared), np.nan)
