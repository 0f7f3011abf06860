"""The denoiser and sampling, at the shipped model's size and at the paper's."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mlpcm_jax import presets
from mlpcm_jax.benchmark.operations import chairs
from mlpcm_jax.benchmark.timing import Row, milliseconds
from mlpcm_jax.data.normalization import Normalization
from mlpcm_jax.inference import generation
from mlpcm_jax.inference.generation import Weights
from mlpcm_jax.inference.model import Model
from mlpcm_jax.models.config import ModelConfig
from mlpcm_jax.models.hierarchy import Upper
from mlpcm_jax.training.config import check
from mlpcm_jax.training.stages import stages


def untrained(preset: str) -> Model:
    """A preset's networks with random weights, which take as long as trained ones."""
    config, random = check(presets.load(preset)), np.random.default_rng(0)
    shapes: Weights = {}
    for stage in stages(config):
        shapes |= jax.eval_shape(stage.init, shapes, jnp.zeros((1, config.model.points, 3)), jax.random.key(0))
    weights = jax.tree.map(lambda leaf: 0.02 * random.standard_normal(leaf.shape, np.float32), shapes)
    return Model(config.model, Normalization("global", (0, 0, 0), 0.2), weights)


@functools.partial(jax.jit, static_argnums=0)
def _denoise(config: ModelConfig, weights: Weights, noisy: Array, upper: Upper) -> Array:
    return generation.point_denoiser(config, weights["teacher"], upper)(noisy, jnp.full(len(noisy), 500.0))


def model_rows(name: str, model: Model, batch: int, steps: tuple[int, ...]) -> Iterator[Row]:
    """Sampling is timed through `Model.sample`, so it includes the upper priors, decoding and the copy to the host."""
    for count in sorted({1, batch}):
        if "teacher" in model.weights:
            noisy, upper = jax.tree.map(
                lambda rows, count=count: jnp.repeat(rows, count, 0),
                model.encode(chairs(1, model.config.sampling.points))[:2],
            )
            yield Row(
                f"{name}: denoiser, batch {count}",
                milliseconds(_denoise, model.config, model.weights, noisy, upper),
                {},
            )
        for number in steps:
            yield Row(f"{name}: sample({count}, steps={number})", milliseconds(model.sample, count, 0, number), {})
