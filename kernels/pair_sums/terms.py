"""What the approximate EMD sums over all pairs, on every backend.

A query's and a point's first three channels are coordinates. The EMD scales them so that its kernel is 2^(-d²).
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from ..common import squared_distance

Channels = Sequence[Any]

REACH = 50.0
"""A squared distance. Weights go up to 1e9, so a term from beyond is under 1e-6 of one point's mass."""


class Maths(NamedTuple):
    """The functions that terms need beyond arithmetic. The CPU kernel has its own."""

    distance: Callable[[Channels, Channels], Any] = squared_distance
    gaussian: Callable[[Any], Any] = lambda squared: jnp.exp2(-squared)
    sqrt: Callable[[Any], Any] = jnp.sqrt


_JAX = Maths()


def affinity(query: Channels, point: Channels, maths: Maths = _JAX) -> list[Any]:
    return [maths.gaussian(maths.distance(query, point)) * point[3]]


def _settle(query: Channels, point: Channels, maths: Maths, squared: bool) -> list[Any]:
    """Mass moved and its cost in this round, and the next round's affinity, at the next round's scale.

    λ falls fourfold each round, so this round's kernel is the next one's to the fourth: one exponential serves both.
    """
    distance = maths.distance(query, point)
    following = maths.gaussian(distance)
    twice = following * following
    moved = twice * twice * point[3]
    return [moved, moved * (distance if squared else maths.sqrt(distance)), following * point[4]]


def _pull(query: Channels, point: Channels, maths: Maths, squared: bool) -> list[Any]:
    """The gradient of one round's cost, at a fixed plan."""
    distance = maths.distance(query, point)
    weight = maths.gaussian(distance) * point[3] * (2.0 if squared else 1.0 / maths.sqrt(distance + 1e-20))
    return [weight * (query[axis] - point[axis]) for axis in range(3)]


def _by_cost(terms: Callable[..., list[Any]]) -> dict[bool, Callable[..., list[Any]]]:
    """For a cost that is the squared distance, and for one that is not."""
    return {
        flag: lambda query, point, maths=_JAX, flag=flag: terms(query, point, maths, flag) for flag in (True, False)
    }


SETTLE, PULL = _by_cost(_settle), _by_cost(_pull)
