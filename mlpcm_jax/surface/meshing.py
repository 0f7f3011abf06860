"""From a cloud to a mesh: thin it, follow the level 0 of its signed distance, and simplify."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from mlpcm_jax.geometry.contouring import contour
from mlpcm_jax.geometry.mesh import Mesh
from mlpcm_jax.geometry.simplifying import Triangles, simplified, solid_pieces
from mlpcm_jax.runtime import limits
from mlpcm_jax.runtime.checks import require, whole_number
from mlpcm_jax.surface import cues, thinning
from mlpcm_jax.surface.enclosure import enclosure

Field = Callable[[np.ndarray], Callable[[np.ndarray], np.ndarray]]

_CELL = 0.14  # In units. A cell's diagonal is no longer than the thinnest wire is thick, so none falls through.
_WIDEST_GAP = 3.0  # In units, between pieces that are joined.
_FEWEST_FACES = 20  # Of one group's share of the budget.


def _distinct(points: np.ndarray) -> np.ndarray:
    """In an order that does not depend on the rows'. Sorting along one slanted axis is quicker than by three."""
    along = (points - points.min(0)) @ np.array([1, np.e, np.pi**2])
    points = points[np.argsort(along)]
    return points[np.r_[True, (points[1:] != points[:-1]).any(1)]]


def _traced(field: Field, points: np.ndarray) -> tuple[Triangles, float]:
    """The surface in cells, and the side of one."""
    rows = cues.rows(np.random.default_rng(0).permutation(points))
    cell = _CELL * thinning.finest(rows[:, 3])
    rows[:, :4] /= cell
    learned, points, is_enclosed = field(rows), rows[:, :3], enclosure(rows[:, :3], rows[:, 3])

    def distance(places: np.ndarray) -> np.ndarray:
        """Out of the network's reach a place is outside, unless the cloud encloses it."""
        signed, beyond = learned(places)
        return np.where(is_enclosed(places), signed, np.maximum(signed, beyond))

    return solid_pieces(*contour(distance, points), points), cell


def mesh_with(field: Field, points: ArrayLike, faces: int) -> Mesh:
    """`field` is `SurfaceModel.field`."""
    cloud = np.asarray(points, np.float64)
    require(cloud.ndim == 2 and cloud.shape[1] == 3, f"points must have shape (N, 3), not {cloud.shape}")
    require(np.isfinite(cloud).all(), "points has values that are not finite")
    whole_number("faces", faces, limits.FEWEST_FACES)
    cloud = _distinct(cloud) if len(cloud) else cloud
    require(
        len(cloud) >= thinning.FEWEST_POINTS,
        f"a mesh needs at least {thinning.FEWEST_POINTS} distinct points, not {len(cloud)}",
    )
    traced = []
    for group in thinning.groups(cloud):
        centre, size = group.mean(0), np.ptp(group, axis=0).max()
        if len(thin := thinning.thinned((group - centre) / size)):
            surface, cell = _traced(field, thin)
            traced += [(surface, centre, cell * size)] if len(surface[1]) else []
    require(traced, "the points do not lie on a surface")

    spare, total = faces - _FEWEST_FACES * len(traced), sum(len(each[0][1]) for each in traced)
    require(spare >= 0, f"the cloud has {len(traced):,} separate parts, too many for {faces:,} faces")
    all_vertices, all_faces = np.empty((0, 3)), []
    for (vertices, triangles), centre, cell in traced:
        share = _FEWEST_FACES + spare * len(triangles) // total
        vertices, triangles = simplified(vertices, triangles, share, _WIDEST_GAP / _CELL)
        all_faces.append(triangles + len(all_vertices))
        all_vertices = np.vstack([all_vertices, centre + cell * vertices])
    return Mesh.of(all_vertices, np.concatenate(all_faces))
