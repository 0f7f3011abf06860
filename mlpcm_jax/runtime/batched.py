"""Runs a compiled graph on any number of items, in batches of a few fixed sizes over all devices."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from mlpcm_jax.runtime import devices, limits
from mlpcm_jax.runtime.checks import whole_number

_POINTS_A_BATCH = 2**18  # On each device.


def _batches(count: int, most: int) -> Iterator[tuple[np.ndarray, int]]:
    """(item numbers, how many are not padding).

    One size serves a call, which bounds memory and compiles once. The sizes are for each device, and a CPU gains
    nothing from large ones.
    """
    usual = (1, 2, 4, 8) if jax.default_backend() == "cpu" else (1, 8, 32, 128)
    sizes = [size for size in usual if size <= max(1, most)]
    size = next((size for size in sizes if size * jax.device_count() >= count), sizes[-1]) * jax.device_count()
    for first in range(0, count, size):
        yield np.minimum(np.arange(first, first + size, dtype=np.int32), count - 1), min(size, count - first)


def run_batches(function: Callable[[np.ndarray], Any], count: int, most: int = 2**31) -> Iterator[Any]:
    """`function(item numbers)` for each batch, on the host and without padding.

    The device works one batch ahead, of at `most` so many items.
    """

    def fetch(result: Any, used: int) -> Any:
        return jax.tree.map(lambda rows: devices.fetch(rows)[:used], result)

    pending = None
    for numbers, used in _batches(count, most):
        started = function(numbers), used
        if pending is not None:
            yield fetch(*pending)
        pending = started
    if pending is not None:
        yield fetch(*pending)


def map_rows(graph: Callable[..., Any], leading: tuple[int, ...], points: int, *trees: Any) -> Any:
    """`graph(*trees)` for host arrays that all start with the axes `leading`, as its results then do.

    Each item is a cloud of so many `points`, which decides how many go through at once.
    """
    whole_number("the number of points in a cloud", points, 1, limits.NETWORK_POINTS)
    flat = jax.tree.map(lambda array: array.reshape(-1, *array.shape[len(leading) :]), trees)

    def run(numbers: np.ndarray) -> Any:
        return graph(*jax.tree.map(lambda rows: devices.split(rows[numbers]), flat))

    parts = run_batches(run, int(np.prod(leading)), _POINTS_A_BATCH // points)
    return jax.tree.map(lambda *rows: np.concatenate(rows).reshape(leading + rows[0].shape[1:]), *parts)
