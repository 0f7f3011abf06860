"""SciPy's k-d tree, which "auto" takes on a CPU for large searches outside any transformation.

Inside `jit` it would need a callback, which can be neither exported nor kept in the compilation cache.
"""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax import Array

from mlpcm_jax.machine import cores
from mlpcm_jax.ops.dispatch import Implementation


def suits(implementation: Implementation, queries: Array, points: Array, k: int) -> bool:
    if implementation != "auto" or any(isinstance(array, jax.core.Tracer) for array in (queries, points)):
        return False
    fewest = 32_000 if k == 1 else 1024 if k < 8 else 256  # Below these, XLA is as quick.
    large = queries.shape[-2] >= 256 and points.shape[-2] >= fewest and queries.size * points.size > 0
    return large and all(
        [device.platform for device in array.devices()] == ["cpu"] and np.isfinite(np.asarray(array)).all()
        for array in (queries, points)
    )


def knn(queries: Array, points: Array, k: int) -> tuple[Array, Array]:
    """(..., M, 3), (..., N, 3) -> squared distances and indices, both (..., M, k)."""
    from scipy.spatial import KDTree  # Slow to import.

    batch = np.broadcast_shapes(queries.shape[:-2], points.shape[:-2])
    own, other = (np.broadcast_to(np.asarray(array), batch + array.shape[-2:]) for array in (queries, points))
    shape = (*batch, queries.shape[-2], k)
    distances, index, clouds = np.empty(shape, np.float32), np.empty(shape, np.int32), list(np.ndindex(batch))

    def search(cloud: tuple[int, ...]) -> None:
        tree = KDTree(other[cloud], 32, balanced_tree=False)
        found, index[cloud] = tree.query(own[cloud], [*range(1, k + 1)], workers=max(1, cores() // len(clouds)))
        distances[cloud] = found**2

    with ThreadPoolExecutor(cores()) as pool:
        list(pool.map(search, clouds))
    return jax.device_put((distances, index), queries.sharding if queries.committed else None)
