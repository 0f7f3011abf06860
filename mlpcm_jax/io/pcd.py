"""PCL's PCD. pypcd4 refuses the padding fields that ROS writes, and accepts cut files."""

import itertools
import re
import struct
from pathlib import Path

import numpy as np

from mlpcm_jax.io import text
from mlpcm_jax.io.contents import Contents, Options, check_bytes, check_complete, check_count
from mlpcm_jax.runtime.checks import require

_MOST_HEADER_BYTES = 2**20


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

    if storage == "ascii":
        with path.open("rb") as file:
            file.seek(end.end())
            rows = text.filled(text.decoded(file))
            first = list(itertools.islice(rows, 1))
            if first and len(first[0].split()) != sum(repeats):  # PCL leaves padding out of text.
                repeats = [0 if name == "_" else repeat for name, repeat in zip(fields, repeats, strict=True)]
            require(not first or len(first[0].split()) == sum(repeats), f"its points do not have {sum(repeats)} values")
            columns = np.cumsum([0, *repeats])[axes].tolist()
            points = text.declared_points(rows := itertools.chain(first, rows), count, columns, sum(repeats))
            require(next(rows, None) is None, f"it declares {count:,} points and has more")
        return Contents(points)

    require(storage in ("binary", "binary_compressed"), f"its data is stored as {storage}")
    *offsets, stride = np.cumsum([0, *np.multiply(sizes, repeats)]).tolist()
    check_bytes(count * stride)
    by_field = storage == "binary_compressed"  # Compressed data lies field by field, not point by point.
    body = path.read_bytes()[end.end() :]
    body = _decompress(body, count * stride) if by_field else body
    check_complete(count * stride, len(body), "bytes of data")

    def column(i: int) -> np.ndarray:
        start, step = (offsets[i] * count, sizes[i] * repeats[i]) if by_field else (offsets[i], stride)
        return np.ndarray(count, f"<{header['type'][i]}{sizes[i]}", body, start if count else 0, step)

    return Contents(np.stack([column(i) for i in axes], 1))


def pcd_bytes(points: np.ndarray) -> bytes:
    size, count = points.itemsize, len(points)
    header = (
        f"VERSION 0.7\nFIELDS x y z\nSIZE {size} {size} {size}\nTYPE F F F\nCOUNT 1 1 1\nWIDTH {count}\nHEIGHT 1\n"
        f"VIEWPOINT 0 0 0 1 0 0 0\nPOINTS {count}\nDATA binary\n"
    )
    return header.encode() + points.tobytes()
