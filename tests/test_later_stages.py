"""The class and refine stages, and workdirs from before they existed."""

import json

import numpy as np
import pytest
from conftest import logged, tiny_config

import mlpcm_jax as mj
from mlpcm_jax import presets
from mlpcm_jax.cli import main
from mlpcm_jax.data import procedural
from mlpcm_jax.inference import model_file

CLASSES = ("airplane", "lamp")


def test_a_two_class_model_samples_the_class_asked_for(tmp_path):
    config = presets.load("smoke")
    config.data.update(classes=",".join(CLASSES), stretch=0.0)
    config.vae.steps = config.prior.steps = config.classes.steps = 500
    config.distill.steps, config.refine.steps, config.report.pictures = 1, 0, 0
    config.model.sampling.upper_steps = 16
    model = mj.train(config, tmp_path)
    assert mj.load(tmp_path).classes == CLASSES
    examples = np.stack([[procedural.shape(name, np.random.default_rng(i), 256) for i in range(8)] for name in CLASSES])

    def second_class_share(label):
        shapes = model.sample(40, sampler="ddim", steps=10, label=label)
        return mj.ops.chamfer(shapes[:, None, None], examples).min(-1).argmin(-1).mean()

    assert second_class_share("airplane") <= 0.05
    assert second_class_share("lamp") >= 0.95
    assert 0.2 < second_class_share(None) < 0.8
    with pytest.raises(SystemExit, match="are airplane, lamp, not 'sofa'"):
        main(["sample", f"--model={tmp_path}", "--label=sofa"])


def test_a_workdir_without_the_later_stages_resumes_and_can_gain_them(tmp_path):
    before = mj.train(tiny_config(), tmp_path)
    # Release 0.1.0 wrote none of these settings.
    config = json.loads((tmp_path / "config.json").read_text())
    del config["classes"], config["refine"], config["data"]["hold_out"], config["model"]["classes"]
    del config["model"]["sampling"]["upper_spread"], config["model"]["sampling"]["refined_renoise"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    main(["train", f"--config={tmp_path}/config.json", f"--workdir={tmp_path}", "--config.distill.steps=10"])
    assert logged(tmp_path, "distill", "step")[-1] == 10
    assert mj.load(tmp_path).weights.keys() == before.weights.keys()

    distilled = mj.load(tmp_path)
    refined = mj.train(tiny_config(distill__steps=10, classes__steps=4, refine__steps=4), tmp_path)
    assert refined.weights.keys() - distilled.weights.keys() == {"class_prior", "refined"}
    assert model_file.extends(mj.load(tmp_path).weights, distilled.weights)
    assert not np.array_equal(
        refined.sample(2, steps=1)[0], mj.load(tmp_path / "distill.safetensors").sample(2, steps=1)[0]
    )
