"""The map between a cloud's own units and a network's.

For NumPy arrays it works in float64, so map coordinates lose nothing. A frame can also be fitted to JAX arrays.
"""

from typing import NamedTuple

import numpy as np

from mlpcm_jax.geometry.axes import DIRECTIONS, basis, direction


class Frame(NamedTuple):
    """The centre (..., 1, 3) and scale (..., 1, 1) of some clouds."""

    centre: np.ndarray
    scale: np.ndarray

    def apply(self, points: np.ndarray) -> np.ndarray:
        return ((points - self.centre) / self.scale).astype(np.float32)

    def undo(self, points: np.ndarray) -> np.ndarray:
        return (points * self.scale + self.centre).astype(self.output_type)

    @property
    def output_type(self) -> type:
        """float32, unless the clouds lie too far out for it to hold their detail."""
        return np.float64 if np.any(np.abs(self.centre) > 100 * self.scale) else np.float32


def box_frame(points: np.ndarray) -> Frame:
    """The frame that fits each cloud (..., N, 3) into [-1, 1]³."""
    low, high = points.min(-2, keepdims=True).astype(float), points.max(-2, keepdims=True).astype(float)
    half = (high - low).max(-1, keepdims=True) / 2
    return Frame((low + high) / 2, half + (half == 0))


def moment_frame(points: np.ndarray) -> Frame:
    """The frame that gives each cloud (..., N, 3) a mean of 0, and a variance of 1 over all axes."""
    centre = points.mean(-2, float, keepdims=True)
    spread = (points - centre).std((-2, -1), keepdims=True)
    return Frame(centre, spread + (spread == 0))


def sphere_frame(points: np.ndarray) -> Frame:
    """The frame that puts each cloud's (..., N, 3) centroid at 0 and its farthest point at 1: LiLa-Net's Eq. 1."""
    axes = points.swapaxes(-1, -2).copy().astype(float)  # NumPy reduces a contiguous last axis far faster.
    centre = axes.mean(-1, keepdims=True)
    squared = ((axes - centre) ** 2).sum(-2, keepdims=True).max(-1, keepdims=True)
    return Frame(centre.swapaxes(-1, -2), (squared + (squared == 0)) ** 0.5)


class Pose(NamedTuple):
    """Takes a cloud from its own frame to a model's normalised one."""

    frame: Frame
    rotation: np.ndarray
    """(3, 3), applied after the frame."""
    label: str | None
    """The class, in a model that has several."""
    up: str
    """The cloud's own direction, such as "+z"."""
    front: np.ndarray
    """(3,), in the cloud's own axes."""

    def apply(self, points: np.ndarray) -> np.ndarray:
        return self.frame.apply(points) @ self.rotation.astype(np.float32)

    def undo(self, points: np.ndarray) -> np.ndarray:
        return self.frame.undo(points @ self.rotation.T.astype(np.float32))

    @property
    def upright(self) -> np.ndarray:
        """(3, 3): the rotation after which Y is up and the cloud faces +X."""
        return basis(direction(self.up), self.front)

    def __str__(self) -> str:
        nearest = max(DIRECTIONS, key=lambda name: direction(name) @ self.front)
        angle = np.degrees(np.arccos(min(1, direction(nearest) @ self.front)))
        facing = f"faces {nearest}" if angle < 0.5 else f"faces {angle:.0f}° from {nearest}"
        return f"{f'a {self.label} that' if self.label else 'it'} has {self.up} up and {facing}"
