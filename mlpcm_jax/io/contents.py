"""What every reader returns, and the limits that all of them keep."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from mlpcm_jax.runtime import limits
from mlpcm_jax.runtime.checks import require

Columns = Mapping[str, np.ndarray]
"""By name, each (N,) and of the type that it has in its file."""


class Contents(NamedTuple):
    points: np.ndarray
    """(N, 3) in file order, or (S, N, 3) from a stack of clouds."""
    triangles: np.ndarray | None = None
    """(F, 3) rows of `points`."""
    columns: Columns = MappingProxyType({})
    """The points' other values, which a reader may leave out unless they are asked for."""


class Options(NamedTuple):
    key: str = ""
    """The array to take from an NPZ or HDF5 file."""
    bin_columns: int = 0
    """Floats a point in a .bin file; 0 goes by its name and values."""
    columns: bool = False
    """Whether the points' other values are wanted."""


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


def split_up(arrays: Mapping[str, np.ndarray]) -> Columns:
    """Those of (N, ...) each that hold numbers. One with several a point gives name_0, name_1 and so on."""
    columns: dict[str, np.ndarray] = {}
    for name, values in arrays.items():
        if values.dtype.kind in "fiub" and values.size:
            several = {f"{name}_{i}": column for i, column in enumerate(values.reshape(len(values), -1).T)}
            columns |= several if len(several) > 1 else {name: values.ravel()}
    return columns


def other_fields(records: np.ndarray) -> Columns:
    """Of structured (N,), the numbers beside x, y and z."""
    return split_up({name: records[name] for name in records.dtype.names or () if name.lower() not in ("x", "y", "z")})


def numbered(table: np.ndarray, names: Sequence[str] = ()) -> Columns:
    """The columns of (N, 3 + C) after z. Those without one of `names` are column_4, column_5 and so on."""
    return {names[i] if i < len(names) else f"column_{i + 4}": column for i, column in enumerate(table.T[3:])}


def as_records(points: np.ndarray, columns: Columns) -> np.ndarray:
    """Structured (N,), packed and little-endian."""
    fields = dict(zip("xyz", points.T, strict=True)) | dict(columns)
    return np.rec.fromarrays(list(fields.values()), [(name, x.dtype.newbyteorder("<")) for name, x in fields.items()])
