"""Packages that few users need, and that an extra installs."""

import importlib.util

_PACKAGES = {
    "gcs": "gcsfs",
    "hdf5": "h5py",
    "hub": "huggingface_hub",
    "las": "laspy",
    "svm": "sklearn",
    "view": "viser",
}


def lacks(extra: str) -> str:
    """How to install the extra, or "" if it is there."""
    if importlib.util.find_spec(_PACKAGES[extra]):
        return ""
    return f'needs the {extra} extra: run with `uv run --extra {extra}`, or `pip install "path/to/mlpcm-jax[{extra}]"`'


def require_extra(extra: str, purpose: str) -> None:
    if advice := lacks(extra):
        raise ValueError(f"{purpose} {advice}")
