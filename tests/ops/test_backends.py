"""One suite for every backend of every operation, against SciPy, NumPy in doubles, and the peers' own values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import shared
from scipy.ndimage import map_coordinates
from scipy.spatial.distance import cdist

from mlpcm_jax import ops
from mlpcm_jax.kernels.knn import gpu as gpu_knn

# "pallas" is native on an accelerator, and the TPU kernel interpreted on a CPU. The simulators are slow.
FAST = ["xla", "cpu", "pallas", "auto"]
every_backend = pytest.mark.parametrize("backend", ["xla", "cpu", "pallas", "interpret_gpu", "interpret_tpu"])
fast_backends = pytest.mark.parametrize("backend", FAST)


def lattice(random, *shape, spread=512):
    """Clouds on which float32 arithmetic is exact. A small spread makes many duplicates and ties."""
    return random.integers(-spread, spread + 1, (*shape, 3)).astype(np.float32) / 64


def slow_fps(cloud, count, start=0):
    chosen, gap = [start], np.full(len(cloud), np.inf)
    while len(chosen) < count:
        gap = np.minimum(gap, cdist(cloud, cloud[chosen[-1:]], "sqeuclidean")[:, 0])
        gap[chosen] = -1
        chosen.append(gap.argmax())
    return chosen


def grid_coordinates(cloud, resolution):
    centred = cloud.astype(np.float64) - cloud.mean(0, dtype=np.float64)
    radius = np.linalg.norm(centred, axis=1).max() or 1
    return np.clip((centred / (2 * radius) + 0.5) * resolution, 0, resolution - 1)


def check_fps(backend, clouds, count):
    found = ops.farthest_point_sample(clouds, count, implementation=backend)
    assert found.dtype == jnp.int32
    np.testing.assert_array_equal(found, [slow_fps(cloud, count) for cloud in clouds])


def check_knn(backend, queries, points, k):
    distances, index = map(np.asarray, ops.knn(queries, points, k, implementation=backend))
    table = np.stack([cdist(a, b, "sqeuclidean") for a, b in zip(queries, points, strict=True)])
    np.testing.assert_allclose(distances, np.sort(table)[..., :k], rtol=1e-5)
    np.testing.assert_allclose(np.take_along_axis(table, index, -1), distances, rtol=1e-5)
    assert index.dtype == np.int32
    assert (np.diff(np.sort(index)) > 0).all()


def check_chamfer(backend, a, b):
    tables = [cdist(x, y, "sqeuclidean") for x, y in zip(a, b, strict=True)]
    wanted = [table.min(0).mean() + table.min(1).mean() for table in tables]
    np.testing.assert_allclose(ops.chamfer(a, b, implementation=backend), wanted, rtol=1e-4)


def check_voxelize(backend, clouds, features, resolution):
    found = ops.voxelize(clouds, features, resolution, implementation=backend)
    for cloud, rows, grid in zip(clouds, features, found, strict=True):
        cells = tuple(np.rint(grid_coordinates(cloud, resolution)).astype(int).T)
        total, crowd = np.zeros(grid.shape), np.zeros((*grid.shape[:3], 1))
        np.add.at(total, cells, rows)
        np.add.at(crowd, cells, 1)
        np.testing.assert_allclose(grid, total / np.maximum(crowd, 1), atol=1e-5)


@every_backend
@pytest.mark.parametrize(("batch", "size", "count"), [(1, 1, 1), (3, 130, 9), (1, 8300, 3)])
def test_fps(backend, random, batch, size, count):
    check_fps(backend, lattice(random, batch, size), count)


@every_backend
def test_fps_never_repeats_among_duplicates(backend, random):
    check_fps(backend, np.tile(lattice(random, 2, 4), (1, 5, 1)), 20)


@every_backend
@pytest.mark.parametrize(("batch", "queries", "size", "k"), [(1, 1, 1, 1), (2, 131, 70, 3), (1, 5, 50, 12)])
def test_knn(backend, random, batch, queries, size, k):
    check_knn(backend, lattice(random, batch, queries, spread=3), lattice(random, batch, size, spread=3), k)


@every_backend
@pytest.mark.parametrize(("size", "k"), [(70, 32), (35, 35), (2100, 2)])
def test_knn_with_many_neighbours_or_tiles(backend, random, size, k):
    if (backend, k) == ("interpret_gpu", 32):
        pytest.skip("simulating the unrolled network takes minutes; the next test checks it directly")
    check_knn(backend, lattice(random, 1, 9), np.repeat(lattice(random, 1, size // 5), 5, 1), k)


@pytest.mark.parametrize("k", [16, 32])
def test_gpu_merge_network_keeps_the_best(random, k):
    values = random.integers(50, size=(2 * k, 500))
    values[:k].sort(0)
    candidates = [(row, np.full(500, i)) for i, row in enumerate(values)]
    distances, index = map(np.array, zip(*gpu_knn._merge(candidates[:k], candidates[k:]), strict=True))
    np.testing.assert_array_equal(distances, np.sort(values, 0)[:k])
    np.testing.assert_array_equal(np.take_along_axis(values, index, 0), distances)


@every_backend
@pytest.mark.parametrize(("batch", "n", "m"), [(1, 1, 1), (2, 37, 130)])
def test_chamfer(backend, random, batch, n, m):
    check_chamfer(backend, lattice(random, batch, n), lattice(random, batch, m))


@every_backend
@pytest.mark.parametrize(("batch", "size", "channels", "resolution"), [(1, 1, 1, 2), (2, 21, 5, 3), (1, 18, 260, 9)])
def test_voxelize(backend, random, batch, size, channels, resolution):
    check_voxelize(backend, lattice(random, batch, size), random.normal(size=(batch, size, channels)), resolution)


@every_backend
def test_interpolate(backend, random):
    queries, points, features = random.normal(size=(20, 3)), random.normal(size=(9, 3)), random.normal(size=(9, 4))
    table = cdist(queries, points, "sqeuclidean")
    weights = np.where(table <= np.sort(table)[:, 2:3], 1 / table, 0)
    found = ops.interpolate(queries, points, features, implementation=backend)
    np.testing.assert_allclose(found, weights @ features / weights.sum(1, keepdims=True), atol=1e-5)


@every_backend
def test_chamfer_gradient(backend, random):
    a, b = lattice(random, 2, 30)
    gradient = jax.grad(lambda a, b: ops.chamfer(a, b, implementation=backend), (0, 1))

    def dense(a, b):
        table = ((a[:, None] - b) ** 2).sum(-1)
        return table.min(0).mean() + table.min(1).mean()

    np.testing.assert_allclose(gradient(a, b), jax.grad(dense, (0, 1))(a, b), atol=1e-5)


def test_devoxelize(random):
    cloud, grid = random.normal(size=(50, 3)), random.normal(size=(5, 5, 5, 2))
    wanted = [map_coordinates(grid[..., c], grid_coordinates(cloud, 5).T, order=1) for c in range(2)]
    np.testing.assert_allclose(ops.devoxelize(cloud, grid), np.transpose(wanted), atol=1e-5)


@fast_backends
@pytest.mark.parametrize("size", [1999, 100_000])
def test_large_and_awkward_sizes(backend, random, size):
    clouds, few = lattice(random, 2, size), lattice(random, 2, 300)
    check_fps(backend, clouds, 40)
    check_knn(backend, few, clouds, 8)
    check_knn(backend, clouds, few, 3)
    check_chamfer(backend, clouds, few)
    check_voxelize(backend, clouds, random.normal(size=(2, size, 3)), 4)


@fast_backends
@pytest.mark.parametrize(("offset", "dtype"), [(2000, np.float32), (5_200_000, np.float64)])
def test_far_from_the_origin(backend, random, offset, dtype):
    a, b = (lattice(random, 2, 2, 100, spread=40).astype(dtype) + offset).astype(dtype)
    check_fps(backend, a, 30)
    check_knn(backend, a, b, 4)
    check_chamfer(backend, a, b)
    check_voxelize(backend, a, random.normal(size=(2, 100, 2)), 4)


@pytest.mark.parametrize("squared", [True, False])
def test_auto_agrees_with_xla_on_two_large_clouds(random, squared):
    a, b = lattice(random, 2, 33_000)
    found, wanted = (ops.chamfer(a, b, squared=squared, implementation=name) for name in ("auto", "xla"))
    np.testing.assert_allclose(found, wanted, rtol=1e-5)


def test_doubles_keep_detail_at_any_scale(random):
    degrees = lattice(random, 2, 1, 100).astype(float) * 1e-6 + np.array([48.1, 11.5, 0])
    check_knn("auto", *degrees, 4)


@fast_backends
def test_coincident_points_have_finite_gradients(backend):
    def everything(cloud, features):
        grid = ops.voxelize(cloud, features, 4, implementation=backend)
        return (
            ops.chamfer(cloud, cloud, implementation=backend)
            + ops.chamfer(cloud, cloud, squared=False, implementation=backend)
            + ops.knn(cloud, cloud, 3, implementation=backend)[0].sum()
            + ops.interpolate(cloud, cloud, features, implementation=backend).sum()
            + ops.devoxelize(cloud, grid).sum()
        )

    value, (by_cloud, by_features) = jax.jit(jax.value_and_grad(everything, (0, 1)))(jnp.ones((8, 3)), jnp.ones((8, 1)))
    assert value == pytest.approx(16)
    assert not by_cloud.any()
    assert by_features.sum() == pytest.approx(16)


@fast_backends
def test_voxelize_gradient_is_its_transpose(backend, random):
    cloud, (features, direction) = lattice(random, 60), random.normal(size=(2, 60, 2)).astype(np.float32)
    cotangent = random.normal(size=(3, 3, 3, 2)).astype(np.float32)

    def voxelize(features):
        return ops.voxelize(cloud, features, 3, implementation=backend)

    (gradient,) = jax.vjp(voxelize, features)[1](cotangent)
    assert np.vdot(gradient, direction) == pytest.approx(np.vdot(voxelize(direction), cotangent), rel=1e-4)


@fast_backends
def test_a_non_finite_point_is_never_a_silent_number(backend, random):
    a, b = lattice(random, 2, 2, 100)
    a[0, 7, 1] = np.nan
    assert np.isnan(ops.chamfer(a, b, implementation=backend)).tolist() == [True, False]
    assert len(set(ops.farthest_point_sample(a, 30, implementation=backend)[0].tolist())) == 30


@fast_backends
def test_matches_the_peers(backend):
    peers = np.load(shared("oracles/peers.npz"))
    clouds, others = peers["ref"][:4].astype(np.float32), peers["gen"][:4].astype(np.float32)
    assert np.mean(ops.farthest_point_sample(clouds, 1024, implementation=backend) == peers["fps"]) > 0.997

    centres = np.take_along_axis(clouds, peers["fps"][:, :256, None].astype(int), 1)
    distances, index = ops.knn(centres, clouds, 32, implementation=backend)
    np.testing.assert_allclose(distances, peers["knn_sqdist"], rtol=1e-5, atol=1e-9)
    assert np.mean(index == peers["knn_index"]) > 0.99

    found = ops.chamfer(clouds[:, None], others, implementation=backend)
    np.testing.assert_allclose(found, peers["cd_ref_gen_2048"][:4, :4], rtol=1e-4)

    grid = ops.voxelize(clouds, clouds, 16, implementation=backend)
    np.testing.assert_allclose(grid, peers["voxel_grid"], atol=1e-5)
    np.testing.assert_allclose(ops.devoxelize(clouds, grid), peers["devoxelized"], atol=1e-5)
