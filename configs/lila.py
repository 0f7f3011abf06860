"""LiLa-Net, with the paper's sizes and budget. Variants follow a colon, joined by commas, as in `lila:ss1,8192`.

    uv run train.py --config=configs/lila.py --config.data.path=sweeps --workdir=runs/lila

- `ss1` to `ss4` choose the skips (default `ss4`), and `latent` a decoder that reads the latent alone.
- A number is M, the points a cloud (default 2048; the paper also has 8192 and 20000).
- `objects` is for shapes such as ModelNet's: no filters, and no drives.
- `comparing` makes ss4 read its latent, and adds simulated sweeps and solids to the data.
- `cpu` is a short recipe for a CPU.

The shipped `lila` is `lila:cpu,comparing`, and `lila-objects` is `lila:cpu,latent,objects`.
"""

from ml_collections import ConfigDict

from mlpcm_jax.configs import base
from mlpcm_jax.lila.config import LilaRunConfig

_SKIPS = {"ss1": "ss1", "ss2": "ss2", "ss3": "ss3", "ss4": "ss4", "latent": "none"}


def get_config(variants: str = "ss4") -> ConfigDict:
    chosen = variants.split(",")
    if unknown := [name for name in chosen if not (name.isdigit() or name in (*_SKIPS, "objects", "comparing", "cpu"))]:
        raise ValueError(
            f"lila takes {', '.join(_SKIPS)}, objects, comparing, cpu or a number of points, not {unknown[0]!r}"
        )
    points = next((int(name) for name in chosen if name.isdigit()), 2048)
    config = base.of(LilaRunConfig(), f"lila:{variants}")
    config.model.update(points=points, input_points=points)
    config.model.skips = next((_SKIPS[name] for name in chosen if name in _SKIPS), "ss4")
    if "latent" in chosen:  # Its outputs have no input points of their own.
        config.autoencoder.paired_steps = 0
    if "objects" in chosen:
        config.data.update(hold_out="shapes", rotate="none", mirror="none")
        config.model.filters.update(ground="keep", min_range=0.0, max_range=0.0)
        config.model.symmetric = "latent" in chosen
    if "cpu" in chosen:  # Layers act on single points, so many clouds of few points teach them most for the cost.
        config.model.points = min(points, 128)
        config.autoencoder.update(steps=2000, optimizer="muon", learning_rate=2e-3, warmup=50, decay_share=0.8)
        config.autoencoder.update(squared=False, paired_steps=0 if "latent" in chosen else 700)
        config.report.update(checkpoints=5, pictures=2, validation_shapes=32)
        if "objects" in chosen:
            config.data.stretch, config.model.points = 0.1, min(points, 384)
            config.autoencoder.update(steps=2500, batch=16)
        elif "latent" not in chosen:  # Flat sweeps, tumbled, fill the sphere, so that the model also suits objects.
            config.data.rotate = "any"
    if "comparing" in chosen:
        config.model.start, config.data.rotate = "comparing", "z"
        config.made_up.update(sweeps=200, solids=100)
        config.autoencoder.update(strays=0.5, stray_weight=0.3, paired_steps=config.autoencoder.steps, squared=False)
        if "cpu" in chosen:
            config.model.points = min(points, 256)
            config.autoencoder.update(batch=16, learning_rate=1e-3)
    return config
