"""Which frame each shape of a dataset is put in. A model keeps the one that it was trained with."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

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

    @property
    def typical(self) -> Frame:
        return Frame(np.array([self.centre]), np.array([[self.scale]]))

    def frame(self, points: np.ndarray) -> Frame:
        """The frame of clouds (..., N, 3)."""
        return self.typical if self.kind == "global" else _OWN_FRAMES[self.kind](points)
