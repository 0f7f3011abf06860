"""Farthest point sampling on Mosaic GPU, with one block a cloud.

Gaps are held as the bits of their floats. Non-negative floats order like their bits, and an integer reduction
across a warp is one instruction.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..common import planar, round_up, squared_distance
from ..gpu_stream import LANES, launch, load, splat, strided

_MOST_IN_REGISTERS = 4096
_TILE = 2048
_TAKEN = np.int32(-(2**31))  # The gap of chosen points and of padding, which loses even to a duplicate's 0.
_NOWHERE = np.int32(2**31 - 1)


def _positions(size: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=strided(size))


def _first_gaps(ref: Any, position: Array, size: int) -> Array:
    return jnp.where(position < size, lax.bitcast_convert_type(load(ref), jnp.int32), _TAKEN)


def _narrow(gap: Array, position: Array, xyz: Sequence[Array], last: Array, last_xyz: Sequence[Array]) -> Array:
    distance = lax.bitcast_convert_type(squared_distance(xyz, last_xyz), jnp.int32)
    # The vector must be the first choice: with a scalar there, Mosaic would treat the result as unsigned.
    return jnp.where(position != last, jnp.minimum(gap, distance), _TAKEN)


def _widest(gap: Array, position: Array) -> Array:
    return jnp.min(jnp.where(gap == jnp.max(gap), position, _NOWHERE))


def _in_registers(points_ref: Any, out_ref: Any, cloud: Any, chosen: Any, *, size: int, count: int) -> None:
    b = lax.axis_index("cloud")
    xyz = [load(points_ref.at[b, axis]) for axis in range(3)]
    for axis in range(3):
        cloud[axis] = xyz[axis]
    position = _positions(cloud.shape[1])

    def step(j: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        gap, last = carry
        chosen[j] = last
        gap = _narrow(gap, position, xyz, last, [cloud[axis, last] for axis in range(3)])
        return gap, _widest(gap, position)

    gap = _first_gaps(points_ref.at[b, 3], position, size)
    lax.fori_loop(0, count, step, (gap, _widest(gap, position)))
    out_ref[b] = chosen[...]


def _in_tiles(points_ref: Any, out_ref: Any, gap_ref: Any, *, size: int, count: int) -> None:
    """For larger clouds the gaps live in global memory, where each lane meets only what it wrote itself."""
    b, tiles, lane = lax.axis_index("cloud"), np.int32(pl.cdiv(size, _TILE)), _positions(_TILE)

    def sweep(new_gaps: Callable[[Any, Array], Array]) -> Array:
        """Stores each tile's new gaps, and returns the point with the widest."""

        def over_tile(t: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            rows, position = pl.ds(t * _TILE, _TILE), lane + t * _TILE
            gap_ref[b, rows] = gap = new_gaps(rows, position)
            return jnp.maximum(gap, best[0]), jnp.where(gap > best[0], position, best[1])

        return _widest(*lax.fori_loop(np.int32(0), tiles, over_tile, (splat(_TAKEN, _TILE), lane)))

    def step(j: Array, last: Array) -> Array:
        out_ref[b, j] = last
        last_xyz = [points_ref[b, axis, last] for axis in range(3)]

        def narrowed(rows: Any, position: Array) -> Array:
            xyz = [load(points_ref.at[b, axis, rows]) for axis in range(3)]
            return _narrow(load(gap_ref.at[b, rows]), position, xyz, last, last_xyz)

        return sweep(narrowed)

    lax.fori_loop(0, count, step, sweep(lambda rows, position: _first_gaps(points_ref.at[b, 3, rows], position, size)))


def farthest_point_sample(points: Array, count: int, interpret: bool = False) -> Array:
    """As the reference."""
    batch, size, _ = points.shape
    small = size <= _MOST_IN_REGISTERS
    points = planar(points, LANES if small else _TILE)
    out_type = [jax.ShapeDtypeStruct((batch, round_up(count, LANES)), jnp.int32)]
    scratch = []
    if small:
        scratch = [plgpu.SMEM((3, points.shape[2]), jnp.float32), plgpu.SMEM(out_type[0].shape[1:], jnp.int32)]
    else:
        out_type.append(jax.ShapeDtypeStruct((batch, points.shape[2]), jnp.int32))
    body = functools.partial(_in_registers if small else _in_tiles, size=size, count=count)
    kernel = launch(body, interpret, out_type=out_type, scratch_types=scratch, grid=(batch,), grid_names=("cloud",))
    return kernel(points)[0][:, :count]
