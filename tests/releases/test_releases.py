"""What earlier releases stored opens, and gives what they computed from it. `write.py` made the archives."""

import json
import shutil
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from conftest import checked, logged, perturbed, tiny_config
from flax.traverse_util import flatten_dict
from safetensors.numpy import save_file

import mlpcm_jax as mj
from mlpcm_jax import presets
from mlpcm_jax.cli import main
from mlpcm_jax.data import sources
from mlpcm_jax.lila.config import LilaConfig
from mlpcm_jax.lila.network import Lila


@pytest.fixture(params=["0.1.0", "0.2.0"])
def results(request, tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name(f"{request.param}.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    return dict(np.load("results.npz"))


def test_a_model_file_gives_the_same_results(results):
    model = mj.load("model.safetensors")
    found = {"samples": model.sample(2, 1, 2), "teacher": model.sample(2, 1, 3, "ddim")}
    found["code"] = model.encode(results["clouds"]).upper.values[0]
    if "lamps" in results:
        found["lamps"] = model.sample(2, 1, 2, label="lamp")
    assert model.classes == (("chair", "lamp") if "lamps" in results else ())
    chex.assert_trees_all_close(found, {name: results[name] for name in found}, atol=1e-4)
    model.save("again.safetensors")
    assert mj.load("again.safetensors").config == model.config


def test_an_unfinished_workdir_resumes_to_the_same_weights(results):
    stage, network = ("classes", "class_prior") if "lamps" in results else ("prior", "teacher")
    main(["train", "--config=unfinished/config.json", "--workdir=unfinished", f"--stage={stage}"])
    assert logged(Path("unfinished"), stage, "step") == [1, 2, 3, 4, 5, 6]
    found, wanted = (mj.load(path).weights[network] for path in ("unfinished", "model.safetensors"))
    chex.assert_trees_all_close(found, wanted, atol=2e-4)
    assert json.loads(Path("unfinished/config.json").read_text())["format"] == 2


def test_a_workdir_keeps_its_settings_under_a_later_preset(results, capsys):
    before = mj.load("unfinished/vae.safetensors")
    after = mj.train(presets.load("smoke"), "unfinished", "vae")
    assert "keeps its own values" in capsys.readouterr().err
    assert (after.config.sampling, after.config.latents) == (before.config.sampling, before.config.latents)
    chex.assert_trees_all_equal(after.weights, before.weights)


def test_a_prepared_dataset_holds_the_same_shapes(results):
    shapes = sources.load(checked(tiny_config(data__path="prepared", data__validation_share=0.0)).data, 8, 0).train
    np.testing.assert_allclose([shape.points for shape in shapes], results["clouds"], atol=1e-7)


@pytest.mark.parametrize("skips", ["ss4", "none"])
def test_a_lila_model_of_format_1_opens(skips, tmp_path, random):
    """Such a file is megabytes, so its metadata stands here, beside random weights."""
    points, filters = random.normal(size=(1, 40, 3)), {"ground": "regions", "min_range": 1.0, "max_range": 50.0}
    config = {"points": 128, "input_points": 2048, "skips": skips, "filters": filters}
    config |= {"precision": "auto", "implementation": "auto"}
    variables = jax.jit(Lila(LilaConfig(skips=skips)).init)(jax.random.key(0), points)
    weights = jax.device_get({"lila": perturbed(variables["params"]), "statistics": variables["batch_stats"]})
    normalization = {"kind": "sphere", "centre": [0, 0, 0], "scale": 1.0}
    metadata = json.dumps({"format": 1, "kind": "lila", "config": config, "normalization": normalization})
    save_file(flatten_dict(weights, sep="/"), tmp_path / "old.safetensors", {"mlpcm_jax": metadata})
    model = mj.load(tmp_path / "old.safetensors")
    assert (model.config.start, model.config.symmetric, model.config.filters.cell) == ("random", False, 0)
    assert model.reconstruct(points).shape == points.shape
