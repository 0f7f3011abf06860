"""Fused programs against plain JAX, run a primitive at a time, which is their reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("numba")

from mlpcm_jax import ops
from mlpcm_jax.kernels.fusion.cpu import ELEMENTWISE
from mlpcm_jax.ops import fusion

pytestmark = pytest.mark.skipif(jax.devices()[0].platform != "cpu", reason="only a CPU fuses")


def checked(function, *arguments, tolerance=1e-4):
    lowered = jax.jit(lambda *arrays: fusion.call("auto", function, *arrays)).lower(*arguments)
    assert "mlpcm_fused" in lowered.as_text()
    found, wanted = lowered.compile()(*arguments), jax.device_get(function(*arguments))
    for own, other in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert own.dtype == other.dtype
        scale = np.abs(other[np.isfinite(other)].astype(float)).max(initial=1e-2)
        np.testing.assert_allclose(own, other, rtol=tolerance, atol=tolerance * scale)


def normal(random, *shape):
    return random.normal(size=shape).astype(np.float32)


def test_every_elementwise_operation_on_ordinary_and_special_values(random):
    special = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 100, -100]
    a, b = (
        np.concatenate([grid.ravel(), 10 * normal(random, 319)]).astype("f4").reshape(1, 50, 8)
        for grid in np.meshgrid(special, special)
    )
    functions = {name: getattr(jax.lax, name) for name in ELEMENTWISE if hasattr(jax.lax, name) and name != "select_n"}
    binary = {"add", "sub", "mul", "div", "max", "min", "lt", "le", "gt", "ge", "eq", "ne"}

    def everything(a, b):
        one = jnp.exp(jnp.zeros_like(a))  # Makes what follows worth fusing.
        a, b = a * one, b * one
        results = {name: function(*(a, b)[: 1 + (name in binary)]) for name, function in functions.items()}
        logic = ((a < b) & (a > 0)) | ~(b >= 1)
        return results | {
            "logic": logic,
            "where": jnp.where(a > b, a, 2),
            "powers": a**3 + b**-2,
            "silu": jax.nn.silu(b),
        }

    found, wanted = jax.jit(lambda a, b: fusion.call("auto", everything, a, b))(a, b), everything(a, b)
    for name in wanted:
        np.testing.assert_allclose(found[name], wanted[name], rtol=2e-5, atol=3e-7, err_msg=name)


@pytest.mark.parametrize(("batch", "count", "width"), [(1, 16, 5), (3, 45, 33), (17, 17, 17), (70, 32, 8)])
def test_a_point_network_and_its_gradients(batch, count, width, random):
    index = random.integers(-2, count + 2, (batch, count, 3), np.int32)

    def loss(weights, points, condition):
        first, second, bias = weights
        hidden = jax.nn.silu(jax.nn.standardize(points @ first + bias) * (1 + condition[:, None]))
        pooled = jax.nn.silu(ops.gather(hidden, index) @ second).max(2)
        whole = pooled.max(1, keepdims=True) + pooled.mean((0, 1))
        query, key, value = (x.reshape(batch, count, 1, width) for x in (hidden, pooled, pooled - whole))
        mixed = ops.spatial_attention(query, key, value, points, jnp.ones(1))
        return jnp.square(mixed[:, :, 0] + hidden).mean()

    weights = normal(random, 3, width), normal(random, width, width) / width**0.5, normal(random, width)
    checked(jax.value_and_grad(loss, (0, 1, 2)), weights, normal(random, batch, count, 3), normal(random, batch, width))


_STEPS = [
    lambda x, y: jnp.sin(x) * y[:, :, :1],
    lambda x, y: x - x.mean(1, keepdims=True),
    lambda x, y: x + y.mean(0),
    lambda x, y: x * y[0, 0],
    lambda x, y: jnp.concatenate([x[..., ::2], y[..., 1::2]], -1),
    lambda x, y: jnp.pad(x[..., 3:], [(0, 0), (0, 0), (1, 2)], constant_values=0.5),
    lambda x, y: jnp.stack([x, y], 2).mean(2),
    lambda x, y: jnp.stack([x, y], 1).max(1),
    lambda x, y: x.swapaxes(1, 2) + y,
    lambda x, y: x.swapaxes(0, 1) * jnp.cos(y),
    lambda x, y: x @ y / 4,
    lambda x, y: jnp.einsum("bij,bik->bjk", x, y) / 4,
    lambda x, y: x @ jnp.einsum("bij,bik->kj", x, y) / 64,
    lambda x, y: x @ y[0, :, ::-1] / 4 + y,
    lambda x, y: jnp.where(x > 0.1, x, jax.nn.sigmoid(y)),
    lambda x, y: jnp.broadcast_to(x, (16, *x.shape)).mean(1) - x * y,
    lambda x, y: x.reshape(16, 16, 4, 4).swapaxes(2, 3).reshape(x.shape),
    lambda x, y: jnp.concatenate(jnp.split(x, [5], -1)[::-1], -1) + jnp.roll(y, 1, 1),
    lambda x, y: jax.nn.softmax(x, 2) + jax.nn.softmax(y, 1),
]


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_whose_axes_all_have_one_size(seed):
    """Nothing but a primitive's own parameters can then tell the batch, the points and the features apart."""
    random = np.random.default_rng(seed)
    steps = [(_STEPS[i], random.integers(3)) for i in random.permutation(len(_STEPS))[:12]]

    def program(*values):
        for step, other in steps:
            result = step(values[0], values[other] + 0.01)
            values = (result * jax.lax.rsqrt(1 + result * result / 4), *values[:2])  # Bounded, so roundings stay small.
        return jnp.sin(values[0]).sum(), values[1]

    checked(jax.value_and_grad(program, (0, 1, 2), has_aux=True), *normal(random, 3, 16, 16, 16), tolerance=1e-3)


def test_a_fold_is_a_scan(random):
    weights, state, times = normal(random, 2, 9, 9) / 3, normal(random, 2, 40, 9), normal(random, 5, 9)

    def run(implementation, weights, state):
        def step(state, time):
            return jnp.sin(state @ (weights[0] + weights[1].T) + jnp.tanh(time @ weights[1]))

        return fusion.fold(implementation, step, state, times)

    np.testing.assert_allclose(
        *(jax.jit(run, static_argnums=0)(name, weights, state) for name in ("auto", "xla")), atol=1e-5
    )
