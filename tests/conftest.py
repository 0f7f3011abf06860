import gc
import importlib.util
import json
import os
import tempfile
from pathlib import Path

# Set before JAX starts. Tests that train compile the same few programs again and again, also in subprocesses.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(tempfile.gettempdir()) / "mlpcm-jax-test-cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
os.environ.setdefault("NUMBA_CACHE_DIR", str(Path(tempfile.gettempdir()) / "mlpcm-jax-test-kernels"))
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np
import pytest
from PIL import Image

from mlpcm_jax import presets, runs

ROOT = Path(__file__).parent.parent
gc.set_threshold(200_000)  # As the commands do, since most of a test is tracing.


def pytest_collection_modifyitems(items):
    """The longest start first, so that no worker is left with one at the end."""
    items.sort(key=lambda item: ("two_hosts_survive" not in item.name, item.path.name != "test_sharding.py"))


def _compiles_quickly(item):
    """Most tests spend their time in LLVM. Those of the operations, and the long ones, compile as for users."""
    is_long = any(item.get_closest_marker(name) for name in ("thorough", "slow", "cards"))
    return jax.default_backend() == "cpu" and not is_long and item.path.parent.name != "ops"


def pytest_runtest_setup(item):
    quickly = _compiles_quickly(item)
    jax.config.update("jax_disable_most_optimizations", quickly)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(quickly)  # For the processes that a test starts.
    named = getattr(item, "callspec", None) and item.callspec.params.get("backend") == "cpu"
    if named and not (jax.default_backend() == "cpu" and importlib.util.find_spec("numba")):
        pytest.skip("the CPU kernels need Numba, and a CPU as the default device")


def shared(name):
    path = Path(os.environ.get("MLPCM_SHARED", ROOT.parent / "shared")) / name
    if not path.exists():
        pytest.skip(f"{path} is absent: it holds third-party data, which is not part of the project")
    return path


def tiny_config(**changes):
    """`smoke` cut down to what compiles fastest. In a name, `__` stands for a dot."""
    config = presets.load("smoke")
    config.data.builtin_shapes = 16
    for stage in (config.vae, config.prior, config.distill, config.classes, config.refine):
        stage.update(steps=8, batch=4, warmup=0)
    config.classes.steps = config.refine.steps = 0
    config.report.update(log_every=2, checkpoints=4, pictures=0)
    config.update_from_flattened_dict({name.replace("__", "."): value for name, value in changes.items()})
    return config


def checked(config):
    return runs.recipe_of(config).config


def stages(config):
    return runs.recipe_of(config).stages()


def tiny_lila(variants="ss4", **changes):
    config = presets.load(f"lila:cpu,objects,{variants}")
    config.data.update(path="builtin", builtin_shapes=16)
    config.model.update(points=32, input_points=64)
    config.autoencoder.update(steps=8, batch=4, warmup=0, optimizer="adam")
    config.report.update(log_every=2, checkpoints=2, pictures=0)
    config.update_from_flattened_dict({name.replace("__", "."): value for name, value in changes.items()})
    return config


def street(random, count=30_000, slope=0.0, height=1.7):
    """A sweep of a road that climbs along +X, with a wall and a car; and which of its points are ground."""
    reach, angle = 3 * 15 ** random.random(count) ** 1.5, random.uniform(0, 2 * np.pi, count)
    x, y, rise = reach * np.cos(angle), reach * np.sin(angle), np.zeros(count)
    kind = random.choice(3, count, p=[0.6, 0.3, 0.1])
    wall, car = kind == 1, kind == 2
    y[wall], rise[wall] = 9.0, random.uniform(0.3, 3, wall.sum())
    x[car], y[car], rise[car] = random.uniform([5, -4, 0.4], [9, -2, 1.5], (car.sum(), 3)).T
    z = slope * np.maximum(x - 5, 0) + rise - height + random.normal(0, 0.02, count)
    return np.stack([x, y, z], -1).astype(np.float32), kind == 0


def imread(file):
    return np.asarray(Image.open(file)) / 255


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
