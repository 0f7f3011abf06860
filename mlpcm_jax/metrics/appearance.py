"""Three scores of how single shapes look, which 1-NNA is nearly blind to. Each is good when it equals real shapes'.

None depends on a shape's units. They can be met by smoothing and repelling points, so they judge a network only
where nothing of that kind follows it.
"""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.spatial import KDTree

from mlpcm_jax import ops

NAMES = ("whole", "flat", "uneven")
FEWEST_POINTS = 9  # The neighbourhood that is judged flat, its own point included.
_FLAT_VARIANCE = 0.005  # The fraction along the thinnest axis, below which it is.
_JOINED = 0.05  # Points this near are one piece, as a fraction of the diagonal of a cloud of 2,048.


def _is_whole(cloud: np.ndarray, distances: np.ndarray, index: np.ndarray) -> bool:
    """The links to each point's nearest, (N, k), join most clouds. Only the others need every link."""
    count, k = index.shape
    reach = _JOINED * np.linalg.norm(np.ptp(cloud, axis=0)) * np.sqrt(2048 / count)
    near = np.where(distances <= reach, index, np.arange(count)[:, None]).ravel()
    links = sparse.csr_array((np.ones(near.size), near, k * np.arange(count + 1)), (count, count))
    pieces, piece = csgraph.connected_components(links, directed=False)
    if pieces > 1:
        pairs = piece[KDTree(cloud).query_pairs(reach, output_type="ndarray").T]
        pairs = pairs[:, pairs[0] != pairs[1]]
        links = sparse.coo_array((np.ones(pairs.shape[1]), pairs), (pieces, pieces))
        pieces, _ = csgraph.connected_components(links, directed=False)
    return pieces == 1


def _are_flat(neighbours: np.ndarray) -> np.ndarray:
    """(3, k, N) -> (N,). With the threshold taken off its diagonal, a flat covariance has a negative eigenvalue.

    Two coefficients of the characteristic polynomial tell that, far sooner than the eigenvalues are found.
    """
    offsets = neighbours - neighbours.mean(1, keepdims=True)
    (xx, xy, xz), (_, yy, yz), (_, _, zz) = np.einsum("ikn,jkn->ijn", offsets, offsets)
    xx, yy, zz = np.stack([xx, yy, zz]) - _FLAT_VARIANCE * (xx + yy + zz)
    minors = xx * yy + xx * zz + yy * zz - xy**2 - xz**2 - yz**2
    determinant = xx * yy * zz + 2 * xy * xz * yz - xx * yz**2 - yy * xz**2 - zz * xy**2
    return (minors < 0) | (determinant < 0)


def _of_one(cloud: np.ndarray) -> tuple[float, float, float]:
    cloud = cloud - cloud.mean(0, dtype=np.float64)
    cloud /= np.abs(cloud).max() or 1  # The search is in float32.
    single = cloud.astype(np.float32)
    squared, index = map(np.asarray, ops.knn(single, single, FEWEST_POINTS))
    distances = np.sqrt(squared, dtype=np.float64)
    return (
        _is_whole(cloud, distances, index),
        _are_flat(cloud.T.take(index.T, 1)).mean(),
        distances[:, 1].std() / (distances[:, 1].mean() or 1),
    )


def appearance(clouds: np.ndarray) -> dict[str, np.ndarray]:
    """(S, N, 3) -> (S,) for each of these.

    - `whole`: 1 if the cloud is one piece when near points are joined, and else 0.
    - `flat`: the fraction of its points whose nearest lie in a plane.
    - `uneven`: the standard deviation of the distance to the nearest point, over its mean.
    """
    return dict(zip(NAMES, np.array([_of_one(np.asarray(cloud)) for cloud in clouds]).T, strict=True))
