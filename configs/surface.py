"""The network behind `mj.mesh`, which needs no data.

uv run train.py --config=surface --workdir=runs/surface
"""

from ml_collections import ConfigDict

from mlpcm_jax.configs import base
from mlpcm_jax.surface.config import SurfaceRunConfig


def get_config() -> ConfigDict:
    config = base.of(SurfaceRunConfig(), "surface")
    config.field.update(optimizer="muon", warmup=100, decay_share=0.7, weight_decay=0.03, clip=1.0, ema=0.998)
    config.report.update(validation_shapes=16)
    return config
