"""The preprocessing F of LiLa-Net: missing returns, ground, range and downsampling."""

import warnings
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mlpcm_jax.geometry.subsets import downsample
from mlpcm_jax.lidar.ground import ground_mask
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.settings import NonNegative


@dataclass(frozen=True)
class Filters:
    """Ranges are in metres, and 0 turns one off."""

    ground: Literal["regions", "plane", "keep"] = "regions"
    """How the ground is removed: by a plane in each of many "regions", by the paper's one "plane", or not at all."""
    min_range: NonNegative = 1.0
    """Points this near the origin are missing returns, or the vehicle itself."""
    max_range: NonNegative = 50.0
    """The radius of the upright cylinder that is kept. The paper tries 15 to 200."""
    cell: NonNegative = 0.0
    """Of each upright column this wide only the lowest point is kept, which says little about the sensor."""

    def __post_init__(self) -> None:
        require(self.ground in ("regions", "plane", "keep"), f"ground must be regions, plane or keep: {self.ground!r}")
        require(min(self.min_range, self.max_range, self.cell) >= 0, "min_range, max_range and cell must be at least 0")


KEEP_ALL = Filters("keep", 0, 0)


class _Pair(NamedTuple):
    points: np.ndarray
    """(M, 3 + C), as they were given."""
    counts: dict[str, int]
    """How many points were `given`, dropped as `missing`, `ground`, `far` or `above` another, `left`, `repeated`."""


class Sweep(_Pair):
    """Unpacks as (points, counts)."""

    rows: np.ndarray
    """(M,): the row that each point had in the input."""


def looks_like_a_sweep(points: np.ndarray) -> bool:
    """Whether (N, 3) is as a sensor sees a scene: many metres wide, flat, and dense only near the origin."""
    returned = points[np.abs(points).sum(1) > 0]
    if not len(returned):
        return False
    middle, far = np.quantile(np.hypot(returned[:, 0], returned[:, 1]), [0.5, 0.999])
    return bool(far > 10 and far > 3 * middle and far > 2 * np.ptp(np.quantile(returned[:, 2], [0.01, 0.99])))


def lowest_of_columns(points: np.ndarray, width: float) -> np.ndarray:
    """The rows of (N, 3) that are the lowest in their squares of the ground plane, in order."""
    upwards = np.argsort(points[:, 2])
    squares = ((points[upwards, :2] - points[:, :2].min(0)) // width).astype(np.int64) @ [1, 1 << 32]
    return np.sort(upwards[np.unique(squares, return_index=True)[1]])


def filtered(points: ArrayLike, count: int | None, filters: Filters, seed: int, name: str) -> tuple[Sweep, list[str]]:
    """`preprocess`, which returns its warnings."""
    cloud = np.asarray(points)
    require(cloud.ndim == 2 and cloud.shape[1] >= 3, f"points must have shape (N, 3) or (N, 3 + C), not {cloud.shape}")
    require(count is None or count >= 1, f"the number of points must be at least 1, not {count}")
    cloud = cloud.astype(np.result_type(cloud.dtype, np.float32), copy=False)
    columns = np.ascontiguousarray(cloud[:, :3].T)
    across = columns[0] ** 2 + columns[1] ** 2
    squared = across + columns[2] ** 2
    is_left = (squared >= filters.min_range**2) & (squared < np.inf)
    sizes = [len(cloud), np.count_nonzero(is_left)]
    if filters.ground != "keep":
        returned = slice(None) if sizes[1] == len(cloud) else np.flatnonzero(is_left)
        is_left[returned] = ~ground_mask(columns[:, returned].T, filters.ground)
    sizes.append(np.count_nonzero(is_left))
    rows = np.flatnonzero(is_left & (across <= (filters.max_range or np.inf) ** 2))

    dropped = dict(zip(("missing", "ground", "far"), (-np.diff([*sizes, len(rows)])).tolist(), strict=True))
    require(
        len(rows) > 0,
        f"no points of {name} are left: of {len(cloud):,}, {dropped['missing']:,} are not finite or within "
        f"{filters.min_range:g} of the origin, {dropped['ground']:,} are ground and {dropped['far']:,} are beyond "
        f"{filters.max_range:g}. A sweep is in metres around its sensor; objects take no filters",
    )
    if filters.cell:
        kept = rows[lowest_of_columns(cloud[rows, :3], filters.cell)]
        dropped["above"], rows = len(rows) - len(kept), kept
    counts = {"given": len(cloud), **dropped, "left": len(rows), "repeated": max(0, (count or 0) - len(rows))}
    notes = []
    if filters.ground != "keep" and not counts["ground"]:
        notes.append(f"{name} has no ground, so none was removed. A sweep is in metres, with Z up")
    if counts["repeated"] and not filters.cell:
        notes.append(f"{name} has {len(rows):,} usable points, which are repeated to make {count:,}")
    rows = rows if count is None else downsample(rows, count, seed)
    sweep = Sweep(cloud.take(rows, 0), counts)
    sweep.rows = rows
    return sweep, notes


def preprocess(
    points: ArrayLike, count: int | None = 2048, filters: Filters | None = None, seed: int = 0, name: str = "the sweep"
) -> Sweep:
    """(N, 3) or (N, 3 + C) -> `count` of the rows that pass `filters`, or with None all of them.

    It warns of a sweep without ground or with too few points, and raises if none are left. `name` is for those
    messages. The model normalises each cloud itself (Eq. 1), and undoes that on output.
    """
    sweep, notes = filtered(points, count, filters or Filters(), seed, name)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return sweep
