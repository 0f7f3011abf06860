"""What the Mosaic GPU kernels share: a block of 128 lanes, each with its own elements of every vector.

Squared distances are compared as the bits of their floats. Non-negative floats order like their bits, an integer
reduction across a warp is one instruction, and cards before Ampere lack the float minimum that Mosaic would ask for.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from .common import squared_distance

LANES = 128
INFINITE = np.float32(np.inf).view(np.int32)
NOWHERE = np.int32(2**31 - 1)
ROUNDING = 8  # Units in the last place, by which a box's distance may exceed that of a point in it.


def launch(body: Callable[..., None], interpret: bool, **options: Any) -> Callable[..., Any]:
    return plgpu.kernel(
        body,
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane, approx_math=True),
        interpret=plgpu.InterpretGPUParams() if interpret else None,
        **options,
    )


def strided(size: int) -> Any:
    """The register layout of a vector of `size` elements, a multiple of `LANES`."""
    return plgpu.Layout.WG_STRIDED((size,), vec_size=int(np.gcd(4, size // LANES)))


def load(ref: Any) -> Array:
    return plgpu.load(ref, layout=strided(ref.shape[0]), optimized=False)


def splat(value: np.number, size: int) -> Array:
    return plgpu.layout_cast(jnp.full((size,), value), strided(size))


def positions(size: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=strided(size))


def bits(floats: Array) -> Array:
    return lax.bitcast_convert_type(floats, jnp.int32)


def floats(words: Array) -> Array:
    return lax.bitcast_convert_type(words, jnp.float32)


def distance_bits(a: list[Array], b: list[Array]) -> Array:
    return bits(squared_distance(a, b))


def as_box(point: list[Array]) -> list[Array]:
    return [*point[:3], *(0 - axis for axis in point[:3])]


def box_distance_bits(a: list[Array], b: list[Array]) -> Array:
    """The squared distance between two of `ordering.boxes`, which is inf if either is empty."""
    gaps = [jnp.maximum(jnp.maximum(bits(a[i] + b[3 + i]), bits(b[i] + a[3 + i])), 0) for i in range(3)]
    x, y, z = map(floats, gaps)
    return bits(x * x + y * y + z * z)
