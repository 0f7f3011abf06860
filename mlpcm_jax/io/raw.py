"""The raw .bin files of KITTI and nuScenes: float32 rows with no header, whose width has to be found."""

import warnings
from pathlib import Path

import numpy as np

from mlpcm_jax.io.contents import Contents, Options, numbered
from mlpcm_jax.runtime.checks import require

_WIDTHS = range(3, 17)
_JUDGED_VALUES = 4000


def _period(values: np.ndarray) -> int | None:
    """The narrowest width at which the columns differ from each other most, or None if they do at no width.

    Columns hold different things, so their ranks differ in mean or in spread. At a wrong width they are mixed.
    """
    values = np.nan_to_num(values[:_JUDGED_VALUES])
    ordered = np.sort(values)
    ranks = (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")) / (2 * len(values))

    def explained(width: int) -> float:
        """The fractions of both variances that lie between columns, less a generous allowance for chance."""
        tables = [x[: len(x) // width * width].reshape(-1, width) for x in (ranks, np.abs(ranks - 0.5))]
        return sum(table.mean(0).var() / (table.var() + 1e-12) for table in tables) - (4 * width + 20) / len(values)

    scores = {width: explained(width) for width in _WIDTHS if len(values) >= 8 * width}
    best = max(scores.values(), default=0)
    return next(width for width, score in scores.items() if score > 0.8 * best) if best > 0 else None


def read_bin(path: Path, options: Options) -> Contents:
    size, values = path.stat().st_size, np.fromfile(path, "<f4")

    def plausible(columns: int) -> bool:
        """With the wrong count, coordinates slide into the intensity column, which is never negative."""
        if size % (4 * columns):
            return False
        rows = values.reshape(-1, columns)
        is_small = values.min() >= -1e7 and values.max() <= 1e7  # Which spares the slower look at the coordinates.
        return not (rows[:, 3] < 0).any() and (
            is_small or not (np.abs(rows[:, :3][np.isfinite(rows[:, :3])]) > 1e7).any()
        )

    columns = options.bin_columns
    if not columns:
        usual, other = (5, 4) if path.name.lower().endswith(".pcd.bin") else (4, 5)
        period = _period(values)
        require(period in (None, 4, 5), f"its values repeat every {period} floats, not 4 or 5; set bin_columns")
        columns = period or (other if not plausible(usual) and plausible(other) else usual)
        if columns == other:
            warnings.warn(f"{path}: read as {other} floats a point, as {usual} do not fit its values", stacklevel=2)
        require(
            plausible(columns) or size % (4 * columns) > 0,
            "its values fit neither KITTI's 4 floats a point nor nuScenes's 5; set bin_columns",
        )
    require(columns >= 3, f"bin_columns must be at least 3, not {columns}")
    require(size % (4 * columns) == 0, f"its {size:,} bytes are not a whole number of {4 * columns}-byte points")
    table = values.reshape(-1, columns)
    return Contents(table[:, :3], None, numbered(table, ("intensity", "ring") if columns <= 5 else ()))
