import numpy as np
import pytest
from scipy.spatial import KDTree

from mlpcm_jax import ops


@pytest.mark.parametrize("backend", ["xla", "cpu", "pallas"])
@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
def test_normals_are_the_thinnest_axes_of_neighbourhoods(backend, unit, random):
    cloud = (random.normal(size=(300, 3)) * unit).astype(np.float32)
    near = cloud[KDTree(cloud).query(cloud, 10)[1]].astype(float)
    wanted = np.linalg.svd(near - near.mean(1, keepdims=True))[2][:, -1]
    np.testing.assert_allclose(np.abs((ops.normals(cloud, 10, implementation=backend) * wanted).sum(-1)), 1, atol=1e-4)


def test_the_normals_of_a_sphere_are_its_radii(random):
    rays = random.normal(size=(2, 5000, 3))
    rays /= np.linalg.norm(rays, axis=-1, keepdims=True)
    assert np.abs((ops.normals(rays + 1e6) * rays).sum(-1)).min() > 0.99


def test_degenerate_neighbourhoods_still_give_unit_normals():
    line = np.linspace(0, 1, 20)[:, None] * [1, 2, 3]
    found = ops.normals(np.stack([line, 0 * line]), lengths=[20, 18])
    np.testing.assert_allclose(np.linalg.norm(found, axis=-1), [[1] * 20, [1] * 18 + [0] * 2], atol=1e-5)
    np.testing.assert_allclose(found[0] @ np.array([1, 2, 3]), 0, atol=1e-3)
