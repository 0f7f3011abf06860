"""Named directions, and rotations between them. Rotations multiply points from the right."""

from typing import Literal

import numpy as np

from mlpcm_jax.runtime.checks import require

Axis = Literal["x", "y", "z"]
DIRECTIONS = ("+x", "-x", "+y", "-y", "+z", "-z")


def direction(name: str, what: str = "a direction") -> np.ndarray:
    """(3,) for "z", "+z" or "-z", and likewise the others."""
    signed = str(name).lower().rjust(2, "+")
    require(signed in DIRECTIONS, f"{what} must be one of {', '.join(DIRECTIONS)}, not {name!r}")
    return np.eye(3)["xyz".index(signed[1])] * (1 if signed[0] == "+" else -1)


def basis(up: np.ndarray, front: np.ndarray | None = None) -> np.ndarray:
    """(3, 3): the rotation that takes `front` to +X and `up` to +Y. Without a front it takes the first other axis."""
    front = np.eye(3)[np.abs(up).argmin()] if front is None else front
    require(abs(up @ front) < 1e-6, "up and front must be different axes")
    return np.stack([front, up, np.cross(front, up)], 1)


def about_y(angles: np.ndarray) -> np.ndarray:
    """(...,) radians -> (..., 3, 3)."""
    turns = np.zeros((*np.shape(angles), 3, 3))
    turns[..., 0, 0] = turns[..., 2, 2] = np.cos(angles)
    turns[..., 0, 2], turns[..., 2, 0], turns[..., 1, 1] = np.sin(angles), -np.sin(angles), 1
    return turns
