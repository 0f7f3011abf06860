import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import softmax

from mlpcm_jax import ops
from mlpcm_jax.kernels.attention import gpu
from mlpcm_jax.ops import attention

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


@jax.custom_vjp
def flash(query, key, value):
    """Rounds where a fused kernel does, and like cuDNN's has only a reverse-mode derivative."""
    return flash_forward(query, key, value)[0]


def product(subscripts, a, b):
    return jnp.einsum(subscripts, a.astype("f4"), b.astype("f4"), precision="highest")


def flash_forward(query, key, value):
    weights = jax.nn.softmax(product("bqhd,bkhd->bhqk", query, key))
    result = product("bhqk,bkhd->bqhd", weights.astype("f2"), value).astype("f2")
    return result, (query, key, value, weights, result)


def flash_backward(saved, change):
    query, key, value, weights, result = saved
    rows = product("bqhd,bqhd->bhq", change, result)[..., None]
    logits = (weights * (product("bqhd,bkhd->bhqk", change, value) - rows)).astype("f2")
    by_query, by_key = product("bhqk,bkhd->bqhd", logits, key), product("bhqk,bqhd->bkhd", logits, query)
    by_value = product("bhqk,bqhd->bkhd", weights.astype("f2"), change)
    return by_query.astype("f2"), by_key.astype("f2"), by_value.astype("f2")


flash.defvjp(flash_forward, flash_backward)


def error(found, wanted):
    return np.linalg.norm(np.float32(found) - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("fused", [flash, gpu.cudnn], ids=["flash", "cudnn"])
@pytest.mark.parametrize(("value_size", "change_size"), [(1, 1), (1e6, 1e-12)])
def test_the_fused_path_has_every_gradient_right(random, fused, value_size, change_size):
    if fused is gpu.cudnn and jax.default_backend() != "gpu":
        pytest.skip("cuDNN needs a GPU")
    query, key, value, points = (array[None] for array in inputs(random, 512))
    halves = [jnp.asarray(x, jnp.bfloat16) for x in (query, key, value_size * value, change_size * value[:, ::-1])]

    @functools.partial(jax.jit, static_argnums=0)
    def both_passes(attend, query, key, value, change):
        result, pull = jax.vjp(attend, query, key, value, points + 50, DECAY[None])
        return result, *pull(change)

    found = both_passes(functools.partial(attention._through, fused), *halves)
    wanted = both_passes(attention._squared_reference, *(x.astype("f4") for x in halves))
    assert max(map(error, found, wanted)) < 0.02
    assert attention._matches_reference(fused, (300, 2, 16))


def test_the_fused_path_has_forward_mode_and_second_derivatives(random):
    *features, points = (jnp.asarray(array[None]) for array in inputs(random, 40))

    @functools.partial(jax.jit, static_argnums=0)
    def derivatives(attend):
        def loss(decay):
            return (attend(*features, points, decay[None]) ** 2).sum()

        twice_back = jax.grad(lambda decay: jax.grad(loss)(decay).sum())
        each = jax.vmap(jax.grad(loss))(np.stack([DECAY, DECAY / 2]))
        return jax.jacfwd(loss)(DECAY), jax.hessian(loss)(DECAY), twice_back(DECAY), each

    found, wanted = derivatives(functools.partial(attention._through, flash)), derivatives(attention._squared_reference)
    assert max(map(error, found, wanted)) < 0.02


def test_a_kernel_with_a_wrong_gradient_of_the_decay_fails_its_trial():
    def deaf(query, key, value):
        return flash(jnp.where(np.arange(32) < 16, query, jax.lax.stop_gradient(query)), key, value)

    with pytest.warns(UserWarning, match="mlpcm check"):
        assert not attention._matches_reference(deaf, (64, 2, 16))


def test_mixed_types_take_plain_jax(monkeypatch):
    monkeypatch.setattr(attention.dispatch, "accelerator", lambda: "gpu")
    assert attention.fused_kernel((64, 2, 16), jnp.bfloat16, jnp.bfloat16, jnp.float32) is None


def test_memory_is_not_quadratic():
    def loss(query, points):
        return ops.spatial_attention(query, query, query, points, jnp.ones(1)).sum()

    compiled = jax.jit(jax.grad(loss)).lower(jnp.zeros((16384, 1, 8)), jnp.zeros((16384, 3))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 16384**2
