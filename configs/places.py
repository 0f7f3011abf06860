"""Features that tell places apart, from simulated scans alone. The shipped `lila-places` is this.

uv run train.py --config=places --workdir=runs/places
"""

from ml_collections import ConfigDict

from mlpcm_jax.configs import base
from mlpcm_jax.lila.config import PlacesRunConfig


def get_config() -> ConfigDict:
    config = base.of(PlacesRunConfig(), "places")
    config.places.update(optimizer="muon", warmup=30, decay_share=0.7, ema=0.99)
    config.report.update(validation_shapes=100, pictures=5, checkpoints=5)
    return config
