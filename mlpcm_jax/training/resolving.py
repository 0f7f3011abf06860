"""The config that a run goes by: the user's choices, over its workdir's settings or else over its preset's."""

import dataclasses
from typing import Any

from mlpcm_jax.runtime import settings
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.terminal import console
from mlpcm_jax.trained import Trained
from mlpcm_jax.training.config import FinetuneConfig, Origin, RunConfig, StageConfig
from mlpcm_jax.training.recipe import Recipe
from mlpcm_jax.training.workdir import differences


def _values(config: RunConfig) -> dict[str, Any]:
    flat = settings.flatten(settings.to_dict(config, derived=False))
    return {name: value for name, value in flat.items() if not name.startswith("origin.")}


def _shortened(config: RunConfig, factors: FinetuneConfig) -> dict[str, Any]:
    """Each stage's schedule for fine-tuning."""
    changes: dict[str, Any] = {}
    for name, stage in vars(config).items():
        if isinstance(stage, StageConfig) and stage.steps:
            changes[f"{name}.steps"] = max(1, round(factors.steps_factor * stage.steps))
            changes[f"{name}.warmup"] = round(factors.steps_factor**0.5 * stage.warmup)
            changes[f"{name}.learning_rate"] = factors.learning_rate_factor * stage.learning_rate
    return changes


def resolve(recipe: Recipe, preset: RunConfig | None, stored: RunConfig | None, init: Trained | None) -> Recipe:
    """`preset` is the one that the recipe's config came from, and `stored` the config of the run that it resumes."""
    config, given = recipe.config, _values(recipe.config)
    usual = _values(preset or stored or config)
    chosen = {name for name in given if given[name] != usual[name] or name in config.origin.chosen}
    chosen.discard("finetune.init")
    changes: dict[str, Any] = {}
    if init:
        decided = recipe.finetuning_changes(init)
        fixed = {name: x for name, x in decided.items() if name.startswith("model.") and "sampling" not in name}
        conflict = differences(fixed, {name: given[name] for name in chosen})
        require(not conflict, f"fine-tuning keeps the networks of {config.finetune.init}, where {conflict}")
        changes = decided | (_shortened(config, config.finetune) if preset else {})

    origin = Origin(config.origin.preset, tuple(sorted(chosen)))
    if stored and not preset:
        origin = Origin(stored.origin.preset, tuple(sorted(chosen.union(stored.origin.chosen))))
    elif stored and stored.origin.preset in (origin.preset, ""):
        # What the user has left alone, then and now, stays as it was, whatever the preset has become.
        kept = {name: x for name, x in _values(stored).items() if name not in chosen.union(stored.origin.chosen)}
        if drift := [name for name in kept if kept[name] != (given | changes)[name]]:
            console.print(f"this run keeps its own values of {len(drift)} settings that differ in {origin.preset}")
            console.print(f"  such as {differences({name: kept[name] for name in drift[:3]}, given | changes)}")
        changes |= kept
    changes = {name: value for name, value in changes.items() if name not in chosen}
    return dataclasses.replace(recipe, config=settings.replace(config, changes | {"origin": origin}))
