"""The networks: denoising, sampling, each training step, and LiLa-Net."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mlpcm_jax import presets
from mlpcm_jax.cli.benchmark.operations import chairs
from mlpcm_jax.cli.benchmark.timing import Row, least_milliseconds, milliseconds, require_close
from mlpcm_jax.data.normalization import Normalization
from mlpcm_jax.io.model_file import Weights
from mlpcm_jax.layers import compute_type
from mlpcm_jax.lila.model import LilaModel, reconstruct
from mlpcm_jax.mlpcm import sampling
from mlpcm_jax.mlpcm.config import ModelConfig
from mlpcm_jax.mlpcm.model import Model
from mlpcm_jax.mlpcm.networks.hierarchy import Context, UpperLatents
from mlpcm_jax.ops import fusion
from mlpcm_jax.runs import recipe_of
from mlpcm_jax.runtime import devices
from mlpcm_jax.training import estimate
from mlpcm_jax.training.recipe import Recipe
from mlpcm_jax.training.step import initial_state, train_step

_BFLOAT16_ERROR = 0.1


def _random_weights(recipe: Recipe) -> Weights:
    """They take as long as trained ones."""
    random = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: 0.02 * random.standard_normal(leaf.shape, np.float32), recipe.parameter_shapes())


def untrained(preset: str) -> Model:
    recipe = recipe_of(presets.load(preset))
    return Model(recipe.config.model, Normalization("global", (0, 0, 0), 0.2), _random_weights(recipe))


@functools.partial(jax.jit, static_argnums=0)
def _denoise(config: ModelConfig, weights: Weights, noisy: Array, upper: UpperLatents) -> Array:
    teacher = sampling.point_denoiser(
        config, weights["teacher"], Context(upper, sampling.hidden_condition(config, len(noisy)))
    )
    return fusion.call(config.implementation, teacher, noisy, jnp.full(len(noisy), 500.0))


def _network_row(name: str, graph: Any, config: Any, *arguments: Any) -> Row:
    """`graph(config, *arguments)` against plain XLA in float32."""
    compiled = graph.lower(config, *arguments).compile()
    plain = graph.lower(dataclasses.replace(config, implementation="xla", precision="float32"), *arguments).compile()
    require_close(name, compiled(*arguments), plain(*arguments), _BFLOAT16_ERROR)
    # XLA cannot count what a fused kernel does.
    flops = estimate.flops(plain if fusion.applies(config.implementation) else compiled)
    least = least_milliseconds(flops, compute_type(config.precision))
    return Row(name, milliseconds(compiled, *arguments), {"float32 XLA": milliseconds(plain, *arguments)}, least)


def model_rows(name: str, model: Model, batch: int, steps: tuple[int, ...]) -> Iterator[Row]:
    """Sampling is timed through `Model.sample`, so it includes the upper priors, decoding and the copy to the host."""
    one = model.encode(chairs(1, model.config.sampling.points))[:2]
    for count in sorted({1, batch}):
        noisy, upper = jax.tree.map(functools.partial(jnp.repeat, repeats=count, axis=0), one)
        row = _network_row(f"{name}: denoiser, batch {count}", _denoise, model.config, model.weights, noisy, upper)
        yield row
        for number in steps:
            time = milliseconds(model.sample, count, 0, number)
            yield Row(f"{name}: sample({count}, steps={number})", time, {}, number * (row.least or 0))


def training_rows(preset: str, batches: dict[str, int]) -> Iterator[Row]:
    """A step of each stage, at the preset's batch unless `batches` gives that stage another."""
    settings = presets.load(preset)
    for name, batch in batches.items():
        settings[name].batch = batch
    recipe = recipe_of(settings)
    config = recipe.config
    weights, frozen = devices.replicate(_random_weights(recipe)), {}  # type: ignore[var-annotated]
    for stage in recipe.stages():
        points = devices.split(np.asarray(5 * chairs(stage.settings.batch, config.model.points)))
        states = [devices.replicate(initial_state(stage, frozen, points))]
        compiled = train_step.lower(stage, states[0], frozen, points).compile()

        def step(states: list = states, compiled: Any = compiled, arguments: tuple = (frozen, points)) -> Array:
            states[0], metrics = compiled(states[0], *arguments)  # The state is donated, so each call makes the next.
            return metrics["loss"]

        name = f"{preset}: {stage.name} step, batch {stage.settings.batch}"
        if not jnp.isfinite(step()):
            raise FloatingPointError(f"{name}: the loss is not finite")
        flops = estimate.step_flops(compiled, stage, states[0], frozen, points)
        least = least_milliseconds(flops, compute_type(config.model.precision))
        yield Row(name, milliseconds(step), {}, least, estimate.gibibytes(compiled))
        frozen = frozen | {network: weights[network] for network in stage.networks & weights.keys()}


def lila_rows(model: LilaModel) -> Iterator[Row]:
    """The network on arrays that are on the device, as its peer was timed, and then from NumPy to NumPy."""
    for batch, points in ((1, 777), (1, 2048), (1, 20_000), (32, 2048)):
        clouds, name = chairs(batch, points), f"LiLa-Net {model.config.skips}, {batch} × {points}"
        row = _network_row(name, reconstruct, model.config, model.weights, clouds)
        yield row
        yield Row(f"{name}, reconstruct()", milliseconds(model.reconstruct, np.asarray(clouds)), {}, row.least)
