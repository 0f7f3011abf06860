"""Starts or resumes a training run of either paper."""

from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath

from mlpcm_jax import loading, presets
from mlpcm_jax.io import model_file
from mlpcm_jax.lila.places_stage import PlacesRecipe
from mlpcm_jax.lila.stage import LilaRecipe
from mlpcm_jax.mlpcm.recipe import MLPCMRecipe
from mlpcm_jax.runtime import settings
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.storage import AnyPath, location
from mlpcm_jax.surface.stage import SurfaceRecipe
from mlpcm_jax.trained import Trained
from mlpcm_jax.training import run
from mlpcm_jax.training.config import RunConfig
from mlpcm_jax.training.recipe import Recipe
from mlpcm_jax.training.resolving import resolve
from mlpcm_jax.training.validation import Metric
from mlpcm_jax.training.workdir import INIT_FILE, stored_config

_RECIPES: dict[str, type[Recipe]] = {
    "vae": MLPCMRecipe,
    "autoencoder": LilaRecipe,
    "places": PlacesRecipe,
    "field": SurfaceRecipe,
}
"""By a stage that only it has."""


def recipe_of(config: Any) -> Recipe:
    """For a `ConfigDict`, a nested mapping or a checked config. A ValueError names any setting that is wrong."""
    if isinstance(config, RunConfig):
        return next(kind for kind in _RECIPES.values() if isinstance(config, kind.config_type))(config)
    values = config.to_dict() if hasattr(config, "to_dict") else config
    kind = next((kind for stage, kind in _RECIPES.items() if stage in values), MLPCMRecipe)
    return kind(settings.parse(kind.config_type, values, "config"))


def _initial_model(recipe: Recipe, workdir: epath.Path | None, init: Any, backbone: Any) -> Trained | None:
    """The model to fine-tune. A run that has begun has its own copy, as a shipped model changes with a release."""
    if workdir is not None and (workdir / INIT_FILE).exists():
        own = loading.load_as(recipe.model_type, workdir / INIT_FILE, backbone)
        same = not isinstance(init, Trained) or model_file.extends(init.weights, own.weights)
        require(same, f"{workdir} fine-tunes another model; use a new workdir")
        return own
    if isinstance(init, Trained):
        require(isinstance(init, recipe.model_type), f"init must be {recipe.model_type.description}")
        return init
    source = recipe.config.finetune.init
    return loading.load_as(recipe.model_type, source, backbone) if source else None


def _prepare(config: Any, workdir: epath.Path | None, init: Any, backbone: Any) -> tuple[Recipe, Trained | None]:
    recipe = recipe_of(config)
    stored = None if workdir is None else stored_config(workdir, recipe.config_type)
    source = "a model in memory" if isinstance(init, Trained) else str(init or recipe.config.finetune.init)
    if stored:
        before = stored.finetune.init
        other = f"fine-tunes {before}" if before else "trains from scratch"
        require(source in ("", before), f"{workdir} holds a run that {other}; use a new workdir to fine-tune {source}")
        source = before
    recipe = type(recipe)(settings.replace(recipe.config, {"finetune.init": source}))
    start, name = _initial_model(recipe, workdir, init, backbone), recipe.config.origin.preset
    recipe = resolve(recipe, recipe_of(presets.load(name)).config if name else None, stored, start)
    return recipe.with_backbone(getattr(start and start.config, "module", None) or backbone), start


def train(
    config: Any,
    workdir: AnyPath,
    stage: str | None = None,
    weights: AnyPath | None = None,
    *,
    init: AnyPath | Trained | None = None,
    backbone: Any = None,
    metrics: Mapping[str, Metric] | None = None,
    time_limit: float | None = None,
    profile: bool = False,
) -> Any:
    """Runs every stage of `config`, or the one named, resuming whatever `workdir` holds, and returns the model.

    A lone stage reads the earlier stages from the model file `weights`, by default the one in `workdir`. `init` is a
    model to fine-tune, or what `load` takes. `backbone` is a Flax module that replaces the denoiser's network, and
    `metrics` are logged at each validation; `docs/extending.md` has both. On SIGTERM, Ctrl-C or after `time_limit`
    minutes, it saves and raises `Stopped`. `profile` traces a few steps of each stage.
    """
    workdir, earlier = location(workdir), location(weights) if weights else None
    recipe, start = _prepare(config, workdir, init, backbone)
    return run.run(recipe, workdir, stage, earlier, start, metrics or {}, time_limit, profile)


def dry_run(
    config: Any, stage: str | None = None, init: Any = None, backbone: Any = None, card: str | None = None
) -> Iterator[str]:
    """Lines on the data that `train` would find, and on each stage's size and cost, here or on an absent `card`."""
    recipe, start = _prepare(config, None, init, backbone)
    return run.dry_run(recipe, stage, start, card)
