"""Recognisable built-in airplanes, chairs, lamps and tables in under 10 minutes on 2 cores.

uv run train.py --config=configs/quickstart.py --workdir=runs/quickstart
"""

from ml_collections import ConfigDict

from mlpcm_jax.configs import compact


def get_config() -> ConfigDict:
    config = compact.get_config("cpu")
    config.origin.preset = "quickstart"
    config.data.update(path="builtin", stretch=0.0)
    model = config.model
    model.points = 256
    model.latents.update(code_size=16, super_points=(), sketch_points=256, code_width=128, width=64)
    model.denoiser.update(width=64, condition_width=64, centres=(32,), neighbours=8, up_widths=((64,),))
    model.upper_prior.code_width = 128
    config.vae.update(steps=3000, coarse_weight=64.0)
    config.prior.update(steps=3500, upper_draws=16)
    config.distill.update(steps=1200)
    config.classes.update(steps=1500, draws=16)
    config.refine.update(steps=500)
    config.report.update(checkpoints=5, pictures=3, validation_shapes=32)
    return config
