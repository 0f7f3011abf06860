"""Procedural solids about 1 across, with signed distances: blocks, slabs, rods, wires, sheets, rings and shells."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

_BAND = 0.003  # Around a surface, within which uniform points are kept and then moved onto it.


class Part(NamedTuple):
    kind: Literal["box", "cylinder", "ellipsoid", "ring"]
    centre: np.ndarray
    half: np.ndarray
    """(3,). A cylinder's and a ring's axis is the last, and a ring's last is the radius of its tube."""
    turn: np.ndarray
    rounding: float = 0.0
    wall: float | None = None
    """Half the thickness of the wall, if it is a hollow shell that is cut open."""

    def distance(self, points: np.ndarray, least: np.ndarray | float = 0.0) -> np.ndarray:
        """(N, 3) -> (N,), negative inside. Nothing is thinner than twice `least`."""
        local, least = (points - self.centre) @ self.turn, np.reshape(least, (-1, 1))
        half = np.maximum(self.half, least)
        if self.kind == "ring":
            radial = np.hypot(local[:, 0], local[:, 1]) - self.half[0]
            return np.hypot(radial, local[:, 2]) - half[:, 2]
        if self.kind == "ellipsoid":
            level, slope = (np.linalg.norm(local / half**power, axis=1) + 1e-9 for power in (1, 2))
            found = level * (level - 1) / slope
        else:
            beyond = np.abs(local) - half
            if self.kind == "cylinder":
                beyond = np.stack([np.hypot(local[:, 0], local[:, 1]) - half[:, 0], beyond[:, 2]], 1)
            beyond = beyond + self.rounding
            found = np.linalg.norm(np.maximum(beyond, 0), axis=1) + np.minimum(beyond.max(1), 0) - self.rounding
        if self.wall is None:
            return found
        return np.maximum(np.abs(found) - np.maximum(self.wall, least[:, 0]), local[:, 2] - 0.4 * self.half[2])

    def near_surface(self, random: Generator, density: float) -> np.ndarray:
        """About `density` points for each unit of area, within the band."""
        half = self.half + _BAND + (self.wall or 0) + (self.kind == "ring") * self.half[2] * np.array([1, 1, 0])
        count = random.poisson(density * 8 * half.prod() / (2 * _BAND))
        points = ((2 * random.random((count, 3), np.float32) - 1) * half) @ self.turn.T + self.centre
        return points[np.abs(self.distance(points)) < _BAND]


class Solid(NamedTuple):
    parts: list[Part]
    blend: float
    """The radius of the fillets where parts meet."""

    def distance(self, points: np.ndarray, least: np.ndarray | float = 0.0) -> np.ndarray:
        found = self.parts[0].distance(points, least)
        for part in self.parts[1:]:
            other = part.distance(points, least)
            overlap = np.maximum(self.blend - np.abs(found - other), 0) / (self.blend or 1)
            found = np.minimum(found, other) - overlap**2 * self.blend / 4
        return found

    def surface(self, random: Generator, density: float, inner_faces: bool) -> np.ndarray:
        """(N, 3), spread by area."""
        found = [_projected(part, part.near_surface(random, density)) for part in self.parts]
        points = np.concatenate(found)
        if not inner_faces or self.blend:
            points = points[self._replace(blend=0.0).distance(points) > -1e-3]
        return _projected(self, _projected(self, points)) if self.blend else points

    def area(self, random: Generator, inner_faces: bool) -> float:
        """Roughly, and never 0."""
        return len(self.surface(random, 300, inner_faces)) / 300 + 0.02

    def sample(self, random: Generator, count: int, inner_faces: bool) -> np.ndarray:
        """About `count` points."""
        return self.surface(random, count / self.area(random, inner_faces), inner_faces)


def _projected(shape: Part | Solid, points: np.ndarray) -> np.ndarray:
    found = shape.distance(points)
    slope = np.stack([shape.distance(points + 1e-5 * axis) - found for axis in np.eye(3)], 1) / 1e-5
    return points - found[:, None] * slope / np.maximum(np.linalg.norm(slope, axis=1, keepdims=True), 0.5)


def _part(random: Generator, is_organic: bool, bulk: float) -> Part:
    """`bulk` from 0 to 1 makes it likelier to be thick."""
    thin = np.exp(random.uniform(np.log(0.002), np.log(0.03 + 0.05 * bulk), 3)) * (random.random() > 0.12)
    long = random.uniform(0.06, 0.32, 3)
    long_axes = random.choice([1, 2, 3], p=[0.6 - 0.45 * bulk, 0.37 - 0.1 * bulk, 0.03 + 0.55 * bulk])
    half = np.where(np.arange(3) < long_axes, long * (0.75 if long_axes == 3 else 1), thin)
    turn = np.eye(3)[random.permutation(3)]
    turn = (
        turn
        @ Rotation.from_rotvec(
            random.normal(size=3) * (1 if is_organic else random.choice([0, 0, 0, 0.15, 1]))
        ).as_matrix()
    )
    choice, centre = random.random(), np.zeros(3)
    if choice < 0.05:
        return Part("ring", centre, np.array([long[0], long[0], thin[0] / 2]), turn)
    if choice < 0.14:
        kind: Literal["box", "ellipsoid"] = "box" if random.random() < 0.4 else "ellipsoid"
        sides = np.maximum(0.8 * long, 0.09)
        return Part(kind, centre, sides, turn, random.uniform(0, 0.08), thin[0] / 2)
    if choice < (0.8 if is_organic else 0.17):
        return Part("ellipsoid", centre, np.maximum(half, half.max() / 7), turn)
    rounding = random.choice([0, 0, 0.3, 1]) * min(half.min(), 0.06)
    if random.random() < 0.3:
        radius, length = (half[1], half[0]) if long_axes == 1 else (half[0], half[2])
        return Part("cylinder", centre, np.array([radius, radius, length]), turn, min(rounding, radius, length))
    return Part("box", centre, half, turn, rounding)


def _extent(part: Part) -> np.ndarray:
    return np.abs(part.turn) @ part.half


def _cabinet(random: Generator) -> list[Part]:
    """Panels and shelves: inside a block, or with some sides open."""
    half, thin = random.uniform(0.12, 0.32, 3), random.choice([0, 0.004, 0.012])
    parts = [Part("box", np.zeros(3), half, np.eye(3))] if (is_closed := random.random() < 0.6) else []
    for _ in range(random.integers(3, 9)):
        axis, inset = np.eye(3)[random.integers(3)], random.choice([0, 0.02]) if is_closed else 0
        at = random.uniform(-1, 1) if random.random() < 0.4 else random.choice([-1, 1])
        parts.append(Part("box", axis * at * (half - inset - thin), np.where(axis, thin, half - inset), np.eye(3)))
    return parts


def solid(random: Generator) -> Solid:
    """Each part touches an earlier one, often flush with its sides, and some are repeated as slats or legs are."""
    is_organic, bulk = random.random() < 0.2, random.random() ** 1.5
    is_cabinet = not is_organic and random.random() < 0.2
    parts = _cabinet(random) if is_cabinet else [_part(random, is_organic, max(bulk, 0.4))]
    for _ in range(random.integers(0, 4 if is_cabinet else 10 - 5 * bulk)):
        part, base = _part(random, is_organic, bulk), parts[random.integers(len(parts))]
        room, side = _extent(base) - _extent(part), random.choice([-1, 1], 3)
        offset = room * np.where(random.random(3) < 0.5, side, random.uniform(-1, 1, 3))
        axis = random.integers(3)
        offset[axis] = (
            side[axis] * (_extent(base) + _extent(part))[axis] * random.uniform(0.5 if is_organic else 0.85, 1)
        )
        part = part._replace(centre=np.clip(base.centre + offset, -0.35, 0.35))
        across = _extent(part).argmin()
        gap = (2 * _extent(part)[across] + random.uniform(0.025, 0.12)) * -side[across] * np.eye(3)[across]
        copies = random.integers(2, 7) if np.sort(part.half)[1] < 0.04 and random.random() < 0.3 else 1
        parts += [part._replace(centre=part.centre + i * gap) for i in range(copies)]
    return Solid(parts, random.uniform(0.01, 0.08) if is_organic else 0.0)
