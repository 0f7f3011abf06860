"""Pictures of clouds and meshes."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw

_COLUMNS = 8
_OVERSAMPLING = 3  # Pixels drawn for each one kept, along a side.
_COLOURS = np.array([[60, 20, 95], [50, 100, 145], [35, 155, 135], [120, 205, 85], [245, 220, 45]])  # Far to near.
_CLAY = np.array([226, 196, 160])
_LIGHTS = np.array([[-0.24, 0.42, 0.36], [0.14, 0.02, 0.2]])  # Towards each, as long as it is strong.
_AMBIENT = 0.27
_TURN = np.radians(-55)  # The camera's azimuth.
_TILT = np.radians(18)  # Its elevation.
# Rows: right, up and towards the viewer, for shapes whose Y is up.
_VIEW = np.array([[1, 0, 0], [0, np.cos(_TILT), -np.sin(_TILT)], [0, np.sin(_TILT), np.cos(_TILT)]]) @ np.array(
    [[np.cos(_TURN), 0, np.sin(_TURN)], [0, 1, 0], [-np.sin(_TURN), 0, np.cos(_TURN)]]
)


def draw(groups: Mapping[str, Sequence[np.ndarray] | np.ndarray], cell: int = 160) -> bytes:
    """A PNG of each titled group of shapes, all at one scale, each in a square of `cell` pixels.

    A shape is a cloud (N, 3), or a mesh as its triangles' corners, each with its normal: (F, 3, 2, 3).
    """
    rows = [
        (title if first == 0 else "", [shape @ _VIEW.T for shape in shapes[first : first + _COLUMNS]])
        for title, shapes in groups.items()
        for first in range(0, len(shapes), _COLUMNS)
    ]
    every = np.concatenate([x if x.ndim == 2 else x[:, 0, 0] for _, shapes in rows for x in shapes])
    low, high = np.nanquantile(every, [0.0005, 0.9995], axis=0)
    middle, side = (low + high) / 2, 1.15 * (high - low)[:2].max() or 1.0
    size, columns = _OVERSAMPLING * cell, max(len(shapes) for _, shapes in rows)

    canvas = np.full((len(rows), size, columns, size, 3), 255, np.uint8)
    for row, (_, shapes) in enumerate(rows):
        for column, shape in enumerate(shapes):
            if shape.ndim == 2:
                seen = (shape - middle) / side
                _scatter(canvas[row, :, column], seen[np.abs(seen[:, :2]).max(1) < 0.5])
            else:
                _shade(canvas[row, :, column], (shape[:, :, 0] - middle) / side, shape[:, :, 1])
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


def _counting(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each index i `counts[i]` times, and beside it the numbers from 0 to `counts[i]` - 1."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def _shade(square: np.ndarray, corners: np.ndarray, normals: np.ndarray) -> None:
    """Paints triangles (F, 3, 3), whose x and y are within ±0.5, line by line, lit by their corners' normals."""
    size = len(square)
    flat = np.stack([(0.5 - corners[..., 1]) * size, (0.5 + corners[..., 0]) * size, np.ones(corners.shape[:2])], -1)
    in_front = np.linalg.det(flat) > 1e-6
    flat, values = flat[in_front], np.concatenate([corners[..., 2:], normals], -1)[in_front]
    weights = np.linalg.inv(flat)  # Takes (row, column, 1) to the barycentric coordinates.
    top, bottom = (np.clip(np.ceil(end(flat[..., 0], 1)), 0, size).astype(int) for end in (np.min, np.max))
    face, row = _counting(bottom - top)
    row += top[face]
    slope = weights[face, 1] + 1e-12
    zero_at = -(row[:, None] * weights[face, 0] + weights[face, 2]) / slope
    left = np.ceil(np.clip(np.where(slope > 0, zero_at, 0).max(1), 0, size)).astype(int)
    right = np.ceil(np.clip(np.where(slope < 0, zero_at, size).min(1), 0, size)).astype(int)
    line, column = _counting(np.maximum(right - left, 0))
    pixels = np.stack([row[line], left[line] + column, np.ones_like(line)], -1)
    found = np.einsum("pi,pij->pj", pixels, (weights @ values)[face[line]])
    order = np.argsort(found[:, 0])
    normal = found[order, 1:] / (np.linalg.norm(found[order, 1:], axis=1, keepdims=True) + 1e-9)
    light = _AMBIENT + np.maximum(normal @ _LIGHTS.T, 0).sum(1, keepdims=True)
    square[*pixels[order, :2].T] = np.minimum(light * _CLAY, 255)
