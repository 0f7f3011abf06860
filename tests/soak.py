"""Kills a training run with SIGKILL again and again, and checks that it ends bit for bit like one left alone.

uv run tests/soak.py 20
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from conftest import ROOT

STAGES = ("vae", "prior", "distill")
STEPS = 400


def command(workdir, steps=STEPS):
    flags = [f"--config.{stage}.{setting}" for stage in STAGES for setting in (f"steps={steps}", "batch=4")]
    flags += ["--config.report.checkpoints=20", "--config.report.pictures=0", "--config.data.builtin_shapes=16"]
    return [sys.executable, ROOT / "train.py", "--config=smoke", f"--workdir={workdir}", *flags]


def saved_steps(folder):
    return {path.name for path in folder.glob("checkpoints/*") if path.name.isdigit()}


def wait_for(condition, *processes):
    deadline = time.monotonic() + 600
    while not condition():
        assert all(process.poll() is None for process in processes), "the run ended early"
        assert time.monotonic() < deadline
        time.sleep(0.001)


def kill_once(workdir, stage, mid_save, chance):
    """Returns whether a save was left unfinished."""
    folder = workdir / stage
    before = saved_steps(folder)
    process = subprocess.Popen(command(workdir), stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: saved_steps(folder) - before, process)
        time.sleep(chance.uniform(0, 0.05))
        if mid_save:
            wait_for(lambda: any(folder.glob("checkpoints/*tmp*")), process)
    finally:
        process.kill()
        process.wait()
    assert not (workdir / f"{stage}.safetensors").exists()
    return any(folder.glob("checkpoints/*tmp*"))


def soak(scratch, kills):
    chance = random.Random(0)
    subprocess.run(command(scratch / "alone"), check=True, stderr=subprocess.DEVNULL)
    cut_saves = sum(kill_once(scratch / "killed", STAGES[3 * i // kills], i % 2 == 0, chance) for i in range(kills))
    subprocess.run(command(scratch / "killed"), check=True, stderr=subprocess.DEVNULL)
    for stage in STAGES:
        assert len({(scratch / run / f"{stage}.safetensors").read_bytes() for run in ("alone", "killed")}) == 1
    return cut_saves


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        cut_saves = soak(Path(scratch), int(sys.argv[1]))
    print(f"identical after {sys.argv[1]} kills, {cut_saves} of them during a save")
