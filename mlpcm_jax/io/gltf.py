"""Binary glTF 2.0: the default scene's geometry, as its nodes, skins and morph targets place it.

trimesh leaves quantised positions unscaled, and drops instances and sparse accessors.
"""

import base64
import json
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mlpcm_jax.io import polygons
from mlpcm_jax.io.contents import Contents, Options, check_complete, check_count, check_expansion
from mlpcm_jax.runtime.checks import require

_COMPONENTS = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_SIZES = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT4": 16}
_TRIANGLES = {4: lambda corners: corners[: len(corners) // 3 * 3].reshape(-1, 3), 5: polygons.strip, 6: polygons.fans}
"""By a primitive's mode. Points and lines have no surface."""
# Those that are read here, and those that only change how a surface is lit or coloured.
_EXTENSIONS = re.compile(
    r"KHR_mesh_quantization|EXT_mesh_gpu_instancing|KHR_node_visibility|[A-Z]+_(materials|texture|lights)_\w+"
)


def _matrices(translation: Any, rotation: Any, scale: Any) -> np.ndarray:
    """(..., 3), quaternions (..., 4) and (..., 3) -> (I, 4, 4)."""
    from scipy.spatial.transform import Rotation

    linear = Rotation.from_quat(np.reshape(rotation, (-1, 4))).as_matrix() * np.reshape(scale, (-1, 1, 3))
    linear, translation = np.broadcast_arrays(linear, np.reshape(translation, (-1, 3, 1)))
    return np.concatenate([np.dstack([linear, translation[..., :1]]), np.tile([0.0, 0, 0, 1], (len(linear), 1, 1))], 1)


class _File:
    def __init__(self, data: bytes) -> None:
        require(data[:4] == b"glTF" and len(data) >= 20, "it does not start like a GLB file")
        version, size, length = struct.unpack_from("<III", data, 4)
        require(version == 2, f"it is glTF {version}, and only glTF 2 is read")
        check_complete(size, len(data), "bytes")
        self.tree, self.binary, self.stored = json.loads(data[20 : 20 + length]), memoryview(data)[28 + length :], size
        unknown = [name for name in self.tree.get("extensionsRequired", ()) if not _EXTENSIONS.fullmatch(name)]
        require(not unknown, f"it needs {', '.join(unknown)}; export it without that extension, or without compression")
        self.expanded = 0

    def item(self, kind: str, index: int) -> Any:
        require(0 <= index < len(self.tree.get(kind, ())), f"it refers to {kind}[{index}], which it does not have")
        return self.tree[kind][index]

    def allocate(self, values: int) -> None:
        self.expanded += 8 * values
        check_expansion(self.expanded, self.stored)

    def _view(self, source: dict, component: int, count: int, size: int) -> np.ndarray:
        view, kind = self.item("bufferViews", source["bufferView"]), np.dtype(_COMPONENTS[component])
        uri = self.item("buffers", view["buffer"]).get("uri", "")
        require(not uri or uri.startswith("data:"), f"its geometry is in another file, {uri}; export one GLB file")
        start, buffer = view.get("byteOffset", 0), base64.b64decode(uri.partition(",")[2]) if uri else self.binary
        strides = view.get("byteStride", size * kind.itemsize), kind.itemsize
        offset = source.get("byteOffset", 0)
        require(min(start, offset, *strides) >= 0, "it has a negative offset or stride")
        return np.ndarray((count, size), kind, buffer[start : start + view["byteLength"]], offset, strides)

    def accessor(self, index: int) -> np.ndarray:
        """(count, components) float64."""
        accessor = self.item("accessors", index)
        component, count, size = accessor["componentType"], check_count(accessor["count"]), _SIZES[accessor["type"]]
        self.allocate(count * size)
        stored = self._view(accessor, component, count, size) if "bufferView" in accessor else np.zeros((count, size))
        values = stored.astype(np.float64)
        if sparse := accessor.get("sparse"):
            rows = self._view(sparse["indices"], sparse["indices"]["componentType"], sparse["count"], 1)[:, 0]
            values[rows] = self._view(sparse["values"], component, sparse["count"], size)
        return np.maximum(values / np.iinfo(_COMPONENTS[component]).max, -1) if accessor.get("normalized") else values

    def nodes(self, roots: list[int]) -> Iterator[tuple[int, np.ndarray, bool]]:
        """Each node below `roots`, its matrix (4, 4) in the scene, and whether it is visible."""
        seen, stack = set(), [(root, np.eye(4), True) for root in reversed(roots)]
        while stack:
            index, parent, visible = stack.pop()
            require(index not in seen, f"node {index} has several parents, or is its own")
            seen.add(index)
            node = self.item("nodes", index)
            own = np.reshape(node["matrix"], (4, 4)).T if "matrix" in node else _matrices(*_pose(node.get))[0]
            visible &= node.get("extensions", {}).get("KHR_node_visibility", {}).get("visible", True)
            yield index, parent @ own, visible
            stack += [(child, parent @ own, visible) for child in reversed(node.get("children", ()))]

    def skinned(self, points: np.ndarray, attributes: dict, skin: dict, placed: dict[int, np.ndarray]) -> np.ndarray:
        joints = np.stack([placed[joint] for joint in skin["joints"]])
        if "inverseBindMatrices" in skin:
            joints = joints @ self.accessor(skin["inverseBindMatrices"])[: len(joints)].reshape(-1, 4, 4).swapaxes(1, 2)
        moved, ones = np.zeros_like(points), np.ones((len(points), 1))
        for name in (name for name in attributes if name.startswith("JOINTS_")):
            weights = self.accessor(attributes[name.replace("JOINTS", "WEIGHTS")])
            for joint, weight in zip(self.accessor(attributes[name]).astype(int).T, weights.T, strict=True):
                moved += weight[:, None] * np.einsum("nij,nj->ni", joints[joint, :3], np.hstack([points, ones]))
        return moved

    def parts(self, node: dict, matrix: np.ndarray, placed: dict[int, np.ndarray]) -> Iterator[Contents]:
        mesh, matrices = self.item("meshes", node["mesh"]), matrix[None]
        if instances := node.get("extensions", {}).get("EXT_mesh_gpu_instancing", {}).get("attributes"):
            found = {name.lower(): self.accessor(index) for name, index in instances.items()}
            self.allocate(16 * max(map(len, found.values())))
            matrices = matrix @ _matrices(*_pose(found.get))
        for primitive in (each for each in mesh["primitives"] if "POSITION" in each["attributes"]):
            points = self.accessor(primitive["attributes"]["POSITION"])
            require(points.shape[1] == 3, "its positions are not three numbers each")
            for weight, target in zip(node.get("weights", mesh.get("weights", ())), primitive.get("targets", ())):  # noqa: B905
                points = points + weight * self.accessor(target["POSITION"]) if "POSITION" in target else points
            corners = self.accessor(primitive["indices"])[:, 0] if "indices" in primitive else np.arange(len(points))
            triangles = _TRIANGLES.get(primitive.get("mode", 4), lambda _: polygons.NO_TRIANGLES)(corners.astype(int))
            triangles = polygons.triangulate(points, [triangles])
            if "skin" in node and "JOINTS_0" in primitive["attributes"]:  # Its joints place it, and its node does not.
                skin = self.item("skins", node["skin"])
                yield Contents(self.skinned(points, primitive["attributes"], skin, placed), triangles)
                continue
            self.allocate(len(matrices) * (points.size + triangles.size))
            copies = points @ matrices[:, :3, :3].swapaxes(1, 2) + matrices[:, None, :3, 3]
            offsets = len(points) * np.arange(len(matrices))[:, None, None]
            yield Contents(copies.reshape(-1, 3), (triangles + offsets).reshape(-1, 3))


def _pose(get: Any) -> tuple[Any, Any, Any]:
    return get("translation", (0, 0, 0)), get("rotation", (0, 0, 0, 1)), get("scale", (1, 1, 1))


def read_glb(path: Path, options: Options) -> Contents:
    file = _File(path.read_bytes())
    nodes = file.tree.setdefault("nodes", [{"mesh": i} for i in range(len(file.tree.get("meshes", ())))])
    roots = sorted(set(range(len(nodes))) - {child for node in nodes for child in node.get("children", ())})
    placed = {index: matrix for index, matrix, _ in file.nodes(roots)}
    if file.tree.get("scenes"):
        roots = file.item("scenes", file.tree.get("scene", 0)).get("nodes", [])
    points, triangles, count = [np.empty((0, 3))], [polygons.NO_TRIANGLES], 0
    for index, matrix, visible in file.nodes(roots):
        for part in file.parts(nodes[index], matrix, placed) if visible and "mesh" in nodes[index] else ():
            points.append(part.points)
            triangles.append(np.add(part.triangles, count))  # type: ignore[arg-type]
            count += len(part.points)
    return Contents(np.concatenate(points), np.concatenate(triangles))
