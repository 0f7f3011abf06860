"""What can be known of a TPU run without a TPU."""

import math

import jax
import jax.numpy as jnp
import pytest
from conftest import checked, stages
from jax.extend.core import jaxprs_in_params
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, use_abstract_mesh

from mlpcm_jax import ops, presets
from mlpcm_jax.mlpcm import sampling
from mlpcm_jax.ops.chamfer_distance import scoring_chamfer
from mlpcm_jax.ops.transport import emd
from mlpcm_jax.training.estimate import step_arguments
from mlpcm_jax.training.packing import unpacked
from mlpcm_jax.training.step import train_step

CHIPS = {"v4": ("TPU v4", 2), "v5e": ("TPU v5 lite", 1), "v5p": ("TPU v5p", 2), "v6e": ("TPU v6 lite", 1)}
PODS = [
    pytest.param(chip, count, marks=pytest.mark.thorough if (chip, count) == ("v5e", 64) else pytest.mark.slow)
    for chip in CHIPS
    for count in (8, 64, 256)
]
VMEM = 16 * 2**20  # All that a v4 core has.


@pytest.mark.parametrize(("chip", "count"), PODS)
def test_paper_size_steps_and_sampler_export(chip, count):
    config = presets.load("shapenet:chair")
    config.model.update(implementation="pallas", precision="bfloat16")
    config.vae.batch = config.prior.batch = config.distill.batch = max(128, count)
    config = checked(config)
    mesh = AbstractMesh((count,), ("data",), (AxisType.Auto,), abstract_device=AbstractDevice(*CHIPS[chip], "tpu"))

    def exports(function, *arguments):
        exported = jax.export.export(function, platforms=["tpu"])(*arguments)
        assert exported.nr_devices == count
        assert "tpu_custom_call" in exported.mlir_module()

    weights = {}
    with use_abstract_mesh(mesh):
        for stage in stages(config):
            state, frozen, points, _ = step_arguments(stage, weights, mesh)
            exports(train_step, stage, state, frozen, points)
            weights = frozen | unpacked.eval_shape(state.params)
        numbers = jax.ShapeDtypeStruct((count,), jnp.int32, sharding=points.sharding)
        exports(
            sampling.generate,
            config.model,
            weights,
            jax.ShapeDtypeStruct((2,), jnp.uint32),
            numbers,
            "consistency",
            4,
        )


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def tiled_bytes(aval):
    *leading, rows, columns = (1, 1, *aval.shape)
    return 4 * math.prod(leading) * 8 * math.ceil(rows / 8) * 128 * math.ceil(columns / 128)


def vmem_bytes(kernel):
    """Every block twice, as the pipeline holds it, and six of the largest value computed."""
    values = [var.aval for equation in equations(kernel) for var in equation.outvars]
    return 2 * sum(tiled_bytes(ref.aval) for ref in kernel.invars) + 6 * max(map(tiled_bytes, values))


@pytest.mark.parametrize("size", [2048, 8192, 100_000])
def test_every_kernel_fits_vmem(size):
    def everything(x):
        options = {"implementation": "pallas"}
        return (
            ops.farthest_point_sample(x, 2048, **options),
            [ops.knn(x, x, k, **options) for k in (3, 32, 2048)],
            ops.chamfer(x, x, **options),
            ops.voxelize(x, jnp.tile(x, 200), 32, **options),
            scoring_chamfer(x, x, **options),
            jax.grad(lambda x: emd(x, x, **options).sum())(x),
        )

    program = jax.make_jaxpr(everything)(jax.ShapeDtypeStruct((16, size, 3), jnp.float32))
    kernels = [
        equation.params["jaxpr"] for equation in equations(program.jaxpr) if equation.primitive.name == "pallas_call"
    ]
    assert len(kernels) >= 10
    assert max(map(vmem_bytes, kernels)) <= VMEM
