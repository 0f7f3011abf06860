"""Cuts the faces of any mesh format into triangles that cover the same surface."""

import collections
from collections.abc import Iterable, Sequence

import numpy as np

from mlpcm_jax.runtime.checks import require

NO_TRIANGLES = np.empty((0, 3), np.int64)


def fans(corners: np.ndarray) -> np.ndarray:
    """(..., k) -> (F, 3): triangles that share each row's first corner."""
    later = np.arange(1, corners.shape[-1] - 1)
    return corners[..., np.stack([0 * later, later, later + 1], -1)].reshape(-1, 3)


def strip(corners: np.ndarray) -> np.ndarray:
    """(k,) -> (F, 3): every three corners in a row. A negative corner starts a new strip."""
    triangles = corners[np.arange(max(0, len(corners) - 2))[:, None] + np.arange(3)]
    return triangles[(triangles >= 0).all(1)]


def by_size(faces: Iterable[Sequence[int]]) -> list[np.ndarray]:
    """Faces as arrays (F, k) of equally many corners."""
    groups = collections.defaultdict(list)
    for face in faces:
        groups[len(face)].append(face)
    return [np.array(group, np.int64) for group in groups.values()]


def _ears(outline: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """(k, 3) -> (F, 3) among its k corners."""
    import mapbox_earcut

    flat = np.ascontiguousarray(np.delete(outline, np.abs(normal).argmax(), 1))
    return mapbox_earcut.triangulate_float64(flat, np.array([len(flat)], np.uint32)).reshape(-1, 3)


def triangulate(points: np.ndarray, groups: Iterable[np.ndarray]) -> np.ndarray:
    """Groups of faces (F, k) -> (T, 3). A face of fewer than three corners has no surface."""
    triangles = [NO_TRIANGLES]
    for faces in (group.astype(np.int64) for group in groups if group.size and group.shape[1] >= 3):
        require(0 <= faces.min() <= faces.max() < len(points), "a face names a vertex that it does not have")
        if faces.shape[1] > 3:
            # A fan covers a polygon exactly when all its triangles face the same way.
            outlines = points[faces].astype(np.float64) - points[faces[:, :1]]
            areas = np.cross(outlines[:, 1:-1], outlines[:, 2:])
            normals = areas.sum(1)
            folded = (np.einsum("fkc,fc->fk", areas, normals) < 0).any(1) & np.isfinite(normals).all(1)
            triangles += [faces[i][_ears(outlines[i], normals[i])] for i in np.flatnonzero(folded)]
            faces = faces[~folded]
        triangles.append(fans(faces))
    return np.concatenate(triangles)
