"""What every reader returns, and the limits that all of them keep."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mlpcm_jax.runtime.checks import require

MOST_BYTES = 8 * 2**30
MOST_POINTS = 500_000_000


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
    require(0 <= points <= MOST_POINTS, f"it declares {points:,} points, and the limit is {MOST_POINTS:,}")
    return points


def check_bytes(size: int) -> None:
    require(size <= MOST_BYTES, f"it holds {size:,} bytes, and the limit is {MOST_BYTES:,}")


def check_complete(declared: int, found: int, what: str) -> None:
    require(found >= declared, f"it is cut short: it declares {declared:,} {what} and has {found:,}")


def check_last_number(rows: list[list[str]], text: str) -> None:
    """Refuses text that ends inside a number, where that shows: no line end, and fewer decimals than rows above."""
    if len(rows) > 3 and not text[-1].isspace():
        *others, last = (len(row[-1].partition(".")[2]) for row in rows[-50:])
        require(len(set(others)) > 1 or last >= others[0], f"it is cut short inside its last number, {rows[-1][-1]}")


def triangulate(faces: Iterable[Sequence[int]]) -> np.ndarray:
    """Polygons -> (F, 3), as fans."""
    fans = [(face[0], face[i], face[i + 1]) for face in faces for i in range(1, len(face) - 1)]
    return np.array(fans, np.int64).reshape(-1, 3)


def named_columns(records: np.ndarray) -> np.ndarray:
    """Structured (N,) -> (N, 3), from the fields x, y and z in any case."""
    names = {name.lower(): name for name in records.dtype.names or ()}
    require(set("xyz") <= names.keys(), f"its fields are {', '.join(names)}, without x, y and z")
    return np.stack([records[names[axis]] for axis in "xyz"], -1)
