from ml_collections import ConfigDict

from mlpcm_jax.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.data.update(mirror="z", stretch=0.1)
    model = config.model
    model.points = 512
    model.latents.update(
        code_size=48, super_points=(32,), super_channels=4, sketch_points=512, code_width=256, width=96
    )
    no_levels = dict.fromkeys(("centres", "grids", "down_blocks", "group_widths", "up_widths", "up_blocks"), ())
    model.vae.update(no_levels, width=8, frequencies=0, condition_width=8, local_width=8, head_width=8, dropout=0.0)
    model.denoiser.update(
        width=96,
        centres=(64,),
        neighbours=12,
        grids=(0,),
        down_blocks=(0,),
        group_widths=((32, 64),),
        up_widths=((96,),),
        up_blocks=(0,),
        head_blocks=2,
        head_width=48,
        head_size=32,
        dropout=0.0,
    )
    model.upper_prior.update(code_width=256, width=96)
    model.sampling.upper_steps = 32
    shared = {"optimizer": "muon", "warmup": 100, "decay_share": 0.6, "ema": 0.998}
    config.vae.update(shared, steps=16_000, batch=16, learning_rate=2e-3, coarse_weight=96.0, anneal_share=0.2)
    config.prior.update(shared, steps=1500, batch=16, learning_rate=2e-3, clip=1.0, time_power=2.0, upper_draws=2)
    config.distill.update(
        shared, steps=1500, batch=16, learning_rate=3e-4, huber=0.02, intervals=24, time_power=2.0, target_ema=0.5
    )
    return config
