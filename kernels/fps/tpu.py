"""Farthest point sampling on a TPU. The sublanes hold eight small clouds, or the eighths of a large one."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ..common import pad_axis, planar, round_up, squared_distance
from ..fps.reference import TAKEN
from ..tpu_tiles import LANES, SUBLANES, launch, least, positions

_MOST_SIDE_BY_SIDE = 8192


def _kernel(points_ref: Any, out_ref: Any, *, count: int, spread: bool) -> None:
    shape = points_ref.shape[1:]
    index = positions(shape, 1) + (positions(shape, 0) * shape[1] if spread else 0)
    axes = None if spread else 1

    def step(j: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        gap, last, chosen = carry
        xyz, is_last = [points_ref[axis] for axis in range(3)], index == last
        distance = squared_distance(xyz, [jnp.where(is_last, axis, 0).sum(axes, keepdims=not spread) for axis in xyz])
        gap = jnp.where(is_last, TAKEN, jnp.where(distance < gap, distance, gap))
        chosen = jnp.where(lax.broadcasted_iota(jnp.int32, chosen.shape, 1) == j, last, chosen)
        return gap, least(-gap, index, axes)[1], chosen

    gap = points_ref[3]
    first = least(-gap, index, axes)[1]
    chosen = lax.fori_loop(0, count, step, (gap, first, jnp.zeros(out_ref.shape, jnp.float32)))[2]
    out_ref[...] = chosen.astype(jnp.int32)


def farthest_point_sample(points: Array, count: int, interpret: Any = False) -> Array:
    """As the reference."""
    batch, size, _ = points.shape
    spread = batch == 1 or size > _MOST_SIDE_BY_SIDE
    if spread:
        blocks = planar(points, SUBLANES * LANES, TAKEN).reshape(batch, 4, SUBLANES, -1)
    else:
        blocks = pad_axis(planar(points, LANES, TAKEN), 0, SUBLANES)
        blocks = blocks.reshape(-1, SUBLANES, *blocks.shape[1:]).swapaxes(1, 2)
    out_block = (1 if spread else SUBLANES, round_up(count, LANES))
    chosen = launch(
        functools.partial(_kernel, count=count, spread=spread),
        ("parallel",),
        grid=(len(blocks),),
        in_specs=[pl.BlockSpec((None, *blocks.shape[1:]), lambda b: (b, 0, 0, 0))],
        out_specs=pl.BlockSpec((None, *out_block), lambda b: (b, 0, 0)),
        out_shape=jax.ShapeDtypeStruct((len(blocks), *out_block), jnp.int32),
        interpret=interpret,
    )(blocks)
    return chosen.reshape(-1, out_block[1])[:batch, :count]
