import argparse
import json
import subprocess
import sys

import numpy as np
import pytest
import trimesh
from conftest import ROOT, imread

import mlpcm_jax as mj
from mlpcm_jax.cli import _COMMANDS, main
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
    for stage in ("vae", "prior", "distill", "refine"):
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
        ("edit vary nowhere.ply --count=1000000000", "--count must be a whole number from 1 to 10,000"),
        ("train --config=compact --workdir=run", "set --config.data.path"),
        ("train --config=compact --config.data.path=nowhere --workdir=run", "nowhere"),
        ("train --config=configs/none.py --workdir=run", "neither a config file nor a preset"),
        ("sample --steps=20", "from 1 to 8"),
        ("sample --count=0", "from 1 to"),
        ("sample --count=1000000000", "to 1,000,000"),
        ("sample --points=1000000000", "to 10,000,000"),
        ("export program --count=1000000000", "to 4,096"),
        ("reconstruct . --points=100000", "limit is 20,000"),
        ("embed . --points=1000000000", "to 500,000"),
        ("sample --model=lila", "this needs a shape generator"),
        ("sample --label=sofa", "no classes to choose from"),
        ("sample --points=0", "points must be"),
        ("edit vary missing.ply", "missing.ply"),
        ("mesh missing.ply", "missing.ply"),
        ("view missing.ply", "missing.ply"),
        ("reconstruct nowhere", "nowhere does not exist"),
        ("embed nowhere --model=chair", "this needs a LiDAR model"),
        ("export program --steps=9", "from 1 to 8"),
        ("train --config=lila:ss5 --workdir=run", "not 'ss5'"),
        ("sample --model=hf://nobody", "must have the form"),
        ("sample --model=run", "not a file, a workdir or a shipped model"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_files(line, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message) as caught:
        main(line.split())
    assert "\n" not in str(caught.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", [*_COMMANDS, "edit vary", "edit interpolate", "edit complete", "edit upsample"])
def test_help_explains_every_flag(command, monkeypatch):
    shown = []
    monkeypatch.setattr(argparse.ArgumentParser, "print_help", lambda parser: shown.append(parser))
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    assert [action.dest for action in shown[0]._actions if not action.help and action.dest != "edit"] == []
    assert shown[0].format_help()


def test_importing_changes_no_jax_setting():
    code = "from jax import config as c; a = dict(c.values); from mlpcm_jax import *; assert a == c.values"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_sampling_imports_nothing_that_only_meshes_need(tmp_path):
    code = (
        f"import sys; from mlpcm_jax.cli import main; main(['sample', '--count=1', '--out={tmp_path}']);"
        "assert not {'scipy.spatial', 'trimesh', 'mlpcm_jax.runtime.compiled'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
