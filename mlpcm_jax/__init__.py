"""Few-step point-cloud generation, and the point-cloud operations that JAX lacks."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlpcm_jax import io, lidar, metrics, ops
    from mlpcm_jax.geometry.mesh import Mesh
    from mlpcm_jax.lila.model import LilaModel
    from mlpcm_jax.loading import load
    from mlpcm_jax.mlpcm.model import Latents, Model
    from mlpcm_jax.runs import train
    from mlpcm_jax.surface.model import mesh
    from mlpcm_jax.training.stopping import Stopped

__all__ = ["Latents", "LilaModel", "Mesh", "Model", "Stopped", "io", "lidar", "load", "mesh", "metrics", "ops", "train"]

_HOMES = {
    "Latents": "mlpcm.model",
    "Model": "mlpcm.model",
    "LilaModel": "lila.model",
    "load": "loading",
    "Mesh": "geometry.mesh",
    "mesh": "surface.model",
    "train": "runs",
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
