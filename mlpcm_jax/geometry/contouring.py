"""Marching cubes that follows the surface from cell to cell (Wyvill et al., 1986), so only cells on it cost anything.

The table of cases is derived here: the surface crosses each face of a cell in segments that depend on that face's
corners alone, and they join into loops. So neighbouring cells always agree, and the mesh is closed and manifold.
"""

import functools
import itertools
from collections.abc import Callable

import numpy as np

_BITS = 20  # Of each coordinate in the key of a corner, or of the cell whose lowest corner it is.
_STEPS = 1 << _BITS * np.arange(3)
_CORNERS = (np.arange(8)[:, None] >> np.arange(3) & 1) @ _STEPS
_NEIGHBOURS = np.ravel([_STEPS * sign for sign in (-1, 1)], "F")
_MARGIN = 0.02  # Of an edge, between a vertex and a corner. Vertices that coincide would be merged by readers.


def _sides() -> list[list[int]]:
    """The corners of a cell's faces, in the order of `_NEIGHBOURS`, each anticlockwise from outside."""
    rings = []
    for axis, side in itertools.product(range(3), range(2)):
        u, v = 1 << (axis + 1) % 3, 1 << (axis + 2) % 3
        rings.append([side << axis | corner for corner in (0, u, u | v, v)][:: 1 if side else -1])
    return rings


def _loops(case: int) -> list[list[int]]:
    """Of edges, each as 4 * its lower corner + its axis. Bit i of `case` says that corner i is inside."""
    following = {}
    for ring in _sides():
        pairs = [(a, b) for a, b in itertools.pairwise([*ring, ring[0]]) if (case >> a ^ case >> b) & 1]
        edges = [4 * min(a, b) + (a ^ b).bit_length() - 1 for a, b in pairs]
        for i, (_, b) in enumerate(pairs):
            if case >> b & 1:  # Of two pairings, the one that joins inside corners, which keeps wires whole.
                following[edges[i]] = edges[i - 1]
    loops = []
    while following:
        loop = [next(iter(following))]
        while (edge := following.pop(loop[-1])) != loop[0]:
            loop.append(edge)
        loops.append(loop)
    return loops


@functools.cache
def _tables() -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """The faces that each case crosses (256, 6), and by length its loops (256, most, length), padded with -1."""
    crossed = np.array([[0 < sum(case >> c & 1 for c in ring) < 4 for ring in _sides()] for case in range(256)])
    by_length: dict[int, np.ndarray] = {}
    for case in range(256):
        for length, loops in itertools.groupby(sorted(_loops(case), key=len), len):
            table = by_length.setdefault(length, np.full((256, 12 // length, length), -1))
            for row, loop in enumerate(loops):
                table[case, row] = loop
    return crossed, by_length


def _places(keys: np.ndarray) -> np.ndarray:
    return (keys[:, None] >> _BITS * np.arange(3) & (1 << _BITS) - 1) - (1 << _BITS - 1)


def _new(keys: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Those of `keys` that the sorted `known` lacks, sorted and once each, and where they go in it."""
    keys = np.sort(keys, None)
    at = np.searchsorted(known, keys)
    is_new = (known[at] != keys) & (np.diff(keys, prepend=-1) != 0)
    return keys[is_new], at[is_new]


def contour(field: Callable[[np.ndarray], np.ndarray], seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The vertices and faces of every part of the level 0 of `field` that enters the cell of one of `seeds` (N, 3).

    `field` takes (Q, 3) to (Q,), and is negative in a bounded inside. Cells are 1 wide.
    """
    crossed, by_length = _tables()
    corners = visited = np.array([np.iinfo(np.int64).max])
    values, found = np.zeros(1, np.float32), []
    reached = (np.floor(seeds).astype(np.int64) + (1 << _BITS - 1)) @ _STEPS
    while len((fresh := _new(reached, visited))[0]):
        cells, visited = fresh[0], np.insert(visited, fresh[1], fresh[0])
        wanted, at = _new(own := _CORNERS[:, None] + cells, corners)
        if len(wanted):
            corners, values = np.insert(corners, at, wanted), np.insert(values, at, field(_places(wanted)))
        cases = np.packbits(values[np.searchsorted(corners, own)] < 0, 0, "little")[0]
        found.append((cells, cases))
        reached = (cells[:, None] + _NEIGHBOURS)[crossed[cases]]

    cells, cases = map(np.concatenate, zip(*found, strict=True))
    polygons = []
    for table in by_length.values():
        cell, row = np.nonzero(table[cases, :, 0] >= 0)
        loops = table[cases[cell], row]
        polygons.append(4 * (cells[cell, None] + _CORNERS[loops >> 2]) + (loops & 3))
    edges, numbers = np.unique(np.concatenate(polygons, None), return_inverse=True)
    start, end = (values[np.searchsorted(corners, (edges >> 2) + step)] for step in (0, _STEPS[edges & 3]))
    along = np.clip(start / (start - end), _MARGIN, 1 - _MARGIN)
    vertices, faces = _places(edges >> 2) + along[:, None] * np.eye(3)[edges & 3], []
    for shape, part in zip(polygons, np.split(numbers, np.cumsum([x.size for x in polygons])), strict=False):
        ring = part.reshape(shape.shape)
        hub, rim = ring[:, 0], ring[:, 1:]
        if ring.shape[1] > 5:  # It may cross one face twice, where a diagonal could also be the next cell's.
            hub, rim = len(vertices) + np.arange(len(ring)), np.column_stack([ring, hub])
            vertices = np.vstack([vertices, vertices[ring].mean(1)])
        faces.append(np.stack(np.broadcast_arrays(hub[:, None], rim[:, :-1], rim[:, 1:]), -1).reshape(-1, 3))
    return vertices, np.concatenate(faces)
