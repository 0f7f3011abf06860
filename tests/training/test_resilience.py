"""Real processes, and what a pod does to them."""

import os
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
import soak
from conftest import ROOT, logged, tiny_config

import mlpcm_jax as mj

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these compare exact runs on a CPU")
STEPS = 60


@pytest.fixture
def start():
    """Starts one process, or several hosts of two devices each over loopback."""
    running = []

    def start(command, hosts=1, **options):
        with socket.create_server(("127.0.0.1", 0)) as free:
            flags = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", f"--processes={hosts}"]
        if hosts > 1:
            options["env"] = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
        lines = [command] if hosts == 1 else [[*command, *flags, f"--process-id={i}"] for i in range(hosts)]
        running.extend(subprocess.Popen(line, stderr=subprocess.PIPE, text=True, **options) for line in lines)
        return running[-hosts:]

    yield start
    for process in running:
        process.kill()
        process.wait()


def finish(processes, code=0):
    messages = [process.communicate(timeout=900)[1] for process in processes]
    assert [process.returncode for process in processes] == [code] * len(processes), "\n".join(messages)[-3000:]
    return messages


@pytest.mark.thorough
def test_killed_runs_end_bit_for_bit_equal(tmp_path):
    assert soak.soak(tmp_path, 3) >= 1


@pytest.mark.thorough
def test_two_hosts_survive_a_signal_and_a_kill_and_agree_with_one(start, tmp_path):
    workdir = tmp_path / "two"
    command = soak.command(workdir, STEPS)
    pair = start(command, 2)
    soak.wait_for(lambda: soak.saved_steps(workdir / "vae"), *pair)
    pair[1].send_signal(signal.SIGTERM)
    (message,) = {text.splitlines()[-1] for text in finish(pair, 143)}
    assert f"SIGTERM at step {max(map(int, soak.saved_steps(workdir / 'vae')))} of the vae stage" in message

    pair = start(command, 2)
    soak.wait_for(lambda: soak.saved_steps(workdir / "prior"), *pair)
    pair[1].kill()
    assert pair[0].wait(timeout=120) != 0

    main, other = finish(start([*command, "--config.report.pictures=1"], 2))
    assert "prior: resuming" in main
    assert "prior:" not in other
    finish(start([*soak.command(tmp_path / "alone", STEPS), "--stage=vae"], 2))
    disturbed, alone = (mj.load(tmp_path / run).weights["vae"] for run in ("two", "alone"))
    jax.tree.map(np.testing.assert_array_equal, disturbed, alone)

    # One host sums its gradients in another order. Training amplifies that rounding, so only the start is close.
    finish(start([*soak.command(tmp_path / "one", STEPS), "--stage=vae", "--config.model.implementation=xla"]))
    losses, of_one = (logged(tmp_path / run, "vae", "loss") for run in ("two", "one"))
    assert losses[0] == pytest.approx(of_one[0], rel=1e-4)
    assert losses[-1] == pytest.approx(of_one[-1], rel=5e-2)

    finish(start([sys.executable, ROOT / "sample.py", f"--model={workdir}", "--count=5", f"--out={tmp_path}/out"], 2))
    written = mj.io.read_points(tmp_path / "out/seed0_0004.ply")
    np.testing.assert_allclose(written, mj.load(workdir).sample(5)[4], atol=1e-4)

    more = [*command, "--stage=distill", f"--config.distill.steps={STEPS + 2}"]
    assert f"resuming after step {STEPS}" in finish(start(more))[0]  # Four devices wrote it, and one reads it.


@pytest.mark.thorough
def test_a_second_run_a_full_disk_and_ctrl_c_harm_nothing(start, tmp_path):
    command = [*soak.command(tmp_path), "--stage=vae"]
    first = start(command)
    soak.wait_for(lambda: soak.saved_steps(tmp_path / "vae"), *first)
    first[0].send_signal(signal.SIGSTOP)
    with pytest.raises(BlockingIOError, match="in use by another training run"):
        mj.train(tiny_config(), tmp_path)
    first[0].send_signal(signal.SIGINT)
    first[0].send_signal(signal.SIGCONT)
    assert "stopped by SIGINT" in finish(first, 130)[0]
    saved = soak.saved_steps(tmp_path / "vae")

    cramped = start(["bash", "-c", 'ulimit -f 20 && exec "$@"', "bash", *command])  # No file may pass 20 KiB.
    assert "cannot save a checkpoint" in finish(cramped, 1)[0]
    assert soak.saved_steps(tmp_path / "vae") == saved
    assert f"resuming after step {max(map(int, saved))}" in finish(start(command))[0]
