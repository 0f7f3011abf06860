import json
import os
import tempfile
from pathlib import Path

# Set before JAX starts. Tests that train compile the same few programs again and again, also in subprocesses.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(tempfile.gettempdir()) / "mlpcm-jax-test-cache"))
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np
import pytest

from mlpcm_jax import presets

ROOT = Path(__file__).parent.parent


def shared(name):
    path = Path(os.environ.get("MLPCM_SHARED", ROOT.parent / "shared")) / name
    if not path.exists():
        pytest.skip(f"{path} is absent: it holds third-party data, which is not part of the project")
    return path


def tiny_config(**changes):
    """`smoke` cut down to what compiles fastest. In a name, `__` stands for a dot."""
    config = presets.load("smoke")
    config.data.builtin_shapes = 16
    for stage in (config.vae, config.prior, config.distill):
        stage.update(steps=8, batch=4, warmup=0)
    config.report.update(log_every=2, checkpoints=4, pictures=0)
    config.update_from_flattened_dict({name.replace("__", "."): value for name, value in changes.items()})
    return config


def logged(workdir, stage, name):
    rows = map(json.loads, (workdir / stage / "metrics.jsonl").read_text().splitlines())
    return [row[name] for row in rows if name in row]


def perturbed(params, seed=0):
    """Parameters with no layer left at its zero start."""
    random = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: leaf + 0.1 * random.normal(size=leaf.shape).astype(np.float32), params)


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def random():
    return np.random.default_rng(0)
