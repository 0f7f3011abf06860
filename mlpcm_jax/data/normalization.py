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


@dataclass(frozen=True)
class Normalization:
    """One centre and scale for all shapes, or with `per_shape` a box for each; samples then get the typical box."""

    kind: Literal["global", "per_shape"]
    centre: tuple[float, ...]
    scale: Positive

    @property
    def typical(self) -> Frame:
        return Frame(np.array([self.centre]), np.array([[self.scale]]))

    def frame(self, points: np.ndarray) -> Frame:
        """The frame of clouds (..., N, 3)."""
        return box_frame(points) if self.kind == "per_shape" else self.typical
