"""Turns a cloud into a closed mesh: a level set of ellipsoids that lie along the surface (after Yu and Turk, 2013).

It needs no inside or outside, which a cloud of sheets and rods does not have. A sheet becomes a thin slab and a rod
a thin tube, and whatever the surface encloses is filled.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import trimesh
from numpy.typing import ArrayLike
from scipy import ndimage, sparse
from scipy.sparse import csgraph
from scipy.spatial import KDTree
from skimage.measure import marching_cubes

from mlpcm_jax.geometry.subsets import downsample
from mlpcm_jax.io.meshes import MESH_FORMATS
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.storage import AnyPath, location, write_bytes

_NEIGHBOURS = 16
_PASSES = 2  # Of moving points onto their neighbours' surface.
_SMOOTHING = 30  # Taubin's pairs of steps.
_MOST_POINTS = 30_000
_MOST_CELLS = 224  # Along a side of the grid.
_SPLAT_VALUES = 2**19  # Added to it at a time.
# Lengths, in units of the usual distance to the farthest of those neighbours.
_CELL = 0.16
_THINNEST = 0.13  # Radius of an ellipsoid.
_WIDEST = 0.6
_STRAY = 1.2  # A point whose third neighbour is farther is left out.
_BRIDGED = (0.4, 2.2)  # The gaps that are bridged.
_LEVEL = 0.31  # Of a field that is 1 on the surface.
_PINHOLE = 7  # Cells across.
_SMALLEST_PIECE = 0.003  # Of the largest one's volume.


class Mesh(NamedTuple):
    vertices: np.ndarray
    """(V, 3), in the cloud's units."""
    faces: np.ndarray
    """(F, 3), anticlockwise seen from outside."""
    normals: np.ndarray
    """(V, 3), of length 1 and pointing out."""

    def to_bytes(self, kind: str) -> bytes:
        """The file in one of `MESH_FORMATS`."""
        require(kind in MESH_FORMATS, f"a mesh can be written as {', '.join(MESH_FORMATS)}, not {kind!r}")
        far = np.abs(self.vertices).max() > 1000 * np.ptp(self.vertices, axis=0).max()
        require(
            kind == "obj" or not far, f"{kind} holds single precision, too little this far from the origin; use obj"
        )
        shape = trimesh.Trimesh(self.vertices, self.faces, vertex_normals=self.normals, process=False)
        digits = max(8, 7 - int(np.log10(shape.scale)))
        options = {"glb": {"include_normals": True}, "obj": {"include_normals": True, "digits": digits}}
        content = shape.export(file_type=kind, **options.get(kind, {}))  # type: ignore[arg-type]
        return content.encode() if isinstance(content, str) else content  # type: ignore[return-value]

    def save(self, path: AnyPath) -> None:
        """Writes GLB, OBJ, STL or PLY, by the extension."""
        write_bytes(location(path), self.to_bytes(Path(path).suffix.lower().removeprefix(".")))


def _ellipsoids(points: np.ndarray, near: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(N, 3), (N, k, 3) -> centres (N, 3), and matrices (N, 3, 3) that take offsets from them to the unit sphere."""
    mean = near.mean(1)
    offsets = near - mean[:, None]
    variances, axes = np.linalg.eigh(offsets.swapaxes(1, 2) @ offsets / near.shape[1])
    # A point moves onto its neighbours' sheet or rod. Moving along it would shorten legs and round off edges.
    across = 1 - np.maximum(variances, 0) / np.maximum(variances[:, 2:], 1e-12)
    centres = points + np.einsum("nik,nk,njk,nj->ni", axes, across**2, axes, mean - points)
    radii = np.clip(np.sqrt(np.maximum(variances, 0)) * [0.6, 1.1, 1.2], _THINNEST, _WIDEST)
    return centres, axes / radii[:, None]


def _field(centres: np.ndarray, matrices: np.ndarray, weights: np.ndarray, reach: int) -> np.ndarray:
    """The weighted sum of the ellipsoids' Gaussians on a grid. Lengths are in cells, and `centres` are inside it."""
    shape = tuple(np.ceil(centres.max(0)).astype(int) + reach + 2)
    box = np.indices((2 * reach + 1,) * 3).reshape(3, -1).T - reach
    stencil = box[(box**2).sum(1) <= reach**2]
    field, strides = np.zeros(np.prod(shape), np.float32), np.array([shape[1] * shape[2], shape[2], 1])
    for rows in np.array_split(np.arange(len(centres)), -(-len(centres) * len(stencil) // _SPLAT_VALUES)):
        cells, turn = np.round(centres[rows]).astype(int), matrices[rows].swapaxes(1, 2).astype(np.float32)
        local = turn @ stencil.T.astype(np.float32) + turn @ (cells - centres[rows]).astype(np.float32)[..., None]
        values = weights[rows, None].astype(np.float32) * np.exp(-0.5 * (local**2).sum(1))
        np.add.at(field, ((cells @ strides)[:, None] + stencil @ strides).ravel(), values.ravel())
    return field.reshape(shape)


def _bridges(centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """More ellipsoids along the long edges of a spanning tree, so that a thinly sampled leg stays in one piece."""
    lengths, others = KDTree(centres).query(centres, min(_NEIGHBOURS, len(centres)))
    pairs = np.repeat(np.arange(len(centres), dtype=np.int32), others.shape[1]), others.ravel().astype(np.int32)
    edges = csgraph.minimum_spanning_tree(sparse.csr_array((lengths.ravel(), pairs))).tocoo()
    long = (edges.data > _BRIDGED[0]) & (edges.data < _BRIDGED[1])
    start, end = centres[edges.row[long]], centres[edges.col[long]]
    axes = np.linalg.eigh((end - start)[:, :, None] * (end - start)[:, None])[1]
    positions = np.concatenate([start + fraction * (end - start) for fraction in (0.2, 0.5, 0.8)])
    return positions, np.tile(axes / [_THINNEST, _THINNEST, _BRIDGED[0]], (3, 1, 1))


def _enclosed(air: np.ndarray) -> np.ndarray:
    regions = ndimage.label(air)[0]
    return air & (regions != regions[0, 0, 0])


def _solid(inside: np.ndarray) -> np.ndarray:
    """Without cavities, even those that a pinhole opens, and without crumbs around stray points."""
    roomy = ~ndimage.maximum_filter(inside, _PINHOLE)
    inside = inside | ndimage.maximum_filter(_enclosed(roomy), _PINHOLE)
    pieces = ndimage.label(inside | _enclosed(~inside))[0]
    sizes = np.bincount(pieces.ravel())
    sizes[0] = 0
    return (sizes > _SMALLEST_PIECE * sizes.max())[pieces]


def _smoothed(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Taubin's alternate steps in and out, which flatten bumps and do not shrink legs."""
    edges = sparse.csr_array((np.ones(faces.size, np.float32), (faces.ravel(), np.roll(faces, 1, 1).ravel())))
    valence = edges.sum(1)[:, None]
    for step in (0.6, -0.61) * _SMOOTHING:
        vertices = vertices + step * (edges @ vertices / valence - vertices)
    return vertices


def mesh(points: ArrayLike) -> Mesh:
    """(N, 3) -> a watertight mesh. Gaps wider than about three times the distance between points stay open."""
    cloud = np.asarray(points, np.float64)
    require(cloud.ndim == 2 and cloud.shape[1] == 3, f"points must have shape (N, 3), not {cloud.shape}")
    require(np.isfinite(cloud).all(), "points has values that are not finite")
    cloud = np.unique(downsample(cloud, min(len(cloud), _MOST_POINTS)), axis=0)
    require(len(cloud) > _NEIGHBOURS, f"a mesh needs more than {_NEIGHBOURS} distinct points, not {len(cloud)}")
    distances, index = KDTree(cloud).query(cloud, _NEIGHBOURS)
    unit = np.median(distances[:, -1])
    kept = distances[:, 3] < _STRAY * unit
    origin = cloud[kept].min(0)
    unit = max(unit, np.ptp(cloud[kept], axis=0).max() / (_MOST_CELLS * _CELL))
    scaled = (cloud - origin) / unit
    for _ in range(_PASSES):
        scaled, matrices = _ellipsoids(scaled, scaled[index])
    centres, matrices = map(np.concatenate, zip((scaled[kept], matrices[kept]), _bridges(scaled[kept]), strict=True))

    # Each ellipsoid is divided by the sum at its centre, so the field is about 1 on the surface however dense it is.
    around = KDTree(centres).query(centres, min(2 * _NEIGHBOURS, len(centres)))[1]
    local = np.einsum("nki,nkij->nkj", centres[:, None] - centres[around], matrices[around])
    weights = 1 / np.exp(-0.5 * (local**2).sum(-1)).sum(1)
    reach = int(np.ceil(2.8 * _WIDEST / _CELL))
    corner = centres.min(0) - (reach + _PINHOLE // 2) * _CELL
    field = _field((centres - corner) / _CELL, matrices * _CELL, weights, reach) - np.float32(_LEVEL)

    # No value is left at the level itself, where vertices would coincide and open the mesh once they are merged.
    solid = _solid(field > 0)
    field = np.where(solid, np.maximum(field, 0.01), np.minimum(field, -0.01))
    vertices, faces, _, _ = marching_cubes(field, 0, gradient_direction="ascent")
    vertices = _smoothed(vertices, faces)
    normals = trimesh.geometry.mean_vertex_normals(len(vertices), faces, trimesh.triangles.cross(vertices[faces]))
    return Mesh(origin + unit * (corner + _CELL * vertices.astype(np.float64)), faces, normals)
