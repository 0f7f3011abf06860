"""Checks that need four devices. `test_sharding.py` runs each in a process of its own, as the count is set at start."""

import dataclasses
import functools
import json
import re
import sys

import jax

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)

import numpy as np
from conftest import checked, stages, tiny_config, tiny_lila
from jax.sharding import AbstractDevice, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import mlpcm_jax as mj
from mlpcm_jax import ops
from mlpcm_jax.mlpcm.sampling import generate
from mlpcm_jax.runtime import devices
from mlpcm_jax.training.estimate import step_arguments
from mlpcm_jax.training.step import train_step


def collectives(compiled):
    return set(re.findall(r"(all-gather|all-reduce|all-to-all|collective-permute)[-a-z]*\(", compiled.as_text()))


def operations(backend):
    def run(a, b):
        grid = ops.voxelize(a, a, 3, implementation=backend)
        gradient = jax.grad(lambda a: ops.chamfer(a, b, implementation=backend).sum())(a)
        centres = ops.farthest_point_sample(a, 5, implementation=backend)
        lengths = 10 + (a[..., 0, 0] > 0)
        padded = ops.farthest_point_sample(a, 12, lengths, implementation=backend), ops.chamfer(a, b, (lengths, 9))
        moved = jax.grad(lambda a: mj.metrics.emd(a[..., :20, :], b, implementation=backend).sum())(a)
        return centres, moved, ops.knn(a, b, 3, implementation=backend), gradient, ops.devoxelize(a, grid), padded

    a = np.random.default_rng(0).normal(size=(8, 70, 3)).astype(np.float32)
    b = a[0, :20] + 1
    wanted = jax.jit(run)(a, b)

    def agrees(found):
        jax.tree.map(lambda x, y: np.testing.assert_allclose(np.reshape(x, y.shape), y, atol=1e-4), found, wanted)

    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((4,), ("data",), (kind,))
        sharded = jax.device_put(a, NamedSharding(mesh, P("data")))
        np.testing.assert_array_equal(ops.farthest_point_sample(sharded, 5, implementation=backend), wanted[0])
        with jax.set_mesh(mesh):
            compiled = jax.jit(run).lower(sharded, b).compile()
            assert not collectives(compiled)
            agrees(compiled(sharded, b))
            agrees(jax.jit(jax.vmap(run, (0, None)))(sharded, b))
    mapped = functools.partial(jax.shard_map, run, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))
    # Pallas's interpreter fails the check of varying axes, so there the real kernels are lowered under it.
    agrees(jax.jit(mapped(check_vma=backend != "pallas"))(sharded, b))
    if backend == "pallas":
        assert "mosaic_gpu" in jax.jit(mapped()).trace(sharded, b).lower(lowering_platforms=("cuda",)).as_text()
        chips = jax.sharding.AbstractMesh((4,), ("data",), abstract_device=AbstractDevice("TPU v5 lite", 1, "tpu"))
        clouds = jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=NamedSharding(chips, P("data")))
        with jax.sharding.use_abstract_mesh(chips):
            assert (
                "tpu_custom_call"
                in jax.export.export(jax.jit(mapped(mesh=chips)), platforms=["tpu"])(clouds, b).mlir_module()
            )
    agrees(jax.pmap(run, in_axes=(0, None))(a.reshape(4, 2, 70, 3), b))


def training(workdir):
    model = mj.train(tiny_config(), workdir)
    assert train_step._cache_size() == 3
    # Only gradients and metrics cross devices: sums whose total size is that of the parameters.
    config = checked(tiny_config(prior__batch=8, prior__accumulate=2))
    for stage in stages(dataclasses.replace(config, model=model.config)):
        state, *arguments = step_arguments(stage, model.weights, devices.mesh())
        compiled = train_step.lower(stage, state, *arguments).compile()
        assert collectives(compiled) == {"all-reduce"}
        results = " ".join(re.findall(r"= (.*?) all-reduce[-a-z]*\(", compiled.as_text()))
        summed = sum(np.prod([int(n) for n in re.findall(r"\d+", shape)]) for shape in re.findall(r"\[(.*?)]", results))
        assert 0.9 < summed / sum(leaf.size for leaf in jax.tree.leaves(state.params)) < 1.1
    numbers = devices.split(np.arange(8, dtype=np.int32))
    sampler = generate.lower(model.config, model.weights, np.zeros(2, np.uint32), numbers, "consistency", 2).compile()
    assert not collectives(sampler)


def lila(workdir):
    mj.train(tiny_lila(autoencoder__steps=2), workdir)


def scoring(port, process):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, int(process), cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    assert jax.device_count() == 8
    print(json.dumps(mj.metrics.evaluate(*np.random.default_rng(0).uniform(-0.4, 0.4, (2, 7, 70, 3)))))


if __name__ == "__main__":
    {"operations": operations, "training": training, "lila": lila, "scoring": scoring}[sys.argv[1]](*sys.argv[2:])
