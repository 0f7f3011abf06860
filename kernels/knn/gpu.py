"""Exact k nearest neighbours on Mosaic GPU. Each lane keeps its query's best candidates sorted in registers."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..common import sorting_network, squared_distance
from ..gpu_stream import LANES, stream

_MOST_BY_INSERTION = 8
_MOST_BY_MERGING = 32  # Twice as many (distance, index) pairs as this fill a lane's registers.

Candidate = tuple[Array, Array]


def _order(a: Candidate, b: Candidate) -> tuple[Candidate, Candidate]:
    keep = a[0] <= b[0]
    low = jnp.minimum(a[0], b[0]), jnp.where(keep, a[1], b[1])
    return low, (jnp.maximum(a[0], b[0]), jnp.where(keep, b[1], a[1]))


def _insert(best: list[Candidate], new: list[Candidate]) -> list[Candidate]:
    """Adds candidates one by one. Each goes after its equals, so ties keep their index order."""
    for distance, index in new:
        nearer = [distance < kept for kept, _ in best]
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


def _search(queries: Array, points: Array, slots: int, interpret: bool) -> tuple[Array, Array]:
    """The nearest `slots` points. Two further channels of a query give a (distance, index) that they must follow."""
    merging = slots > _MOST_BY_INSERTION

    def update(state: list[Array], query: list[Array], chunk: list[tuple[Array, list[Array]]]) -> list[Array]:
        new = []
        for i, point in chunk:
            # Selecting between a scalar and a vector would lose the integer's signedness, so `i` becomes a vector.
            distance, index = squared_distance(query, point), state[slots] * 0 + i
            if len(query) > 3:
                later = (distance > query[3]) | ((distance == query[3]) & (index.astype(jnp.float32) > query[4]))
                distance = jnp.where(later, distance, np.float32(np.inf))
            new.append((distance, index))
        best = (_merge if merging else _insert)(list(zip(state[:slots], state[slots:], strict=True)), new)
        return [distance for distance, _ in best] + [index for _, index in best]

    start = [np.float32(np.inf)] * slots + [np.int32(0)] * slots
    block = 4 * LANES if slots <= 4 else LANES
    found = stream(queries, points, start, update, block=block, chunk=slots if merging else 8, interpret=interpret)
    return jnp.stack(found[:slots], -1), jnp.stack(found[slots:], -1)


def knn(queries: Array, points: Array, k: int, interpret: bool = False) -> tuple[Array, Array]:
    """(B, M, 3), (B, N, 3) -> squared distances and int32 indices, both (B, M, k), nearest first."""
    if k <= _MOST_BY_MERGING:
        slots = k if k <= _MOST_BY_INSERTION else 1 << (k - 1).bit_length()
        distances, index = _search(queries, points, slots, interpret)
        return distances[..., :k], index[..., :k]

    def next_page(last: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        distances, index = _search(jnp.concatenate([queries, last], -1), points, _MOST_BY_INSERTION, interpret)
        return jnp.stack([distances[..., -1], index[..., -1].astype(jnp.float32)], -1), (distances, index)

    _, pages = lax.scan(next_page, jnp.full_like(queries[..., :2], -1), length=-(-k // _MOST_BY_INSERTION))
    distances, index = (jnp.moveaxis(page, 0, 2).reshape(*queries.shape[:2], -1)[..., :k] for page in pages)
    return distances, index
