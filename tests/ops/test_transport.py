import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from mlpcm_jax.metrics import emd
from mlpcm_jax.ops.chamfer_distance import scoring_chamfer

every_backend = pytest.mark.parametrize("backend", ["xla", "cpu", "pallas", "interpret_gpu", "interpret_tpu"])
approximate = pytest.mark.parametrize("kind", ["lion", "pointflow"])


def dense_plan(a, b, kind):
    """The approximate matching as published: in doubles, a round at a time, with the whole plan stored."""
    squared = cdist(a, b, "sqeuclidean")
    supply, capacity, plan = np.ones(len(a)), np.ones(len(b)), 0
    for sharpness in [4.0**e for e in range(7, -2, -1)] + [0] * (kind == "lion"):
        affinity = np.exp(-sharpness * squared)
        u = supply / (1e-9 + affinity @ capacity)
        offered = capacity * (u @ affinity)
        moved = u[:, None] * affinity * capacity * np.minimum(1, capacity / (offered + 1e-9))
        supply, capacity, plan = np.maximum(0, supply - moved.sum(1)), np.maximum(0, capacity - offered), plan + moved
    return plan


def check_value_and_gradient(backend, kind, a, b):
    plan = dense_plan(a, b, kind)

    def cost(a, b):
        return (plan * ((a[:, None] - b) ** 2).sum(-1) ** (1 if kind == "lion" else 0.5)).sum() / len(a)

    value, gradients = jax.value_and_grad(lambda a, b: emd(a, b, kind, implementation=backend), (0, 1))(a, b)
    wanted, wanted_gradients = jax.value_and_grad(cost, (0, 1))(a, b)
    assert float(value) == pytest.approx(float(wanted), rel=1e-3)
    np.testing.assert_allclose(gradients, wanted_gradients, atol=0.01 * np.abs(wanted_gradients).max())


@every_backend
@approximate
def test_value_and_gradient(backend, kind, random):
    check_value_and_gradient(backend, kind, *random.uniform(-0.4, 0.4, (2, 37, 3)).astype(np.float32))


@pytest.mark.parametrize("backend", ["xla", "cpu", "pallas"])
@pytest.mark.parametrize(("size", "spread"), [(1, 0.55), (1100, 0.4), (30, 0.55)])
def test_other_sizes(backend, size, spread, random):
    check_value_and_gradient(backend, "lion", *random.uniform(-spread, spread, (2, size, 3)).astype(np.float32))


@approximate
@pytest.mark.parametrize("unit", [1e-4, 1, 100])
@pytest.mark.parametrize("offset", [0, 3, 1000])
def test_any_scale_and_offset_is_near_the_exact_cost(kind, unit, offset, random):
    a, b = unit * random.uniform(-0.5, 0.5, (2, 256, 3)).astype(np.float32)
    b = b * np.float32([1, 0.5, 1]) + unit * offset
    table = cdist(a, b, "sqeuclidean" if kind == "lion" else "euclidean")
    value, gradient = jax.value_and_grad(emd)(a, b, kind)
    assert 0.95 < value / table[linear_sum_assignment(table)].mean() < (1.1 if offset else 2)
    assert not offset or (gradient < 0).all()


def test_worked_example():
    a = np.array([(0, 0, 0), (0.1, 0, 0), (0, 0.2, 0), (0, 0, 0.3)])
    b = np.array([(0.05, 0, 0), (0.1, 0.1, 0), (0.3, 0.2, 0), (0, -0.1, 0.2)])
    found = [emd(a, b), emd(b, a), emd(a, b, "pointflow"), emd(a, b, "exact"), emd(a + 5e6, b + 5e6, "exact")]
    np.testing.assert_allclose(found[:4], [0.04214403, 0.03521523, 0.1699617, 0.1478553], rtol=1e-4)
    assert float(found[4]) == pytest.approx(0.1478553, rel=1e-3)


def test_exact_is_scipys_assignment(random):
    a, b = random.normal(size=(3, 50, 3)).astype(np.float32), random.normal(size=(50, 3)).astype(np.float32)
    wanted = [table[linear_sum_assignment(table)].mean() for table in (cdist(cloud, b) for cloud in a)]
    np.testing.assert_allclose(emd(a, b, "exact"), wanted, rtol=1e-6)
    np.testing.assert_allclose(jax.jit(jax.vmap(lambda x: emd(x, b, "exact")))(a), wanted, rtol=1e-6)


@pytest.mark.parametrize("kind", ["lion", "pointflow", "exact"])
def test_degenerate_input(kind):
    same = jnp.ones((5, 3))
    value, gradient = jax.value_and_grad(emd)(same, same, kind)
    assert value == 0
    assert not gradient.any()
    assert jnp.isnan(emd(same.at[0, 0].set(jnp.nan), same, kind))
    with pytest.raises(ValueError, match="equal point counts"):
        emd(same, same[:4], kind)


@every_backend
def test_scoring_chamfer_far_from_the_origin(backend, random):
    a, b = (random.uniform(100, 101, (2, size, 3)).astype(np.float32) for size in (130, 21))
    wanted = [
        t.min(0).mean() + t.min(1).mean() for t in (cdist(x, y, "sqeuclidean") for x, y in zip(a, b, strict=True))
    ]
    np.testing.assert_allclose(scoring_chamfer(a, b, backend), wanted, rtol=1e-4)
