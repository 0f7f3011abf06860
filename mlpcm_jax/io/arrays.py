"""Binary arrays of points: NPY, NPZ, HDF5 and LAS."""

import importlib
import io
import math
import re
import struct
import zipfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import IO, Any

import numpy as np

from mlpcm_jax.io import polygons
from mlpcm_jax.io.contents import (
    Contents,
    Options,
    check_complete,
    check_count,
    check_expansion,
    named_columns,
    numbered,
    other_fields,
    split_up,
)
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.extras import require_extra

_USUAL_KEYS = "points xyz pointcloud point_cloud vertices pos positions coords coord coordinates verts pts pc data"
_OTHER_KEYS = re.compile(r"normals?|colou?rs?|rgba?|faces|triangles|labels?|features?|latents", re.IGNORECASE)
_MOST_COLUMNS = 16
_MOST_HEADER_BYTES = 12_000  # Of an NPY file. NumPy refuses longer ones.
_LAS_RECORD_BYTES = 54  # The least that a variable-length record takes.


def _extra(module: str, extra: str) -> Any:
    require_extra(extra, "this format")
    return importlib.import_module(module)


def of_array(array: np.ndarray) -> Contents:
    """(N, C), (C, N), or a stack of either, whose first three channels are x, y and z. Or records."""
    if array.dtype.names:
        return of_array(named_columns(array))._replace(columns=other_fields(array.ravel()))
    require(array.dtype.kind in "fiu", f"it holds {array.dtype}, not numbers")
    require(array.ndim in (2, 3), f"its shape is {array.shape}; a cloud is (N, 3) and a stack (S, N, 3)")
    rows, columns = array.shape[-2:]
    if columns != 3 and (rows == 3 or 3 < rows <= _MOST_COLUMNS < columns):
        array = array.swapaxes(-1, -2)
    else:
        require(3 <= columns <= max(_MOST_COLUMNS, rows // 8), f"its shape is {array.shape}, with no axis for x, y, z")
    return Contents(
        array[..., :3], None, numbered(array.reshape(array.shape[-2:])) if len(array) == 1 or array.ndim == 2 else {}
    )


def _npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    start = io.BytesIO(file.read(_MOST_HEADER_BYTES))  # NumPy would allocate any length that the header declares.
    is_first = np.lib.format.read_magic(start) == (1, 0)
    header = (np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0)(start)
    file.seek(start.tell())
    return header


def _read_npy(file: IO[bytes], size: int) -> np.ndarray:
    """Checks the header against the file's `size` before anything is allocated."""
    shape, _, dtype = _npy_header(file)
    require(not dtype.hasobject, "it holds pickled objects, which are never loaded; save a plain array")
    check_count(math.prod(shape) // 3)
    check_complete(file.tell() + math.prod(shape) * dtype.itemsize, size, "bytes")
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


def read_npy(path: Path, options: Options) -> Contents:
    with path.open("rb") as file:
        return of_array(_read_npy(file, path.stat().st_size))


def choose_key(keys: Collection[str], key: str) -> str:
    """The array that was asked for, the only one, or the one with a usual name for points."""
    if key:
        require(key in keys, f"it has no array {key!r}, only {', '.join(keys)}")
        return key
    for usual in _USUAL_KEYS.split():
        if len(named := [name for name in keys if name.lower().rpartition("/")[2] == usual]) == 1:
            return named[0]
    rest = [name for name in keys if not _OTHER_KEYS.fullmatch(name.rpartition("/")[2])]
    require(len(rest) == 1, f"it holds the arrays {', '.join(keys)}; set key to the one with the points")
    return rest[0]


def _of_named(shapes: dict[str, tuple[int, ...]], load: Callable[[str], np.ndarray], options: Options) -> Contents:
    """The points among named arrays: one array, with its faces if it has any, or three named x, y and z."""
    key, lower = options.key, {name.lower().rpartition("/")[2]: name for name in shapes}
    if not key and set("xyz") <= lower.keys() and len({shapes[lower[axis]] for axis in "xyz"}) == 1:
        used = [lower[axis] for axis in "xyz"]
        found = of_array(np.stack([load(name).ravel() for name in used], -1))
    else:
        key = choose_key(shapes if key else [name for name, shape in shapes.items() if len(shape) > 1] or shapes, key)
        used, found, faces = [key], of_array(load(key)), lower.get("faces", lower.get("triangles"))
        if faces and len(shapes[faces]) == found.points.ndim == 2 and "vert" in key.lower():
            return found._replace(triangles=polygons.triangulate(found.points, [load(faces)]))
    beside = [x for x in shapes if options.columns and x not in used and shapes[x][:1] == found.points.shape[-2:-1]]
    return found._replace(
        columns={**found.columns, **split_up({name.rpartition("/")[2]: load(name) for name in beside})}
    )


def read_npz(path: Path, options: Options) -> Contents:
    with zipfile.ZipFile(path) as archive:
        members = {x.filename.removesuffix(".npy"): x for x in archive.infolist() if x.filename.endswith(".npy")}

        def shape(name: str) -> tuple[int, ...]:
            with archive.open(members[name]) as file:
                found, _, dtype = _npy_header(file)
                return (*found, 3) if dtype.names else found

        def load(name: str) -> np.ndarray:
            check_expansion(members[name].file_size, path.stat().st_size)
            with archive.open(members[name]) as file:
                return _read_npy(file, members[name].file_size)

        return _of_named({name: shape(name) for name in members}, load, options)


def read_hdf5(path: Path, options: Options) -> Contents:
    h5py = _extra("h5py", "hdf5")
    with h5py.File(path, "r") as file:
        names: list[str] = []
        file.visit(names.append)
        arrays = {name: item for name in names if isinstance(item := file[name], h5py.Dataset) and item.shape}

        def load(name: str) -> np.ndarray:
            check_count(arrays[name].size // 3)
            check_expansion(arrays[name].nbytes, path.stat().st_size)
            return arrays[name][()]

        shapes = {name: (*array.shape, 3) if array.dtype.names else array.shape for name, array in arrays.items()}
        return _of_named(shapes, load, options)


def read_las(path: Path, options: Options) -> Contents:
    with path.open("rb") as file:
        offset, records = struct.unpack_from("<II", file.read(104).ljust(104, b"\0"), 96)
    check_complete(max(offset, records * _LAS_RECORD_BYTES), path.stat().st_size, "bytes")
    with _extra("laspy", "las").open(path, read_evlrs=False) as reader:
        header = reader.header
        count = check_count(header.point_count)
        if not header.are_points_compressed:
            check_complete(header.offset_to_point_data + count * header.point_format.size, path.stat().st_size, "bytes")
        check_expansion(24 * count, path.stat().st_size)
        # Lower-case x, y and z carry the scale and offset. Chunks keep a false count from allocating.
        chunks, others = [], list(header.point_format.dimension_names)[3:] if options.columns else []
        columns = []
        for chunk in reader.chunk_iterator(1_000_000):
            chunks.append(np.stack([chunk.x, chunk.y, chunk.z], 1))
            columns.append({name: np.array(chunk[name]) for name in others})
    points = np.concatenate([np.empty((0, 3)), *chunks])
    check_complete(count, len(points), "points")
    joined = {name: np.concatenate([each[name] for each in columns]) for name in others if columns}
    return Contents(points, None, split_up(joined))
