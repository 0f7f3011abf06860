"""The default for your own shapes, and the recipe of the shipped models.

    uv run train.py --config=configs/compact.py --config.data.path=my_shapes --workdir=runs/mine

- `compact` is sized for one GPU: wider than the shipped models, and trained for longer.
- `compact:cpu` has their networks, and small batches.
- `compact:shipped` is their recipe: that, with points that also read their mirror images along Z.
"""

from ml_collections import ConfigDict

from mlpcm_jax.configs import base

_LEVELS = ("centres", "grids", "down_blocks", "group_widths", "up_widths", "up_blocks")


def with_pointwise_vae(config: ConfigDict) -> ConfigDict:
    """Z⁰ stays close to the cloud itself, so its encoder can be a small network of single points."""
    config.model.vae.update(dict.fromkeys(_LEVELS, ()), width=8, frequencies=0, condition_width=8, local_width=8)
    config.model.vae.update(head_width=8, dropout=0.0)
    return config


def get_config(size: str = "gpu") -> ConfigDict:
    if size not in ("gpu", "cpu", "shipped"):
        raise ValueError(f'compact takes "gpu", "cpu" or "shipped", not {size!r}')
    config = with_pointwise_vae(base.get_config())
    config.origin.preset = f"compact:{size}"
    config.data.stretch = 0.1

    model = config.model
    model.update(backbone="graph", decoder_layers=3, start_time=100.0)
    model.vae.local_width = 0
    model.latents.update(extra_channels=0, code_size=48, super_points=(64,), super_channels=6, sketch_points=2048)
    model.latents.update(code_width=256, attention_blocks=1, encoder_points=512)
    model.graph.update(centres=(512, 128), widths=(64, 96, 128), layers=(2, 1, 2))
    model.upper_prior.update(code_width=256, blocks=3)
    model.sampling.update(upper_spread=1.05, single_step_time=40.0, first_renoise=40.0, last_renoise=10.0)
    model.sampling.refined_renoise = 1.0

    shared = {"batch": 16, "optimizer": "muon", "warmup": 100, "decay_share": 0.6, "ema": 0.998}
    config.vae.update(shared, steps=15_000, learning_rate=2e-3, coarse_weight=256.0, anneal_share=0.2)
    config.prior.update(shared, steps=12_000, batch=4, learning_rate=3e-3, weight_decay=0.03, decay_share=0.7, clip=1.0)
    config.prior.update(time_power=1.5, upper_draws=2, upper_steps_factor=1.0, upper_batch_factor=8)
    config.distill.update(shared, steps=900, batch=4, learning_rate=7e-4, warmup=20, ema=0.99)
    config.distill.update(solver="heun", intervals=8, time_power=2.0, huber=0.02, target_ema=0.0)
    config.classes.update(shared, steps=4000)
    config.refine.update(steps=400, batch=2, optimizer="muon", critic_factor=4.0, latest=100.0)

    if size == "shipped":
        model.graph.mirror = "z"
    if size == "gpu":
        model.graph.update(widths=(96, 128, 192), edge_widths=(48, 64, 96), layers=(2, 2, 3))
        config.vae.batch = config.prior.batch = config.distill.batch = config.classes.batch = config.refine.batch = 64
        config.prior.update(steps=30_000, upper_steps_factor=0.4, upper_batch_factor=2)
        config.distill.steps = 2000
    else:
        config.report.validation_shapes = 64
    return config
