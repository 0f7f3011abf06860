"""What earlier releases stored opens, and gives what they computed from it. `write.py` made the archives."""

import json
import shutil
from pathlib import Path

import chex
import numpy as np
import pytest
from conftest import checked, logged, tiny_config

import mlpcm_jax as mj
from mlpcm_jax import presets
from mlpcm_jax.cli import main
from mlpcm_jax.data import sources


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
