import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import softmax

from mlpcm_jax import ops
from mlpcm_jax.kernels.attention import gpu

DECAY = np.array([0.3, 20], np.float32)


def inputs(random, size):
    return *random.normal(size=(3, size, 2, 16)).astype(np.float32), random.normal(size=(size, 3)).astype(np.float32)


def equation_9(query, key, value, points, metric):
    logits = np.einsum("qhd,khd->hqk", query, key) / 4 - DECAY[:, None, None] * cdist(points, points, metric)
    return np.einsum("hqk,khd->qhd", softmax(logits, -1), value)


@pytest.mark.parametrize(("size", "metric"), [(40, "sqeuclidean"), (40, "euclidean"), (600, "sqeuclidean")])
def test_is_equation_9(random, size, metric):
    arrays = inputs(random, size)
    with jax.default_matmul_precision("highest"):
        found = ops.spatial_attention(*arrays, DECAY, squared=metric == "sqeuclidean")
    np.testing.assert_allclose(found, equation_9(*arrays, metric), atol=1e-4)


@pytest.mark.parametrize("squared", [True, False])
def test_favours_near_points(squared):
    points = jnp.arange(6.0)[:, None] * jnp.ones(3) / 3
    blank, attend = jnp.zeros((6, 1, 6)), functools.partial(ops.spatial_attention, squared=squared)
    weights = attend(blank, blank, jnp.eye(6)[:, None], points, jnp.ones(1))[0, 0]
    assert (jnp.diff(weights) < 0).all()
    assert jnp.isfinite(jax.grad(lambda p: attend(blank, blank, blank + 1, p, jnp.ones(1)).sum())(points)).all()


@pytest.mark.parametrize("library", ["xla", "cudnn"])
def test_distance_folds_into_bfloat16_channels(random, library):
    if library == "cudnn" and jax.default_backend() != "gpu":
        pytest.skip("cuDNN needs a GPU")
    *features, points = inputs(random, 512)
    features = [jnp.asarray(array, jnp.bfloat16) for array in features]
    found = jax.jit(gpu.attention, static_argnums=5)(*(a[None] for a in (*features, points + 50, DECAY)), library)
    wanted = equation_9(*(np.asarray(array, np.float32) for array in features), points, "sqeuclidean")
    np.testing.assert_allclose(np.asarray(found[0], np.float32), wanted, atol=0.04)


def test_memory_is_not_quadratic():
    def loss(query, points):
        return ops.spatial_attention(query, query, query, points, jnp.ones(1)).sum()

    compiled = jax.jit(jax.grad(loss)).lower(jnp.zeros((16384, 1, 8)), jnp.zeros((16384, 3))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 16384**2
