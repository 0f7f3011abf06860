"""Loops on the host, compiled by Numba."""

import contextlib
from collections.abc import Callable
from typing import Any

import numba


def compiled(function: Callable[..., Any]) -> Any:
    with contextlib.suppress(RuntimeError):  # No folder for the cache can be written.
        return numba.njit(function, cache=True, nogil=True, error_model="numpy")
    return numba.njit(function, nogil=True, error_model="numpy")
