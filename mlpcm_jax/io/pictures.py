"""Pictures of clouds."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw

_COLUMNS = 8
_OVERSAMPLING = 3  # Pixels drawn for each one kept, along a side.
_COLOURS = np.array([[60, 20, 95], [50, 100, 145], [35, 155, 135], [120, 205, 85], [245, 220, 45]])  # Far to near.
_TURN = np.radians(-55)  # The camera's azimuth.
_TILT = np.radians(18)  # Its elevation.
# Rows: right, up and towards the viewer, for shapes whose Y is up.
_VIEW = np.array([[1, 0, 0], [0, np.cos(_TILT), -np.sin(_TILT)], [0, np.sin(_TILT), np.cos(_TILT)]]) @ np.array(
    [[np.cos(_TURN), 0, np.sin(_TURN)], [0, 1, 0], [-np.sin(_TURN), 0, np.cos(_TURN)]]
)


def draw(groups: Mapping[str, Sequence[np.ndarray] | np.ndarray], cell: int = 160) -> bytes:
    """A PNG of each titled group of clouds (N, 3), all at one scale, each in a square of `cell` pixels."""
    rows = [
        (title if first == 0 else "", clouds[first : first + _COLUMNS])
        for title, clouds in groups.items()
        for first in range(0, len(clouds), _COLUMNS)
    ]
    every = np.concatenate([cloud for clouds in groups.values() for cloud in clouds]) @ _VIEW.T
    low, high = np.nanquantile(every, [0.0005, 0.9995], axis=0)
    middle, side = (low + high) / 2, 1.15 * (high - low)[:2].max() or 1.0
    size, columns = _OVERSAMPLING * cell, max(len(clouds) for _, clouds in rows)

    canvas = np.full((len(rows), size, columns, size, 3), 255, np.uint8)
    for row, (_, clouds) in enumerate(rows):
        for column, cloud in enumerate(clouds):
            seen = (cloud @ _VIEW.T - middle) / side
            _scatter(canvas[row, :, column], seen[np.abs(seen[:, :2]).max(1) < 0.5])
    image = Image.fromarray(canvas.reshape(len(rows) * size, -1, 3)).reduce(_OVERSAMPLING)
    for row, (title, _) in enumerate(rows):
        ImageDraw.Draw(image).text((4, row * cell + 2), title, "black", font_size=12)
    picture = io.BytesIO()
    image.save(picture, "png")
    return picture.getvalue()


def _scatter(square: np.ndarray, points: np.ndarray) -> None:
    """Paints (N, 3), whose x and y are within ±0.5, as discs. Nearer points come later, and so lie on top."""
    radius = np.clip(_OVERSAMPLING * 45 / np.sqrt(len(points) + 1), 1, 1.7 * _OVERSAMPLING)
    offsets = np.indices((2 * int(radius) + 1,) * 2).reshape(2, -1) - int(radius)
    offsets = offsets[:, np.hypot(*offsets) <= radius]
    x, y, depth = points[np.argsort(points[:, 2])].T
    stops = np.linspace(depth.min(initial=0), depth.max(initial=0), len(_COLOURS))
    colours = np.stack([np.interp(depth, stops, channel) for channel in _COLOURS.T], -1)
    pixels = ((np.stack([-y, x]) + 0.5) * len(square)).astype(int)[:, :, None] + offsets[:, None]
    square[*np.clip(pixels, 0, len(square) - 1)] = colours[:, None]
