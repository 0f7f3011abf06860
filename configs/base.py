"""The defaults, which are the paper's. `train.py --settings` lists every setting with its meaning.

A preset starts from here and states only its differences. Any setting can also be changed on the command line,
as in `--config.prior.steps=5000`.
"""

from ml_collections import ConfigDict

from mlpcm_jax.mlpcm.stage_config import Config
from mlpcm_jax.runtime import settings
from mlpcm_jax.training.config import RunConfig


def of(defaults: RunConfig, preset: str) -> ConfigDict:
    config = ConfigDict(settings.to_dict(defaults, derived=False)).lock()
    config.origin.preset = preset
    return config


def get_config() -> ConfigDict:
    return of(Config(), "base")
