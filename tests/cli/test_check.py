import os
import subprocess
import sys

import pytest
from conftest import ROOT

from mlpcm_jax import cli
from mlpcm_jax.cli.check import comparisons
from mlpcm_jax.ops import cpu, dispatch


@pytest.mark.parametrize(
    "devices", [pytest.param(1, marks=pytest.mark.slow), pytest.param(8, marks=pytest.mark.thorough)]
)
def test_everything_passes(devices, tmp_path):
    command = [sys.executable, "-c", "from mlpcm_jax.cli import main; main()", "check", "--out", tmp_path]
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=variables)
    assert done.returncode == 0, done.stdout + done.stderr
    report = (tmp_path / "report.txt").read_text("utf-8")
    assert all(text in report for text in (f"{devices} × cpu", "CPU kernel", "resumed after step", "\n0 failed"))


@pytest.fixture
def report_of_chamfer(tmp_path, monkeypatch, random):
    only = comparisons.Comparison("Chamfer", comparisons.ops.chamfer, tuple(random.random((2, 8, 59, 3), "f4")))
    monkeypatch.setattr(comparisons, "every_operation", lambda: [only])
    monkeypatch.setattr(comparisons, "scoring", lambda: "")

    def run():
        with pytest.raises(SystemExit, match="these failed: Chamfer"):
            cli.main(["check", "--only=operations", f"--out={tmp_path}"])
        return (tmp_path / "report.txt").read_text("utf-8")

    return run


@pytest.mark.skipif(bool(dispatch.accelerator()), reason="it breaks a CPU kernel")
def test_a_broken_kernel_fails(report_of_chamfer, monkeypatch):
    kernels = cpu.module("chamfer.cpu")
    sound = kernels.nearest_both_ways
    monkeypatch.setattr(kernels, "nearest_both_ways", lambda a, b: [(d, 0 * i) for d, i in sound(a, b)])
    assert "differs from the reference" in report_of_chamfer()


def test_a_failed_trial_fails_and_the_report_names_no_folder(report_of_chamfer, monkeypatch):
    def trial():
        raise RuntimeError("cannot open '/home/some one/secret project/lib.so'")

    monkeypatch.setattr(comparisons, "compare", lambda _: dispatch.passes("a test's kernel", trial))
    report = report_of_chamfer()
    assert "lib.so" in report
    assert "secret" not in report
