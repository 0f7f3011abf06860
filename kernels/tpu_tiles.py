"""What the TPU kernels share. Indices are float32 inside them, which every generation can reduce, exactly to 2²⁴."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from .common import call_varying, round_up

SUBLANES, LANES = 8, 128
NOWHERE = np.float32(2**24)


def launch(
    body: Callable[..., None], semantics: tuple[Literal["parallel", "arbitrary"], ...], out_shape: Any, **options: Any
) -> Callable[..., Any]:
    """`semantics` says of each grid axis whether its steps are independent or accumulate."""
    options |= {"compiler_params": pltpu.CompilerParams(dimension_semantics=semantics)}
    return functools.partial(call_varying, lambda shapes: pl.pallas_call(body, shapes, **options), out_shape)


def tile_size(size: int, most: int, multiple: int) -> int:
    """The tile that covers `size` in the fewest steps with the least padding."""
    if size > NOWHERE:
        raise ValueError(f"the TPU kernels take at most {int(NOWHERE)} points, not {size}")
    return round_up(pl.cdiv(size, pl.cdiv(size, most)), multiple)


def positions(shape: tuple[int, int], axis: int, first: Array | int = 0) -> Array:
    return (lax.broadcasted_iota(jnp.int32, shape, axis) + first).astype(jnp.float32)


def channels(block: Array, axis: int) -> list[Array]:
    """The rows (axis 0) or columns (axis 1) of a block, each still two-dimensional so that they broadcast."""
    return [lax.slice_in_dim(block, i, i + 1, axis=axis) for i in range(block.shape[axis])]


def least(values: Array, index: Array, axis: int | None) -> tuple[Array, Array]:
    """The minimum along `axis` and the lowest `index` that has it. Mosaic has no argmin to do this.

    Over both axes they are scalars, as Mosaic cannot broadcast a (1, 1) vector along lanes and sublanes at once.
    """
    low = values.min(axis, keepdims=axis is not None)
    return low, jnp.where(values == low, index, NOWHERE).min(axis, keepdims=axis is not None)
