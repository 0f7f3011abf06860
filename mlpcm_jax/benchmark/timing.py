"""How a call is timed."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

_SECONDS, _FEWEST_CALLS, _MOST_CALLS = 1.0, 3, 100


class Row(NamedTuple):
    """Median milliseconds a call, for the library and for each thing that it is compared with."""

    name: str
    ours: float
    others: dict[str, float]


def milliseconds(function: Callable[..., Any], *arguments: Any) -> float:
    """The median time of a finished call, after one that compiles."""
    jax.block_until_ready(function(*arguments))
    times: list[float] = []
    while len(times) < _FEWEST_CALLS or (sum(times) < _SECONDS and len(times) < _MOST_CALLS):
        start = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)
