"""The Mosaic GPU kernel behind every search and every sum over pairs: a query in each lane, walking a tree of boxes.

A leaf is 32 consecutive points, and a node has 128 children. The lanes measure a node's children at once, and the block
then takes them nearest first, until none can matter to any of its queries. A leaf's points arrive as scalars from
shared memory, so the arithmetic is elementwise. Any order of the rows is right, and `spatial_order` is fast.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from . import gpu_lanes, ordering
from .common import pad_axis
from .gpu_lanes import INFINITE, LANES, NOWHERE, as_box, bits, box_distance_bits, floats

LEAF = 32

State = list[Array]


class Fold(NamedTuple):
    """What each query does with the points that it meets. A query's channels are floats, and a point's their bits."""

    start: Sequence[np.number]
    update: Callable[[State, list[Array], list[list[Array]]], State]
    """(state, a query's channels, the channels of `chunk` points) -> state."""
    chunk: int
    reach: Callable[[State, list[Array]], Any]
    """(state, a query's channels) -> the bits of a squared distance, at most inf. Only nearer points matter."""


class Visits(NamedTuple):
    """What each block of one launch did, as (blocks,) counts."""

    boxes: np.ndarray
    leaves: np.ndarray
    results: int
    """Words that a query writes, which tell one kernel from another."""
    pairs: int
    """Of a query and a point, visited or not."""


_visits: ContextVar[list[Visits] | None] = ContextVar("visits", default=None)


@contextlib.contextmanager
def counting() -> Iterator[list[Visits]]:
    """Within this, a simulated walk runs as plain JAX, which is far quicker, and each launch adds to the list."""
    jax.clear_caches()
    visits: list[Visits] = []
    token = _visits.set(visits)
    try:
        yield visits
        jax.effects_barrier()
    finally:
        _visits.reset(token)
        jax.clear_caches()


class _Machine(NamedTuple):
    """How a block reads its cloud."""

    lanes: Array
    """0 to 127."""
    boxes: Callable[[int, Array], list[Array]]
    """(level, node) -> six vectors, for its children."""
    box: Callable[[int, Array, Array], list[Array]]
    """(level, node, child) -> six scalars."""
    leaf: Callable[[Array], Callable[[Array], Array]]
    """Fetches a leaf, and returns what reads its words."""
    tested: Callable[[State], State] = lambda state: state
    visited: Callable[[State], State] = lambda state: state


def _one_block(
    machine: _Machine, fold: Fold, query: list[Array], own: list[Array], state: State, levels: int, channels: int
) -> State:
    """`own` is the box around the block's queries."""
    width, kept = 4 * pl.cdiv(channels, 4), len(fold.start)

    def in_leaf(leaf: Array, state: State) -> State:
        word = machine.leaf(leaf)

        def over_chunk(number: Array, state: State) -> State:
            points = [[word((number * fold.chunk + i) * width + c) for c in range(channels)] for i in range(fold.chunk)]
            return fold.update(state[:kept], query, points) + state[kept:]

        return machine.visited(lax.fori_loop(np.int32(0), np.int32(LEAF // fold.chunk), over_chunk, state))

    def in_node(level: int, node: Any, state: State) -> State:
        def next_child(carry: tuple[Array, Array, State]) -> tuple[Array, Array, State]:
            _, keys, state = carry
            key, reach = jnp.min(keys), fold.reach(state[:kept], query)
            child = key & (LANES - 1)
            near = box_distance_bits(as_box(query), machine.box(level, node, child)) < reach
            # 0 if this and all later children are out of reach, 1 if only this one is, and 2 if it is needed.
            verdict = jnp.max((reach > key - child).astype(jnp.int32) * (1 + near.astype(jnp.int32)))

            def enter(state: State) -> State:
                below = node * LANES + child
                return in_node(level - 1, below, state) if level else in_leaf(below, state)

            state = lax.cond(verdict == 2, enter, lambda state: state, machine.tested(state))
            return verdict, jnp.where(keys != key, keys, NOWHERE), state

        # A child's number replaces the last bits of its distance, which remains a lower bound.
        keys = box_distance_bits(machine.boxes(level, node), own) & -LANES | machine.lanes
        return lax.while_loop(lambda carry: carry[0] > 0, next_child, (jnp.int32(1), keys, state))[2]

    return in_node(levels - 1, 0, state)


def _tree(points: Array, present: Array) -> list[Array]:
    """For each level from the leaves up, its boxes (B, 6, a multiple of 128)."""
    levels = [ordering.boxes(pad_axis(points, 1, LANES * LEAF), pad_axis(present, 1, LANES * LEAF), LEAF)]
    while levels[-1].shape[2] > LANES:
        levels.append(pad_axis(ordering.joined(levels[-1], LANES), 2, LANES, np.inf))
    return levels


def _least(values: Array, wanted: Array) -> Array:
    """The least of the `wanted` floats, or inf, through integers that order as floats of either sign do."""

    def flipped(words: Array) -> Array:
        return words ^ (words >> 31) & NOWHERE

    return floats(flipped(jnp.min(jnp.where(wanted != 0, flipped(bits(values)), INFINITE))))


def walk(queries: Array, wanted: Array, words: Array, present: Array, fold: Fold, interpret: bool) -> Array:
    """Folds over the points within reach of each query. Returns the state as bits, (B, M, len(fold.start)) int32.

    `queries` is (B, M, C) float32 and `words` (B, N, D) int32, and both begin with coordinates. Only queries that are
    `wanted` (B, M) get a meaningful result. Points that are not `present` (B, N) may still be met, and must change no
    state. The last leaf is filled with points whose channels are all inf.
    """
    (batch, count, _), (_, size, channels) = queries.shape, words.shape
    blocks, tree = pl.cdiv(count, LANES), _tree(floats(words[..., :3]), present)
    # The last channel is all ones for a query that is wanted, and masks the reach of any other.
    planes = [*jnp.unstack(bits(queries), axis=-1), jnp.full((batch, count), -1, jnp.int32)]
    queries = pad_axis(jnp.stack([jnp.where(wanted, plane, 0) for plane in planes], 1), 2, LANES)
    words = pad_axis(pad_axis(words, 2, 4), 1, LEAF, int(INFINITE))  # Four words make one load.
    words = words.reshape(batch, -1, LEAF * words.shape[2])

    def run(machine: _Machine, planes: list[Array], state: State) -> State:
        masked = fold._replace(reach=lambda state, query: fold.reach(state, query) & planes[-1])
        query = [*map(floats, planes[:-1])]
        own = [_least(side, planes[-1]) for side in as_box(query)]
        found = _one_block(machine, masked, query, own, state, len(tree), channels)
        return [value if value.dtype == jnp.int32 else bits(value) for value in found]

    def body(queries_ref: Any, words_ref: Any, *refs: Any) -> None:
        *tree_refs, out_ref, leaf_ref = refs
        program = lax.axis_index("program")  # One axis, as only a grid's first may pass 65,535.
        b, number = lax.div(program, np.int32(blocks)), lax.rem(program, np.int32(blocks))
        rows = pl.ds(number * LANES, LANES)

        def leaf(index: Array) -> Callable[[Array], Array]:
            leaf_ref[...] = gpu_lanes.load(words_ref.at[b, index])
            return leaf_ref.__getitem__

        machine = _Machine(
            gpu_lanes.positions(LANES),
            lambda level, node: [
                gpu_lanes.load(tree_refs[level].at[b, i, pl.ds(node * LANES, LANES)]) for i in range(6)
            ],
            lambda level, node, child: [tree_refs[level][b, i, node * LANES + child] for i in range(6)],
            leaf,
        )
        query = [gpu_lanes.load(queries_ref.at[b, channel, rows]) for channel in range(queries.shape[1])]
        start = [gpu_lanes.splat(value, LANES) for value in fold.start]
        for i, value in enumerate(run(machine, query, start)):
            out_ref[b, i, rows] = value

    def counted(program: Array) -> tuple[Array, Array, Array]:
        b, number = jnp.divmod(program, blocks)
        machine = _Machine(
            jnp.arange(LANES, dtype=jnp.int32),
            lambda level, node: [*lax.dynamic_slice_in_dim(tree[level][b], node * LANES, LANES, 1)],
            lambda level, node, child: [*tree[level][b, :, node * LANES + child]],
            lambda index: words[b, index].__getitem__,
            lambda state: [*state[:-2], state[-2] + 1, state[-1]],
            lambda state: [*state[:-1], state[-1] + 1],
        )
        query = [*lax.dynamic_slice_in_dim(queries[b], number * LANES, LANES, 1)]
        start = [jnp.full(LANES, value) for value in fold.start] + [jnp.int32(0)] * 2
        *state, boxes, leaves = run(machine, query, start)
        return jnp.stack(state, -1), boxes, leaves

    if interpret and (visits := _visits.get()) is not None:
        found, *counts = lax.map(counted, jnp.arange(batch * blocks, dtype=jnp.int32))
        sizes = len(fold.start), batch * count * size
        jax.debug.callback(lambda a, b: visits.append(Visits(np.array(a), np.array(b), *sizes)), *counts)
        return found.reshape(batch, blocks * LANES, -1)[:, :count]
    kernel = gpu_lanes.launch(
        body,
        interpret,
        out_type=jax.ShapeDtypeStruct((batch, len(fold.start), blocks * LANES), jnp.int32),
        scratch_types=[plgpu.SMEM(words.shape[2:], jnp.int32)],
        grid=(batch * blocks,),
        grid_names=("program",),
    )
    return kernel(queries, words, *tree)[..., :count].swapaxes(1, 2)
