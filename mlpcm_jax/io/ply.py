"""PLY. trimesh refuses CR line ends, blank lines and binary meshes that mix polygon sizes, and accepts cut files."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from mlpcm_jax.io import polygons, text
from mlpcm_jax.io.contents import Columns, Contents, Options, as_records, check_complete, check_count, named_columns
from mlpcm_jax.runtime.checks import require

_SIZED_TYPES = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "float32", "float64", "int64", "uint64")
_C_TYPES = ("char", "uchar", "short", "ushort", "int", "uint", "float", "double")
_OTHER_TYPES = {"bool": "u1", "half": "f2", "float16": "f2", "long": "i8", "ulong": "u8"}  # Not in the standard.
_TYPES = {
    name: np.dtype(sized)
    for names in (_SIZED_TYPES, _C_TYPES)
    for name, sized in zip(names, _SIZED_TYPES, strict=False)
} | {name: np.dtype(kind) for name, kind in _OTHER_TYPES.items()}
_MOST_HEADER_BYTES = 2**24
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
                require(name not in elements[-1].properties, f"it declares {name} twice")
                require(set(types) <= _TYPES.keys() and 0 < len(types) < 3, f"it has an unknown type in {line!r}")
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
            length = int(np.frombuffer(data, types[0], 1, at)[0])
            check_complete(at + length * types[1].itemsize, len(data), "bytes")
            fields += [(f"{name} length", types[0]), (name, types[1], (length,))]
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
            run = run[: max(1, int(np.append(run[name] != run[name][0], True).argmax()))]
        runs.append(run)
        offset, left, window = offset + run.nbytes, left - len(run), 4 * len(run)
    return runs, offset


def _text_fields(element: _Element, lines: list[str]) -> dict[str, list]:
    fields: dict[str, list] = {name: [] for name in element.properties}
    for row in map(str.split, lines):
        at = 0
        for name, types in element.properties.items():
            length = 1 + int(row[at]) if len(types) == 2 and at < len(row) else 1
            require(0 < length <= len(row) - at, f"a {element.name} is cut short")
            fields[name].append(row[at + 1 : at + length] if len(types) == 2 else row[at])
            at += length
    return fields


def _corners(element: _Element) -> str | None:
    """The property that lists the vertices of a face or a strip."""
    lists = [name for name, types in element.properties.items() if len(types) == 2 and "ind" in name.lower()]
    return lists[0] if lists and element.name in ("face", "tristrips") else None


def _others(element: _Element) -> dict[str, np.dtype]:
    """A vertex's single values beside x, y and z."""
    return {name: x[0] for name, x in element.properties.items() if len(x) == 1 and name.lower() not in ("x", "y", "z")}


def _read_text(element: _Element, lines: Iterator[str], others: Collection[str]) -> list[np.ndarray]:
    """Arrays of points (N, 3 + others), or of corners (F, k). Text keeps all its digits, whatever its header says."""
    names, corners = [name.lower() for name in element.properties], _corners(element)
    if element.name == "vertex":
        require(set("xyz") <= set(names), f"its fields are {', '.join(names)}, without x, y and z")
        axes = [names.index(axis) for axis in "xyz"] + [list(element.properties).index(name) for name in others]
        if all(len(types) == 1 for types in element.properties.values()):
            return [text.declared_points(lines, element.rows, axes, len(names))]
    found = []
    for block in text.blocks(lines, element.rows, f"{element.name} rows"):
        fields = _text_fields(element, block)
        if element.name == "vertex":
            found.append(np.array([list(fields.values())[i] for i in axes], float).T)
        elif corners:
            found += polygons.by_size([*map(int, face)] for face in fields[corners])
    return found


def read_ply(path: Path, options: Options) -> Contents:
    found: dict[str, list[np.ndarray]] = {"vertex": [], "face": [], "tristrips": []}
    with path.open("rb") as file:
        is_text, elements, start = _header(file.read(_MOST_HEADER_BYTES))
        file.seek(start)
        elements = [element for element in elements if element.rows and element.properties]
        vertex = next((element for element in elements if element.name == "vertex"), None)
        others, columns = _others(vertex) if vertex and options.columns else {}, {}
        if is_text:
            lines = text.filled(text.decoded(file))
            for element in elements:
                found[element.name] = _read_text(element, lines, others)
            require(not next(lines, "").strip("\0\x1a"), "it has more lines than its header declares")
            for i, (name, kind) in enumerate(others.items(), 3):
                columns[name] = np.concatenate([x[:, i] for x in found["vertex"]]).astype(
                    float if kind.kind == "f" else kind
                )
            found["vertex"] = [x[:, :3] for x in found["vertex"]]
        else:
            data, offset = file.read(), 0
            for element in elements:
                runs, offset = _binary_runs(element, data, offset)
                if element.name == "vertex":
                    found["vertex"] = list(map(named_columns, runs))
                    columns = {name: np.concatenate([run[name] for run in runs]) for name in others}
                elif corners := _corners(element):
                    found[element.name] = [run[corners] for run in runs]
            require(not data[offset:].strip(), f"it has {len(data) - offset:,} more bytes than its header declares")
    points = found["vertex"][0] if len(found["vertex"]) == 1 else np.concatenate([np.empty((0, 3)), *found["vertex"]])
    strips = [polygons.strip(row) for rows in found["tristrips"] for row in rows]
    return Contents(points, polygons.triangulate(points, found["face"] + strips), columns)


def ply_bytes(points: np.ndarray, columns: Columns) -> bytes:
    # The standard has no 64-bit integers, so they are written only where a double would round them.
    as_doubles = {name: x.astype(float) for name, x in columns.items() if x.itemsize == 8 and (abs(x) < 2**53).all()}
    records = as_records(points, {**columns, **as_doubles})
    names = dict(zip(_SIZED_TYPES, _C_TYPES + _SIZED_TYPES[-2:], strict=True))
    properties = "".join(f"property {names[records.dtype[x].name]} {x}\n" for x in records.dtype.names or ())
    header = f"ply\nformat binary_little_endian 1.0\nelement vertex {len(points)}\n{properties}end_header\n"
    return header.encode() + records.tobytes()
