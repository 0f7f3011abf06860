"""Training examples: a solid's points, spoilt as scans and samples are, and signed distances near them."""

import functools

import numpy as np
from numpy.random import Generator
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from mlpcm_jax.surface import cues, solids

CHANNELS = cues.CHANNELS + 4
"""Of a row of a batch: a point's cues, and then a query and its signed distance."""

THINNEST = 0.14  # In units: half the thickness that a sheet or a wire is given.
_FEWEST_POINTS = 600
_MOST_POINTS = 3500


def _spread_evenly(points: np.ndarray, count: int) -> np.ndarray:
    """Drops one of each of the closest pairs, again and again."""
    while len(points) > count:
        distances, index = KDTree(points).query(points, 2)
        pairs = np.flatnonzero(index[index[:, 1], 1] < index[:, 1]) if len(points) > 2 else np.arange(1)
        points = np.delete(
            points, pairs[np.argsort(distances[pairs, 1])][: max(1, min(len(points) - count, len(pairs) // 2))], 0
        )
    return points


def _sampled(solid: solids.Solid, random: Generator) -> tuple[np.ndarray, bool]:
    """Clean points, and whether they are an open scan."""
    inner, pattern = (
        random.random() < 0.5,
        random.choice(["random", "even", "uneven", "lines"], p=[0.5, 0.3, 0.12, 0.08]),
    )
    area = solid.area(random, inner)
    count = int(np.exp(random.uniform(np.log(_FEWEST_POINTS), np.log(_MOST_POINTS))) ** 0.5 * 2048**0.5)
    count = int(random.integers(100, _FEWEST_POINTS)) if random.random() < 0.04 else count
    points = random.permutation(solid.surface(random, (1 if pattern == "random" else 3) * count / area, inner))
    along = points @ Rotation.random(rng=random).as_matrix()[0]
    if pattern == "even":
        points = _spread_evenly(points[: 2 * count], count)
    elif pattern == "uneven":
        points = points[
            random.random(len(points)) < 0.12 + 0.45 / (1 + np.exp(-random.uniform(5, 60) * (along - np.median(along))))
        ]
    elif pattern == "lines":
        points = points[along / ((area / count) ** 0.5 * random.uniform(1.2, 2.4)) % 1 < 0.3]
    if len(points) > _FEWEST_POINTS and random.random() < 0.06:
        return points[cues.seen_along(points, cues.units(points), Rotation.random(rng=random).as_matrix())[:, 0]], True
    return points, False


def _spoilt(points: np.ndarray, random: Generator) -> np.ndarray:
    unit, level = np.median(cues.units(points)), random.choice([0, 0.3, 1], p=[0.3, 0.25, 0.45])
    if random.random() < 0.6 * level:  # Holes and breaks.
        centres = points[random.integers(len(points), size=len(points) // 150 + 1)]
        gaps, nearest = KDTree(centres).query(points)
        points = points[gaps > unit * random.uniform(0.2, random.uniform(0.5, 1.2), len(centres))[nearest]]
    if random.random() < 0.6 * level and len(points) > 6:  # Clumps.
        points = points + random.uniform(0, 0.7) * (points[KDTree(points).query(points, 4)[1]].mean(1) - points)
    wobble = np.sin(points @ random.normal(0, 0.9 / unit, (3, 3)) + random.uniform(0, 7, 3))
    noise = random.normal(size=points.shape) * np.exp(random.uniform(0, 0.6) * random.normal(size=(len(points), 1)))
    points = points + level * unit * (random.uniform(0, 0.07) * wobble + random.uniform(0, 0.13) * noise)
    strays = points[random.integers(len(points), size=random.poisson(8 * level * random.random()))]
    strays = np.repeat(strays + random.normal(0, 2 * unit, strays.shape), random.geometric(0.5, len(strays)), 0)
    return random.permutation(np.vstack([points, strays + random.normal(0, 0.3 * unit, strays.shape)]))


@functools.lru_cache(maxsize=30_000)
def example(number: int) -> tuple[np.ndarray, np.ndarray]:
    """The points' cues (N, `cues.CHANNELS`), and pairs of close queries with their signed distances (Q, 2, 4)."""
    random = np.random.default_rng([number, 7])
    clean: np.ndarray = np.empty((0, 3))
    while len(clean) < 80:
        clean, is_open = _sampled(solid := solids.solid(random), random)
    points = _spoilt(clean, random)
    unit, around = cues.units(points), np.vstack([clean, points[: len(points) // 2]])  # In holes, and at strays.
    chosen = KDTree(points).query(around)[1]
    reach = random.choice([0.12, 0.3, 0.6], (len(chosen), 1), p=[0.4, 0.4, 0.2]) * unit[chosen, None]
    queries = around + reach * random.normal(size=around.shape)
    queries = np.hstack([queries, queries + 0.2 * unit[chosen, None] * random.normal(size=around.shape)]).reshape(-1, 3)
    chosen = np.repeat(chosen, 2)
    least = THINNEST * unit[chosen]
    signed = solid.distance(queries, least)
    if is_open:  # Only a sheet is known of it.
        beyond = KDTree(clean).query(queries, 2)[0].mean(1) - 0.5 * unit[chosen]
        signed = np.maximum(np.abs(solid.distance(queries)) - least, beyond)
    waves, phases, bend = random.normal(0, 3.5, (3, 3)), random.uniform(0, 7, 3), random.choice([0, 0, 0.015, 0.04])
    points, queries = (x + bend * np.sin(x @ waves + phases) for x in (points, queries))
    return cues.rows(points), np.column_stack([queries, signed]).astype(np.float32).reshape(-1, 2, 4)


def patch(number: int, count: int, random: Generator) -> np.ndarray:
    """(count, `CHANNELS`): the points around one of an example's, and queries well inside them, turned at random."""
    rows, queries = example(number)
    middle = rows[random.integers(len(rows)), :3]
    distances = np.linalg.norm(rows[:, :3] - middle, axis=1)
    kept = np.sort(np.argsort(distances)[:count])
    radius = distances[kept].max() * 0.8 if len(rows) > count else np.inf
    rows, inside = rows[kept], np.flatnonzero(np.linalg.norm(queries[:, 0, :3] - middle, axis=1) < radius)
    table = np.hstack([cues.padded(rows, count), queries[random.choice(inside, count // 2)].reshape(-1, 4)])
    turn = Rotation.random(rng=random).as_matrix() * random.choice([-1, 1])
    for first in (0, 4, cues.CHANNELS):
        table[:, first : first + 3] = table[:, first : first + 3] @ turn
    return table.astype(np.float32)
