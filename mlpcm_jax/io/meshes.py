"""OBJ, OFF and STL. Materials are never opened.

trimesh drops, splits and reorders an OBJ's vertices by material and texture coordinate, accepts an OFF that is cut
short, and cuts concave faces as fans.
"""

import itertools
import re
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mlpcm_jax.io import polygons, text
from mlpcm_jax.io.contents import Contents, Options, check_complete, check_count
from mlpcm_jax.runtime.checks import require

MESH_FORMATS = ("glb", "obj", "stl", "ply")
"""Those that a mesh can be written in."""
_STL_HEADER = 84  # Bytes, the count of triangles included.
_STL_TRIANGLE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attributes", "<u2")])


def _statements(lines: Iterator[str]) -> Iterator[str]:
    """Without comments and empty lines. A backslash continues a line."""
    for line in lines:
        while line.endswith("\\\n"):
            line = f"{line[:-2]} {next(lines, '')}"
        if (line := line.partition("#")[0]) and not line.isspace():
            yield line


def read_obj(path: Path, options: Options) -> Contents:
    groups: list[np.ndarray] = []
    points, count = [np.empty((0, 3))], 0
    with text.decoded(path.open("rb")) as file:
        for block in itertools.batched(_statements(file), text.BLOCK_LINES):
            vertices, faces = [], []
            for line in block:
                kind = line.split(None, 1)[0]
                require("\0" not in kind, "it is binary or UTF-16, and text is read as UTF-8")
                if kind == "v":
                    vertices.append(line)
                elif kind == "f":  # A negative index counts back from the vertices so far.
                    corners = [int(cell.partition("/")[0]) for cell in line.split()[1:]]
                    faces.append([x - 1 if x >= 0 else count + len(vertices) + x for x in corners])
                    require(len(corners) >= 3 or line.endswith("\n"), "it is cut short in its last face")
                elif kind == "surf":
                    raise ValueError("it holds free-form surfaces; export it as polygons")
            points.append(text.declared_points(iter(vertices), len(vertices), (1, 2, 3), None))
            groups, count = groups + polygons.by_size(faces), count + len(vertices)
    cloud = np.concatenate(points)
    return Contents(cloud, polygons.triangulate(cloud, groups))


def read_off(path: Path, options: Options) -> Contents:
    with text.decoded(path.open("rb")) as file:
        lines = _statements(file)
        keyword = re.fullmatch(
            r"\s*(?:ST)?C?N?OFF([\d\s]*)", next(lines, "")
        )  # ModelNet40 often joins the counts to it.
        if keyword is None:
            raise ValueError('it does not start with a line "OFF", in UTF-8')
        counts = keyword[1].split() or next(lines, "").split()
        require(len(counts) >= 2, "it is cut short before its counts")
        count, face_count = (check_count(int(cell)) for cell in counts[:2])
        points, groups = text.declared_points(lines, count, (0, 1, 2), None), []
        for block in text.blocks(lines, face_count, "faces"):
            rows = [(int(row[0]), row[1:]) for row in map(str.split, block)]
            require(all(len(row) >= size >= 0 for size, row in rows), "a face is cut short")
            groups += polygons.by_size([*map(int, row[:size])] for size, row in rows)
    return Contents(points, polygons.triangulate(points, groups))


def read_stl(path: Path, options: Options) -> Contents:
    with path.open("rb") as file:
        start = file.read(1000)
        file.seek(0)
        if b"facet" in start.lower() and b"\0" not in start:
            parts, last = [np.empty((0, 3))], ""
            for block in itertools.batched(text.filled(text.decoded(file)), text.BLOCK_LINES):
                corners = [line for line in block if line.split(None, 1)[0].lower() == "vertex"]
                parts.append(text.declared_points(iter(corners), len(corners), (1, 2, 3), 4))
                last = "".join((last, *block[-3:]))[-1000:]
            points = np.concatenate(parts)
            require("endsolid" in last.lower(), 'it is cut short: it has no "endsolid"')
            require(len(points) % 3 == 0, "a facet does not have three vertices")
        else:
            check_complete(_STL_HEADER, len(start), "bytes")
            count = check_count(3 * struct.unpack_from("<I", start, _STL_HEADER - 4)[0]) // 3
            check_complete(_STL_HEADER + count * _STL_TRIANGLE.itemsize, path.stat().st_size, "bytes")
            points = np.fromfile(file, _STL_TRIANGLE, count, offset=_STL_HEADER)["corners"].reshape(-1, 3)
    return Contents(points.astype(np.float64), np.arange(len(points)).reshape(-1, 3))


def sample_surface(mesh: Contents, count: int) -> np.ndarray:
    """(count, 3) float64, spread evenly by area."""
    import trimesh  # Slow to import.

    surface = trimesh.Trimesh(mesh.points, mesh.triangles, process=False)
    require(0 < surface.area < np.inf, f"the area of its faces is {surface.area}")
    return np.asarray(trimesh.sample.sample_surface(surface, check_count(count), seed=0)[0])
