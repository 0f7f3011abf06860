"""A closed triangle mesh, its normals and its files."""

from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from mlpcm_jax.io.meshes import MESH_FORMATS
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.storage import AnyPath, location, write_bytes

_CREASE = np.cos(np.radians(40))  # Faces that meet at a greater angle are shaded apart.
_MATERIAL = {"name": "plain", "baseColorFactor": (204, 204, 204, 255), "metallicFactor": 0.0, "roughnessFactor": 0.8}


def _unit(vectors: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.divide(vectors, lengths, out=np.tile([0.0, 1.0, 0.0], (len(vectors), 1)), where=lengths > 0)


def _areas(vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, sparse.csr_array]:
    """Each face's normal, as long as twice its area (F, 3), and which faces each vertex has (V, F)."""
    a, b, c = vertices[faces.T]
    pairs = faces.ravel(), np.arange(faces.size) // 3
    return np.cross(b - a, c - a), sparse.csr_array((np.ones(faces.size), pairs), (len(vertices), len(faces)))


class Mesh(NamedTuple):
    vertices: np.ndarray
    """(V, 3), in the cloud's units."""
    faces: np.ndarray
    """(F, 3), anticlockwise seen from outside."""
    normals: np.ndarray
    """(V, 3), of length 1 and pointing out."""

    @classmethod
    def of(cls, vertices: np.ndarray, faces: np.ndarray) -> Self:
        areas, around = _areas(vertices, faces)
        return cls(vertices, faces, _unit(around @ areas))

    def turned(self, rotation: np.ndarray) -> Self:
        """By (3, 3), from the right."""
        return self._replace(vertices=self.vertices @ rotation, normals=self.normals @ rotation)

    def corners(self) -> np.ndarray:
        """(F, 3, 2, 3): the place and the normal of each face's corners. Across a sharp edge the normals differ."""
        areas, around = _areas(self.vertices, self.faces)
        directions, pairs = _unit(areas), around[self.faces.ravel()].tocoo()
        pairs.data = 1.0 * (np.einsum("ij,ij->i", directions[pairs.row // 3], directions[pairs.col]) > _CREASE)
        return np.stack([self.vertices[self.faces], _unit(pairs @ areas).reshape(-1, 3, 3)], 2)

    def to_bytes(self, kind: str) -> bytes:
        """The file in one of `MESH_FORMATS`."""
        import trimesh  # Slow to import.

        require(kind in MESH_FORMATS, f"a mesh can be written as {', '.join(MESH_FORMATS)}, not {kind!r}")
        size = np.ptp(self.vertices, axis=0).max()
        require(
            kind == "obj" or np.abs(self.vertices).max() <= 1000 * size,
            f"{kind} holds single precision, too little this far from the origin; use obj",
        )
        if kind == "obj":
            return self._obj(max(8, 7 - int(np.log10(size))))
        shape = trimesh.Trimesh(self.vertices, self.faces, vertex_normals=self.normals, process=False)
        if kind != "glb":
            return shape.export(file_type=kind)  # type: ignore[return-value]
        # glTF has one normal a vertex, so those on sharp edges are repeated.
        rows, faces = np.unique(self.corners().reshape(-1, 6), axis=0, return_inverse=True)
        look = trimesh.visual.TextureVisuals(material=trimesh.visual.material.PBRMaterial(**_MATERIAL))
        shape = trimesh.Trimesh(
            rows[:, :3], faces.reshape(-1, 3), vertex_normals=rows[:, 3:], visual=look, process=False
        )
        return shape.export(file_type=kind, include_normals=True)  # type: ignore[return-value]

    def _obj(self, digits: int) -> bytes:
        """trimesh would write one normal a vertex, where OBJ can have one a corner."""
        normals, index = np.unique(self.corners()[:, :, 1].reshape(-1, 3).round(5), axis=0, return_inverse=True)
        lines = {
            f"v %.{digits}f %.{digits}f %.{digits}f\n": self.vertices,
            "vn %.5f %.5f %.5f\n": normals,
            "f %d//%d %d//%d %d//%d\n": np.stack([self.faces, index.reshape(-1, 3)], -1) + 1,
        }
        return "".join(line * len(rows) % tuple(rows.ravel().tolist()) for line, rows in lines.items()).encode()

    def save(self, path: AnyPath) -> None:
        """Writes GLB, OBJ, STL or PLY, by the extension."""
        write_bytes(location(path), self.to_bytes(Path(path).suffix.lower().removeprefix(".")))
