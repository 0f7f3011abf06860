"""What one pass over the training shapes finds out, and the normalisation that follows from it."""

import hashlib
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from mlpcm_jax.data.normalization import Kind, Normalization
from mlpcm_jax.data.reading import Shape
from mlpcm_jax.geometry.frames import box_frame
from mlpcm_jax.runtime.checks import require

_MOST_SIZE_RATIO = 3  # Between a large and a small shape that share a frame.
_SAME_CENTRE = 0.1  # How far apart two frames may lie and count as one, in units of their scale.
_SAME_SCALE = 1.1  # And the ratio of their scales.


class Summary(NamedTuple):
    """Each array has a row a shape."""

    sizes: np.ndarray
    means: np.ndarray
    variances: np.ndarray
    box_centres: np.ndarray
    box_scales: np.ndarray
    labels: np.ndarray
    names: np.ndarray
    digest: str
    """Changes whenever the points do."""

    @classmethod
    def of(cls, shapes: Iterable[Shape]) -> "Summary":
        rows, digest = [], hashlib.sha256()
        for shape in shapes:
            axes = np.ascontiguousarray(shape.points.T, np.float64)
            digest.update(axes.data)
            box = box_frame(axes.T)
            moments = axes.mean(1), axes.var(1).mean()
            rows.append((len(shape.points), *moments, box.centre[0], box.scale.item(), shape.label, shape.name))
        sizes, means, variances, centres, scales, labels, names = map(np.array, zip(*rows, strict=True))
        return cls(sizes, means, variances, centres, scales, labels, names, digest.hexdigest())

    def _alike(self) -> bool:
        """Whether the shapes' sizes and positions differ little enough to learn them in one frame."""
        centre, scale = np.median(self.box_centres, 0), np.median(self.box_scales)
        small, large = np.quantile(self.box_scales, [0.1, 0.9])
        farthest = np.linalg.norm(self.box_centres - centre, axis=1).max()
        return large <= _MOST_SIZE_RATIO * small and max(self.box_scales.max(), 2 * farthest) <= 4 * scale

    def normalization(self, kind: Kind | Literal["auto"]) -> Normalization:
        require(self.variances.any(), "every training shape is a single point")
        if kind == "auto":
            kind = "global" if self._alike() else "per_shape"
        if kind == "global":
            centre, scale = self.means.mean(0), np.sqrt(self.variances.mean() + self.means.var(0).mean())
            return Normalization(kind, tuple(centre.tolist()), float(scale))
        frames = np.column_stack(
            [self.means, self.variances**0.5] if kind == "moments" else [self.box_centres, self.box_scales]
        )
        (*centre, scale), names = np.median(frames, 0).tolist(), np.unique(self.labels)
        classes = [tuple(np.median(frames[self.labels == name], 0).tolist()) for name in names if len(names) > 1]
        return Normalization(kind, tuple(centre), scale, classes=tuple(classes))

    def normalization_like(self, trained: Normalization) -> Normalization:
        """What makes these shapes look, to a network, as those did that it was `trained` with."""
        own = self.normalization(trained.kind)
        shift, ratio = np.linalg.norm(np.subtract(own.centre, trained.centre)) / own.scale, own.scale / trained.scale
        if shift < _SAME_CENTRE and 1 / _SAME_SCALE < ratio < _SAME_SCALE:
            return trained
        # A global frame gives a variance of 1, as each shape's own moments do.
        return self.normalization("moments") if trained.kind == "global" and not self._alike() else own
