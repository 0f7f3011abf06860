"""The map between the data's units and the network's. It works in float64, so map coordinates lose nothing."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from mlpcm_jax.schema import Positive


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
    low, high = (bound(points, -2, keepdims=True).astype(np.float64) for bound in (np.min, np.max))
    half = (high - low).max(-1, keepdims=True) / 2
    return Frame((low + high) / 2, np.where(half > 0, half, 1))


def moment_frame(points: np.ndarray) -> Frame:
    """The frame that gives each cloud (..., N, 3) a mean of 0, and a variance of 1 over all axes."""
    centre = points.mean(-2, np.float64, keepdims=True)
    spread = (points - centre).std((-2, -1), keepdims=True)
    return Frame(centre, np.where(spread > 0, spread, 1))


def sphere_frame(points: np.ndarray) -> Frame:
    """The frame that puts each cloud's (..., N, 3) centroid at 0 and its farthest point at 1: LiLa-Net's Eq. 1."""
    axes = np.array(np.swapaxes(points, -1, -2), np.float64, order="C")  # NumPy reduces a last axis far faster.
    centre = axes.mean(-1, keepdims=True)
    radius = np.sqrt(((axes - centre) ** 2).sum(-2, keepdims=True).max(-1, keepdims=True))
    return Frame(centre.swapaxes(-1, -2), np.where(radius > 0, radius, 1))


@dataclass(frozen=True)
class Normalization:
    """One centre and scale for all shapes, or a box (`per_shape`) or `sphere` for each. Samples get the typical one."""

    kind: Literal["global", "per_shape", "sphere"]
    centre: tuple[float, ...]
    scale: Positive

    @property
    def typical(self) -> Frame:
        return Frame(np.array([self.centre]), np.array([[self.scale]]))

    def frame(self, points: np.ndarray) -> Frame:
        """The frame of clouds (..., N, 3)."""
        if self.kind == "global":
            return self.typical
        return box_frame(points) if self.kind == "per_shape" else sphere_frame(points)
