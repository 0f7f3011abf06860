"""Runs a compiled graph on any number of items, in batches of a few fixed sizes over all devices."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from mlpcm_jax.runtime import devices


def _batches(count: int) -> Iterator[tuple[np.ndarray, int]]:
    """(item numbers, how many are not padding).

    One size serves a call, which bounds memory and compiles once. The sizes are for each device, and a CPU gains
    nothing from large ones.
    """
    sizes = (1, 2, 4, 8) if jax.default_backend() == "cpu" else (1, 8, 32, 128)
    size = next((size for size in sizes if size * jax.device_count() >= count), sizes[-1]) * jax.device_count()
    for first in range(0, count, size):
        yield np.minimum(np.arange(first, first + size, dtype=np.int32), count - 1), min(size, count - first)


def run_batches(function: Callable[[np.ndarray], Any], count: int) -> Iterator[Any]:
    """`function(item numbers)` for each batch, on the host and without padding. The device works one batch ahead."""

    def fetch(result: Any, used: int) -> Any:
        return jax.tree.map(lambda rows: devices.fetch(rows)[:used], result)

    pending = None
    for numbers, used in _batches(count):
        started = function(numbers), used
        if pending is not None:
            yield fetch(*pending)
        pending = started
    if pending is not None:
        yield fetch(*pending)


def map_rows(graph: Callable[..., Any], leading: tuple[int, ...], *trees: Any) -> Any:
    """`graph(*trees)` for host arrays that all start with the axes `leading`, as its results then do."""
    flat = jax.tree.map(lambda array: array.reshape(-1, *array.shape[len(leading) :]), trees)
    parts = run_batches(
        lambda numbers: graph(*jax.tree.map(lambda rows: devices.split(rows[numbers]), flat)), int(np.prod(leading))
    )
    return jax.tree.map(lambda *rows: np.concatenate(rows).reshape(leading + rows[0].shape[1:]), *parts)
