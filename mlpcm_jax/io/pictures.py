"""Pictures of clouds."""

import io
from collections.abc import Mapping, Sequence

import numpy as np

_COLUMNS = 8
_TURN, _TILT = np.radians(-55), np.radians(18)
# Rows: right, up and towards the viewer, for shapes whose Y is up.
_VIEW = np.array([[1, 0, 0], [0, np.cos(_TILT), -np.sin(_TILT)], [0, np.sin(_TILT), np.cos(_TILT)]]) @ np.array(
    [[np.cos(_TURN), 0, np.sin(_TURN)], [0, 1, 0], [-np.sin(_TURN), 0, np.cos(_TURN)]]
)
Y_UP = {"y": np.eye(3), "z": np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]])}
"""By the axis that is up: the rotation, applied from the right, that readies a cloud for `draw`."""


def draw(groups: Mapping[str, Sequence[np.ndarray] | np.ndarray], inches: float = 1.6) -> bytes:
    """A PNG of each titled group of clouds (N, 3), eight to a row, all at one scale and coloured by depth."""
    from matplotlib.figure import Figure  # Slow to import.

    rows = [
        (title if first == 0 else "", clouds[first : first + _COLUMNS])
        for title, clouds in groups.items()
        for first in range(0, len(clouds), _COLUMNS)
    ]
    every = np.concatenate([cloud for clouds in groups.values() for cloud in clouds]) @ _VIEW.T
    low, high = np.nanquantile(every, [0.0005, 0.9995], axis=0)
    middle, side = (low + high) / 2, 1.15 * (high - low)[:2].max() or 1.0
    columns = max(len(clouds) for _, clouds in rows)

    figure = Figure(figsize=(inches * columns, inches * len(rows)), dpi=100)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.5, columns - 0.5), ylim=(0.5 - len(rows), 0.5))
    axes.set_axis_off()
    for row, (title, clouds) in enumerate(rows):
        axes.text(-0.48, 0.48 - row, title, verticalalignment="top", size=8)
        for column, cloud in enumerate(clouds):
            seen = (cloud @ _VIEW.T - middle) / side
            x, y, depth = seen[np.argsort(seen[:, 2])].T
            axes.scatter(x + column, y - row, c=depth, s=min(6.0, 4000 / len(cloud)), linewidths=0)
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return picture.getvalue()
