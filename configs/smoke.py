"""Every stage in about a minute on 2 cores, on built-in shapes. It checks an installation and learns little."""

from ml_collections import ConfigDict

from mlpcm_jax.configs import quickstart


def get_config() -> ConfigDict:
    config = quickstart.get_config()
    config.origin.preset = "smoke"
    config.data.update(builtin_shapes=64, stretch=0.1)
    model = config.model
    model.points = 128
    model.latents.update(code_size=8, super_points=(), sketch_points=64, code_width=32, width=16)
    model.denoiser.update(width=16, condition_width=16, local_width=8, head_blocks=0, head_width=16, head_size=8)
    model.denoiser.update(centres=(16,), neighbours=4, group_widths=((16,),), up_widths=((16,),))
    model.upper_prior.update(code_width=32, width=16, blocks=1)
    model.sampling.update(points=256, upper_steps=4, upper_spread=1.0)
    config.vae.coarse_weight, config.prior.upper_draws, config.classes.draws = 96.0, 3, 8
    for stage in (config.vae, config.prior, config.distill, config.classes, config.refine):
        stage.update(steps=120, batch=8, optimizer="adam", warmup=10)
    config.report.update(log_every=10, checkpoints=4, pictures=1, validation_shapes=8)
    return config
