"""Point-cloud operations.

Each takes any leading batch axes and any sizes, and works under `jit`, `vmap`, `pmap`, `grad` and a sharded batch.
`implementation` is "auto", "pallas" or "xla"; see `mlpcm_jax.ops.dispatch`.
"""

from mlpcm_jax.ops.attention import spatial_attention
from mlpcm_jax.ops.dispatch import Implementation
from mlpcm_jax.ops.neighbours import chamfer, farthest_point_sample, gather, interpolate, knn
from mlpcm_jax.ops.voxels import devoxelize, voxelize

__all__ = [
    "Implementation",
    "chamfer",
    "devoxelize",
    "farthest_point_sample",
    "gather",
    "interpolate",
    "knn",
    "spatial_attention",
    "voxelize",
]
