import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from conftest import ROOT, logged, tiny_config, tiny_lila

import mlpcm_jax as mj


def on_four_devices(*arguments):
    command = [sys.executable, ROOT / "tests/several_devices.py", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.mark.parametrize("backend", ["xla", "auto", "pallas"])
def test_operations_keep_each_cloud_on_its_device(backend):
    on_four_devices("operations", backend)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it compares with float32 on a CPU")
@pytest.mark.thorough
def test_training_does_not_depend_on_the_device_count(tmp_path):
    on_four_devices("training", tmp_path / "four")
    mj.train(tiny_config(), tmp_path / "one")
    for stage in ("vae", "prior", "distill"):
        assert logged(tmp_path / "four", stage, "loss") == pytest.approx(
            logged(tmp_path / "one", stage, "loss"), rel=1e-2
        )


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it compares with float32 on a CPU")
def test_batch_norm_sees_the_whole_batch(tmp_path):
    """Each of four devices holds one cloud, whose own statistics would be far from the batch's."""
    on_four_devices("lila", tmp_path / "four")
    four, one = mj.load(tmp_path / "four"), mj.train(tiny_lila(autoencoder__steps=2), tmp_path / "one")
    losses = [logged(tmp_path / name, "autoencoder", "loss") for name in ("four", "one")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    for layer, statistics in one.weights["statistics"].items():
        wanted, found = (jax.tree.leaves(tree)[1] for tree in (statistics, four.weights["statistics"][layer]))
        assert np.abs(found - wanted).mean() < 0.01 * wanted.mean()


def test_two_hosts_score_as_one_does():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    with ThreadPoolExecutor(2) as pool:
        printed = list(pool.map(lambda process: on_four_devices("scoring", port, process), "01"))
    wanted = mj.metrics.evaluate(*np.random.default_rng(0).uniform(-0.4, 0.4, (2, 7, 70, 3)))
    for text in printed:
        assert json.loads(text.splitlines()[-1]) == pytest.approx(wanted, rel=1e-4)
