"""Farthest point sampling on Mosaic GPU, with one block a cloud. Gaps are held as the bits of their floats."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import ordering
from ..common import pad_axis, planar, round_up
from ..gpu_lanes import (
    LANES,
    NOWHERE,
    ROUNDING,
    as_box,
    bits,
    box_distance_bits,
    distance_bits,
    floats,
    launch,
    load,
    positions,
    splat,
)

_MOST_IN_REGISTERS = 4096
_MOST_A_TILE = 1024
_TAKEN = np.int32(-(2**31))  # The gap of chosen points and of padding, which loses even to a duplicate's 0.


def _narrow(gap: Array, index: Array, xyz: list[Array], last: Array, last_xyz: list[Array]) -> Array:
    # The vector must be the first choice: with a scalar there, Mosaic would treat the result as unsigned.
    return jnp.where(index != last, jnp.minimum(gap, distance_bits(xyz, last_xyz)), _TAKEN)


def _widest(gap: Array, index: Array, axis: int | None = None) -> tuple[Array, Array]:
    """The widest gap, and the lowest index that has it."""
    widest = jnp.max(gap, axis)
    return widest, jnp.min(jnp.where(gap == (widest[..., None] if axis else widest), index, NOWHERE), axis)


def _in_registers(points: Array, count: int, interpret: bool) -> Array:
    (batch, size, _), points = points.shape, planar(points, LANES)

    def body(points_ref: Any, out_ref: Any, cloud: Any, chosen: Any) -> None:
        b, index = lax.axis_index("cloud"), positions(cloud.shape[1])
        *xyz, first_gap = (load(points_ref.at[b, channel]) for channel in range(4))
        for axis in range(3):
            cloud[axis] = xyz[axis]

        def step(j: Array, gap: Array) -> Array:
            chosen[j] = last = _widest(gap, index)[1]
            return _narrow(gap, index, xyz, last, [cloud[axis, last] for axis in range(3)])

        lax.fori_loop(np.int32(0), np.int32(count), step, jnp.where(index < size, bits(first_gap), _TAKEN))
        out_ref[b] = chosen[...]

    out_type = jax.ShapeDtypeStruct((batch, round_up(count, LANES)), jnp.int32)
    scratch = [plgpu.SMEM((3, points.shape[2]), jnp.float32), plgpu.SMEM(out_type.shape[1:], jnp.int32)]
    kernel = launch(body, interpret, out_type=out_type, scratch_types=scratch, grid=(batch,), grid_names=("cloud",))
    return kernel(points)[:, :count]


def _in_buckets(points: Array, count: int, interpret: bool) -> Array:
    """Each lane knows the box and the widest gap of a run of the sorted cloud. A pick visits those that it can change.

    The gaps live in global memory, where each lane meets only what it wrote itself.
    """
    batch, size, _ = points.shape
    tiles = pl.cdiv(size, LANES * _MOST_A_TILE)
    tile = round_up(pl.cdiv(size, LANES * tiles), LANES)
    order = ordering.spatial_order(points[..., :3])
    ordered = ordering.rows(points, order)
    boxes = pad_axis(ordering.boxes(ordered, ordered[..., 3] > 0, tiles * tile), 2, LANES, np.inf)

    def bucketed(values: Array, padding: Any) -> Array:
        return pad_axis(values, 1, LANES * tiles * tile, padding).reshape(batch, LANES, -1)

    gaps, index = bucketed(bits(ordered[..., 3]), _TAKEN), bucketed(order, NOWHERE)
    words = jnp.stack([*(bucketed(bits(ordered[..., axis]), 0) for axis in range(3)), index], 2)
    widest, gap_ref = jnp.stack(_widest(gaps, index, 2), 1), jax.new_ref(gaps)

    def body(points_ref: Any, words_ref: Any, boxes_ref: Any, widest_ref: Any, out_ref: Any) -> None:
        b, lanes = lax.axis_index("cloud"), positions(LANES)
        box = [load(boxes_ref.at[b, i]) for i in range(6)]

        def step(j: Array, widest: tuple[Array, Array]) -> tuple[Array, Array]:
            out_ref[b, j] = last = _widest(*widest)[1]
            last_xyz = [points_ref[b, last, axis] for axis in range(3)]

            def visit(carry: tuple[Array, Array, tuple[Array, Array]]) -> tuple[Array, Array, tuple[Array, Array]]:
                bucket, pending, widest = carry

                def over_tile(t: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
                    rows = pl.ds(t * tile, tile)
                    *xyz, index = (load(words_ref.at[b, bucket, i, rows]) for i in range(4))
                    gap = _narrow(load(gap_ref.at[b, bucket, rows]), index, [*map(floats, xyz)], last, last_xyz)
                    gap_ref[b, bucket, rows] = gap
                    better = (gap > best[0]) | ((gap == best[0]) & (index < best[1]))
                    return jnp.maximum(gap, best[0]), jnp.where(better, index, best[1])

                start = splat(_TAKEN, tile), splat(NOWHERE, tile)
                gap, index = _widest(*lax.fori_loop(np.int32(0), np.int32(tiles), over_tile, start))
                others = lanes != bucket
                pending = jnp.where(others, pending, NOWHERE)
                return (
                    jnp.min(pending),
                    pending,
                    (jnp.where(others, widest[0], gap), jnp.where(others, widest[1], index)),
                )

            nearest = jnp.maximum(box_distance_bits(box, as_box(last_xyz)) - ROUNDING, 0)
            pending = jnp.where((nearest < widest[0]) | (widest[1] == last), lanes, NOWHERE)
            return lax.while_loop(lambda carry: carry[0] < LANES, visit, (jnp.min(pending), pending, widest))[2]

        lax.fori_loop(np.int32(0), np.int32(count), step, (load(widest_ref.at[b, 0]), load(widest_ref.at[b, 1])))

    out_type = jax.ShapeDtypeStruct((batch, count), jnp.int32)
    return launch(body, interpret, out_type=out_type, grid=(batch,), grid_names=("cloud",))(
        points, words, boxes, widest
    )


def farthest_point_sample(points: Array, count: int, interpret: bool = False) -> Array:
    """As the reference."""
    return (_in_registers if points.shape[1] <= _MOST_IN_REGISTERS else _in_buckets)(points, count, interpret)
