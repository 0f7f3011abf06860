"""PCL's PCD. pypcd4 refuses the padding fields that ROS writes, and accepts cut files."""

import itertools
import re
import struct
from pathlib import Path

import numpy as np

from mlpcm_jax.io import text
from mlpcm_jax.io.contents import Columns, Contents, Options, as_records, check_bytes, check_complete, check_count
from mlpcm_jax.runtime.checks import require

_MOST_HEADER_BYTES = 2**20
_COLOUR_BYTES = {"red": 2, "green": 1, "blue": 0, "alpha": 3}


def _decompress(body: bytes, size: int) -> bytes:
    import lzf

    check_complete(8, len(body), "bytes of data")
    stored, full = struct.unpack_from("<II", body)
    require(full == size, f"its header needs {size:,} bytes of data, but its compressed block holds {full:,}")
    check_complete(8 + stored, len(body), "bytes of data")
    require(full <= 100 * stored, "its compressed data is damaged")  # LZF cannot expand more than 88 times.
    block = body[8 : 8 + stored]
    try:
        plain = lzf.decompress(block, full)
    except ValueError:
        plain = None
    if plain is not None and len(plain) == full:
        return plain
    require(stored == full, "its compressed data is damaged")  # Some writers store what would not shrink as it is.
    return block


def _from_text(name: str, values: np.ndarray, kind: np.dtype) -> np.ndarray:
    """PCL writes a packed colour as a whole number, even where its header says float."""
    is_packed = name in ("rgb", "rgba") and ((values % 1 == 0) & (values >= 0) & (values < 2**32)).all()
    return values.astype("<u4" if is_packed else kind)


def _unpacked(columns: dict[str, np.ndarray]) -> Columns:
    """With a column for each byte of PCL's packed colour."""
    for name in ("rgb", "rgba"):
        if name in columns and columns[name].itemsize == 4:
            channels = np.ascontiguousarray(columns.pop(name)).view(np.uint8).reshape(-1, 4)
            columns |= {colour: channels[:, i] for colour, i in list(_COLOUR_BYTES.items())[: len(name)]}
    return columns


def read_pcd(path: Path, options: Options) -> Contents:
    with path.open("rb") as file:
        data = file.read(_MOST_HEADER_BYTES)
    end = re.search(rb"[\r\n]DATA[ \t]+(\w+)[ \t]*(\r?\n|(?<=ascii)\r)", data, re.IGNORECASE)
    if end is None:
        raise ValueError("it is cut short, or not PCD: its header has no DATA line")
    lines = (line.split() for line in data[: end.start()].decode("utf-8-sig", "replace").lower().splitlines())
    header = {words[0]: words[1:] for words in lines if len(words) > 1}
    require({"fields", "size", "type"} <= header.keys(), "its header lacks FIELDS, SIZE or TYPE")
    fields, sizes = header["fields"], [int(size) for size in header["size"]]
    repeats = [int(count) for count in header.get("count", ["1"] * len(fields))]
    require(len(fields) == len(sizes) == len(repeats) == len(header["type"]), "its header's lists differ in length")
    require(set("xyz") <= set(fields), f"its fields are {', '.join(fields)}, without x, y and z")
    require(set(header["type"]) <= set("fiu"), f"its types are {' '.join(header['type'])}, and PCD has F, I and U")
    require(min(*sizes, *repeats) >= 0, "its header has a negative size")
    grid = int(header.get("width", [0])[0]) * int(header.get("height", [1])[0])
    count = check_count(max(grid, int(header.get("points", [0])[0])))
    axes, storage = [fields.index(axis) for axis in "xyz"], end[1].decode().lower()
    others = {  # The field of each, and its place in it.
        name if repeats[i] == 1 else f"{name}_{j}": (i, j)
        for i, name in enumerate(fields)
        if options.columns and name not in ("x", "y", "z", "_")
        for j in range(min(repeats[i], _MOST_HEADER_BYTES))
    }

    def kind(i: int) -> np.dtype:
        return np.dtype(f"<{header['type'][i]}{sizes[i]}")

    if storage == "ascii":
        with path.open("rb") as file:
            file.seek(end.end())
            rows = text.filled(text.decoded(file))
            first = list(itertools.islice(rows, 1))
            if first and len(first[0].split()) != sum(repeats):  # PCL leaves padding out of text.
                repeats = [0 if name == "_" else repeat for name, repeat in zip(fields, repeats, strict=True)]
            require(not first or len(first[0].split()) == sum(repeats), f"its points do not have {sum(repeats)} values")
            starts = np.cumsum([0, *repeats]).tolist()
            columns = [starts[i] for i in axes] + [starts[i] + j for i, j in others.values()]
            table = text.declared_points(rows := itertools.chain(first, rows), count, columns, sum(repeats))
            require(next(rows, None) is None, f"it declares {count:,} points and has more")
        values = {
            name: _from_text(name, x, kind(i)) for (name, (i, _)), x in zip(others.items(), table.T[3:], strict=True)
        }
        return Contents(table[:, :3], None, _unpacked(values))

    require(storage in ("binary", "binary_compressed"), f"its data is stored as {storage}")
    *offsets, stride = np.cumsum([0, *np.multiply(sizes, repeats)]).tolist()
    check_bytes(count * stride)
    by_field = storage == "binary_compressed"  # Compressed data lies field by field, not point by point.
    body = path.read_bytes()[end.end() :]
    body = _decompress(body, count * stride) if by_field else body
    check_complete(count * stride, len(body), "bytes of data")

    def column(i: int, j: int = 0) -> np.ndarray:
        start, step = (offsets[i] * count, sizes[i] * repeats[i]) if by_field else (offsets[i], stride)
        return np.ndarray(count, kind(i), body, start + j * sizes[i] if count else 0, step)

    values = {name: column(*where) for name, where in others.items()}
    return Contents(np.stack([column(i) for i in axes], 1), None, _unpacked(values))


def pcd_bytes(points: np.ndarray, columns: Columns) -> bytes:
    columns = dict(columns)
    colours = [name for name in _COLOUR_BYTES if name in columns and columns[name].dtype == np.uint8]
    if colours[:3] == ["red", "green", "blue"]:  # PCL and Open3D show a colour only if it is packed.
        packed = np.bitwise_or.reduce([columns.pop(x).astype("<u4") << 8 * _COLOUR_BYTES[x] for x in colours])
        columns |= {"rgba": packed} if "alpha" in colours else {"rgb": packed.view("<f4")}
    records = as_records(points, columns)
    kinds = [records.dtype[name] for name in records.dtype.names or ()]
    header = (
        f"VERSION 0.7\nFIELDS {' '.join(['x', 'y', 'z', *columns])}\nSIZE {' '.join(str(x.itemsize) for x in kinds)}\n"
        f"TYPE {' '.join(x.kind.upper() for x in kinds)}\nCOUNT{' 1' * len(kinds)}\nWIDTH {len(points)}\nHEIGHT 1\n"
        f"VIEWPOINT 0 0 0 1 0 0 0\nPOINTS {len(points)}\nDATA binary\n"
    )
    return header.encode() + records.tobytes()
