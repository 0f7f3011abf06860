"""Checks the arguments of an operation."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

_ROWS_FOR_ORIGIN = 64


def _origin(clouds: np.ndarray, lengths: Any) -> np.ndarray:
    """(..., N, 3) -> (..., 1, 3): the first finite point of each cloud that lies far out for its size, else 0."""
    counts = np.asarray(clouds.shape[-2] if lengths is None or isinstance(lengths, jax.Array) else lengths)
    batch = batch_shape({"points": clouds.shape[:-2], "lengths": counts.shape})
    rows = np.broadcast_to(
        np.arange(_ROWS_FOR_ORIGIN) * counts[..., None] // _ROWS_FOR_ORIGIN, (*batch, _ROWS_FOR_ORIGIN)
    )
    sample = np.take_along_axis(np.broadcast_to(clouds, batch + clouds.shape[-2:]), rows[..., None], -2).astype(float)
    finite = np.isfinite(sample).all(-1, keepdims=True)
    first = np.take_along_axis(np.where(finite, sample, 0), finite.argmax(-2, keepdims=True), -2)
    size = np.ptp(np.where(finite, sample, first), -2, keepdims=True).max(-1, keepdims=True)
    return np.where(np.abs(first).max(-1, keepdims=True) > 16 * size, first, 0)


def clouds(**named: ArrayLike) -> list[Array]:
    return padded_clouds(named, [None] * len(named))[0]


def padded_clouds(named: dict[str, ArrayLike], lengths: Sequence[ArrayLike | None]) -> tuple[list[Array], list[Any]]:
    """Checks (..., N, 3) arrays and how many rows (...,) of each are not padding. The arrays become float32.

    Host doubles are first moved to a shared origin, which no operation depends on: float32 would round map
    coordinates to half a metre.
    """
    arrays = [value if isinstance(value, jax.Array) else np.asarray(value) for value in named.values()]
    for name, array in zip(named, arrays, strict=True):
        if array.ndim < 2 or array.shape[-1] != 3:
            raise ValueError(f"{name} must have shape (..., N, 3), not {array.shape}")
        if array.shape[-2] == 0:
            raise ValueError(f"{name} has no points: its shape is {array.shape}")
    if len({array.shape[:-2] for array in arrays}) > 1:
        batch_shape({name: array.shape[:-2] for name, array in zip(named, arrays, strict=True)})
    counts = [None if n is None else integers("lengths", n, a.shape[-2]) for a, n in zip(arrays, lengths, strict=True)]
    on_host = [array for array in arrays if isinstance(array, np.ndarray)]
    if len(on_host) == len(arrays) and any(array.dtype == np.float64 for array in on_host):
        # One origin serves a broadcast cloud. Otherwise it is taken from a cloud whose padding is known.
        origin = _origin(
            *min(zip(on_host, counts, strict=True), key=lambda pair: (pair[0][..., 0, 0].size, pair[1] is None))
        )
        arrays = [array - origin for array in on_host] if origin.any() else arrays
    with np.errstate(over="ignore"):  # NumPy arrays stay on the host, as `jit` moves them far sooner than `asarray`.
        return [array if array.dtype == np.float32 else array.astype(np.float32) for array in arrays], counts  # type: ignore[misc]


def batch_shape(leading: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*leading.values())
    except ValueError:
        raise ValueError(f"the batch axes do not broadcast: {leading}") from None


def point_features(features: ArrayLike, points: Array) -> Array:
    """Checks (..., N, C) features against their (..., N, 3) points. Integers become float32."""
    array = jnp.asarray(features)
    if array.ndim < 2 or array.shape[-2] != points.shape[-2]:
        raise ValueError(f"features must have shape (..., {points.shape[-2]}, C), a row a point, not {array.shape}")
    return floating(array)


def floating(array: Array) -> Array:
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(jnp.float32)


def whole_number(name: str, value: int, points: int | None = None) -> int:
    """Checks that `value` is a static integer from 1 up to the number of `points`."""
    try:
        value = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a Python integer (static under jit), not {value!r}") from None
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    if points is not None and value > points:
        raise ValueError(f"{name}={value} is more than the {points} points of the cloud")
    return value


def integers(name: str, values: ArrayLike, most: int) -> Any:
    """Checks whole numbers from 0 to `most`. Of traced values, only the type can be checked."""
    if type(values) is int and 0 <= values <= most:
        return values
    array = _as_array(values)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(f"{name} must hold integers, not {array.dtype}")
    if isinstance(array, np.ndarray) and (wrong := array[(array < 0) | (array > most)]).size:
        raise ValueError(f"{name} must be from 0 to {most}, not {wrong[0]}")
    return array.astype(np.int32)


def pair(lengths: Sequence[ArrayLike | None] | None) -> Sequence[ArrayLike | None]:
    if lengths is not None and (not isinstance(lengths, tuple | list) or len(lengths) != 2):
        raise ValueError("lengths must be a pair: the lengths of a, and those of b")
    return lengths or (None, None)


def radius(values: ArrayLike) -> Any:
    array = _as_array(values)
    if isinstance(array, np.ndarray) and not (array >= 0).all():
        raise ValueError(f"radius must be at least 0, not {array.min()}")
    return array.astype(np.float32)


def _as_array(values: ArrayLike) -> Any:
    """On the host, where it can be checked, unless it is traced or lies on other hosts."""
    hidden = any(
        isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "is_fully_addressable", True)
        for leaf in jax.tree.leaves(values)
    )
    return jnp.asarray(values) if hidden else np.asarray(values)
