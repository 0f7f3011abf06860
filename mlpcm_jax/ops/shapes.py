"""Checks the arguments of an operation."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike


def _origin(clouds: np.ndarray) -> np.ndarray:
    """(..., N, 3) -> (..., 1, 3): the first point of each cloud that lies far out for its size, and 0 for others."""
    first = clouds[..., :1, :].astype(np.float64)
    size = np.ptp(clouds[..., :: max(1, clouds.shape[-2] // 64), :], -2, keepdims=True).max(-1, keepdims=True)
    return np.where(np.abs(first).max(-1, keepdims=True) > 16 * size, first, 0)


def clouds(**named: ArrayLike) -> list[Array]:
    """Checks (..., N, 3) arrays and returns them as float32.

    Host doubles are first moved to a shared origin, which no operation depends on: float32 would round map
    coordinates to half a metre.
    """
    arrays = [value if isinstance(value, jax.Array) else np.asarray(value) for value in named.values()]
    for name, array in zip(named, arrays, strict=True):
        if array.ndim < 2 or array.shape[-1] != 3:
            raise ValueError(f"{name} must have shape (..., N, 3), not {array.shape}")
        if array.shape[-2] == 0:
            raise ValueError(f"{name} has no points: its shape is {array.shape}")
    if len(arrays) > 1:
        batch_shape({name: array.shape[:-2] for name, array in zip(named, arrays, strict=True)})
    on_host = [array for array in arrays if isinstance(array, np.ndarray)]
    if len(on_host) == len(arrays) and any(array.dtype == np.float64 for array in on_host):
        origin = _origin(min(on_host, key=lambda array: array[..., 0, 0].size))  # One serves a broadcast cloud.
        arrays = [array - origin for array in on_host] if origin.any() else arrays
    return [jnp.asarray(array, jnp.float32) for array in arrays]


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
