"""Few-step point-cloud generation, and the point-cloud operations that JAX lacks."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlpcm_jax import io, metrics, ops
    from mlpcm_jax.model import Latents, Model, load
    from mlpcm_jax.training.run import train
    from mlpcm_jax.training.stopping import Stopped

__all__ = ["Latents", "Model", "Stopped", "io", "load", "metrics", "ops", "train"]

_HOMES = {
    "Latents": "model",
    "Model": "model",
    "load": "model",
    "train": "training.run",
    "Stopped": "training.stopping",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that a user of `ops` does not wait for Flax or Orbax."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return __all__
