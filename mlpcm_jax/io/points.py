"""Reading and writing clouds, by file extension."""

import contextlib
import io
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from mlpcm_jax.io import arrays, meshes, pcd, ply, tables
from mlpcm_jax.io.contents import Contents, Options, check_bytes
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.storage import local_copy, location, write_bytes

READERS: dict[str, Callable[[Path, Options], Contents]] = {
    ".ply": ply.read_ply,
    ".pcd": pcd.read_pcd,
    ".obj": meshes.read_obj,
    ".off": meshes.read_off,
    ".stl": meshes.read_stl,
    ".glb": meshes.read_glb,
    ".npy": arrays.read_npy,
    ".npz": arrays.read_npz,
    ".bin": arrays.read_bin,
    **dict.fromkeys((".h5", ".hdf5"), arrays.read_hdf5),
    **dict.fromkeys((".las", ".laz"), arrays.read_las),
    **dict.fromkeys((".xyz", ".pts", ".txt", ".csv", ".tsv"), tables.read_table),
}


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Turns whatever a parser raises at a damaged file into one ValueError with the file's name."""
    try:
        yield
    except (FileNotFoundError, PermissionError, IsADirectoryError):
        raise
    except Exception as error:
        raise ValueError(f"cannot read {path}: {' '.join(str(error).split()) or type(error).__name__}") from error


def _contents(path: Path, options: Options) -> Contents:
    size = path.stat().st_size
    require(path.suffix.lower() in READERS, f"the readable formats are {', '.join(READERS)}")
    require(size > 0, "it is empty")
    check_bytes(size)
    points, triangles = READERS[path.suffix.lower()](path, options)
    require(points.size > 0, "it has no points")
    if triangles is not None and len(triangles):
        require(0 <= triangles.min() <= triangles.max() < len(points), "a face names a vertex that it does not have")
        return Contents(points, triangles)
    return Contents(points)


def _usable(points: np.ndarray, path: Path, min_range: float) -> np.ndarray:
    """(N, 3) without missing returns, as float32 unless that would round it."""
    points = np.ascontiguousarray(points, np.result_type(points.dtype, np.float32).newbyteorder("="))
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
    path = Path(path)
    with _naming(path):
        points = _contents(path, Options(key, bin_columns)).points
        require(points.ndim == 2 or len(points) == 1, f"it holds {len(points)} clouds, which read_shapes returns")
        return _usable(points.reshape(-1, 3), path, min_range)


def read_shapes(
    path: str | os.PathLike[str],
    mesh_points: int = 15_000,
    *,
    key: str = "",
    bin_columns: int = 0,
    min_range: float = 0,
) -> list[np.ndarray]:
    """Every (N, 3) cloud of a file, as `read_points` gives them, but with a mesh sampled by area."""
    path = Path(path)
    with _naming(path):
        contents = _contents(path, Options(key, bin_columns))
        if contents.triangles is not None:
            return [meshes.sample_surface(contents, mesh_points)]
        return [_usable(cloud, path, min_range) for cloud in contents.points.reshape(-1, *contents.points.shape[-2:])]


def read_shape(path: str | os.PathLike[str]) -> np.ndarray:
    """The one (N, 3) cloud of a local or gs:// file, with a mesh sampled by area."""
    clouds = read_shapes(local_copy(path))
    require(len(clouds) == 1, f"{path} holds {len(clouds)} clouds, and this needs one")
    return clouds[0]


def _saved(save: Callable[..., None], points: np.ndarray, *options: str) -> bytes:
    content = io.BytesIO()
    save(content, points, *options)
    return content.getvalue()


WRITERS: dict[str, Callable[[np.ndarray], bytes]] = {
    ".ply": ply.ply_bytes,
    ".pcd": pcd.pcd_bytes,
    ".npy": lambda points: _saved(np.save, points),
    ".xyz": lambda points: _saved(np.savetxt, points, "%#.9g" if points.itemsize == 4 else "%#.17g"),  # Every bit.
}


def write_points(path: str | os.PathLike[str], points: ArrayLike) -> None:
    """Writes (N, 3) as binary PLY, binary PCD, NPY or XYZ text, by the extension. Doubles stay doubles."""
    suffix, cloud = Path(path).suffix.lower(), np.asarray(points)
    require(cloud.ndim == 2 and cloud.shape[1] == 3, f"points must have shape (N, 3), not {cloud.shape}")
    require(suffix in WRITERS, f"cannot write {path}: the writable formats are {', '.join(WRITERS)}")
    write_bytes(location(path), WRITERS[suffix](cloud.astype("<f4" if np.can_cast(cloud.dtype, "f4") else "<f8")))
