"""Padded batches and points that are not finite, on every backend. Each is held to SciPy on the valid rows alone."""

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from test_backends import lattice, slow_fps

from mlpcm_jax import ops
from mlpcm_jax.metrics import emd

backends = pytest.mark.parametrize("backend", ["xla", "cpu", "pallas"])
LENGTHS = np.array([40, 23, 2, 1])


@pytest.fixture
def padded(random):
    """Padding is the worst that it could be: NaN, infinite, or in the middle of the cloud."""
    clouds = lattice(random, 4, 40)
    clouds[1, 23:], clouds[2, 2:9], clouds[3, 1::2] = np.nan, np.inf, 0
    return clouds


def holed(cloud):
    """The cloud with missing returns, the first row among them, and where its own rows now are."""
    rows = np.insert(cloud, [0, 7, 7, 20], [[np.nan] * 3, [0, np.inf, 0], [-np.inf, 0, 0], [0, 0, -np.nan]], 0)
    return rows, np.flatnonzero(np.isfinite(rows).all(1))


@pytest.mark.parametrize("backend", ["xla", "cpu", "pallas", "interpret_gpu"])
def test_fps_of_a_padded_batch_from_chosen_starts(backend, padded):
    starts = np.array([17, 22, 1, 0])
    found = ops.farthest_point_sample(padded, 6, LENGTHS, starts, implementation=backend)
    wanted = [slow_fps(cloud[:n], min(n, 6), start) for cloud, n, start in zip(padded, LENGTHS, starts, strict=True)]
    np.testing.assert_array_equal(found, [np.resize(picks, 6) for picks in wanted])


@backends
def test_fps_takes_missing_returns_last(backend, random):
    cloud = np.tile(lattice(random, 15), (2, 1))
    rows, places = holed(cloud)
    found = ops.farthest_point_sample(rows, len(rows), implementation=backend)
    np.testing.assert_array_equal(found, [*places[slow_fps(cloud, 30)], 0, 8, 9, 23])


@backends
@pytest.mark.parametrize("radius", [None, 6.0, 0.0])
def test_neighbours_in_a_padded_batch(backend, radius, padded, random):
    queries = np.concatenate([lattice(random, 4, 8), padded[:, :1]], 1)
    if radius is None:
        found = ops.knn(queries, padded, 5, LENGTHS, implementation=backend)
    else:
        found = ops.ball_query(queries, padded, radius, 5, LENGTHS, implementation=backend)
    for own, cloud, n, distances, index in zip(queries, padded, LENGTHS, *found, strict=True):
        table = np.pad(cdist(own, cloud[:n], "sqeuclidean"), [(0, 0), (0, 5)], constant_values=np.inf)
        wanted = np.sort(table)[:, :5]
        wanted[wanted > (np.inf if radius is None else radius**2)] = np.inf
        np.testing.assert_array_equal(distances, wanted)
        np.testing.assert_array_equal(
            index, np.where(wanted < np.inf, table.argsort()[:, :5], table.argmin(1)[:, None])
        )


@backends
def test_missing_returns_change_no_other_points_result(backend, random):
    cloud, features = lattice(random, 30), random.normal(size=(34, 3)).astype(np.float32)
    (rows, places), on = holed(cloud), {"implementation": backend}
    missing = ~np.isin(np.arange(34), places)

    def everything(points, features):
        grid = ops.voxelize(points, features, 3, **on)
        each = ops.knn(points, points, 4, **on)[0], ops.interpolate(points + 0.25, points, features, **on)
        return grid, (*each, np.abs(ops.normals(points, 6, **on)), ops.devoxelize(points, grid))

    (grid, found), (wanted_grid, wanted) = (
        everything(rows, np.where(missing[:, None], np.nan, features)),
        everything(cloud, features[places]),
    )
    np.testing.assert_allclose(grid, wanted_grid, atol=1e-6)
    for own, other, of_missing in zip(found, wanted, (np.nan, 0, np.nan, 0), strict=True):
        np.testing.assert_allclose(own[places], other, atol=1e-5)
        np.testing.assert_array_equal(own[missing], of_missing)
    assert np.isin(ops.knn(rows, rows, 34, **on)[1], places).all()

    gradient = jax.grad(lambda points: ops.knn(cloud + 0.25, points, 3, **on)[0].sum())
    np.testing.assert_allclose(gradient(rows)[places], gradient(cloud), rtol=1e-5)
    assert not gradient(rows)[missing].any()


@backends
@pytest.mark.parametrize("kind", ["chamfer", "root", "lion", "pointflow", "exact"])
def test_distances_and_their_gradients_leave_padding_out(backend, kind, padded, random):
    a, b = padded / 16, np.where(np.isfinite(padded), lattice(random, 4, 40) / 16, padded)
    is_chamfer = kind in ("chamfer", "root")
    b_lengths = np.array([7, 23, 1, 1]) if is_chamfer else LENGTHS

    def distance(a, b, lengths=None, backend="xla"):
        if is_chamfer:
            return ops.chamfer(a, b, lengths, squared=kind == "chamfer", implementation=backend)
        return emd(a, b, kind, lengths, implementation="auto" if kind == "exact" else backend)

    values = distance(a, b, (LENGTHS, b_lengths), backend)
    gradients = jax.jit(jax.grad(lambda a, b, *n: distance(a, b, n, backend).sum(), (0, 1)))(a, b, LENGTHS, b_lengths)
    for i, sizes in [*enumerate(zip(LENGTHS, b_lengths, strict=True))][1:3]:
        value, wanted = jax.value_and_grad(distance, (0, 1))(a[i, : sizes[0]], b[i, : sizes[1]])
        assert values[i] == pytest.approx(float(value), rel=1e-3)
        for own, other, n in zip(gradients, wanted, sizes, strict=True):
            np.testing.assert_allclose(own[i, :n], other, atol=1e-2 * np.abs(other).max())
            assert not own[i, n:].any()
    one_too_many = np.array([0, 24, 3, 1])
    assert np.isnan(distance(a, b, (one_too_many, one_too_many), backend)).tolist() == [True, True, True, False]


@backends
def test_features_leave_padding_out(backend, padded, random):
    queries, on = lattice(random, 9), {"implementation": backend}
    grids = ops.voxelize(padded, padded, 3, LENGTHS, **on)
    found = grids, ops.interpolate(queries, padded, padded, LENGTHS, **on), ops.devoxelize(padded, grids, LENGTHS)
    for i, n in [*enumerate(LENGTHS)][1:]:
        cloud = padded[i, :n]
        np.testing.assert_allclose(found[0][i], ops.voxelize(cloud, cloud, 3), atol=1e-5)
        np.testing.assert_allclose(found[1][i], ops.interpolate(queries, cloud, cloud), atol=1e-5)
        np.testing.assert_allclose(
            found[2][i], np.pad(ops.devoxelize(cloud, grids[i]), [(0, 40 - n), (0, 0)]), atol=1e-5
        )


def test_map_coordinates_keep_their_detail_beside_padding_and_missing_returns(random):
    cloud = lattice(random, 50, spread=40).astype(float)
    rows = np.concatenate([np.full((1, 3), np.nan), cloud + 5_200_000, np.zeros((200, 3))])
    np.testing.assert_array_equal(
        ops.knn(rows, rows, 3, 51)[0][1:51], np.sort(cdist(cloud, cloud, "sqeuclidean"))[:, :3]
    )
