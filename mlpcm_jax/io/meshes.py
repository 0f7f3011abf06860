"""Meshes. Materials are never opened.

STL and GLB go through trimesh. OBJ and OFF do not: it drops, splits and reorders an OBJ's vertices by material and
texture coordinate, and accepts an OFF that is cut short.
"""

import io
import re
import struct
from pathlib import Path

import numpy as np

from mlpcm_jax.io.contents import Contents, Options, check_complete, check_count, check_last_number, triangulate
from mlpcm_jax.runtime.checks import require

MESH_FORMATS = ("glb", "obj", "stl", "ply")
"""Those that a mesh can be written in."""


def _load(data: bytes, kind: str) -> Contents:
    """Every part of a scene, placed by its transform and joined."""
    import trimesh  # Slow to import.

    scene = trimesh.load_scene(io.BytesIO(data), kind, process=False, skip_materials=True)
    points, triangles, count = [np.empty((0, 3))], [np.empty((0, 3), int)], 0
    for part in scene.dump():
        points.append(np.asarray(getattr(part, "vertices", points[0])))
        if isinstance(part, trimesh.Trimesh):
            triangles.append(part.faces + count)
        count += len(points[-1])
    return Contents(np.concatenate(points), np.concatenate(triangles))


def _uncommented(path: Path) -> str:
    return re.sub(r"#.*", "", path.read_text("utf-8-sig", "replace"))


def read_obj(path: Path, options: Options) -> Contents:
    vertices, faces = [], []
    for number, line in enumerate(_uncommented(path).replace("\\\n", " ").split("\n"), 1):
        kind, *cells = line.split() or [""]
        require(kind not in ("v", "f") or len(cells) >= 3, f"line {number} is incomplete")
        if kind == "v":
            vertices.append(cells[:3])
        elif kind == "f":  # A negative index counts back from the vertices so far.
            corners = [int(cell.partition("/")[0]) for cell in cells]
            faces.append([corner - 1 if corner > 0 else len(vertices) + corner for corner in corners])
    return _polygon_mesh(vertices, faces)


def _polygon_mesh(vertices: list[list[str]], faces: list[list[int]]) -> Contents:
    return Contents(np.array(vertices, float).reshape(-1, 3), triangulate(faces))


def read_off(path: Path, options: Options) -> Contents:
    text = _uncommented(path)
    keyword = re.match(r"\s*(?:ST)?C?N?OFF", text)  # ModelNet40 often joins the counts to it.
    if keyword is None:
        raise ValueError('it does not start with "OFF"')
    rows = [row for line in text[keyword.end() :].split("\n") if (row := line.split())]
    require(bool(rows) and len(rows[0]) >= 2, "it is cut short before its counts")
    count, face_count = (check_count(int(cell)) for cell in rows.pop(0)[:2])
    check_complete(count + face_count, len(rows), "vertices and faces")
    check_last_number(rows, text)
    vertices, faces = rows[:count], rows[count : count + face_count]
    require(
        all(len(row) >= 3 for row in vertices) and all(len(row) > int(row[0]) for row in faces), "a line is cut short"
    )
    return _polygon_mesh([row[:3] for row in vertices], [[*map(int, row[1 : 1 + int(row[0])])] for row in faces])


def read_stl(path: Path, options: Options) -> Contents:
    data = path.read_bytes()
    if b"facet" in data[:1000].lower() and b"\0" not in data[:1000]:
        require(b"endsolid" in data[-1000:].lower(), 'it is cut short: it has no "endsolid"')
    else:
        check_complete(84, len(data), "bytes")
        size = 84 + 50 * (check_count(3 * struct.unpack_from("<I", data, 80)[0]) // 3)
        check_complete(size, len(data), "bytes")
        data = data[:size]
    return _load(data, "stl")


def read_glb(path: Path, options: Options) -> Contents:
    data = path.read_bytes()
    require(data[:4] == b"glTF" and len(data) >= 12, "it does not start like a GLB file")
    check_complete(struct.unpack_from("<I", data, 8)[0], len(data), "bytes")
    required = re.search(rb'"extensionsRequired"\s*:\s*\[[^\]]*(draco|meshopt)', data)
    require(required is None, "its meshes are compressed (Draco or meshopt); export it without compression")
    return _load(data, "glb")


def sample_surface(mesh: Contents, count: int) -> np.ndarray:
    """(count, 3) float64, spread evenly by area."""
    import trimesh

    surface = trimesh.Trimesh(mesh.points, mesh.triangles, process=False)
    require(0 < surface.area < np.inf, f"the area of its faces is {surface.area}")
    return np.asarray(trimesh.sample.sample_surface(surface, count, seed=0)[0])
