"""What the backends share: the distance, and padding to whole blocks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


class KernelUnavailable(RuntimeError):
    """A kernel cannot be compiled or loaded on this machine."""


def squared_distance(a: Sequence[Array], b: Sequence[Array]) -> Array:
    """Between points given as broadcastable (x, y, z).

    Subtracting first keeps float32 accurate far from the origin, where |a|² + |b|² - 2ab cancels.
    """
    dx, dy, dz = a[0] - b[0], a[1] - b[1], a[2] - b[2]
    return dx * dx + dy * dy + dz * dz


def exactly(operand: Array) -> jax.lax.Precision | None:
    """The precision for its products. By default a TPU would round float32 to 8 bits first, and a GPU to 11."""
    return jax.lax.Precision.HIGHEST if operand.dtype == jnp.float32 else None


def sorting_network(size: int) -> Iterator[tuple[int, int]]:
    """The comparators of Batcher's odd-even merge sort, for a power of two."""
    for run in (2**e for e in range(size.bit_length() - 1)):
        for gap in (run >> e for e in range(run.bit_length())):
            for first in range(gap % run, size - gap, 2 * gap):
                for i in range(first, first + min(gap, size - first - gap)):
                    if i // (2 * run) == (i + gap) // (2 * run):
                        yield i, i + gap


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_axis(array: Array, axis: int, multiple: int, value: float | None = 0) -> Array:
    """Appends `value`, or with None the last entry, along `axis` until its size is a multiple of `multiple`."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return jnp.pad(array, widths, mode="edge") if value is None else jnp.pad(array, widths, constant_values=value)


def planar(points: Array, multiple: int, value: float = 0) -> Array:
    """(B, N, C) -> (B, C, padded N). Padding with infinity adds points that are nobody's neighbour."""
    return pad_axis(points.swapaxes(1, 2), 2, multiple, value)


def varying_like(tree: Any, *others: Any) -> Any:
    """Marks arrays as varying over every axis of a caller's `shard_map` that any of `others` does."""
    varying = frozenset().union(*(jax.typeof(array).manual_axis_type.varying for array in others))

    def spread(array: Any) -> Any:
        missing = varying - jax.typeof(array).manual_axis_type.varying
        return jax.lax.pcast(array, tuple(missing), to="varying") if missing else array

    return jax.tree.map(spread, tree)


def call_varying(make: Callable[[Any], Callable[..., Any]], shapes: Any, *arrays: Any) -> Any:
    """`make(shapes)(*arrays)`, for a kernel whose results have the `jax.ShapeDtypeStruct` of `shapes`.

    A caller's `shard_map` has to be told over which mesh axes they vary, which is all that any argument does.
    """
    arrays, mesh = varying_like(arrays, *arrays), jax.sharding.get_abstract_mesh()
    if mesh.manual_axes:
        kind, sharding = jax.typeof(arrays[0]).manual_axis_type, jax.NamedSharding(mesh, jax.P())
        shapes = jax.tree.map(lambda shape: shape.update(sharding=sharding, manual_axis_type=kind), shapes)
    return varying_like(make(shapes)(*arrays), *arrays)
