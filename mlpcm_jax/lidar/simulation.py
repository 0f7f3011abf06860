"""Simulated sweeps of made-up places, with the true ground. Lengths are metres, and Z is up."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

_RANGE = 80.0
_RANGE_NOISE = 0.015
_MARCHED = np.geomspace(0.3, _RANGE, 60)  # Distances at which a ray is tested against the terrain.
_KERB = 0.13


class Sensor(NamedTuple):
    beams: int
    """0 for a solid-state sensor, whose rays fill its field of view at random."""
    lowest: float
    """Degrees of elevation."""
    highest: float
    height: float
    """Above the ground."""
    rays: int


SENSORS = {
    "16 beams": Sensor(16, -15, 15, 0.8, 28_800),
    "32 beams": Sensor(32, -30.7, 10.7, 1.8, 34_560),
    "64 beams": Sensor(64, -24.8, 2, 1.73, 122_880),
    "128 beams": Sensor(128, -22.5, 22.5, 1.4, 131_072),
    "looking up": Sensor(0, -7, 52, 0.6, 20_000),
}


class Place(NamedTuple):
    terrain: Callable[[np.ndarray, np.ndarray], np.ndarray]
    """(x, y) -> the ground's height."""
    boxes: np.ndarray
    """(n, 7): the centre, half the sides, and the heading."""
    bushes: np.ndarray
    """(m, 4): the centre and radius of foliage, into which a ray goes some way."""
    ceiling: float = np.inf
    half_width: float = 4.0
    """Of the way along X that is kept clear."""


def _standing(
    terrain: Callable, x: np.ndarray, y: np.ndarray, sides: np.ndarray, lift: float, heading: np.ndarray
) -> np.ndarray:
    """Boxes (n, 7) `lift` above the terrain. With no lift they reach into it, so that a slope leaves no gap."""
    sides = np.broadcast_to(sides, (len(x), 3))
    bottom, top = terrain(x, y) + (lift or -3), terrain(x, y) + lift + sides[:, 2]
    return np.c_[x, y, (bottom + top) / 2, sides[:, :2] / 2, (top - bottom) / 2, heading + 0 * x]


def _cars(random: Generator, terrain: Callable, x: np.ndarray, y: np.ndarray, heading: float) -> list[np.ndarray]:
    sides, turn = random.uniform((3.7, 1.6, 0.6), (5.2, 2, 1), (len(x), 3)), random.normal(heading, 0.05, len(x))
    return [_standing(terrain, x, y, sides, 0.22, turn), _standing(terrain, x, y, sides * [0.55, 0.9, 0.9], 0.8, turn)]


def _outdoors(random: Generator, terrain: Callable, half_width: float, built: float) -> Place:
    """Things beside a way along X. `built` is the fraction of the plots that have a house."""

    def beside(count: int | np.integer, near: float, far: float) -> tuple[np.ndarray, np.ndarray]:
        return random.uniform(-60, 60, count), random.choice([-1, 1], count) * (
            half_width + random.uniform(near, far, count)
        )

    boxes, (x, y) = [], beside(random.binomial(22, built), 0, random.uniform(0, 12))
    sides = random.uniform((6, 6, 3), (22, 14, 16), (len(x), 3))
    boxes.append(
        _standing(terrain, x, y + np.sign(y) * (3 + sides[:, 1] / 2), sides, 0, random.normal(0, 0.08, len(x)))
    )
    boxes += _cars(random, terrain, *beside(random.binomial(24, built * random.random()), -0.8, -0.5), 0)
    for count, low, high in (
        (14, (0.1, 0.1, 2.5), (0.3, 0.3, 8)),
        (6, (3, 0.1, 0.9), (14, 0.4, 2)),
        (8, (0.4, 0.4, 0.8), (1.2, 1, 1.9)),
    ):
        x, y = beside(random.integers(count + 1), 0.8, 4)  # Poles, fences, and people and bins.
        boxes.append(
            _standing(terrain, x, y, random.uniform(low, high, (len(x), 3)), 0, random.normal(0, 0.03, len(x)))
        )
    x, y = beside(random.integers(3, 30 + int(50 * (1 - built))), 1.5, 8 + 30 * (1 - built))
    radius, is_tree = random.uniform(0.6, 1.4, len(x)), random.random(len(x)) < 0.6
    boxes.append(_standing(terrain, x[is_tree], y[is_tree], np.array([0.35, 0.35, 4]), 0, np.zeros(1)))
    bushes = np.c_[x, y, terrain(x, y) + np.where(is_tree, 3 + 2 * radius, 0.6 * radius), radius * (1 + is_tree)]
    return Place(terrain, np.concatenate(boxes), bushes, half_width=half_width)


def _hills(random: Generator, slope: float) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    waves, phases = random.normal(0, 0.07, (4, 2)), random.uniform(0, 7, 4)
    sizes = slope / 2 / np.maximum(np.linalg.norm(waves, axis=1), 0.03)
    return lambda x, y: (
        np.zeros_like(x)
        + sum(size * np.sin(a * x + b * y + p) for size, (a, b), p in zip(sizes, waves, phases, strict=True))
    )


def _street(random: Generator) -> Place:
    hills, half_width = _hills(random, 0.03), random.uniform(5, 9)
    return _outdoors(
        random, lambda x, y: hills(x, y) + _KERB * (np.abs(y) > half_width), half_width, random.uniform(0.3, 1)
    )


def _ramp(random: Generator) -> Place:
    start, length, slope = random.uniform((2, 8, 0.12), (8, 30, 0.27))
    slope *= random.choice([-0.6, 1])
    return _outdoors(random, lambda x, y: slope * np.clip(x - start, 0, length), random.uniform(5, 8), 0.8)


def _hillside(random: Generator) -> Place:
    hills, tilt = _hills(random, 0.15), random.normal(0, 0.1, 2)
    return _outdoors(random, lambda x, y: hills(x, y) + tilt[0] * x + tilt[1] * y, 4, 0.15)


def _level(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return 0 * x


def _corridor(random: Generator) -> Place:
    half_width, ceiling = random.uniform((0.9, 2.4), (1.8, 3.2))
    doors = np.sort(random.uniform(-25, 25, (2, 5)), 1)
    ends = np.c_[np.full(2, -31), doors, np.full(2, 31)]
    y = np.repeat([-1.0, 1], 6) * (half_width + 0.1)
    lengths = np.maximum(np.diff(ends).ravel() - 0.9, 0.1)
    walls = _standing(
        _level, (ends[:, 1:] + ends[:, :-1]).ravel() / 2, y, np.c_[lengths, 0.2 + 0 * y, 4 + 0 * y], 0, np.zeros(1)
    )
    x, y = random.uniform(6, 25, 4) * [-1, -1, 1, 1], random.choice([-1, 1], 4) * (half_width - 0.2)
    cupboards = _standing(_level, x, y, random.uniform((0.4, 0.4, 0.5), (1.5, 0.5, 1.9), (4, 3)), 0, np.zeros(1))
    return Place(
        _level, np.concatenate([walls, cupboards, _room(30, half_width + 4)]), np.zeros((0, 4)), ceiling, half_width
    )


def _room(x: float, y: float) -> np.ndarray:
    sides = np.array([[0.2, 2 * y, 5]] * 2 + [[2 * x, 0.2, 5]] * 2)
    return _standing(_level, np.array([-x, x, 0, 0]), np.array([0, 0, -y, y]), sides, 0, np.zeros(1))


def _garage(random: Generator) -> Place:
    length, width, ceiling, bay = random.uniform((15, 10, 2.3, 2.5), (40, 22, 3.2, 2.9))
    x, y = (
        grid.ravel() for grid in np.meshgrid(np.arange(-length, length, bay) + random.random(), [-6.5, 6.5, -17, 17])
    )
    taken = random.random(len(x)) < random.uniform(0.2, 0.8)
    pillars = _standing(_level, x[::3] + bay / 2, 0.65 * y[::3], np.array([0.5, 0.5, 4]), 0, np.zeros(1))
    boxes = [pillars, _room(length, width), *_cars(random, _level, x[taken], y[taken], np.pi / 2)]
    return Place(_level, np.concatenate(boxes), np.zeros((0, 4)), ceiling)


PLACES = {"street": _street, "ramp": _ramp, "hillside": _hillside, "corridor": _corridor, "garage": _garage}


def _to_terrain(place: Place, origin: np.ndarray, rays: np.ndarray, nearest: np.ndarray) -> np.ndarray:
    """(R,): how far each ray goes before it is under the terrain, or inf if that is not before `nearest`."""

    def is_under(which: np.ndarray, distance: np.ndarray | float) -> np.ndarray:
        x, y, z = origin[:, None] + rays[which].T * distance
        return z < place.terrain(x, y)

    near, far, flying = np.zeros(len(rays)), np.full(len(rays), np.inf), np.arange(len(rays))
    for distance in _MARCHED:
        landed = is_under(flying, distance)
        far[flying[landed]], flying = distance, flying[~landed & (distance < nearest[flying])]
        near[flying] = distance
    hit = np.flatnonzero(far < np.inf)
    for _ in range(12):
        middle = (near[hit] + far[hit]) / 2
        under = is_under(hit, middle)
        near[hit], far[hit] = np.where(under, near[hit], middle), np.where(under, middle, far[hit])
    return far


def _to_things(place: Place, origin: np.ndarray, rays: np.ndarray, random: Generator) -> np.ndarray:
    """(R,): how far each ray goes to the nearest box, bush or ceiling."""
    with np.errstate(all="ignore"):
        nearest = np.where(rays[:, 2] > 0, (place.ceiling - origin[2]) / rays[:, 2], np.inf)
        for *centre, radius in place.bushes:
            along = rays @ (offset := centre - origin)
            half = np.sqrt(radius**2 - offset @ offset + along**2)
            depth = random.exponential(0.3, len(rays))
            nearest = np.where((along > half) & (depth < 2 * half), np.minimum(nearest, along - half + depth), nearest)
        for box in place.boxes:
            offset, reach = box[:3] - origin, np.linalg.norm(box[3:6])
            towards = (
                np.flatnonzero(rays @ offset > np.sqrt(offset @ offset - reach**2))
                if offset @ offset > reach**2
                else slice(None)
            )
            turn = Rotation.from_euler("z", box[6]).as_matrix()
            inverse, local = 1 / (rays[towards] @ turn).T, (offset @ turn)[:, None]
            middle, half = local * inverse, box[3:6, None] * np.abs(inverse)
            enters, leaves = (middle - half).max(0), (middle + half).min(0)
            nearest[towards] = np.where(
                (enters > 0) & (enters < leaves), np.minimum(nearest[towards], enters), nearest[towards]
            )
    return nearest


def scan(
    place: Place, sensor: Sensor, random: Generator, position: tuple[float, float] = (0, 0), heading: float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """The points (N, 3) in the frame of a level sensor at `position`, and which of them are ground, (N,)."""
    turns = np.arange(sensor.rays) // max(sensor.beams, 1) * (max(sensor.beams, 1) / sensor.rays) + random.random()
    lift = np.arange(sensor.rays) % sensor.beams / (sensor.beams - 1) if sensor.beams else random.random(sensor.rays)
    azimuth, elevation = 2 * np.pi * turns, np.radians(sensor.lowest + lift * (sensor.highest - sensor.lowest))
    own = np.stack([np.cos(elevation) * np.cos(azimuth), np.cos(elevation) * np.sin(azimuth), np.sin(elevation)], -1)
    rays = Rotation.from_euler("z", heading).apply(own)
    origin = np.array([*position, place.terrain(*np.array(position, float)) + sensor.height])
    things = _to_things(place, origin, rays, random)
    ground = _to_terrain(place, origin, rays, things)
    distance = np.minimum(things, ground)
    kept = distance < _RANGE
    points = own[kept] * (distance[kept] + random.normal(0, _RANGE_NOISE, kept.sum()))[:, None]
    return points.astype(np.float32), (ground < things)[kept]


def any_sensor(random: Generator, rays: int) -> Sensor:
    lowest, beams = random.uniform(-35, -7), int(random.choice([0, 16, 32, 64]))
    return Sensor(beams, lowest, max(2, lowest + random.uniform(25, 60)), random.uniform(0.5, 2), rays // 64 * 64)


def any_place(random: Generator) -> Place:
    return PLACES[str(random.choice(list(PLACES), p=[0.4, 0.15, 0.15, 0.15, 0.15]))](random)


def nearby(place: Place, random: Generator, reach: float) -> tuple[float, float]:
    """A position on the way, within `reach` of the origin."""
    angle, distance, room = random.uniform(0, 2 * np.pi), reach * random.random() ** 0.5, place.half_width - 0.6
    return distance * np.cos(angle), float(np.clip(distance * np.sin(angle), -room, room))
