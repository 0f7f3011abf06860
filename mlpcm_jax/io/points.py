"""Reading clouds from NumPy files, and writing them as PLY or NumPy files."""

import io
import os
import warnings
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from mlpcm_jax.io.atomic import write_bytes

READABLE = (".npy",)


def _coordinates(table: np.ndarray) -> np.ndarray:
    if table.dtype.kind not in "fiu":
        raise ValueError(f"it holds {table.dtype}, not numbers")
    if table.ndim == 2 and table.shape[0] == 3 and table.shape[1] != 3:
        table = table.T
    if table.ndim != 2 or table.shape[1] < 3 or (table.shape[1] > table.shape[0] and table.shape[1] > 16):
        raise ValueError(f"its shape is {table.shape}, and a cloud is (N, 3), (3, N) or has further columns")
    return np.array(table[:, :3], np.result_type(table.dtype, np.float32).newbyteorder("="))


def read_points(path: str | os.PathLike[str]) -> np.ndarray:
    """(N, 3) in file order, float32 unless the file holds more. Rows that are not finite are dropped with a warning."""
    path = Path(path)
    try:
        if path.suffix.lower() not in READABLE:
            raise ValueError(f"the readable formats are {', '.join(READABLE)}")
        # Mapping compares the declared size with the file's before anything is allocated, and never unpickles.
        points = _coordinates(np.lib.format.open_memmap(path, "r"))
        finite = np.isfinite(points).all(1)
        if not finite.any():
            raise ValueError("it has no finite points")
    except (ValueError, EOFError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    if not finite.all():
        warnings.warn(f"{path}: dropped {np.sum(~finite)} of {len(points)} points that are not finite", stacklevel=2)
    return points[finite]


def write_points(path: str | os.PathLike[str], points: ArrayLike) -> None:
    """Writes (N, 3) as binary PLY or as NPY, by the extension. Doubles stay doubles."""
    path, cloud = Path(path), np.asarray(points)
    if cloud.ndim != 2 or cloud.shape[1] != 3:
        raise ValueError(f"points must have shape (N, 3), not {cloud.shape}")
    name, dtype = ("float", "<f4") if np.can_cast(cloud.dtype, np.float32) else ("double", "<f8")
    content = io.BytesIO()
    if path.suffix.lower() == ".npy":
        np.save(content, cloud.astype(dtype))
    elif path.suffix.lower() == ".ply":
        properties = "".join(f"property {name} {axis}\n" for axis in "xyz")
        content.write(
            f"ply\nformat binary_little_endian 1.0\nelement vertex {len(cloud)}\n{properties}end_header\n".encode()
        )
        content.write(cloud.astype(dtype).tobytes())
    else:
        raise ValueError(f"cannot write {path}: the writable formats are .ply and .npy")
    write_bytes(path, content.getvalue())
