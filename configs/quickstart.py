"""Recognisable built-in airplanes, chairs, lamps and tables in under 10 minutes on 2 cores.

uv run train.py --config=configs/quickstart.py --workdir=runs/quickstart
"""

from ml_collections import ConfigDict

from mlpcm_jax.configs import base, compact


def get_config() -> ConfigDict:
    config = compact.with_pointwise_vae(base.get_config())
    config.origin.preset = "quickstart"
    config.data.path = "builtin"

    model = config.model  # The paper's U-Net with one level and no voxels, which can learn on few points.
    model.points = 256
    model.latents.update(code_size=16, super_points=(), sketch_points=256, code_width=128, width=64)
    model.denoiser.update(width=64, condition_width=64, head_blocks=2, head_width=48, head_size=32, dropout=0.0)
    model.denoiser.update(centres=(32,), neighbours=8, grids=(0,), down_blocks=(0,), up_blocks=(0,))
    model.denoiser.update(group_widths=((32, 64),), up_widths=((64,),))
    model.upper_prior.update(code_width=128, width=96)
    model.sampling.update(upper_spread=1.15, first_renoise=150.0, last_renoise=25.0)

    shared = {"batch": 16, "optimizer": "muon", "warmup": 100, "decay_share": 0.6, "ema": 0.998}
    config.vae.update(shared, steps=3000, learning_rate=2e-3, anneal_share=0.2)
    config.prior.update(shared, steps=3500, learning_rate=2e-3, clip=1.0, time_power=2.0, upper_draws=16)
    config.distill.update(shared, steps=1200, learning_rate=1e-3, solver="heun", intervals=12, time_power=2.0)
    config.distill.update(huber=0.02, target_ema=0.0)
    config.classes.update(shared, steps=1500, draws=16)
    config.refine.update(steps=500, batch=8, optimizer="muon", learning_rate=5e-4, critic_factor=4.0)
    config.report.update(checkpoints=5, pictures=3, validation_shapes=32)
    return config
