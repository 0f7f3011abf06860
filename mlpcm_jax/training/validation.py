"""How a stage is judged while it trains."""

from collections.abc import Sequence

import numpy as np

from mlpcm_jax import ops
from mlpcm_jax.data.reading import Shape
from mlpcm_jax.inference.generation import Sampler
from mlpcm_jax.inference.model import Model
from mlpcm_jax.metrics import evaluate

SHAPES_SHOWN = 8

Report = tuple[dict[str, float], dict[str, np.ndarray]]
"""Scores, and titled groups of clouds (B, N, 3) to draw."""


def choose(shapes: Sequence[Shape], count: int, points: int) -> np.ndarray:
    """(count or fewer, points, 3): the same shapes and points in every run."""
    random = np.random.default_rng(0)
    indices = random.permutation(len(shapes))[:count].tolist()
    return np.stack([np.resize(random.permutation(shapes[i].points), (points, 3)) for i in indices])


def reconstructions(model: Model, unseen: np.ndarray) -> Report:
    latents = model.encode(unseen)
    made = {"reconstruction": model.decode(latents)}
    if latents.upper.places:
        made["sketch"] = latents.frame.undo(np.asarray(latents.upper.places[-1]))
    scores = {f"validation_{name}_chamfer": float(ops.chamfer(clouds, unseen).mean()) for name, clouds in made.items()}
    frame = model.normalization.frame(unseen)
    return scores, {name: frame.apply(clouds)[:SHAPES_SHOWN] for name, clouds in ({"data": unseen} | made).items()}


def samples(model: Model, unseen: np.ndarray, sampler: Sampler, steps: int) -> Report:
    made = model.sample(max(len(unseen), SHAPES_SHOWN), steps=steps, sampler=sampler)
    scores = {}
    if len(unseen) >= 2 and np.isfinite(made).all():
        found = evaluate(
            made[: len(unseen)],
            unseen,
            distances=("cd",),
            normalization="global" if model.normalization.kind == "global" else "per_shape",
            allow_any_scale=True,
            progress=False,
        )
        scores = {f"validation_{name}": value for name, value in found.items()}
    return scores, {f"{sampler}, {steps} steps": made[:SHAPES_SHOWN]}
