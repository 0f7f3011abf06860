"""Exact k nearest neighbours on Mosaic GPU. Each lane keeps its query's best candidates sorted in registers."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .. import ordering
from ..common import pad_axis, sorting_network
from ..gpu_lanes import INFINITE, ROUNDING, bits, distance_bits, floats
from ..gpu_walk import Fold, State, walk

_MOST_BY_INSERTION = 8
_MOST_BY_MERGING = 32  # Twice as many (distance, index) pairs as this fill a lane's registers.
_FEWEST_PAIRS_TO_ORDER = 2**20  # In one cloud. For fewer, the launches of a sort cost more than they save.
_PART = 256  # Points.
_MOST_PAIRS_IN_PARTS = 2**22

Candidate = tuple[Array, Array]


def _order(a: Candidate, b: Candidate) -> tuple[Candidate, Candidate]:
    keep = a[0] <= b[0]
    low = jnp.minimum(a[0], b[0]), jnp.where(keep, a[1], b[1])
    return low, (jnp.maximum(a[0], b[0]), jnp.where(keep, b[1], a[1]))


def _precedes(a: Candidate, b: Candidate) -> Array:
    return (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))


def _insert(best: list[Candidate], new: list[Candidate], ties_by_index: bool) -> list[Candidate]:
    for distance, index in new:
        nearer = [_precedes((distance, index), kept) if ties_by_index else distance < kept[0] for kept in best]
        merged = []
        for slot, (kept, kept_index) in enumerate(best):
            incoming = (distance, index)
            if slot:
                incoming = (
                    jnp.maximum(distance, best[slot - 1][0]),
                    jnp.where(nearer[slot - 1], best[slot - 1][1], index),
                )
            merged.append((jnp.minimum(kept, incoming[0]), jnp.where(nearer[slot], incoming[1], kept_index)))
        best = merged
    return best


def _merge(best: list[Candidate], new: list[Candidate]) -> list[Candidate]:
    """Sorts as many new candidates as there are slots, without branches, and keeps the better half of both."""
    size = len(best)
    for a, b in sorting_network(size):
        new[a], new[b] = _order(new[a], new[b])
    best = [_order(kept, rival)[0] for kept, rival in zip(best, reversed(new), strict=True)]  # Bitonic.
    for half in (size >> e for e in range(1, size.bit_length())):
        for i in range(size):
            if not i & half:
                best[i], best[i + half] = _order(best[i], best[i + half])
    return best


def _search(queries: Array, points: Array, k: int, interpret: bool, after: Array | None = None) -> Array:
    """(B, M, 3), (B, N, 4) words -> (B, M, 2 k) words: the distances and then the indices of the k nearest.

    `after` (B, M, 2) is a distance and an index that they must follow.
    """
    merging = k > _MOST_BY_INSERTION
    slots = 1 << (k - 1).bit_length() if merging else k

    def update(state: State, query: list[Array], chunk: list[list[Array]]) -> State:
        new = []
        for *point, number in chunk:
            # Selecting between a scalar and a vector would lose the integer's signedness, so this makes a vector.
            distance, index = distance_bits(query, [*map(floats, point)]), state[slots] * 0 + number
            if after is not None:
                distance = jnp.where(_precedes((bits(query[3]), bits(query[4])), (distance, index)), distance, INFINITE)
            new.append((distance, index))
        best = list(zip(state[:slots], state[slots:], strict=True))
        best = _merge(best, new) if merging else _insert(best, new, ties_by_index=after is not None)
        return [distance for distance, _ in best] + [index for _, index in best]

    def reach(state: State, _: list[Array]) -> Array:
        """Pages must agree on which of two equally near points comes first, so they meet both."""
        return state[k - 1] if after is None else jnp.minimum(state[k - 1] + ROUNDING, INFINITE)

    fold = Fold([INFINITE] * slots + [np.int32(0)] * slots, update, slots if merging else 16 if k == 1 else 8, reach)
    asked = queries if after is None else floats(jnp.concatenate([bits(queries), after], -1))
    found = walk(asked, ordering.is_present(queries), points, ordering.is_present(floats(points)), fold, interpret)
    return jnp.concatenate([found[..., :k], found[..., slots : slots + k]], -1)


def _in_pages(queries: Array, points: Array, k: int, interpret: bool) -> Array:
    size = _MOST_BY_INSERTION

    def next_page(last: Array, _: None) -> tuple[Array, Array]:
        found = _search(queries, points, size, interpret, last).reshape(*queries.shape[:2], 2, size)
        return found[..., -1], found

    _, pages = lax.scan(next_page, jnp.full_like(bits(queries[..., :2]), -1), length=-(-k // size))
    return jnp.moveaxis(pages, 0, 3).reshape(*queries.shape[:2], 2, -1)[..., :k].reshape(*queries.shape[:2], -1)


def _in_parts(queries: Array, points: Array, k: int, interpret: bool) -> tuple[Array, Array]:
    """One small cloud would leave most of a card idle, so each part of it is searched by blocks of its own."""
    words = jnp.concatenate([bits(points), jnp.arange(points.shape[1], dtype=jnp.int32)[None, :, None]], -1)
    parts = pad_axis(words, 1, _PART, int(INFINITE)).reshape(-1, _PART, 4)
    found = _search(jnp.broadcast_to(queries, (len(parts), *queries.shape[1:])), parts, k, interpret).swapaxes(0, 1)
    distances, index = (half.reshape(1, len(found), -1) for half in jnp.split(found, 2, -1))
    distances, index = lax.sort((distances, index), num_keys=1, is_stable=False)
    return floats(distances[..., :k]), index[..., :k]


def knn(queries: Array, points: Array, k: int, interpret: bool = False) -> tuple[Array, Array]:
    """(B, M, 3), (B, N, 3) -> squared distances and int32 indices, both (B, M, k), nearest first."""
    is_small = (
        len(points) == 1 and points.shape[1] > _PART and queries.shape[1] * points.shape[1] <= _MOST_PAIRS_IN_PARTS
    )
    if is_small and _MOST_BY_INSERTION < k <= _MOST_BY_MERGING and points.shape[1] <= 16 * _PART:
        return _in_parts(queries, points, k, interpret)
    queries, points, index, restore = ordering.for_search(queries, points, _FEWEST_PAIRS_TO_ORDER)
    words = jnp.concatenate([bits(points), index[..., None]], -1)
    found = restore((_search if k <= _MOST_BY_MERGING else _in_pages)(queries, words, k, interpret))
    return floats(found[..., :k]), found[..., k:]
