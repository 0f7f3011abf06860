"""The default for your own shapes. `compact` is sized for one GPU, and `compact:cpu` for a CPU.

    uv run train.py --config=configs/compact.py --config.data.path=my_shapes --workdir=runs/mine

The shipped `chair` is `compact:cpu`, and its model card has the hardware and the scores:

    uv run train.py --config=compact:cpu --config.data.mirror=z --config.data.path=chairs --workdir=runs/chair
"""

from ml_collections import ConfigDict

from mlpcm_jax.configs import base

_LEVELS = ("centres", "grids", "down_blocks", "group_widths", "up_widths", "up_blocks")


def get_config(device: str = "gpu") -> ConfigDict:
    if device not in ("gpu", "cpu"):
        raise ValueError(f'compact is sized for "gpu" or "cpu", not {device!r}')
    config = base.get_config()
    config.origin.preset = f"compact:{device}"
    config.data.stretch = 0.1

    model = config.model
    model.latents.update(code_size=48, super_points=(32,), sketch_points=512, code_width=256, width=96)
    # Z⁰ stays close to the cloud itself, so its encoder and decoder can be small networks of single points.
    model.vae.update(dict.fromkeys(_LEVELS, ()), width=8, frequencies=0, condition_width=8, local_width=8)
    model.vae.update(head_width=8, dropout=0.0)
    model.denoiser.update(width=96, head_blocks=2, head_width=48, head_size=32, dropout=0.0)
    model.denoiser.update(centres=(256, 64), neighbours=16, grids=(0, 8), down_blocks=(1, 2), up_blocks=(1, 2))
    model.denoiser.update(group_widths=((64, 128), (128, 128)), up_widths=((96,), (128,)))
    model.upper_prior.update(code_width=256, width=96)
    model.sampling.update(upper_steps=16, upper_spread=1.15, first_renoise=150.0, last_renoise=25.0)

    shared = {"batch": 64, "optimizer": "muon", "warmup": 100, "decay_share": 0.6, "ema": 0.998}
    config.vae.update(shared, steps=16_000, learning_rate=2e-3, coarse_weight=96.0, anneal_share=0.2)
    config.prior.update(shared, steps=16_000, learning_rate=2e-3, clip=1.0, time_power=2.0, upper_draws=3)
    config.distill.update(shared, steps=8_000, learning_rate=1e-3, solver="heun", intervals=12, time_power=2.0)
    config.distill.update(huber=0.02, target_ema=0.0)
    config.classes.update(shared, steps=4_000)
    config.refine.update(batch=64, optimizer="muon", steps=3_000, learning_rate=5e-4, critic_factor=4.0)

    if device == "cpu":  # A quarter of the points and of the batch, one level, and no voxels.
        model.points = 512
        model.denoiser.update(centres=(64,), neighbours=12, grids=(0,), down_blocks=(0,), up_blocks=(0,))
        model.denoiser.update(group_widths=((32, 64),), up_widths=((96,),))
        config.vae.batch = config.prior.batch = config.distill.batch = config.classes.batch = 16
        config.refine.batch = 8
        config.prior.steps = 48_000
        config.report.validation_shapes = 64
    return config
