"""Finds files, and clouds, that are the same shape again."""

import collections
import hashlib
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mlpcm_jax.io.meshes import MESH_FORMATS
from mlpcm_jax.io.points import read_shapes

_TRIED = 8  # Pairs of files that are compared, before the rest of their kind are taken to be alike.
_SAME_BOX = 0.08  # How far a mesh's box may lie from that of its cloud, as a fraction of the diagonal.
_SAME_SURFACE = 0.025  # And the median distance from the cloud to the mesh.


def fingerprint(cloud: np.ndarray) -> bytes:
    """The same for the same points in any order, and in single or double precision."""
    return hashlib.sha256(np.sort(cloud.astype(np.float32), 0).tobytes()).digest()


def _same_shape(first: Path, second: Path) -> bool:
    from scipy.spatial import KDTree  # Slow to import.

    try:
        with warnings.catch_warnings(action="ignore"):
            (a,), (b,) = read_shapes(first), read_shapes(second)
    except ValueError:  # A stack of clouds, or a damaged file, which is named when it is read.
        return False
    size = np.linalg.norm(np.ptp(a, axis=0))
    if len(a) == len(b) and np.allclose(a, b, 0, 1e-3 * size):
        return True
    same_box = np.allclose([a.min(0), a.max(0)], [b.min(0), b.max(0)], 0, _SAME_BOX * size)
    is_mesh = second.suffix.lower()[1:] in (*MESH_FORMATS, "off") and len(a) != len(b)
    return bool(same_box and is_mesh and np.median(KDTree(b).query(a)[0]) < _SAME_SURFACE * size)


def other_formats(files: Sequence[Path]) -> set[Path]:
    """Those that hold the shape of a file of the same name beside them, such as the mesh of a sampled cloud."""
    by_name, kinds = collections.defaultdict(list), collections.defaultdict(list)
    for file in files:
        by_name[file.parent, file.stem.removesuffix("_mesh")].append(file)
    for group in by_name.values():
        first, *others = sorted(
            group, key=lambda x: (x.suffix.lower() in (".glb", ".obj", ".stl", ".off"), len(x.stem))
        )
        for other in others:
            kinds[first.suffix, other.suffix].append((first, other))
    repeated = set()
    for pairs in kinds.values():
        tried = {_same_shape(*pair) for pair in pairs[:: -(-len(pairs) // _TRIED)]}
        repeated |= {pair[1] for pair in pairs if tried == {True} or (len(tried) == 2 and _same_shape(*pair))}
    return repeated
