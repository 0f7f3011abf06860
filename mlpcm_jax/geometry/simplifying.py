"""Closed meshes with less in them: no cavities, no crumbs, and no more faces than a budget."""

import itertools

import fast_simplification
import manifold3d
import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.spatial import KDTree

from mlpcm_jax.runtime.checks import require

Triangles = tuple[np.ndarray, np.ndarray]
"""Vertices (V, 3) and faces (F, 3)."""

_FEWEST_POINTS = 12  # That a piece must be nearest to.
_ROD = 1.8  # The radius of one that joins two pieces.
_MOST_JOINED = 40
_ATTEMPTS = 10
_AGGRESSIVENESS = 5.0  # Lower collapses edges more nearly in the order of their error, and takes longer.


def _only(vertices: np.ndarray, faces: np.ndarray) -> Triangles:
    is_used = np.bincount(faces.ravel(), minlength=len(vertices)) > 0
    return vertices[is_used], (np.cumsum(is_used) - 1)[faces]


def _encloses(corners: np.ndarray, place: np.ndarray) -> bool:
    """By the winding number: the solid angles of triangles (3, F, 3), after Van Oosterom and Strackee (1983)."""
    a, b, c = (corners - place) / np.linalg.norm(corners - place, axis=-1, keepdims=True)
    return abs(np.arctan2((a * np.cross(b, c)).sum(1), 1 + (a * b + b * c + c * a).sum(1)).sum()) > np.pi


def pieces(vertices: np.ndarray, faces: np.ndarray) -> tuple[int, np.ndarray]:
    """How many connected ones there are, and each vertex's."""
    ends = faces[:, :2].ravel(), faces[:, 1:].ravel()
    return csgraph.connected_components(sparse.coo_array((np.ones(len(ends[0])), ends), (len(vertices),) * 2), False)


def solid_pieces(vertices: np.ndarray, faces: np.ndarray, points: np.ndarray) -> Triangles:
    """The pieces that enough of `points` (N, 3) lie on, without cavities and what is in them."""
    count, piece = pieces(vertices, faces)
    if count <= 1:
        return vertices, faces
    (a, b, c), owner = (corners := vertices[faces.T]), piece[faces[:, 0]]
    volumes = np.bincount(owner, (a * np.cross(b, c)).sum(1), count)
    support = np.bincount(piece[KDTree(vertices, balanced_tree=False).query(points)[1]], minlength=count)
    is_kept = (volumes > 0) & (support >= min(_FEWEST_POINTS, int(support.max())))
    samples = vertices[np.unique(piece, return_index=True)[1]]
    for cavity in np.flatnonzero(volumes < 0):
        wall = corners[:, owner == cavity]
        for other in np.flatnonzero(is_kept & ((wall.min((0, 1)) < samples) & (samples < wall.max((0, 1)))).all(1)):
            is_kept[other] = volumes[other] > -volumes[cavity] or not _encloses(wall, samples[other])
    return _only(vertices, faces[is_kept[owner]])


def _triangles(solid: manifold3d.Manifold) -> Triangles:
    made = solid.to_mesh64()
    return np.array(made.vert_properties), made.tri_verts.astype(np.int64)


def _rods(vertices: np.ndarray, faces: np.ndarray, widest: float) -> list[manifold3d.Manifold]:
    """Across the shortest gaps that join the pieces, of those up to `widest`."""
    count, piece = pieces(vertices, faces)
    if not 1 < count <= _MOST_JOINED:
        return []
    trees = [KDTree(vertices[piece == i]) for i in range(count)]
    (a, b, c), owner = vertices[faces.T], piece[faces[:, 0]]
    areas = np.cross(b - a, c - a)
    # Twice the volume over the area is a rod's radius. Two bulky pieces are two objects, and not a broken one.
    radii = 2 / 3 * np.bincount(owner, (a * areas).sum(1)) / np.bincount(owner, np.linalg.norm(areas, axis=1))
    gaps, ends = np.zeros((count, count)), {}
    for i, j in itertools.combinations(np.argsort(np.bincount(piece)).tolist(), 2):
        lengths, nearest = trees[j].query(trees[i].data, distance_upper_bound=widest)
        if lengths[best := lengths.argmin()] < np.inf and min(radii[i], radii[j]) < widest / 3:
            gaps[i, j], ends[i, j] = lengths[best] + 1, np.stack([trees[i].data[best], trees[j].data[nearest[best]]])
    octahedron = _ROD * np.vstack([np.eye(3), -np.eye(3)])
    chosen = zip(*csgraph.minimum_spanning_tree(gaps).nonzero(), strict=True)
    return [manifold3d.Manifold.hull_points((ends[pair][:, None] + octahedron).reshape(-1, 3)) for pair in chosen]


def _mended(vertices: np.ndarray, faces: np.ndarray, widest: float) -> Triangles:
    """Collapses leave a mesh closed, but may pinch it. Manifold parts the sheets that meet in an edge or a vertex."""
    solid = manifold3d.Manifold(manifold3d.Mesh64(np.array(vertices, order="C"), faces.astype(np.uint64)))
    if rods := _rods(*_triangles(solid), widest):
        solid = manifold3d.Manifold.batch_boolean([solid, *rods], manifold3d.OpType.Add)
    vertices, faces = _triangles(solid)
    # The sheets' copies of a vertex still coincide, and a reader would merge them. Each moves towards its faces.
    is_twin = np.zeros(len(vertices), bool)
    is_twin[KDTree(vertices).query_pairs(0.01, output_type="ndarray")] = True
    pulls = np.zeros_like(vertices)
    np.add.at(pulls, faces, vertices[faces].mean(1, keepdims=True) - vertices[faces])
    pulls += np.random.default_rng(0).normal(0, 0.1, pulls.shape)
    return vertices + is_twin[:, None] * 0.03 * pulls / np.linalg.norm(pulls, axis=1, keepdims=True), faces


def simplified(vertices: np.ndarray, faces: np.ndarray, budget: int, widest: float) -> Triangles:
    """At most `budget` faces, by quadric error (Garland and Heckbert, 1997). Given edges are about 1 long.

    A thin piece within `widest` of another is joined to it by a rod, as where a leg has lost a few points.
    """
    target = round(0.98 * budget)
    for attempt in range(_ATTEMPTS):
        if len(faces) > target:
            vertices, faces = fast_simplification.simplify(
                vertices, faces, target_count=target, agg=_AGGRESSIVENESS + attempt
            )
        before = len(faces)
        vertices, faces = _mended(vertices, faces, widest if attempt < _ATTEMPTS // 2 else 0)
        require(len(faces) > 0, f"nothing is left of this shape in {budget:,} faces; allow more")
        if len(faces) <= budget:
            return vertices, faces
        target = max(budget // 2, target - max(2, len(faces) - before))
    raise ValueError(f"this shape cannot be closed with {budget:,} faces; allow {len(faces):,}")
