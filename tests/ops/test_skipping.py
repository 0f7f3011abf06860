"""The accelerators' kernels leave out most pairs, and none that matters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import shared
from jax.extend.core import jaxprs_in_params
from scipy.spatial import cKDTree

from mlpcm_jax import ops
from mlpcm_jax.kernels import gpu_walk, ordering
from mlpcm_jax.kernels.fusion import hoisting
from mlpcm_jax.ops.chamfer_distance import scoring_chamfer
from mlpcm_jax.ops.transport import emd


def visited(visits):
    return sum(int(x.leaves.sum()) for x in visits) * gpu_walk.LEAF * 128 / sum(x.pairs for x in visits)


def test_the_curve_steps_from_each_cell_to_a_neighbour(random):
    cells = random.permutation(np.indices((8, 8, 8)).reshape(3, -1).T).astype(np.float32)
    cloud = np.vstack([np.full((1, 3), np.nan), cells + 0.5, [[0, 0, 0], [8, 8, 8]]]).astype(np.float32)
    order = np.asarray(ordering.spatial_order(cloud[None]))[0]
    assert order[-1] == 0
    assert (np.abs(np.diff(cloud[order[(order > 0) & (order <= 512)]], axis=0)).sum(1) == 1).all()


@pytest.mark.parametrize("k", [1, 5, 35])
def test_the_gpu_s_walk_finds_the_neighbours_in_a_tree_of_two_levels(random, k):
    """Clusters with many duplicates, an outlier, and missing points."""
    points = (random.normal(size=(20, 1, 3)) * 9 + random.normal(size=(20, 450, 3))).reshape(-1, 3).round().astype("f4")
    queries, points[0], points[1::97] = points[::9] + 0.25, 500, np.nan
    with gpu_walk.counting() as visits:
        distances, index = map(np.asarray, ops.knn(queries, points, k, implementation="interpret_gpu"))
    wanted = cKDTree(np.nan_to_num(points, nan=1e6)).query(queries, np.arange(1, k + 1))[0] ** 2
    np.testing.assert_allclose([distances, ((points[index] - queries[:, None]) ** 2).sum(-1)], [wanted] * 2, rtol=1e-5)
    assert (np.diff(np.sort(index)) > 0).all()
    assert visited(visits) < 0.4


def test_one_small_cloud_is_searched_in_parts(random):
    queries, points = random.normal(size=(9, 3)), random.normal(size=(520, 3))
    with gpu_walk.counting() as visits:
        search = jax.jit(lambda: ops.knn(queries, points, 9, implementation="interpret_gpu")[1])
        index = search.lower().compile({"xla_disable_hlo_passes": "fusion"})()
    np.testing.assert_array_equal(index, cKDTree(points).query(queries, 9)[1])
    assert len(visits[0].leaves) == 3


def test_the_simulator_agrees_on_a_sorted_tree_of_two_levels(random):
    points = random.random((4200, 3), np.float32) * np.float32([50, 1, 1])
    queries = random.random((256, 3), np.float32) + np.float32([45, 0, 0])
    distances, index = ops.knn(queries, points, 1, implementation="interpret_gpu")
    wanted = cKDTree(points).query(queries)
    np.testing.assert_allclose(distances[:, 0], wanted[0] ** 2, rtol=1e-4)
    np.testing.assert_array_equal(index[:, 0], wanted[1])


def test_a_sweep_of_100_000_points_is_searched_in_under_a_twentieth_of_its_pairs(random):
    sweep = np.load(shared("data/lidar/other/street_128_beams.npy"))[:, :3].astype(np.float32)
    a, b = random.permutation(sweep[sweep.any(1)])[:200_000].reshape(2, -1, 3)
    with gpu_walk.counting() as visits:
        found = ops.chamfer(a, b, implementation="interpret_gpu")
    np.testing.assert_allclose(found, sum((cKDTree(y).query(x)[0] ** 2).mean() for x, y in ((a, b), (b, a))), rtol=1e-4)
    assert visited(visits) < 0.05


def test_the_tpu_s_tiles_give_the_reference_s_values_on_sorted_clouds(random):
    a, b = (random.random((2, 1, 4200, 3)) * [1, 0.05, 0.05]).astype(np.float32)
    a, b = (ordering.rows(x, ordering.spatial_order(x)) for x in (a, b))
    for operation in (ops.chamfer, scoring_chamfer, lambda x, y, **options: emd(x[:, ::3], y[:, ::3], **options)):
        np.testing.assert_allclose(operation(a, b, implementation="pallas"), operation(a, b), rtol=1e-3)


def kernels_of(function, *shape):
    def equations(jaxpr):
        for equation in jaxpr.eqns:
            yield equation
            for inner in jaxprs_in_params(equation.params):
                yield from equations(inner)

    program = jax.make_jaxpr(function)(jax.ShapeDtypeStruct(shape, np.float32)).jaxpr
    calls = [equation for equation in equations(program) if equation.primitive.name == "pallas_call"]
    assert calls
    return [(call, list(equations(call.params["jaxpr"]))) for call in calls]


def test_scoring_gives_a_tpu_no_short_last_axis_to_pad():
    for call, _ in kernels_of(
        lambda x: scoring_chamfer(x, x, "interpret_tpu") + emd(x, x, implementation="interpret_tpu"), 4, 2048, 3
    ):
        assert all(var.aval.shape[-1] % 128 == 0 for var in call.invars + call.outvars if var.aval.ndim > 1)


def test_the_tpu_s_sampling_has_no_vector_of_one_element():
    ((_, inside),) = kernels_of(lambda x: ops.farthest_point_sample(x, 9, implementation="interpret_tpu"), 1, 2048, 3)
    assert (1, 1) not in {var.aval.shape for equation in inside for var in equation.outvars}


def test_a_loop_keeps_only_what_depends_on_its_state(random):
    weights, start = random.normal(size=(2, 4, 4)).astype(np.float32)

    def run(weights, fold):
        return fold(lambda x, i: jnp.tanh(x @ jnp.exp(weights) + jnp.sin(i)), start, jnp.arange(5.0))

    (loop,) = (x for x in jax.make_jaxpr(lambda w: run(w, hoisting.fold))(weights).eqns if x.primitive.name == "scan")
    assert [x.primitive.name for x in loop.params["jaxpr"].eqns] == ["dot_general", "add", "tanh"]
    np.testing.assert_allclose(
        run(weights, hoisting.fold), run(weights, lambda *x: ops.fusion.fold("xla", *x)), atol=1e-5
    )
