"""What MLPCM's stages score and draw while they train."""

import contextlib

import numpy as np

from mlpcm_jax import ops
from mlpcm_jax.metrics import evaluate
from mlpcm_jax.mlpcm.model import Model
from mlpcm_jax.mlpcm.sampling import Sampler
from mlpcm_jax.runtime import settings
from mlpcm_jax.surface.model import mesh
from mlpcm_jax.training.validation import SHAPES_SHOWN, Report

_FEWEST_MESHED = 1024  # Points.


def reconstructions(model: Model, unseen: np.ndarray) -> Report:
    latents = model.encode(unseen)
    made = {"reconstruction": model.decode(latents)}
    if latents.upper.positions:
        made["coarse"] = latents.frame.undo(np.asarray(latents.upper.positions[-1]))
    scores = {f"{name}_chamfer": float(ops.chamfer(clouds, unseen).mean()) for name, clouds in made.items()}
    pictures = {name: latents.frame.apply(clouds)[:SHAPES_SHOWN] for name, clouds in ({"data": unseen} | made).items()}
    return Report(scores, pictures, made["reconstruction"])


def coarse_only(model: Model) -> Model:
    """The model whose samples are the coarse clouds of this one's."""
    count = model.config.latents.sketch_points
    # Without Z⁰, no network is left that needs a certain number of points.
    changes = {"latents.point_level": False, "sampling.points": count, "points": count}
    return Model(settings.replace(model.config, changes), model.normalization, model.weights)


def samples(model: Model, unseen: np.ndarray, sampler: Sampler, steps: int) -> Report:
    made = model.sample(max(len(unseen), SHAPES_SHOWN), steps=steps, sampler=sampler)
    scores: dict[str, float] = {}
    if len(unseen) >= 2 and np.isfinite(made).all():
        found = evaluate(
            made[: len(unseen)],
            unseen,
            distances=("cd",),
            normalization="global" if model.normalization.kind == "global" else "per_shape",
            points=min(made.shape[1], unseen.shape[1], 2048),
            allow_any_scale=True,
            progress=False,
        )
        scores = found | found.appearance.get("generated", {})
        scores |= {f"real_{name}": value for name, value in found.appearance.get("reference", {}).items()}
    pictures = {f"{sampler}, {steps} steps": list(made[:SHAPES_SHOWN])}
    if made.shape[1] >= _FEWEST_MESHED:
        with contextlib.suppress(ValueError):  # Early in training, samples have no surface.
            pictures["their surfaces"] = [mesh(cloud).corners() for cloud in made[:SHAPES_SHOWN]]
    return Report(dict(scores), pictures, made[: len(unseen)])


def classes(model: Model, unseen: np.ndarray) -> Report:
    made = model.sample(max(len(unseen), SHAPES_SHOWN))
    pictures = {name: model.sample(SHAPES_SHOWN, label=name) for name in model.classes[:SHAPES_SHOWN]}
    return Report({}, pictures or {"": made[:SHAPES_SHOWN]}, made[: len(unseen)])
