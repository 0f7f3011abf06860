"""Every kernel lowers for the hardware that it is written for, which needs none of that hardware."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding, PartitionSpec, use_abstract_mesh

from mlpcm_jax import ops
from mlpcm_jax.ops.chamfer_distance import scoring_chamfer
from mlpcm_jax.ops.transport import emd

PALLAS = {"implementation": "pallas"}
OPERATIONS = {
    "fps": lambda x: ops.farthest_point_sample(x, min(x.shape[1], 1000), **PALLAS),
    "knn": lambda x: ops.knn(x, x, min(x.shape[1], 3), **PALLAS),
    "chamfer": jax.grad(lambda x: ops.chamfer(x, x[:, ::2] + 1, **PALLAS).sum()),
    "voxelize": jax.grad(lambda x: (ops.voxelize(x, x, 32, **PALLAS) ** 2).sum()),
    "emd": jax.value_and_grad(lambda x: (emd(x, x + 1, **PALLAS) + emd(x, x + 1, "pointflow", **PALLAS)).sum()),
    "scoring_chamfer": lambda x: scoring_chamfer(x, x[:, ::2] + 1, **PALLAS),
}
CASES = [
    *(
        pytest.param(operation, size, id=f"{name}-{size}")
        for name, operation in OPERATIONS.items()
        for size in (1, 1999, 100_000)
    ),
    *(pytest.param(lambda x, k=k: ops.knn(x, x, k, **PALLAS), 2048, id=f"knn-k{k}") for k in (32, 100)),
    pytest.param(lambda x: ops.voxelize(x, jnp.tile(x, 100), 5, **PALLAS), 777, id="voxelize-wide"),
    pytest.param(jax.vmap(lambda x: ops.voxelize(x, x, 4, **PALLAS)), 777, id="vmap"),
]


@pytest.mark.parametrize(("operation", "size"), CASES)
def test_lowers_for_cuda(operation, size):
    traced = jax.jit(operation).trace(jax.ShapeDtypeStruct((3, size, 3), jnp.float32))
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(("kind", "cores"), [("TPU v4", 2), ("TPU v6 lite", 1)])
@pytest.mark.parametrize(("operation", "size"), CASES[:-1])
def test_exports_for_a_tpu_mesh(operation, size, kind, cores):
    mesh = AbstractMesh((8,), ("data",), (AxisType.Auto,), abstract_device=AbstractDevice(kind, cores, "tpu"))
    clouds = jax.ShapeDtypeStruct((24, size, 3), jnp.float32, sharding=NamedSharding(mesh, PartitionSpec("data")))
    with use_abstract_mesh(mesh):
        assert "tpu_custom_call" in jax.export.export(jax.jit(operation), platforms=["tpu"])(clouds).mlir_module()


def test_auto_can_be_serialised():
    function = jax.jit(lambda x: [ops.knn(x, x, 8), ops.chamfer(x, x + 1), ops.farthest_point_sample(x, 4)])
    cloud = jnp.arange(300.0).reshape(100, 3)
    if jax.default_backend() != "cpu":
        pytest.skip("on an accelerator, auto holds custom calls")
    restored = jax.export.deserialize(jax.export.export(function)(cloud).serialize())
    assert jax.tree.all(jax.tree.map(jnp.array_equal, restored.call(cloud), function(cloud)))
