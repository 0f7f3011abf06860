"""What a model takes for a typical shape, which is how the pose of a user's shape is judged."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from mlpcm_jax import ops
from mlpcm_jax.io.model_file import Weights
from mlpcm_jax.mlpcm import sampling
from mlpcm_jax.mlpcm.config import ModelConfig
from mlpcm_jax.mlpcm.editing import edit_keys
from mlpcm_jax.mlpcm.posing import Poser
from mlpcm_jax.runtime import devices
from mlpcm_jax.runtime.batched import map_rows, run_batches

_SHAPES = 256  # Coarse clouds in all, or more for many classes.
_SHAPES_A_CLASS = 48
_ENCODED = 16  # Samples, whose encoding sets the usual misfit.


@functools.partial(jax.jit, static_argnames="config")
def _coarse(config: ModelConfig, weights: Weights, numbers: Array, condition: Array | None) -> Array:
    return sampling.sample_upper(config, weights, edit_keys(sampling.seed_words(0), numbers)[0], condition).positions[
        -1
    ]


@functools.partial(jax.jit, static_argnames="config")
def _coarse_distances(config: ModelConfig, weights: Weights, clouds: Array) -> Array:
    """(B, N, 3) -> (B,): the Chamfer distance of each from the coarse cloud that its upper latents decode into."""
    return ops.chamfer(sampling.encode(config, weights, clouds)[1].positions[-1], clouds)


def poser(config: ModelConfig, weights: Weights, classes: tuple[str, ...], upright: np.ndarray) -> Poser:
    labels = np.resize(classes or [""], max(_SHAPES, _SHAPES_A_CLASS * len(classes)))
    one_hot = (labels[:, None] == np.array(classes, str)).astype(np.float32)

    def made(graph: Callable[[Array, Array | None], Array], count: int) -> np.ndarray:
        def batch(numbers: np.ndarray) -> Array:
            return graph(devices.split(numbers), devices.split(one_hot[numbers]) if classes else None)

        return np.concatenate([*run_batches(batch, count)])

    def sample(numbers: Array, rows: Array | None) -> Array:
        sampler, steps = ("consistency", 1) if "student" in weights else ("ddim", 8)
        return sampling.generate(config, weights, sampling.seed_words(0), numbers, sampler, steps, rows)

    if not config.latents.code_size:
        return Poser(made(sample, len(labels)), labels, upright, None)

    def distances(clouds: np.ndarray) -> np.ndarray:
        """Less what the gaps between a sparse cloud's own points account for."""
        count, filled = (
            clouds.shape[1],
            clouds[:, np.resize(np.arange(clouds.shape[1]), config.points)].astype(np.float32),
        )
        found = map_rows(functools.partial(_coarse_distances, config, weights), (len(clouds),), config.points, filled)
        if count >= config.points:
            return found
        gaps = np.asarray(ops.knn(filled[:, :count], filled[:, :count], 2)[0])[..., 1].mean(1)
        return np.maximum(found - gaps * (1 - count / config.points), found / 10)

    usual = np.median(distances(made(sample, _ENCODED)))
    shapes = made(
        lambda numbers, rows: _coarse(config, weights, numbers, None if rows is None else rows[:, None]), len(labels)
    )
    return Poser(shapes, labels, upright, lambda clouds: distances(clouds) / usual)
