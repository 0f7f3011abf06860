"""Rods between the pieces of a mesh that its points show to be one, as where a thin leg has a few points missing."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.spatial import KDTree

from mlpcm_jax.geometry.simplifying import pieces

# In units.
_ON_SURFACE = 0.3
_WIDEST_GAP = 1.7
_NEIGHBOURS = 48


def bridges(vertices: np.ndarray, faces: np.ndarray, points: np.ndarray, units: np.ndarray) -> np.ndarray:
    """(B, 2, 3): the edges of a shortest tree over the points that lead from one piece to another."""
    count, piece = pieces(vertices, faces)
    if count < 2:
        return np.empty((0, 2, 3))
    gaps, nearest = KDTree(vertices, balanced_tree=False).query(points)
    is_on = gaps < _ON_SURFACE * units
    # A piece is one node, and a point that lies on none is a node of its own.
    nodes = np.where(is_on, piece[nearest], count + np.arange(len(points))).astype(np.int32)
    lengths, others = KDTree(points).query(points, min(_NEIGHBOURS, len(points)))
    is_short = lengths < _WIDEST_GAP * np.minimum(units[:, None], units[others])
    first, column = np.nonzero(is_short & (nodes[:, None] != nodes[others]))
    order = np.argsort(lengths[first, column])
    ends = np.stack([first, others[first, column]], 1)[order]
    pairs, shortest = np.unique(np.sort(nodes[ends]), axis=0, return_index=True)
    size = count + len(points)
    tree = csgraph.minimum_spanning_tree(sparse.csr_array((shortest + 1.0, tuple(pairs.T)), (size, size)))
    ends = ends[tree.data.astype(int) - 1]  # The weights are ranks, and so name the edges.
    while True:
        is_loose = ~is_on[ends] & (np.bincount(nodes[ends].ravel(), minlength=size)[nodes[ends]] == 1)
        if not is_loose.any():
            return points[ends]
        ends = ends[~is_loose.any(1)]
