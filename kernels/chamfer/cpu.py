"""Chamfer distances on a CPU. Where no gradient is wanted, nothing is kept of a search but its sums."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..knn.cpu import knn
from ..native.building import build
from ..native.frame import floats, ints, row_of, size
from ..native.lanes import bits_of, from_bits, lane_numbers, lane_sum, maximum, minimum, paired_off, row, where
from ..native.loader import custom_call, launch, workers_for
from ..native.maths import sqrt
from ..native.tree import FINITE, Point
from ..native.values import Span, Vector, traced
from ..native.walk import STACK_WORDS, leaf_distances, packets_of, parts_a_cloud, walker

_PACKET = 64  # A visit is so cheap here that the walk is most of the work, and a wide packet shares it.
_FEW = 10


def nearest_both_ways(a: Array, b: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """As the reference."""
    return knn(a, b, k=1), knn(b, a, k=1)


@traced
def _tree_of(frame: Any, pair: Any, side: Any) -> Span:
    return row_of(frame, side, maximum(0, minimum(ints(frame, 2)[2 * pair + side], size(frame, side, 0) - 1)))


@traced
def _nearer(tree: Span, leaf: Any, query: Point, bound: Vector, _: Any) -> Vector:
    return from_bits(minimum(paired_off(minimum, leaf_distances(tree, leaf, query)), bits_of(bound)))


_walk, _packet = walker(_nearer), packets_of(_PACKET)


@traced
def _total(distances: Vector, count: Any, squared: Any) -> Any:
    return lane_sum(where(lane_numbers(_PACKET) < count, where(squared != 0, distances, sqrt(distances)), 0.0))


def _chamfer(frame: int, number: int, worker: int) -> int:
    """A task is a run of packets of both clouds of a pair. Each packet gets the sum of its points' distances."""
    parts, squared, stack = ints(frame, 3)[0], ints(frame, 3)[1], row_of(frame, 6, worker)
    pair, piece = number // parts, number % parts
    for side in range(2):
        own, tree, packets = _tree_of(frame, pair, side), _tree_of(frame, pair, 1 - side), size(frame, 4 + side, 1)
        sums = row(floats(frame, 4 + side), pair, packets)
        for i in range(packets * piece // parts, packets * (piece + 1) // parts):
            sums[i], finite = 0.0, own[FINITE] - i * _PACKET
            if finite > 0:
                sums[i] = _total(_walk(tree, _packet(own, i * _PACKET), _FEW, stack, 0), finite, squared)
    return 0


TARGET = custom_call("chamfer", _chamfer)


def between_trees(a: Array, b: Array, pairs: Array, sizes: tuple[int, int], squared: bool = True) -> Array:
    """The trees of clouds of `sizes` points, and (P, 2) rows of each -> (P,), over the clouds' finite points."""
    packets = [math.ceil(count / _PACKET) for count in sizes]
    workers = workers_for(len(pairs) * max(packets), 120 * len(pairs) * sum(sizes))
    parts = parts_a_cloud(len(pairs), max(packets), workers)
    results = [((len(pairs), count), np.float32) for count in packets]
    forward, backward, _ = launch(
        TARGET,
        [len(pairs) * parts],
        workers,
        [a, b, pairs, [parts, squared]],
        [*results, ((workers, STACK_WORDS), np.int32)],
    )
    return forward.sum(1) / a[:, FINITE][pairs[:, 0]] + backward.sum(1) / b[:, FINITE][pairs[:, 1]]


def chamfer(a: Array, b: Array, a_lengths: Array, b_lengths: Array, squared: bool) -> Array:
    """(B, N, 3), (B, M, 3) -> (B,), or NaN where a cloud does not have as many finite points as its length (B,)."""
    own, other, pairs = build(a), build(b), jnp.arange(2 * len(a), dtype=np.int32).reshape(-1, 2) // 2
    whole = (own[:, FINITE] == a_lengths) & (other[:, FINITE] == b_lengths)
    return jnp.where(whole, between_trees(own, other, pairs, (a.shape[1], b.shape[1]), squared), np.nan)
