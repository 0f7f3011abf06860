"""What every reader returns, and the limits that all of them keep."""

from typing import NamedTuple

import numpy as np

from mlpcm_jax.runtime import limits
from mlpcm_jax.runtime.checks import require


class Contents(NamedTuple):
    points: np.ndarray
    """(N, 3) in file order, or (S, N, 3) from a stack of clouds."""
    triangles: np.ndarray | None = None
    """(F, 3) rows of `points`."""


class Options(NamedTuple):
    key: str = ""
    """The array to take from an NPZ or HDF5 file."""
    bin_columns: int = 0
    """Floats a point in a .bin file; 0 goes by its name and values."""


def check_count(points: int) -> int:
    require(
        0 <= points <= limits.FILE_POINTS, f"it declares {points:,} points, and the limit is {limits.FILE_POINTS:,}"
    )
    return points


def check_bytes(size: int) -> None:
    require(size <= limits.FILE_BYTES, f"it holds {size:,} bytes, and the limit is {limits.FILE_BYTES:,}")


def check_complete(declared: int, found: int, what: str) -> None:
    require(found >= declared, f"it is cut short: it declares {declared:,} {what} and has {found:,}")


def check_expansion(size: int, stored: int) -> None:
    """Before `size` bytes are allocated for what takes `stored` in its file."""
    check_bytes(size)
    require(
        size <= max(limits.SMALL_BYTES, limits.EXPANSION * stored),
        f"its {stored:,} bytes would expand to {size:,}, and the limit is {limits.EXPANSION} times",
    )


def named_columns(records: np.ndarray) -> np.ndarray:
    """Structured (N,) -> (N, 3), from the fields x, y and z in any case."""
    names = {name.lower(): name for name in records.dtype.names or ()}
    require(set("xyz") <= names.keys(), f"its fields are {', '.join(names)}, without x, y and z")
    return np.stack([records[names[axis]] for axis in "xyz"], -1)
