"""Seeded property tests of the CPU kernels on hostile clouds. `test_native.py` runs them again with bounds checks."""

import jax
import numpy as np
import pytest
from scipy.spatial import KDTree

pytest.importorskip("numba")

from mlpcm_jax import ops
from mlpcm_jax.kernels.native import building
from mlpcm_jax.metrics import emd, pairwise
from mlpcm_jax.ops import cpu

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the default device is not a CPU")
CPU = {"implementation": "cpu"}


def hostile(random, size):
    """(kinds, size, 3): a batch compiles once for all of them."""

    def cloud():
        return random.normal(size=(size, 3))

    def spoilt(share, values):
        return np.where(random.random((size, 3)) < share, random.choice(values, (size, 3)), cloud())

    outlier = cloud()
    outlier[random.integers(size)] = 1e9
    kinds = [cloud(), cloud() * [1, 1, 0], cloud() * [0, 1, 0], 0 * cloud() + 2, cloud().round(), outlier]
    kinds += [cloud() * np.exp(random.uniform(-15, 15, (size, 1))), cloud() + 1e4, spoilt(1, [np.nan])]
    kinds += [spoilt(0.1, [np.nan, np.inf, -np.inf]), spoilt(0.7, [np.nan]), spoilt(0.01, [1e12, -1e12])]
    return np.stack(kinds).astype(np.float32)


def finite(cloud):
    return np.isfinite(cloud).all(-1)


@pytest.mark.parametrize(
    ("count", "size", "k"),
    [(1, 1, 1), (17, 16, 16), (65, 15, 1), (33, 257, 3), (300, 300, 7), (7, 4097, 12), (90, 600, 70), (8201, 40, 2)],
)
def test_knn_is_scipys(count, size, k, random):
    points, lengths = np.tile(hostile(random, size), (2, 1, 1)), np.r_[[size] * 12, random.integers(size + 1, size=12)]
    queries = np.concatenate([hostile(random, count), random.permutation(hostile(random, count))])
    found = map(np.asarray, ops.knn(queries, points, k, lengths, **CPU))
    for own, cloud, n, distances, index in zip(queries, points, lengths, *found, strict=True):
        valid, asked = finite(cloud) & (np.arange(size) < n), finite(own)
        assert ((index >= 0) & (index < size)).all()
        assert np.isnan(distances[~asked]).all()
        wanted = KDTree(cloud[valid]).query(own[asked], [*range(1, k + 1)])[0] ** 2
        np.testing.assert_allclose(distances[asked], wanted, rtol=1e-5)
        if valid.any():
            assert valid[index].all()
            used = index[asked][:, : valid.sum()]
            np.testing.assert_allclose(((own[asked, None] - cloud[used]) ** 2).sum(-1), wanted[:, : valid.sum()], 1e-5)
            assert (np.diff(np.sort(used)) > 0).all()


@pytest.mark.parametrize("k", [1, 4, 40])
def test_a_ball_query_is_knn_cut_at_the_radius(k, random):
    queries, points, radius = hostile(random, 100), hostile(random, 900), random.uniform(0, 0.6, 12).astype(np.float32)
    (distances, index), (wanted, _) = (
        ops.ball_query(queries, points, radius, k, **CPU),
        ops.knn(queries, points, k, **CPU),
    )
    np.testing.assert_array_equal(distances, np.where(wanted > radius[:, None, None] ** 2, np.inf, wanted))
    reached = ((queries[:, :, None] - ops.gather(points, index)) ** 2).sum(-1)
    expected = np.where(np.isinf(distances), wanted[..., :1], wanted)
    np.testing.assert_allclose(reached[np.isfinite(expected)], expected[np.isfinite(expected)], rtol=1e-5)


@pytest.mark.parametrize(("size", "count"), [(1, 1), (16, 16), (273, 273), (4100, 150)])
def test_fps_picks_what_the_reference_does(size, count, random):
    # Few bits in each coordinate make every distance exact, so no choice hangs on a rounding.
    points = np.round(hostile(random, size).clip(-1e3, 1e3) * 16) / 16
    points = np.where(np.abs(points) > 50, np.inf, points)
    arguments = (
        points,
        count,
        np.maximum(random.integers(2 * size, size=12).clip(0, size), 1),
        random.integers(size, size=12),
    )
    found, wanted = (ops.farthest_point_sample(*arguments, implementation=name) for name in ("cpu", "xla"))
    np.testing.assert_array_equal(found, wanted)


def test_distances_that_overflow_are_in_bounds(random):
    points = (random.normal(size=(200, 3)).clip(-1, 1) * random.choice([1, 1e-42, 3e38], (200, 1))).astype(np.float32)
    assert sorted(ops.farthest_point_sample(points, 200, **CPU).tolist()) == list(range(200))
    distances, index = ops.knn(points, points, 5, **CPU)
    assert not distances[:, 0].any()
    assert ((index >= 0) & (index < 200)).all()


@pytest.mark.parametrize(("n", "m"), [(1, 1), (63, 130), (1500, 17)])
def test_chamfer_is_scipys(n, m, random):
    a, b = hostile(random, n), random.permutation(hostile(random, m))

    def one_way(x, y):
        return np.mean(KDTree(y).query(x)[0] ** 2) if finite(x).all() and finite(y).all() else np.nan

    wanted = np.array([[one_way(x, y) + one_way(y, x) for y in b] for x in a])
    np.testing.assert_allclose(ops.chamfer(a[:, None], b, **CPU), wanted, rtol=1e-4)
    with_gradient = jax.vjp(lambda a: ops.chamfer(a, b, **CPU), a)[0]
    np.testing.assert_allclose(with_gradient, wanted.diagonal(), rtol=1e-4)
    rows, columns = finite(a).all(1), finite(b).all(1)
    np.testing.assert_allclose(pairwise(a[rows], b[columns]), wanted[rows][:, columns], rtol=1e-4)


@pytest.mark.parametrize(("size", "kind"), [(1, "lion"), (17, "pointflow"), (300, "lion")])
def test_emd_is_the_references(size, kind, random):
    a, b = (np.where(np.abs(x) < 50, x / 6, np.nan) for x in (hostile(random, size), hostile(random, size)))
    lengths = np.where(np.arange(12) % 2, size, random.integers(size + 1, size=12))
    (found, gradient), (wanted, wanted_gradient) = (
        (values, backward(np.ones(12, np.float32))[0])
        for name in ("cpu", "xla")
        for values, backward in [jax.vjp(lambda a, name=name: emd(a, b, kind, lengths, implementation=name), a)]
    )
    np.testing.assert_allclose(found, wanted, rtol=2e-3, atol=1e-7)
    np.testing.assert_allclose(gradient, wanted_gradient, atol=0.02 * np.abs(wanted_gradient).max())


def test_one_large_cloud_is_shared_between_threads(random):
    cloud = hostile(random, 20_011)[9]
    cloud[5] = 1e9
    valid = cloud[finite(cloud)]
    wanted = KDTree(valid).query(valid, 3)[0] ** 2
    np.testing.assert_allclose(ops.knn(cloud, cloud, 3, **CPU)[0][finite(cloud)], wanted, rtol=1e-5)


@pytest.mark.parametrize("outliers", [[], [1e7], [1e7, -1e15, 3e38]])
def test_far_outliers_leave_the_tree_as_tight_as_it_was(outliers, random):
    """In index order, neighbours in the tree would lie 0.66 apart, and a search would visit every leaf."""
    cloud = np.concatenate([random.random((20_000, 3)), np.tile(outliers, (3, 1)).T]).astype(np.float32)
    assert cpu.runs("native.building")
    order = np.asarray(jax.jit(building.spatial_order)(cloud[None]))[0]
    assert sorted(order) == list(range(len(cloud)))
    assert np.linalg.norm(np.diff(cloud[order[order < 20_000]], axis=0), axis=1).mean() < 0.045
