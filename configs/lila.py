"""LiLa-Net, with the paper's sizes and budget. Variants follow a colon, joined by commas, as in `lila:ss1,8192`.

    uv run train.py --config=configs/lila.py --config.data.path=sweeps --workdir=runs/lila

- `ss1` to `ss4` choose the skips (default `ss4`), and `latent` a decoder that reads the latent alone.
- A number is M, the points a cloud (default 2048; the paper also has 8192 and 20000).
- `objects` is for shapes such as ModelNet's: no filters, and no drives.
- `cpu` is a short recipe for a CPU. The shipped `lila` is `lila:cpu`, and `lila-objects` is `lila:cpu,latent,objects`.
"""

from ml_collections import ConfigDict

from mlpcm_jax.configs import base

_SKIPS = {"ss1": "ss1", "ss2": "ss2", "ss3": "ss3", "ss4": "ss4", "latent": "none"}


def get_config(variants: str = "ss4") -> ConfigDict:
    chosen = variants.split(",")
    if unknown := [name for name in chosen if not (name.isdigit() or name in (*_SKIPS, "objects", "cpu"))]:
        raise ValueError(f"lila takes {', '.join(_SKIPS)}, objects, cpu or a number of points, not {unknown[0]!r}")
    points = next((int(name) for name in chosen if name.isdigit()), 2048)
    shared = base.get_config().to_dict()
    settings = {
        "seed": 0,
        "data": shared["data"] | {"normalization": "sphere", "hold_out": "drives", "rotate": "z", "mirror": "y"},
        "model": {
            "points": points,  # Points a cloud in training.
            "input_points": points,  # M: what preprocessing downsamples a sweep to.
            "skips": next((_SKIPS[name] for name in chosen if name in _SKIPS), "ss4"),
            "filters": {
                "ground": "regions",  # Or "plane", the paper's single RANSAC plane, or "keep".
                "min_range": 1.0,  # Metres. Nearer points are missing returns, or the vehicle.
                "max_range": 50.0,  # The radius of the cylinder; 0 keeps all. The paper tries 15 to 200.
            },
            "precision": "auto",
            "implementation": "auto",
        },
        "autoencoder": base.stage(
            steps=14_000,  # 100 epochs of the paper's 4,460 sweeps.
            batch=32,
            learning_rate=5e-4,
            ema=0.998,
            squared=True,  # Eq. 2. Plain distances keep pressing on errors that are already small.
            # Steps at the start that pull each output towards its own input point. Chamfer's loss alone can settle
            # on a map that covers the cloud but moves its mass, which EMD shows. The paper has none.
            paired_steps=0 if "latent" in chosen else 500,
        ),
        "report": shared["report"],
    }
    config = ConfigDict(settings).lock()
    if "objects" in chosen:
        config.data.update(hold_out="shapes", rotate="none", mirror="none")
        config.model.filters.update(ground="keep", min_range=0.0, max_range=0.0)
    if "cpu" in chosen:  # Layers act on single points, so many clouds of few points teach them most for the cost.
        config.model.points = min(points, 128)
        config.autoencoder.update(steps=2000, optimizer="muon", learning_rate=2e-3, warmup=50, decay_share=0.8)
        config.autoencoder.update(squared=False, paired_steps=0 if "latent" in chosen else 700)
        config.report.update(checkpoints=5, pictures=2, validation_shapes=32)
        if "objects" in chosen:
            config.data.stretch, config.model.points = 0.1, min(points, 256)
            config.autoencoder.update(steps=2500, batch=16)
        elif "latent" not in chosen:  # Flat sweeps, tumbled, fill the sphere, so that the model also suits objects.
            config.data.rotate = "any"
    return config
