"""What one pass over the training shapes finds out, and the normalisation that follows from it."""

import hashlib
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from mlpcm_jax.data.normalization import Normalization, box_frame
from mlpcm_jax.data.reading import Shape
from mlpcm_jax.schema import require

_MOST_SIZE_SPREAD = 3


class Summary(NamedTuple):
    """Each array has a row a shape."""

    sizes: np.ndarray
    means: np.ndarray
    variances: np.ndarray
    box_centres: np.ndarray
    box_scales: np.ndarray
    labels: np.ndarray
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
            rows.append((len(shape.points), *moments, box.centre[0], box.scale.item(), shape.label))
        sizes, means, variances, centres, scales, labels = map(np.array, zip(*rows, strict=True))
        return cls(sizes, means, variances, centres, scales, labels, digest.hexdigest())

    def normalization(self, kind: Literal["auto", "global", "per_shape", "sphere"]) -> Normalization:
        """Under "auto", shapes share one frame unless their sizes or places differ too much to learn in it."""
        require(self.variances.any(), "every training shape is a single point")
        centre, scale = np.median(self.box_centres, 0), float(np.median(self.box_scales))
        if kind == "auto":
            small, large = np.quantile(self.box_scales, [0.1, 0.9])
            farthest = np.linalg.norm(self.box_centres - centre, axis=1).max()
            alike = large <= _MOST_SIZE_SPREAD * small and max(self.box_scales.max(), 2 * farthest) <= 4 * scale
            kind = "global" if alike else "per_shape"
        if kind == "global":
            centre = self.means.mean(0)
            scale = float(np.sqrt(self.variances.mean() + self.means.var(0).mean()))
        return Normalization(kind, tuple(centre.tolist()), scale)
