"""Which points of which shapes are scored, and in what units."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from mlpcm_jax.data.duplicates import fingerprint
from mlpcm_jax.data.normalization import Normalization
from mlpcm_jax.data.reading import Shape
from mlpcm_jax.data.summary import Summary
from mlpcm_jax.geometry.frames import Frame, box_frame, moment_frame
from mlpcm_jax.ops import chamfer
from mlpcm_jax.runtime.checks import require

Protocol = Literal["lion", "pvd"]

SEEN = (
    "most reference shapes are also training shapes, so the scores would mean nothing. "
    "Name shapes that the model has not seen, such as a val folder"
)
_COMPARED_SHAPES = 15
_COMPARED_POINTS = 8192
_FEWEST_COMPARED = 1000  # Points. Fewer cannot tell one shape from a similar one.
_SAME_SURFACE = 1.1  # Times the Chamfer distance between two samplings of one shape.
_POINTS = 2048
_PC15K_ROWS = 15_000
_PVD_FIRST_ROW = 10_000
_SIZE_RATIO = 1.6  # Below the factor of 2 between the two common boxes, [-1, 1] and [-0.5, 0.5].
_USUAL_DIAGONAL = (0.5, 1.8)  # Of ShapeNet's boxes, under its usual normalisations.
_USUAL_OFFSET = 0.25  # Of their centres from the origin.


class Extent(NamedTuple):
    """The median bounding box of a set."""

    centre: np.ndarray
    diagonal: float

    @classmethod
    def of(cls, clouds: np.ndarray) -> "Extent":
        low, high = clouds.min(1), clouds.max(1)
        return cls(np.median((low + high) / 2, 0), float(np.median(np.linalg.norm(high - low, axis=1))))


def checked(name: str, clouds: Any) -> list[np.ndarray]:
    """A (count, N, 3) array or a sequence of (N, 3) arrays, as a list."""
    listed = [np.asarray(cloud) for cloud in clouds]
    require(len(listed) >= 2, f"{name} must hold at least 2 shapes, not {len(listed)}")
    for i, cloud in enumerate(listed):
        require(
            cloud.ndim == 2 and cloud.shape[1] == 3 and len(cloud) > 0,
            f"{name} must hold clouds of shape (N, 3), but {name}[{i}] has shape {cloud.shape}",
        )
        require(np.isfinite(cloud).all(), f"{name}[{i}] has points that are not finite")
    return listed


def unseen(reference: list[np.ndarray], training: list[np.ndarray]) -> list[np.ndarray]:
    """The reference without the shapes that are in the training set too, of which a real dataset may have a few."""
    known = set(map(fingerprint, training))
    kept = [cloud for cloud in reference if fingerprint(cloud) not in known]
    require(len(kept) >= max(2, len(reference) / 2), SEEN)
    return kept


def are_resampled(reference: Sequence[np.ndarray], nearest: Sequence[np.ndarray]) -> bool:
    """Whether most `reference` shapes are no farther from their `nearest` than from other points of themselves."""
    random, ratios = np.random.default_rng(0), []
    for i in random.permutation(len(reference))[:_COMPARED_SHAPES]:
        count = min(len(reference[i]) // 2, len(nearest[i]), _COMPARED_POINTS)
        if count >= _FEWEST_COMPARED:
            own, other = random.permutation(reference[i])[: 2 * count], random.permutation(nearest[i])[:count]
            apart, floor = (chamfer(own[:count], cloud) for cloud in (other, own[count:]))
            ratios.append(apart < _SAME_SURFACE * floor)
    return 2 * int(np.sum(ratios)) > len(ratios)


def normalization_for(reference: list[np.ndarray], trained: Normalization | None) -> Literal["global", "per_shape"]:
    """As the model was trained, or without one as a model of these shapes would be."""
    kind = (trained or Summary.of(Shape("", cloud) for cloud in reference).normalization("auto")).kind
    return "global" if kind == "global" else "per_shape"


def point_count(sets: dict[str, list[np.ndarray]], points: int | None) -> int:
    """2,048 unless `points` says otherwise, or all clouds have the same smaller size."""
    fewest, name, i = min((len(cloud), name, i) for name, clouds in sets.items() for i, cloud in enumerate(clouds))
    if points is None:
        uniform = all(len(cloud) == fewest for clouds in sets.values() for cloud in clouds)
        points = min(fewest, _POINTS) if uniform else _POINTS
    require(points >= 1, f"points must be at least 1, not {points}")
    require(
        fewest >= points,
        f"point counts differ: {name}[{i}] has {fewest} points, and {points} a shape are scored. "
        f"Scores depend on the count; set points to {fewest} or fewer to subsample every shape alike",
    )
    return points


def select(
    clouds: Sequence[np.ndarray], points: int, protocol: Protocol | None, random: np.random.Generator
) -> np.ndarray:
    """(count, points, 3) float64. A `protocol` fixes the rows of PC15k files; other clouds are subsampled at random.

    The leading rows of any other file might be one corner of a scan.
    """
    first = _PVD_FIRST_ROW if protocol == "pvd" else 0

    def rows(cloud: np.ndarray) -> np.ndarray:
        if len(cloud) == points:
            return cloud
        if protocol and len(cloud) == _PC15K_ROWS and first + points <= _PC15K_ROWS:
            return cloud[first : first + points]
        require(
            protocol != "pvd",
            f"the pvd protocol takes {points} rows from row {first} of 15,000-point files, "
            f"but a reference shape has {len(cloud)} points",
        )
        return cloud[random.permutation(len(cloud))[:points]]

    return np.stack([rows(cloud) for cloud in clouds], dtype=np.float64)


def per_shape(clouds: np.ndarray, protocol: Protocol, reference: np.ndarray) -> np.ndarray:
    """LION boxes every shape into [-0.5, 0.5]. PVD gives shape i the centroid and spread of reference shape i."""
    if protocol == "lion":
        return box_frame(clouds).apply(clouds) / 2
    return moment_frame(reference[np.arange(len(clouds)) % len(reference)]).undo(moment_frame(clouds).apply(clouds))


def require_same_scale(name: str, clouds: np.ndarray, reference: np.ndarray) -> None:
    own, other = Extent.of(clouds), Extent.of(reference)
    advice = "Bring both to the same units, or use per_shape normalization; to score them as they are, allow any scale"
    require(
        other.diagonal / _SIZE_RATIO <= own.diagonal <= other.diagonal * _SIZE_RATIO,
        f"the sets are at different scales: {name} shapes are {own.diagonal:.3g} across, and reference shapes "
        f"{other.diagonal:.3g}. {advice}",
    )
    offset = np.linalg.norm(own.centre - other.centre)
    require(
        offset <= _USUAL_OFFSET * other.diagonal,
        f"the sets are in different places: {name} shapes lie {offset:.3g} from reference shapes that are "
        f"{other.diagonal:.3g} across. {advice}",
    )


def scoring_frame(reference: np.ndarray) -> Frame:
    """JSD and the approximate EMDs have fixed length scales, made for ShapeNet's. Other units are brought to those."""
    centre, diagonal = Extent.of(reference)
    require(diagonal > 0, "the reference shapes have no extent")
    usual = _USUAL_DIAGONAL[0] <= diagonal <= _USUAL_DIAGONAL[1] and np.linalg.norm(centre) <= _USUAL_OFFSET
    return Frame(np.zeros(3), np.array(1.0)) if usual else Frame(centre, np.array(diagonal))
