"""The data-parallel mesh of every device of every host, and how hosts keep in step.

With several hosts, all must call these functions in the same order.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding, PartitionSpec


def cores() -> int:
    """Those that this process may use, which on a cluster are fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def mesh() -> jax.sharding.Mesh:
    """`jax.make_mesh` refuses devices of several slices, which every job on several GPU nodes has."""
    return jax.sharding.Mesh(np.array(jax.devices()), ("data",), axis_types=(AxisType.Auto,))


def replicated() -> NamedSharding:
    return NamedSharding(mesh(), PartitionSpec())


def batch_sharded() -> NamedSharding:
    return NamedSharding(mesh(), PartitionSpec("data"))


def replicate(tree: Any) -> Any:
    """Puts arrays that every host holds on every device."""

    def place(leaf: Any) -> Array:
        if isinstance(leaf, jax.Array):
            return jax.device_put(leaf, replicated())
        return jax.make_array_from_callback(np.shape(leaf), replicated(), lambda _: leaf)

    return jax.tree.map(place, tree)


def split_rows(shape: tuple[int, ...], rows: Callable[[slice], np.ndarray]) -> Array:
    """An array split along its first axis. A host asks `rows` only for its own devices' rows."""
    return jax.make_array_from_callback(shape, batch_sharded(), lambda index: rows((index or (slice(None),))[0]))


def split(array: np.ndarray) -> Array:
    return split_rows(array.shape, array.__getitem__)


def fetch(array: Array) -> np.ndarray:
    """All of a split array, on every host."""
    return np.asarray(array) if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True)


def is_main() -> bool:
    """Whether this is the one process that writes."""
    return jax.process_index() == 0


def wait_for_all() -> None:
    """Returns once every host has got here."""
    int(largest(0))


def on_main(action: Callable[[], object]) -> None:
    """Runs `action` on the main process, after every host has got here and before any goes on."""
    wait_for_all()
    if is_main():
        action()
    wait_for_all()


@functools.partial(jax.jit, static_argnums=1)
def _largest(values: Array, sharding: NamedSharding) -> Array:
    return jax.lax.with_sharding_constraint(values.max(), sharding)


def largest(value: int) -> Array | int:
    """The largest of every host's `value`. It is not waited for until it is read."""
    if jax.process_count() == 1:
        return value
    return _largest(split(np.full(jax.device_count(), value, np.int32)), replicated())
