"""PLY. trimesh refuses CR line ends, blank lines and binary meshes that mix polygon sizes, and accepts cut files."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from mlpcm_jax.io.contents import (
    Contents,
    Options,
    check_complete,
    check_count,
    check_last_number,
    named_columns,
    triangulate,
)
from mlpcm_jax.runtime.checks import require

_SIZED_TYPES = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "float32", "float64", "int64", "uint64")
_C_TYPES = ("char", "uchar", "short", "ushort", "int", "uint", "float", "double")
_TYPES = {
    name: np.dtype(sized)
    for names in (_SIZED_TYPES, _C_TYPES)
    for name, sized in zip(names, _SIZED_TYPES, strict=False)
}
_ORDERS: dict[str, Literal["=", "<", ">"]] = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}


class _Element(NamedTuple):
    name: str
    rows: int
    properties: dict[str, list[np.dtype]]
    """The type of each scalar, or of each list's length and items."""


def _header(data: bytes) -> tuple[bool, list[_Element], int]:
    """Whether the body is text, its elements, and where it starts."""
    start = re.match(rb"(?:\xef\xbb\xbf)?\s*ply[ \t]*(\r\n|\n|\r)", data, re.IGNORECASE)
    if start is None:
        raise ValueError('it does not start with "ply"')
    # Exactly one line end of the header's own kind is consumed: the first byte of data may look like another.
    end = re.search(rb"[\r\n][ \t]*end_header[ \t]*" + (rb"\r" if start[1] == b"\r" else rb"\r?\n"), data)
    if end is None:
        raise ValueError("it is cut short: its header has no end")
    order, elements = _ORDERS["ascii"], []
    for line in data[: end.start()].decode("latin-1").splitlines():
        match line.split():
            case ["format", name, *_]:
                require(name in _ORDERS, f"its format is {name}")
                order = _ORDERS[name]
            case ["element", name, rows]:
                elements.append(_Element(name, check_count(int(rows)), {}))
            case ["property", "list", *types, name] | ["property", *types, name] if elements:
                require(set(types) <= _TYPES.keys(), f"it has an unknown type in {line!r}")
                elements[-1].properties[name] = [_TYPES[kind].newbyteorder(order) for kind in types]
    return order == "=", elements, end.end()


def _binary_row_type(element: _Element, data: bytes, offset: int) -> np.dtype:
    """The type of the row at `offset`, with each list as long as it is there."""
    fields: list[tuple] = []
    for name, types in element.properties.items():
        if len(types) == 1:
            fields.append((name, types[0]))
        else:
            at = offset + np.dtype(fields).itemsize
            check_complete(at + types[0].itemsize, len(data), "bytes")
            fields += [(f"{name} length", types[0]), (name, types[1], (int(np.frombuffer(data, types[0], 1, at)[0]),))]
    return np.dtype(fields)


def _binary_runs(element: _Element, data: bytes, offset: int) -> tuple[list[np.ndarray], int]:
    """The rows, as runs whose lists have equal lengths, and where they end."""
    runs, left, window = [], element.rows, element.rows
    while left:
        row_type = _binary_row_type(element, data, offset)
        lengths = [name for name in row_type.names or () if name.endswith(" length")]
        check_complete(offset + row_type.itemsize * (1 if lengths else left), len(data), "bytes")
        run = np.frombuffer(data, row_type, min(left, window, (len(data) - offset) // row_type.itemsize), offset)
        for name in lengths:
            run = run[: np.append(run[name] != run[name][0], True).argmax()]
        runs.append(run)
        offset, left, window = offset + run.nbytes, left - len(run), 4 * len(run)
    return runs, offset


def _text_fields(element: _Element, rows: list[list[str]]) -> dict[str, list]:
    fields: dict[str, list] = {name: [] for name in element.properties}
    for number, row in enumerate(rows, 1):
        at = 0
        for name, types in element.properties.items():
            length = 1 + int(row[at]) if len(types) == 2 and at < len(row) else 1
            if at + length > len(row):
                raise ValueError(f"{element.name} {number} is cut short")
            fields[name].append(row[at + 1 : at + length] if len(types) == 2 else row[at])
            at += length
    return fields


def read_ply(path: Path, options: Options) -> Contents:
    data = path.read_bytes()
    is_text, elements, offset = _header(data)
    if is_text:
        text = data[offset:].decode("latin-1")
        rows, offset = [row for line in text.splitlines() if (row := line.split())], 0
        check_complete(sum(element.rows for element in elements), len(rows), "rows")
        check_last_number(rows, text)
    points, triangles = np.empty((0, 3)), None
    for element in (element for element in elements if element.rows and element.properties):
        corners = next((name for name in element.properties if name.startswith("vertex_ind")), None)
        if is_text:
            fields = _text_fields(element, rows[offset : offset + element.rows])
            offset += element.rows
            if element.name == "vertex":  # Text keeps all its digits, whatever type the header gives it.
                axes = {name: np.array(cells, float) for name, cells in fields.items() if name.lower() in tuple("xyz")}
                points = named_columns(np.rec.fromarrays(list(axes.values()), names=list(axes)))
            elif element.name == "face" and corners:
                triangles = triangulate(fields[corners])
        else:
            runs, offset = _binary_runs(element, data, offset)
            if element.name == "vertex":
                points = np.concatenate([named_columns(run) for run in runs])
            elif element.name == "face" and corners:
                groups = [run[corners] for run in runs]
                triangles = np.concatenate([g if g.shape[1] == 3 else triangulate(g.tolist()) for g in groups])
    if not is_text:
        require(not data[offset:].strip(), f"it has {len(data) - offset:,} more bytes than its header declares")
    return Contents(points, triangles)


def ply_bytes(points: np.ndarray) -> bytes:
    properties = "".join(f"property {'float' if points.itemsize == 4 else 'double'} {axis}\n" for axis in "xyz")
    header = f"ply\nformat binary_little_endian 1.0\nelement vertex {len(points)}\n{properties}end_header\n"
    return header.encode() + points.tobytes()
