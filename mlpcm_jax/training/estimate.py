"""What a stage will cost, from compiling its step without running it."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from mlpcm_jax.io.model_file import Weights
from mlpcm_jax.ops import fusion
from mlpcm_jax.runtime import cards, launches
from mlpcm_jax.training.packing import unpacked
from mlpcm_jax.training.stage import Stage
from mlpcm_jax.training.step import State, initial_state, train_step


def step_arguments(
    stage: Stage, frozen: Weights, mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh
) -> tuple[State, Weights, jax.ShapeDtypeStruct, jax.ShapeDtypeStruct | None]:
    """Shapes and shardings of the arguments of `train_step`, given those of the earlier stages' networks."""
    everywhere, by_rows = (jax.NamedSharding(mesh, jax.P(*axes)) for axes in ((), mesh.axis_names))

    def batch(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((stage.settings.batch, *shape), jnp.float32, sharding=by_rows)

    def replicated(tree: Weights | State) -> Any:
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=everywhere), tree)

    points, condition = (
        batch(stage.config.model.points, stage.channels),
        batch(stage.condition_size) if stage.condition_size else None,
    )
    state = replicated(initial_state.eval_shape(stage, replicated(frozen), points))
    return state, replicated(frozen), points, condition


def gibibytes(compiled: Any) -> float:
    """The memory that a compiled program needs on each device."""
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return (held - memory.alias_size_in_bytes) / 2**30


def flops(compiled: Any) -> float:
    """A lower bound for each device: XLA counts the body of a loop once, and nothing inside a kernel."""
    return max(0.0, compiled.cost_analysis().get("flops", 0.0))


def step_flops(compiled: Any, stage: Stage, *arguments: Any) -> float:
    """`flops` of a compiled `train_step`. On a CPU the layers are inside kernels, so plain XLA's step is counted."""
    if not fusion.applies(stage.config.model.implementation):
        return flops(compiled)
    model = dataclasses.replace(stage.config.model, implementation="xla")
    return flops(train_step.lower(type(stage)(dataclasses.replace(stage.config, model=model)), *arguments))


def _describe(stage: Stage, state: State, *arguments: Any) -> str:
    compiled = train_step.lower(stage, state, *arguments).compile()
    if cards.rehearsed():
        work = f"{launches.count(compiled):,} launches"
    else:
        work = f"at least {step_flops(compiled, stage, state, *arguments) * stage.settings.accumulate / 1e9:,.2f} GFLOP"
    parameters = sum(leaf.size for leaf in jax.tree.leaves(state.params))
    return (
        f"{stage.name}: {parameters:,} parameters, {stage.settings.steps:,} steps of {stage.settings.batch} shapes; "
        f"a device needs {gibibytes(compiled):.3g} GiB, and {work} a step"
    )


def describe_stages(earlier: list[Stage], chosen: list[Stage], mesh: jax.sharding.Mesh) -> Iterator[str]:
    """A line on each of the `chosen`, which follow the `earlier` ones."""
    frozen: Weights = {}
    for stage in earlier + chosen:
        arguments = step_arguments(stage, frozen, mesh)
        if stage in chosen:
            yield _describe(stage, *arguments)
        frozen = frozen | unpacked.eval_shape(arguments[0].params)
