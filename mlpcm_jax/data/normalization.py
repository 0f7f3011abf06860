"""Which frame each shape of a dataset is put in. A model keeps the one that it was trained with."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from mlpcm_jax.geometry.axes import basis, direction
from mlpcm_jax.geometry.frames import Frame, box_frame, moment_frame, sphere_frame
from mlpcm_jax.runtime.settings import Positive

Kind = Literal["global", "per_shape", "moments", "sphere"]
_OWN_FRAMES = {"per_shape": box_frame, "moments": moment_frame, "sphere": sphere_frame}


@dataclass(frozen=True)
class Normalization:
    """One centre and scale for all shapes, or a frame of its own for each. Samples get the typical one."""

    kind: Kind
    centre: tuple[float, ...]
    scale: Positive
    up: Literal["x", "y", "z"] = "y"
    front: Literal["+x", "-x", "+y", "-y", "+z", "-z"] = "+x"
    classes: tuple[tuple[float, ...], ...] = ()
    """Where each shape has its own frame: each class's typical centre and scale, in the order of their names."""

    @property
    def typical(self) -> Frame:
        return Frame(np.array([self.centre]), np.array([[self.scale]]))

    @property
    def upright(self) -> np.ndarray:
        """(3, 3): the rotation, from the right, after which Y is up and the front is +X."""
        return basis(direction(self.up), direction(self.front))

    def of_classes(self, weights: Any) -> Frame:
        """The typical frames of shapes with these weights (B, classes), or with None of any shape."""
        if weights is None or len(self.classes) != weights.shape[-1]:
            return self.typical
        total, usual = weights.sum(-1, keepdims=True), np.array([*self.centre, self.scale])
        rows = (usual + weights @ (np.array(self.classes) - usual) / (total + (total == 0)))[:, None]
        return Frame(rows[..., :3], rows[..., 3:])

    def frame(self, points: np.ndarray) -> Frame:
        """The frame of clouds (..., N, 3)."""
        return self.typical if self.kind == "global" else _OWN_FRAMES[self.kind](points)
