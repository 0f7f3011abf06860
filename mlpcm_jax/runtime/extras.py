"""Packages that few users need, and that an extra installs."""

import importlib.util

_PACKAGES = {
    "cuda": "jax_cuda13_plugin",
    "gcs": "gcsfs",
    "hdf5": "h5py",
    "hub": "huggingface_hub",
    "las": "laspy",
    "svm": "sklearn",
}


def require_extra(extra: str, purpose: str) -> None:
    if not importlib.util.find_spec(_PACKAGES[extra]):
        advice = f'run with `uv run --extra {extra}`, or `pip install "path/to/mlpcm-jax[{extra}]"`'
        raise ValueError(f"{purpose} needs the {extra} extra: {advice}")
