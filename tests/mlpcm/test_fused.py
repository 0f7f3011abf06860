"""The networks as a CPU runs them, against plain XLA, JAX's own derivatives, and Optax."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from conftest import perturbed, stages, tiny_config

import mlpcm_jax as mj
from mlpcm_jax.layers import normalize, silu
from mlpcm_jax.ops import fusion
from mlpcm_jax.training.muon import is_hidden_matrix, muon
from mlpcm_jax.training.packing import Packed, packed_like, unpacked
from mlpcm_jax.training.stage import Inputs


def test_the_shipped_chair_samples_as_it_does_in_plain_xla():
    chair = mj.load("chair")
    plain = mj.Model(dataclasses.replace(chair.config, implementation="xla"), chair.normalization, chair.weights)
    # A rounding may change a point's neighbours, and so move that point.
    assert np.quantile(np.abs(chair.sample(2, steps=1) - plain.sample(2, steps=1)), 0.99) < 1e-5


@pytest.mark.thorough
def test_the_priors_gradient_is_that_of_plain_xla(random):
    changes = {
        "model__latents__super_points": (16,),
        "model__denoiser__grids": (4,),
        "model__denoiser__up_blocks": (1,),
    }
    vae, prior, *_ = stages(tiny_config(**changes))
    points, key = random.normal(size=(3, 128, 3)).astype(np.float32), jax.random.key(0)
    frozen = perturbed(jax.jit(vae.init)({}, points, key))
    params = perturbed(jax.jit(prior.init)(frozen, points, key))
    both = jax.value_and_grad(lambda params, points: prior.loss(frozen | params, Inputs(points, None, key, 0, {}))[0])
    found, wanted = (
        jax.jit(fusion.call, static_argnums=(0, 1))(name, both, params, points) for name in ("auto", "xla")
    )
    for own, other in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert np.linalg.norm(own - other) <= 1e-3 * np.linalg.norm(other) + 1e-7


@pytest.mark.parametrize(("ours", "theirs"), [(normalize, jax.nn.standardize), (silu, jax.nn.silu)])
def test_hand_written_derivatives_are_jaxs(ours, theirs, random):
    row = 3 * random.normal(size=7).astype(np.float32)
    for derive in (lambda function: function, jax.jacrev, jax.hessian):
        np.testing.assert_allclose(jax.jit(derive(ours))(row), jax.jit(derive(theirs))(row), atol=1e-5)


@pytest.mark.parametrize("implementation", ["auto", "xla"])
def test_muon_is_optaxs(implementation, random):
    shapes = {"square": (40, 40), "wide": (33, 70), "tall": (70, 33), "thin": (3, 40), "bias": (40,)}
    params = {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    gradient = perturbed(params) | {"square": np.zeros((40, 40), np.float32)}  # As behind a layer that starts at zero.
    options = {"beta": 0.9, "consistent_rms": 0.3}
    matrices = {
        name: optax.contrib.MuonDimensionNumbers() if name in ("square", "wide", "tall") else None for name in shapes
    }
    ours, theirs = (
        muon(implementation, **options),
        optax.contrib.muon(1.0, muon_weight_dimension_numbers=matrices, **options),
    )
    packed = Packed.of(params, is_hidden_matrix)
    with jax.default_matmul_precision("highest"):
        found = jax.jit(ours.update)(packed.holding(gradient), ours.init(packed), packed)
        wanted = jax.jit(theirs.update)(gradient, theirs.init(params), params)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), unpacked(found), wanted)
    jax.tree.map(np.testing.assert_array_equal, packed_like(found, unpacked(found)), found)
