"""The paper's sizes and budgets on one class of ShapeNetCore.v2.PC15k.

    uv run train.py --config=configs/shapenet.py:chair --config.data.path=ShapeNetCore.v2.PC15k --workdir=runs/chair

The class is airplane, chair or car. Variants follow it after commas, as in `shapenet:car,no_spatial_bias`.
Table 6 is `--config.model.latents.extra_channels` at 0, 1, 3 and 5.
"""

from ml_collections import ConfigDict

from mlpcm_jax.configs import base

_TRAINING_SHAPES = {"airplane": 2832, "chair": 4612, "car": 2458}
_VARIANTS: dict[str, dict[str, object]] = {
    "per_shape": {"data.normalization": "per_shape"},  # Table 2.
    # The three ablations of Table 5.
    "no_point_latents": {"model.latents.point_level": False, "model.latents.sketch_points": 2048},
    "no_shape_latents": {"model.latents.code_size": 0, "model.latents.super_points": ()},
    "no_spatial_bias": {"model.vae.spatial_bias": "none", "model.denoiser.spatial_bias": "none"},
}


def get_config(argument: str = "chair") -> ConfigDict:
    name, *variants = argument.split(",")
    if name not in _TRAINING_SHAPES or not set(variants) <= _VARIANTS.keys():
        raise ValueError(
            f"shapenet takes a class ({', '.join(_TRAINING_SHAPES)}) and then any of {', '.join(_VARIANTS)}, "
            f"not {argument!r}"
        )
    config = base.get_config()
    config.origin.preset = f"shapenet:{argument}"
    # The other 5,000 points of a file are kept for evaluation.
    config.data.update(classes=name, normalization="global", pool=10_000)
    epoch = _TRAINING_SHAPES[name] // config.vae.batch
    config.vae.steps = 8000 * epoch
    config.prior.update(steps=24_000 * epoch, warmup=20 * epoch)
    config.report.update(checkpoints=200, pictures=40)
    for variant in variants:
        config.update_from_flattened_dict(_VARIANTS[variant])
    return config
