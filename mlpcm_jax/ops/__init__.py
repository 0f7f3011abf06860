"""Point-cloud operations.

Each takes any leading batch axes and any sizes, and works under `jit`, `vmap`, `pmap`, `grad` and a sharded batch.
`implementation` is "auto", "cpu", "pallas" or "xla"; see `mlpcm_jax.ops.dispatch`.
"""

from mlpcm_jax.ops.attention import spatial_attention
from mlpcm_jax.ops.chamfer_distance import chamfer
from mlpcm_jax.ops.dispatch import Implementation
from mlpcm_jax.ops.neighbours import ball_query, farthest_point_sample, interpolate, knn
from mlpcm_jax.ops.rows import gather
from mlpcm_jax.ops.surface import normals
from mlpcm_jax.ops.voxels import devoxelize, voxelize

__all__ = [
    "Implementation",
    "ball_query",
    "chamfer",
    "devoxelize",
    "farthest_point_sample",
    "gather",
    "interpolate",
    "knn",
    "normals",
    "spatial_attention",
    "voxelize",
]
