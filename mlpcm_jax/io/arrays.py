"""Binary arrays of points: NPY, NPZ, HDF5, LAS and the raw .bin of KITTI and nuScenes."""

import importlib
import math
import warnings
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import IO, Any

import numpy as np

from mlpcm_jax.io.contents import Contents, Options, check_bytes, check_complete, check_count, named_columns
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.extras import require_extra

_USUAL_KEYS = ("points", "xyz", "pointcloud", "point_cloud", "vertices", "pos", "data")
_MOST_COLUMNS = 16


def _extra(module: str, extra: str) -> Any:
    require_extra(extra, "this format")
    return importlib.import_module(module)


def coordinates(array: np.ndarray) -> np.ndarray:
    """(N, C), (C, N), or a stack of either, -> the first three of the C channels, last."""
    if array.dtype.names:
        array = named_columns(array)
    require(array.dtype.kind in "fiu", f"it holds {array.dtype}, not numbers")
    require(array.ndim in (2, 3), f"its shape is {array.shape}; a cloud is (N, 3) and a stack (S, N, 3)")
    rows, columns = array.shape[-2:]
    if columns != 3 and (rows == 3 or 3 < rows <= _MOST_COLUMNS < columns):
        array = array.swapaxes(-1, -2)
    else:
        require(3 <= columns <= max(_MOST_COLUMNS, rows // 8), f"its shape is {array.shape}, with no axis for x, y, z")
    return array[..., :3]


def _read_npy(file: IO[bytes], size: int) -> Contents:
    """Checks the header against the file's `size` before anything is allocated."""
    format_ = np.lib.format
    header = format_.read_array_header_1_0 if format_.read_magic(file) == (1, 0) else format_.read_array_header_2_0
    shape, _, dtype = header(file)
    require(not dtype.hasobject, "it holds pickled objects, which are never loaded; save a plain array")
    check_count(math.prod(shape) // 3)
    check_complete(file.tell() + math.prod(shape) * dtype.itemsize, size, "bytes")
    file.seek(0)
    return Contents(coordinates(format_.read_array(file, allow_pickle=False)))


def read_npy(path: Path, options: Options) -> Contents:
    with path.open("rb") as file:
        return _read_npy(file, path.stat().st_size)


def choose_key(keys: Collection[str], key: str) -> str:
    """The array that was asked for, the only one, or the one with a usual name for points."""
    if key:
        require(key in keys, f"it has no array {key!r}, only {', '.join(keys)}")
        return key
    for usual in _USUAL_KEYS:
        if len(named := [name for name in keys if name.lower().rpartition("/")[2] == usual]) == 1:
            return named[0]
    require(len(keys) == 1, f"it holds the arrays {', '.join(keys)}; set key to the one with the points")
    return next(iter(keys))


def read_npz(path: Path, options: Options) -> Contents:
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        member = members[choose_key(members, options.key)]
        check_bytes(member.file_size)
        with archive.open(member) as file:
            return _read_npy(file, member.file_size)


def read_hdf5(path: Path, options: Options) -> Contents:
    h5py = _extra("h5py", "hdf5")
    with h5py.File(path, "r") as file:
        names: list[str] = []
        file.visit(names.append)
        tables = [
            name
            for name in names
            if isinstance(item := file[name], h5py.Dataset) and (item.ndim > 1 or item.dtype.names)
        ]
        array = file[choose_key(tables, options.key)]
        check_count(array.size // 3)
        check_bytes(array.nbytes)
        return Contents(coordinates(array[()]))


def read_las(path: Path, options: Options) -> Contents:
    with _extra("laspy", "las").open(path) as reader:
        header = reader.header
        count = check_count(header.point_count)
        if not header.are_points_compressed:
            check_complete(header.offset_to_point_data + count * header.point_format.size, path.stat().st_size, "bytes")
        # Lower-case x, y and z carry the scale and offset. Chunks keep a false count from allocating.
        chunks = [np.stack([chunk.x, chunk.y, chunk.z], 1) for chunk in reader.chunk_iterator(1_000_000)]
    points = np.concatenate([np.empty((0, 3)), *chunks])
    check_complete(count, len(points), "points")
    return Contents(points)


def read_bin(path: Path, options: Options) -> Contents:
    size = path.stat().st_size
    values = np.fromfile(path, "<f4")

    def plausible(columns: int) -> bool:
        """With the wrong count, coordinates slide into the intensity column, which is never negative."""
        if size % (4 * columns):
            return False
        rows = values.reshape(-1, columns)
        return not (rows[:, 3] < 0).any() and not (np.isfinite(rows[:, :3]) & (np.abs(rows[:, :3]) > 1e7)).any()

    columns = options.bin_columns
    if not columns:
        usual, other = (5, 4) if path.name.lower().endswith(".pcd.bin") else (4, 5)
        columns = other if not plausible(usual) and plausible(other) else usual
        if columns == other:
            warnings.warn(f"{path}: read as {other} floats a point, as {usual} do not fit its values", stacklevel=2)
        require(
            plausible(columns) or size % (4 * columns) > 0,
            "its values fit neither KITTI's 4 floats a point nor nuScenes's 5; set bin_columns",
        )
    require(columns >= 3, f"bin_columns must be at least 3, not {columns}")
    require(size % (4 * columns) == 0, f"its {size:,} bytes are not a whole number of {4 * columns}-byte points")
    return Contents(values.reshape(-1, columns)[:, :3])
