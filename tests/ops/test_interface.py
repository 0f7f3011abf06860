"""Arguments, transformations, and how "auto" chooses."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from mlpcm_jax import ops
from mlpcm_jax.ops import dispatch, neighbours
from mlpcm_jax.ops.voxels import voxelize_and_convolve

CLOUD = np.zeros((10, 3), np.float32)


def every_operation(a, b, backend):
    grid = ops.voxelize(a, a, 3, implementation=backend)
    return (
        ops.farthest_point_sample(a, 4, implementation=backend),
        *ops.knn(a, b, 2, implementation=backend),
        ops.chamfer(a, b, implementation=backend),
        ops.interpolate(a, b, b, implementation=backend),
        grid,
        ops.devoxelize(a, grid),
    )


@pytest.mark.parametrize("backend", ["xla", "auto", "pallas"])
def test_batch_axes_broadcast_like_vmap(backend, random):
    a, b = (random.normal(size=shape).astype(np.float32) for shape in [(2, 3, 20, 3), (3, 9, 3)])
    single = jax.jit(lambda a, b: every_operation(a, b, backend))
    mapped = jax.jit(jax.vmap(jax.vmap(single), (0, None)))(a, b)
    for whole, by_vmap, one in zip(single(a, b), mapped, single(a[1, 2], b[2]), strict=True):
        np.testing.assert_allclose(whole, by_vmap, atol=1e-5)
        np.testing.assert_allclose(whole[1, 2], one, atol=1e-5)


@pytest.mark.parametrize(("batch", "picks"), [((), ()), ((), (4, 2)), ((2,), (4,)), ((2, 3), ()), ((2, 3), (4, 2))])
def test_gather_takes_any_leading_axes(batch, picks, random):
    rows, index = random.normal(size=(5, *batch, 7, 2)).astype("f4"), random.integers(7, size=(5, *batch, *picks))
    wanted = np.array([rows[i][index[i]] for i in np.ndindex(5, *batch)]).reshape(*index.shape, 2)
    np.testing.assert_array_equal(ops.gather(rows[0], index[0]), wanted[0])
    np.testing.assert_array_equal(jax.vmap(ops.gather)(rows, index), wanted)
    np.testing.assert_array_equal(ops.gather(rows[:1], index)[0], wanted[0])


def test_an_empty_batch_gives_empty_results():
    clouds = np.zeros((0, 10, 3), np.float32)
    assert [len(result) for result in every_operation(clouds, clouds, "pallas")] == [0] * 7


def test_half_precision_features_keep_their_type():
    features = jnp.ones((10, 2), jnp.bfloat16)
    grid = ops.voxelize(CLOUD, features, 2)
    assert (
        grid.dtype == ops.devoxelize(CLOUD, grid).dtype == ops.interpolate(CLOUD, CLOUD, features).dtype == "bfloat16"
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.knn(CLOUD, CLOUD, 11), "k=11 is more than the 10 points"),
        (lambda: ops.knn(CLOUD, CLOUD, 0), "k must be at least 1"),
        (lambda: ops.knn(CLOUD, CLOUD, 2.0), "k must be a Python integer"),
        (lambda: ops.farthest_point_sample(CLOUD, 11), "count=11 is more than"),
        (lambda: ops.farthest_point_sample(CLOUD.T, 2), r"shape \(..., N, 3\)"),
        (lambda: ops.chamfer(CLOUD, CLOUD[:0]), "b has no points"),
        (lambda: ops.chamfer(np.zeros((2, 5, 3)), np.zeros((3, 5, 3))), "do not broadcast"),
        (lambda: ops.chamfer(CLOUD, CLOUD, implementation="triton"), "implementation must be one of"),
        (lambda: ops.knn(CLOUD, CLOUD, 2, 11), "lengths must be from 0 to 10, not 11"),
        (lambda: ops.knn(CLOUD, CLOUD, 2, [2.5]), "lengths must hold integers"),
        (lambda: ops.knn(np.zeros((2, 5, 3), "f4"), CLOUD, 2, [1, 2, 3]), "do not broadcast"),
        (lambda: ops.farthest_point_sample(CLOUD, 2, start=-1), "start must be from 0 to 9"),
        (lambda: ops.ball_query(CLOUD, CLOUD, -1, 2), "radius must be at least 0"),
        (lambda: ops.chamfer(CLOUD, CLOUD, np.array([3, 4])), "lengths must be a pair"),
        (lambda: ops.normals(CLOUD, 2), "k must be at least 3"),
        (lambda: ops.gather(CLOUD, CLOUD), "index must hold integers"),
        (lambda: ops.gather(np.zeros((2, 5, 3)), np.zeros((3, 4), int)), "do not broadcast"),
        (lambda: ops.voxelize(CLOUD, CLOUD[:9], 4), "a row a point"),
        (lambda: ops.voxelize(CLOUD, CLOUD, 2000), "resolution must be at most"),
        (lambda: ops.devoxelize(CLOUD, np.zeros((2, 3, 3, 1))), "grid must have shape"),
    ],
)
def test_impossible_requests_name_their_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("fault", [None, "crashes", "is wrong"])
def test_auto_takes_a_kernel_only_if_it_works(fault, monkeypatch, random):
    reference = neighbours._FPS.backend("reference")

    def stand_in(points, count):
        if fault == "crashes":
            raise RuntimeError("no such instruction")
        return jnp.bitwise_xor(reference(points, count), int(fault == "is wrong"))

    monkeypatch.setattr(dispatch, "accelerator", lambda: "gpu")
    monkeypatch.setattr(dispatch, "_warned", set())
    monkeypatch.setattr("mlpcm_jax.kernels.fps.gpu.farthest_point_sample", stand_in)
    dispatch._matches_reference.cache_clear()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for size in (30, 31):
            function = jax.jit(lambda points: neighbours._FPS("auto", points, count=5))
            lowered = function.trace(random.normal(size=(1, size, 4))).lower(lowering_platforms=("cuda",))
            assert ("stablehlo.xor" in lowered.as_text()) == (fault is None)
    dispatch._matches_reference.cache_clear()
    assert sum("takes the XLA path" in str(warning.message) for warning in said) == (fault is not None)


@pytest.mark.parametrize("size", [40, 300])
@pytest.mark.parametrize("implementation", ["auto", "xla"])
def test_convolving_at_the_points_equals_scipy_on_the_grid(size, implementation, random):
    points, features, kernel = (
        random.normal(size=s).astype("f4") for s in ((2, size, 3), (2, size, 2), (3, 3, 3, 2, 4))
    )
    grid = np.asarray(ops.voxelize(points, features, 5))
    wanted = [[ndimage.correlate(one, kernel[..., d], mode="constant")[..., 1] for d in range(4)] for one in grid]
    with jax.default_matmul_precision("highest"):
        found = voxelize_and_convolve(points, features, kernel, 5, implementation)
    np.testing.assert_allclose(found, np.moveaxis(wanted, 1, -1), atol=1e-4)
