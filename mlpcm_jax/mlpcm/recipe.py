"""Which stages an MLPCM config has, what it takes from the data, and how it starts from a trained model."""

from typing import Any, Self

import jax
import numpy as np

from mlpcm_jax.data.conditions import Condition, read_vectors
from mlpcm_jax.data.summary import Summary
from mlpcm_jax.io.model_file import Weights
from mlpcm_jax.metrics import pairwise
from mlpcm_jax.mlpcm import stages
from mlpcm_jax.mlpcm.model import Model
from mlpcm_jax.mlpcm.networks import custom
from mlpcm_jax.mlpcm.sampling import networks
from mlpcm_jax.mlpcm.stage_config import Config
from mlpcm_jax.runtime import settings
from mlpcm_jax.trained import Trained
from mlpcm_jax.training.recipe import Recipe
from mlpcm_jax.training.stage import Stage

_NOT_INHERITED = ("conditioning", "precision", "implementation", "remat")  # By a fine-tuned model, from its start.
_FAMILIAR = 1.5  # A ratio of Chamfer distances.


class MLPCMRecipe(Recipe[Config]):
    config_type, model_type = Config, Model

    def stages(self) -> list[Stage]:
        config, model = self.config, self.config.model
        has_classes = model.conditioning == "code" and model.condition.size and model.latents.code_size
        wanted: dict[type, object] = {
            stages.VAEStage: True,
            stages.UpperStage: config.prior.upper_steps_factor and networks(model, "ddim") > {"teacher"},
            stages.PriorStage: networks(model, "ddim"),
            stages.DistillStage: model.latents.point_level,
            stages.ClassStage: config.classes.steps and has_classes,
            stages.RefineStage: config.refine.steps and model.latents.point_level,
        }
        return [stage(config) for stage, present in wanted.items() if present]

    @property
    def validation_points(self) -> int:
        return self.config.model.sampling.points

    def _with(self, changes: dict[str, Any]) -> Self:
        return type(self)(settings.replace(self.config, changes))

    def with_backbone(self, backbone: Any) -> Self:
        model = self.config.model
        if backbone is None:
            return self._with({"model": custom.restored(model, None, teacher=True)})
        return self._with({"model": custom.with_backbone(model, backbone)})

    def with_data(self, summary: Summary) -> tuple[Self, np.ndarray]:
        model = self.config.model
        if model.conditioning == "none":
            return super().with_data(summary)
        vectors = read_vectors(self.config.data, summary.names.tolist())
        if vectors is not None and vectors.shape[1] == len(model.condition.mean):  # As a model to fine-tune read them.
            condition, rows = model.condition, model.condition.of_vectors(vectors)
        else:
            condition, rows = Condition.fit(summary.labels, vectors)
        recipe = self._with({"model.condition": condition})
        custom.check_new(recipe.config.model)
        return recipe, rows

    def finetuning_changes(self, init: Trained) -> dict[str, Any]:
        inherited = {name: x for name, x in settings.flatten(init.config).items() if name not in _NOT_INHERITED}
        return {f"model.{name}": value for name, value in inherited.items()} | {"vae.anneal_share": 0.0}

    def with_start(self, init: Trained, some: np.ndarray, count: int) -> Self:
        """Shapes are familiar if as many samples of the model come about as near to each as the other shapes do."""
        needed = networks(init.config, "consistency")
        if not isinstance(init, Model) or len(some) < 2 or not needed <= init.weights.keys():
            return self
        made = init.normalization.typical.apply(init.sample(len(some), steps=1))
        among = pairwise(some, progress=False) + np.diag(np.full(len(some), np.inf))
        is_familiar = np.median(pairwise(some, made, progress=False).min(1)) < _FAMILIAR * np.median(among.min(1))
        return self._with({"finetune.familiar_shapes": count if is_familiar else 0})

    def initial_weights(self, init: Trained) -> Weights:
        """A kernel's last rows read the condition. Those of a class that `init` knew are kept, and others are zeros."""
        old, new = init.config.condition, self.config.model.condition
        if (old.classes, old.size, init.config.conditioning) == (new.classes, new.size, self.config.model.conditioning):
            return init.weights
        names = [found.classes or range(found.size, 2 * found.size) for found in (old, new)]
        known = [names[0].index(name) if name in names[0] else None for name in names[1]]  # type: ignore[arg-type]
        one, two = (self._with({"model.condition": Condition(("",) * size)}).parameter_shapes() for size in (1, 2))

        def fitted(leaf: np.ndarray, with_one: Any, with_two: Any) -> np.ndarray:
            if with_one.shape == with_two.shape:
                return leaf if leaf.shape == with_one.shape else leaf[: with_one.shape[0]]
            own, rows = np.split(leaf, [with_one.shape[0] - 1])
            return np.vstack([own, *(rows[i] if i is not None and len(rows) else 0 * own[0] for i in known)])

        weights = jax.device_get(init.weights)
        return {name: jax.tree.map(fitted, weights[name], one[name], two[name]) for name in weights.keys() & one.keys()}
