"""Checks of what a user passes in. Each raises a ValueError that names the argument."""

import numbers
from typing import Any

import numpy as np


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def whole_number(name: str, value: Any, least: int, most: int = 2**31 - 1) -> int:
    require(
        isinstance(value, numbers.Integral) and least <= int(value) <= most,
        f"{name} must be a whole number from {least:,} to {most:,}, not {value!r}",
    )
    return int(value)


def checked_clouds(name: str, clouds: Any, channels: int = 3) -> np.ndarray:
    array = np.asarray(clouds)
    require(
        array.ndim >= 2 and array.shape[-1] == channels and array.size > 0,
        f"{name} must have shape (..., N, {channels}) and not be empty, but has shape {array.shape}",
    )
    require(np.isfinite(array).all(), f"{name} has values that are not finite")
    return array
