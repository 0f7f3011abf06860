import argparse
import json
import subprocess
import sys

import numpy as np
import pytest
import trimesh
from conftest import ROOT
from matplotlib.image import imread

import mlpcm_jax as mj
from mlpcm_jax.cli import hosts, main
from mlpcm_jax.data import procedural


def script(name, *flags, cwd):
    result = subprocess.run([sys.executable, ROOT / name, *flags], cwd=cwd, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-3000:]


def test_from_a_folder_to_new_shapes(tmp_path):
    (tmp_path / "shapes").mkdir()
    for i in range(6):
        np.save(tmp_path / f"shapes/{i}.npy", 100 * procedural.shape("table", np.random.default_rng(i), 300 + i) + 500)
    config = f"--config={ROOT}/configs/smoke.py"
    script("train.py", config, "--config.data.path", "shapes", "--config.seed=1", "--workdir=run", cwd=tmp_path)
    script("sample.py", "--model=run", "--count=3", "--steps=2", cwd=tmp_path)

    shapes = np.stack([trimesh.load(file).vertices for file in sorted(tmp_path.glob("samples/*.ply"))])
    assert shapes.shape == (3, 256, 3)
    assert shapes.mean() == pytest.approx(500, abs=10)
    assert 5 < shapes.std() < 40
    assert json.loads((tmp_path / "run/config.json").read_text())["seed"] == 1
    for stage in ("vae", "prior", "distill"):
        folder = tmp_path / "run" / stage
        assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["120", "90"]
        assert next(folder.glob("tensorboard/events*")).stat().st_size > 1000
        assert imread(next(folder.glob("pictures/*.png"))).std() > 0.01
    rows = [json.loads(line) for line in (tmp_path / "run/vae/metrics.jsonl").read_text().splitlines()]
    coarse = [row["coarse_z1"] for row in rows if "loss" in row]
    assert coarse[-1] < 0.7 * coarse[0]


def test_sample_writes_what_the_api_returns_and_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main(["sample", "--count=2", "--seed=5"])
    np.testing.assert_array_equal(trimesh.load("samples/seed5_0001.ply").vertices, mj.load("chair").sample(2, 5)[1])
    (tmp_path / "samples/seed5_0001.ply").write_text("edited")
    main(["sample", "--count=2", "--seed=5"])
    assert (tmp_path / "samples_2/seed5.png").exists()
    with pytest.raises(SystemExit, match="--overwrite"):
        main(["sample", "--count=2", "--seed=5", "--out=samples"])
    assert (tmp_path / "samples/seed5_0001.ply").read_text() == "edited"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --config=smoke --config.vae.stepz=1 --workdir=run", "did you mean config.vae.steps"),
        ("train --config=compact --workdir=run", "set --config.data.path"),
        ("train --config=compact --config.data.path=nowhere --workdir=run", "nowhere"),
        ("train --config=configs/none.py --workdir=run", "neither a config file nor a preset"),
        ("sample --steps=20", "from 1 to 8"),
        ("sample --count=0", "at least 1"),
        ("sample --model=run", "not a file, a workdir or a shipped model"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_files(line, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message) as caught:
        main(line.split())
    assert "\n" not in str(caught.value)
    assert not list(tmp_path.iterdir())


def test_benchmark_reports_every_operation_and_the_model(capsys, monkeypatch):
    monkeypatch.setattr("mlpcm_jax.benchmark.timing._SECONDS", 0)
    monkeypatch.setattr("mlpcm_jax.benchmark.timing._FEWEST_CALLS", 1)
    main(["benchmark", "--only", "ops", "model", "--batch=1", "--json"])
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    for word in ("FPS", "kNN", "Chamfer", "Voxelise", "Devoxelise", "Interpolate"):
        assert any(word in row["name"] and "XLA" in row["others"] for row in rows)
    assert {"chair: denoiser, batch 1", "chair: sample(1, steps=4)"} <= {row["name"] for row in rows}


def test_importing_changes_no_jax_setting():
    code = "from jax import config as c; a = dict(c.values); from mlpcm_jax import *; assert a == c.values"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(("tasks", "joins"), [("1", False), ("8", True)])
def test_a_slurm_step_of_several_tasks_joins_by_itself(tasks, joins, monkeypatch):
    calls = []
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", tasks)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setattr("jax.distributed.initialize", lambda **options: calls.append(options))
    hosts.join(argparse.Namespace(coordinator=None, processes=None, process_id=None))
    assert bool(calls) == joins
