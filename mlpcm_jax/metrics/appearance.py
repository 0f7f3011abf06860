"""Three scores of how single shapes look, which 1-NNA is nearly blind to. Each is good when it equals real shapes'.

None depends on a shape's units. They can be met by smoothing and repelling points, so they judge a network only
where nothing of that kind follows it.
"""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.spatial import KDTree

NAMES = ("whole", "flat", "uneven")
FEWEST_POINTS = 9  # The neighbourhood that is judged flat, its own point included.
_FLAT_VARIANCE = 0.005  # The fraction along the thinnest axis, below which it is.
_JOINED = 0.05  # Points this near are one piece, as a fraction of the diagonal of a cloud of 2,048.


def _of_one(cloud: np.ndarray) -> tuple[float, float, float]:
    tree, count = KDTree(cloud), len(cloud)
    reach = _JOINED * np.linalg.norm(np.ptp(cloud, axis=0)) * np.sqrt(2048 / count)
    pairs = tree.query_pairs(reach, output_type="ndarray")
    links = sparse.coo_array((np.ones(len(pairs), bool), pairs.T), (count, count))
    distances, index = tree.query(cloud, FEWEST_POINTS)
    offsets = cloud[index] - cloud[index].mean(1, keepdims=True)
    variances = np.linalg.eigvalsh(offsets.swapaxes(1, 2) @ offsets)
    return (
        csgraph.connected_components(links, directed=False, return_labels=False) == 1,
        np.mean(variances[:, 0] < _FLAT_VARIANCE * variances.sum(1)),
        distances[:, 1].std() / (distances[:, 1].mean() or 1),
    )


def appearance(clouds: np.ndarray) -> dict[str, np.ndarray]:
    """(S, N, 3) -> (S,) for each of these.

    - `whole`: 1 if the cloud is one piece when near points are joined, and else 0.
    - `flat`: the fraction of its points whose nearest lie in a plane.
    - `uneven`: the standard deviation of the distance to the nearest point, over its mean.
    """
    return dict(zip(NAMES, np.array([_of_one(np.asarray(cloud, np.float64)) for cloud in clouds]).T, strict=True))
