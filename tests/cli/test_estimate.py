"""Compiling for cards that are not there. These need NVIDIA's compilers, which the cuda extra installs."""

import importlib.util
import re
import subprocess
import sys

import pytest
from conftest import ROOT, shared

from mlpcm_jax.runtime.cards import CARDS

pytestmark = [
    pytest.mark.cards,
    pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="the cuda extra is not installed"),
]


def mlpcm(*arguments):
    command = [sys.executable, "-c", "from mlpcm_jax.cli import main; main()", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("card", CARDS)
def test_every_kernel_compiles_without_a_spill(card):
    lines = mlpcm("estimate", "--card", card, "--only=kernels")
    assert {"FPS", "kNN", "Chamfer", "EMD", "Voxelise"} == set(re.findall(r"^(\w+).* registers", lines, re.MULTILINE))


def test_the_estimates_meet_the_targets():
    """They are counts of instructions and visits, and no clock is read."""
    lines = mlpcm("estimate", "--only=times", "--shapes", shared("data/chairs/val"))
    rows = re.findall(r"^(.{44}) *([\d.]+) ms.*target ([\d.]+)", lines, re.MULTILINE)
    assert len(rows) == 7
    assert [name for name, time, target in rows if float(time) > float(target)] == []


def test_a_dry_run_compiles_a_step_for_a_card():
    line = mlpcm("train", "--config=smoke", "--dry-run", "--card=T4", "--stage=vae")
    assert 20 < int(re.findall(r"(\d+) launches", line)[0]) < 1000


@pytest.mark.slow
def test_the_sampler_and_every_stage_are_counted():
    lines = mlpcm("estimate", "--only=models", "--config=smoke")
    assert len(re.findall(r"\d launches", lines)) >= 4
