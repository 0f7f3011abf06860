"""Built-in shapes, assembled from boxes and tubes with random proportions. Y is up and Z is the mirror axis."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike


class _Part(NamedTuple):
    area: float
    sample: Callable[[Generator, int], np.ndarray]


def _box(centre: ArrayLike, size: ArrayLike, shear: tuple[int, int, float] = (0, 1, 0.0)) -> _Part:
    """`shear` = (a, b, s) moves coordinate a by s for each unit of b."""
    sides = np.asarray(size)
    faces = sides.prod() / sides

    def sample(random: Generator, count: int) -> np.ndarray:
        points = random.uniform(-0.5, 0.5, (count, 3))
        points[np.arange(count), random.choice(3, count, p=faces / faces.sum())] = random.choice([-0.5, 0.5], count)
        points *= sides
        points[:, shear[0]] += shear[2] * points[:, shear[1]]
        return points + np.asarray(centre)

    return _Part(2 * faces.sum(), sample)


def _tube(axis: int, span: tuple[float, float], radii: tuple[float, float]) -> _Part:
    """The side of a cone around a coordinate axis, between two positions along it."""

    def sample(random: Generator, count: int) -> np.ndarray:
        first, last = radii
        fraction = random.uniform(size=count)
        if first != last:  # Area grows with the radius.
            fraction = (np.sqrt(first**2 + fraction * (last**2 - first**2)) - first) / (last - first)
        radius, angle = first + fraction * (last - first), random.uniform(0, 2 * np.pi, count)
        along = span[0] + fraction * (span[1] - span[0])
        return np.roll(np.stack([along, radius * np.cos(angle), radius * np.sin(angle)], 1), axis, 1)

    return _Part(np.pi * sum(radii) * np.hypot(span[1] - span[0], radii[1] - radii[0]), sample)


def _on_legs(depth: float, width: float, height: float, thickness: float) -> list[_Part]:
    legs = [
        _box((x * (depth - thickness), height / 2, z * (width - thickness)), (thickness, height, thickness))
        for x, z in itertools.product((-0.5, 0.5), repeat=2)
    ]
    return [_box((0, height, 0), (depth, thickness, width)), *legs]


def _chair(random: Generator) -> list[_Part]:
    depth, width, height, back, thickness, lean = random.uniform(
        (0.4, 0.4, 0.35, 0.35, 0.04, 0.0), (0.55, 0.6, 0.5, 0.6, 0.07, 0.3)
    )
    rest = _box(((thickness - depth - lean * back) / 2, height + back / 2, 0), (thickness, back, width), (0, 1, -lean))
    parts = [*_on_legs(depth, width, height, thickness), rest]
    for z in (-width / 2, width / 2) if random.uniform() < 0.4 else ():
        parts.append(_box((0, height + 0.2, z), (depth, thickness, thickness)))
        parts.append(_box(((depth - thickness) / 2, height + 0.1, z), (thickness, 0.2, thickness)))
    return parts


def _table(random: Generator) -> list[_Part]:
    depth, width, height, thickness = random.uniform((0.5, 0.7, 0.4, 0.04), (0.8, 1.3, 0.7, 0.08))
    if random.uniform() < 0.7:
        return _on_legs(depth, width, height, thickness)
    top, foot = _tube(1, (height, height), (0, depth * 0.7)), _tube(1, (0, 0.05), (depth * 0.35, thickness))
    return [top, _tube(1, (0.05, height), (thickness, thickness)), foot]


def _lamp(random: Generator) -> list[_Part]:
    stem, shade, rim, taper, foot = random.uniform((0.4, 0.2, 0.18, 0.3, 0.12), (0.8, 0.4, 0.3, 0.9, 0.2))
    cone = _tube(1, (stem, stem + shade), (rim, rim * taper))
    return [_tube(1, (0, 0.05), (foot, 0.02)), _tube(1, (0.05, stem + shade / 2), (0.02, 0.02)), cone]


def _airplane(random: Generator) -> list[_Part]:
    radius, span, chord, sweep = random.uniform((0.05, 0.4, 0.14, 0.0), (0.08, 0.6, 0.24, 0.6))
    body = [((-0.55, -0.3), (0.01, radius)), ((-0.3, 0.4), (radius, radius)), ((0.4, 0.55), (radius, 0.0))]
    parts = [_tube(0, *section) for section in body] + [_box((-0.48, 0.12, 0), (0.12, 0.22, 0.015), (0, 1, -0.4))]
    for side, (x, size) in itertools.product((-1, 1), ((0.12, 1.0), (-0.45, 0.4))):
        centre = (x - sweep * size * span / 2, 0, side * size * span / 2)
        parts.append(_box(centre, (size * chord, 0.015, size * span), (0, 2, -side * sweep)))
    return parts


CLASSES = {"airplane": _airplane, "chair": _chair, "lamp": _lamp, "table": _table}


def shape(name: str, random: Generator, points: int) -> np.ndarray:
    """(points, 3) float32, spread by area, with a centred bounding box whose diagonal is 1."""
    parts = CLASSES[name](random)
    areas = np.array([part.area for part in parts])
    counts = random.multinomial(points, areas / areas.sum())
    cloud = np.concatenate([part.sample(random, count) for part, count in zip(parts, counts.tolist(), strict=True)])
    low, high = cloud.min(0), cloud.max(0)
    return ((cloud[random.permutation(points)] - (low + high) / 2) / np.linalg.norm(high - low)).astype(np.float32)
