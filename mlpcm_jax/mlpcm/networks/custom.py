"""A user's own Flax module as the backbone of the denoiser. A model file holds its weights, but never its code."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from mlpcm_jax.mlpcm.config import ModelConfig
from mlpcm_jax.mlpcm.networks.hierarchy import Context, UpperLatents
from mlpcm_jax.mlpcm.networks.priors import PointDenoiser
from mlpcm_jax.runtime.checks import require


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float | str)


def _description(module: nn.Module) -> str:
    """Its class, and those of its fields that read the same in every process."""
    names = [field.name for field in dataclasses.fields(module) if field.name not in ("parent", "name")]
    fields = [f"{name}={getattr(module, name)!r}" for name in names if _is_plain(getattr(module, name))]
    return f"{type(module).__name__}({', '.join(fields)})"


def _parameter_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    latents = config.latents

    def init() -> Any:
        counts = (*latents.super_points, latents.sketch_points)[: len(latents.upper_shapes)]
        values, positions = [(1, *shape) for shape in latents.upper_shapes], [(1, count, 3) for count in counts]
        upper = UpperLatents(tuple(map(jnp.zeros, values)), tuple(map(jnp.zeros, positions)))
        context = Context(upper, jnp.zeros((1, 1, config.condition_size)) if config.condition_size else None)
        noisy = jnp.zeros((1, config.points, 3 + latents.extra_channels))
        return PointDenoiser(config).init(jax.random.key(0), noisy, jnp.ones(1), context)

    variables = jax.eval_shape(init)
    require(variables.keys() == {"params"}, f"a backbone must have parameters and no other state, not {[*variables]}")
    return {name: leaf.shape for name, leaf in flatten_dict(variables["params"], sep="/").items()}


def with_backbone(config: ModelConfig, module: Any) -> ModelConfig:
    require(isinstance(module, nn.Module), f"backbone must be an instance of a flax.linen.Module, not {module!r}")
    try:
        hash(module)
    except TypeError:
        raise ValueError("the backbone's fields must be hashable: use tuples in place of lists") from None
    return dataclasses.replace(config, module=module, custom_backbone=_description(module))


def check_new(config: ModelConfig) -> None:
    """Finds what is wrong with a backbone now, and not after the VAE has trained."""
    if config.custom_backbone:
        _parameter_shapes(config)


def restored(config: ModelConfig, module: Any, teacher: Any) -> ModelConfig:
    """A stored `config` with its `module` back, which must be the one that the weights `teacher` were trained in."""
    wanted = config.custom_backbone
    if module is None:
        require(
            not wanted or teacher is None,
            f"it was trained with its own backbone, {wanted}, whose code a model file does not hold. Pass that module "
            "as `backbone=`, or to a command as --backbone=FILE, a Python file with get_backbone()",
        )
        return config
    require(wanted, "it was not trained with a backbone of its own")
    config = with_backbone(config, module)
    same_fields = config.custom_backbone.partition("(")[2] == wanted.partition("(")[2]
    require(same_fields, f"it was trained with {wanted}, not {config.custom_backbone}")
    if teacher is not None:
        stored = {name: leaf.shape for name, leaf in flatten_dict(teacher, sep="/").items()}
        differing = sorted({name for name, _ in stored.items() ^ _parameter_shapes(config).items()})
        require(not differing, f"the backbone's parameters differ from those of {wanted}, as at {differing[:1]}")
    return config
