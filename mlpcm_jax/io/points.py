"""Reading and writing clouds, by file extension."""

import contextlib
import io
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from mlpcm_jax.io import arrays, gltf, meshes, pcd, ply, raw, tables
from mlpcm_jax.io.contents import Columns, Contents, Options, as_records, check_bytes, numbered
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.storage import local_copy, location, write_bytes

_MOST_UNNAMED = 16  # Columns of an array. One with more is likelier to be (3, N).
READERS: dict[str, Callable[[Path, Options], Contents]] = {
    ".ply": ply.read_ply,
    ".pcd": pcd.read_pcd,
    ".obj": meshes.read_obj,
    ".off": meshes.read_off,
    ".stl": meshes.read_stl,
    ".glb": gltf.read_glb,
    ".npy": arrays.read_npy,
    ".npz": arrays.read_npz,
    ".bin": raw.read_bin,
    **dict.fromkeys((".h5", ".hdf5"), arrays.read_hdf5),
    **dict.fromkeys((".las", ".laz"), arrays.read_las),
    **dict.fromkeys((".xyz", ".pts", ".txt", ".csv", ".tsv"), tables.read_table),
}


class Cloud(NamedTuple):
    points: np.ndarray
    """(N, 3)."""
    columns: dict[str, np.ndarray]
    """Intensity, ring, time, colour and so on: each (N,), with the name and type that it has in its file."""

    def take(self, rows: np.ndarray) -> Self:
        """By row numbers or a mask."""
        return type(self)(self.points[rows], {name: values[rows] for name, values in self.columns.items()})


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Turns whatever a parser raises at a damaged file into one ValueError with the file's name."""
    try:
        with np.errstate(all="ignore"):  # What is not finite is found afterwards.
            yield
    except (FileNotFoundError, PermissionError, IsADirectoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic in the Rust of the LAZ reader is no Exception.
        cause = " ".join(str(error).split())[:300]
        if isinstance(error, MemoryError):
            cause = "it does not fit in memory"
        elif not isinstance(error, ValueError):
            cause = f"it is damaged, or of a variant that is not read ({type(error).__name__}: {cause})"
        raise ValueError(f"cannot read {path}: {cause}") from error


def _contents(path: Path, options: Options) -> Contents:
    size = path.stat().st_size
    require(path.suffix.lower() in READERS, f"the readable formats are {', '.join(READERS)}")
    require(size > 0, "it is empty")
    check_bytes(size)
    points, triangles, columns = READERS[path.suffix.lower()](path, options)
    require(points.size > 0, "it has no points")
    return Contents(points, triangles if triangles is not None and len(triangles) else None, columns)


def _floats(points: np.ndarray) -> np.ndarray:
    """As float32, unless that would round them."""
    kind = np.result_type(points.dtype, np.float32).newbyteorder("=")
    # NumPy copies the first columns of a wider table several times as fast one by one.
    return points.astype(kind, copy=False) if points.flags.c_contiguous else np.stack(tuple(points.T), 1, dtype=kind)


def _usable(points: np.ndarray, path: Path, min_range: float) -> np.ndarray:
    """(N, 3) without missing returns."""
    points = _floats(points)
    if not min_range and np.isfinite(points).all():
        return points
    kept = np.isfinite(points).all(1) & (np.linalg.norm(points, axis=1) >= min_range)
    faults = "not finite" + (f" or within {min_range} of the origin" if min_range else "")
    require(kept.any(), f"all its points are {faults}")
    if not kept.all():
        warnings.warn(f"{path}: dropped {np.sum(~kept):,} of {len(points):,} points that are {faults}", stacklevel=3)
    return points[kept]


def read_points(
    path: str | os.PathLike[str], *, key: str = "", bin_columns: int = 0, min_range: float = 0
) -> np.ndarray:
    """(N, 3) in file order; of a mesh, its vertices. Doubles and text give float64.

    `key` names the array of an NPZ or HDF5 file, and `bin_columns` the floats a point of a .bin file. Points that
    are not finite, or nearer the origin than `min_range`, are dropped and counted in a warning. A ValueError
    names the file and what is wrong with it.
    """
    path = local_copy(path)
    with _naming(path):
        points = _contents(path, Options(key, bin_columns)).points
        require(points.ndim == 2 or len(points) == 1, f"it holds {len(points)} clouds, which read_shapes returns")
        return _usable(points.reshape(-1, 3), path, min_range)


def read_cloud(path: str | os.PathLike[str], *, key: str = "", bin_columns: int = 0) -> Cloud:
    """Every row of a file with all its columns. Missing returns stay, so that row numbers are the file's."""
    path = local_copy(path)
    with _naming(path):
        points, _, columns = _contents(path, Options(key, bin_columns, columns=True))
        require(points.ndim == 2 or len(points) == 1, f"it holds {len(points)} clouds, which read_shapes returns")
        return Cloud(
            _floats(points.reshape(-1, 3)), {x: y.astype(y.dtype.newbyteorder("=")) for x, y in columns.items()}
        )


def read_shapes(
    path: str | os.PathLike[str],
    mesh_points: int = 15_000,
    *,
    key: str = "",
    bin_columns: int = 0,
    min_range: float = 0,
) -> list[np.ndarray]:
    """Every (N, 3) cloud of a file, as `read_points` gives them, but with a mesh sampled by area."""
    path = local_copy(path)
    with _naming(path):
        contents = _contents(path, Options(key, bin_columns))
        if contents.triangles is not None:
            return [meshes.sample_surface(contents, mesh_points)]
        return [_usable(cloud, path, min_range) for cloud in contents.points.reshape(-1, *contents.points.shape[-2:])]


def read_shape(path: str | os.PathLike[str]) -> np.ndarray:
    """The one (N, 3) cloud of a local or gs:// file, with a mesh sampled by area."""
    clouds = read_shapes(path)
    require(len(clouds) == 1, f"{path} holds {len(clouds)} clouds, and this needs one")
    return clouds[0]


def _npy_bytes(points: np.ndarray, columns: Columns) -> bytes:
    """Records if there are columns, as those keep their names and types."""
    np.save(content := io.BytesIO(), as_records(points, columns) if columns else points)
    return content.getvalue()


def _xyz_bytes(points: np.ndarray, columns: Columns) -> bytes:
    """With every bit."""
    kinds = [x.dtype for x in (*points.T, *columns.values())]
    formats = ["%d" if x.kind != "f" else "%#.9g" if x.itemsize == 4 else "%#.17g" for x in kinds]
    header = " ".join(["x", "y", "z", *columns]) if columns else ""
    np.savetxt(content := io.BytesIO(), as_records(points, columns), formats, header=header, encoding="utf-8")
    return content.getvalue()


WRITERS: dict[str, Callable[[np.ndarray, Columns], bytes]] = {
    ".ply": ply.ply_bytes,
    ".pcd": pcd.pcd_bytes,
    ".npy": _npy_bytes,
    ".xyz": _xyz_bytes,
}


def _fits_single_precision(cloud: np.ndarray) -> bool:
    """Whether rounding moves no point by a millionth of the cloud's size, nor by half a millimetre of metres."""
    with np.errstate(all="ignore"):
        finite = cloud[np.isfinite(cloud).all(1)].astype(np.float64)
        error = np.abs(finite.astype(np.float32) - finite).max(initial=0)
    return bool(error == 0 or error <= min(1e-6 * np.ptp(finite, axis=0).max(), 5e-4))


def _checked_columns(columns: Mapping[str, ArrayLike], count: int) -> Columns:
    """With names and types that every format's header can hold."""
    checked: dict[str, np.ndarray] = {}
    for given, column in columns.items():
        name, values = re.sub(r"\W+", "_", given, flags=re.ASCII).strip("_") or "column", np.asarray(column)
        require(
            values.shape == (count,) and values.dtype.kind in "fiub",
            f"the column {given!r} must hold {count:,} numbers, but is {values.dtype} of shape {values.shape}",
        )
        taken = ("x", "y", "z", *map(str.lower, checked))
        require(name.lower() not in taken, f"the column {given!r} would be the second that is named {name}")
        checked[name] = values.astype(np.result_type(values, {"b": "u1", "f": "f4"}.get(values.dtype.kind, values)))
    return checked


def points_bytes(suffix: str, points: ArrayLike, columns: Mapping[str, ArrayLike] | None = None) -> bytes:
    table = np.asarray(points)
    require(
        table.ndim == 2 and (table.shape[1] == 3 or 3 < table.shape[1] <= _MOST_UNNAMED),
        f"points must have shape (N, 3) or (N, 3 + C), not {table.shape}",
    )
    cloud, unnamed = table[:, :3], numbered(table, ["intensity"] * (table.shape[1] == 4))
    if suffix == ".npy" and not columns:
        cloud, unnamed = table, {}
    # The point types of PCL and Open3D read doubles as zeros.
    single = np.can_cast(cloud.dtype, "f4") or (suffix in (".ply", ".pcd") and _fits_single_precision(cloud))
    others = _checked_columns({**unnamed, **(columns or {})}, len(cloud))
    return WRITERS[suffix](cloud.astype("<f4" if single else "<f8"), others)


def write_points(
    path: str | os.PathLike[str], points: ArrayLike, columns: Mapping[str, ArrayLike] | None = None
) -> None:
    """Writes (N, 3) or (N, 3 + C), and named `columns` (N,), as binary PLY, binary PCD, NPY or XYZ, by the extension.

    NPY and XYZ keep every bit. PLY and PCD have single-precision points, unless that would lose detail, as of map
    coordinates. A lone fourth column of `points` is named intensity.
    """
    suffix = Path(path).suffix.lower()
    require(suffix in WRITERS, f"cannot write {path}: the writable formats are {', '.join(WRITERS)}")
    write_bytes(location(path), points_bytes(suffix, points, columns))
