"""How a call is timed and checked, and how its time compares with what the hardware could do."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_SECONDS = 0.5  # Spent on the calls of one row.
_FEWEST_CALLS = 3
_MOST_CALLS = 200


class Row(NamedTuple):
    """Median milliseconds a call, for the library and for each thing that it is compared with in the same run."""

    name: str
    ours: float
    others: dict[str, float]
    least: float | None = None
    """The milliseconds that its arithmetic or its memory traffic would take at the device's measured peak."""
    gibibytes: float | None = None
    in_jit: float | None = None
    """Where `ours` is a call outside `jit`."""


def milliseconds(function: Callable[..., Any], *arguments: Any) -> float:
    """The median time of a finished call, after one that compiles."""
    jax.block_until_ready(function(*arguments))
    times: list[float] = []
    while len(times) < _FEWEST_CALLS or (sum(times) < _SECONDS and len(times) < _MOST_CALLS):
        start = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def require_close(name: str, found: Any, wanted: Any, tolerance: float) -> None:
    """The root mean square error of each array must be within `tolerance` of the reference's own."""
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        a, b = jnp.asarray(a, jnp.float32), jnp.asarray(b, jnp.float32)
        if not ((a - b) ** 2).mean() <= tolerance**2 * (b**2).mean():
            raise FloatingPointError(f"{name}: the result differs from the reference")


@functools.cache
def _flops_a_millisecond(dtype: np.dtype) -> float:
    side = 1536 if jax.default_backend() == "cpu" else 8192
    # At the highest precision, a GPU multiplies float32 on its ordinary cores, which are what geometry runs on.
    square = jax.jit(lambda matrix: jnp.matmul(matrix, matrix, precision="highest" if dtype == np.float32 else None))
    return 2 * side**3 / milliseconds(square, jax.random.normal(jax.random.key(0), (side, side), dtype))


@functools.cache
def _bytes_a_millisecond() -> float:
    array = jnp.ones(2**26 if jax.default_backend() == "cpu" else 2**28, jnp.float32)
    return 2 * array.nbytes / milliseconds(jax.jit(jnp.negative), array)


def least_milliseconds(flops: float, dtype: Any = np.float32, traffic: float = 0) -> float:
    """On one device, by a large matrix product and a large copy timed in this run."""
    return max(flops / _flops_a_millisecond(np.dtype(dtype)), traffic / _bytes_a_millisecond() if traffic else 0)
