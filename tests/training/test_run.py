import contextlib
import re
import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from conftest import checked, logged, stages, tiny_config

import mlpcm_jax as mj
from mlpcm_jax import presets
from mlpcm_jax.data import procedural
from mlpcm_jax.data.batches import Batches
from mlpcm_jax.io import model_file
from mlpcm_jax.mlpcm.stages import VAEStage
from mlpcm_jax.runs import dry_run
from mlpcm_jax.training.packing import Packed, unpacked
from mlpcm_jax.training.step import State, _loss_and_gradient, initial_state, train_step

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU repeats a run bit for bit")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    mj.train(tiny_config(), workdir)
    return workdir


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def same_weights(a, b):
    return model_file.extends(mj.load(a).weights, mj.load(b).weights)


@on_cpu
def test_an_interrupted_run_resumes_exactly(finished, tmp_path, monkeypatch):
    draw = Batches.draw
    for _ in ("vae", "prior", "distill"):
        armed = []

        def interrupted(self, step, *sizes, armed=armed):
            armed.append(step)
            if step == 5 and 1 in armed:
                raise KeyboardInterrupt
            return draw(self, step, *sizes)

        monkeypatch.setattr(Batches, "draw", interrupted)
        with pytest.raises(KeyboardInterrupt):
            mj.train(tiny_config(), tmp_path)
    monkeypatch.undo()
    mj.train(tiny_config(), tmp_path)
    assert same_weights(tmp_path, finished)
    assert logged(tmp_path, "prior", "loss") == logged(finished, "prior", "loss")


@on_cpu
def test_stages_run_alone_from_weights_files(finished, tmp_path):
    mj.train(tiny_config(), tmp_path, "prior", finished / "distill.safetensors")
    assert "student" not in mj.load(tmp_path).weights
    mj.train(tiny_config(), tmp_path, "distill")
    assert same_weights(tmp_path, finished)


def test_a_finished_run_trains_no_more(copy, finished, monkeypatch):
    monkeypatch.setattr(Batches, "draw", None)
    mj.train(tiny_config(model__sampling__points=300), copy)
    assert same_weights(copy, finished)
    assert mj.load(copy).config.sampling.points == 300


def test_a_later_preset_changes_nothing_in_a_workdir(copy, finished, monkeypatch):
    def later(source):
        config = load(source)
        config.model.sampling.upper_spread, config.prior.time_power = 1.5, 3.0
        return config

    load = presets.load
    monkeypatch.setattr(presets, "load", later)
    assert mj.train(tiny_config(), copy).config == mj.load(finished).config
    assert (copy / "config.json").read_bytes() == (finished / "config.json").read_bytes()


def test_a_lone_stage_brings_other_data_to_the_model_s_frame(finished, tmp_path, random):
    np.save(tmp_path / "far.npy", [50 * procedural.shape("table", random, 200) + 900 for _ in range(8)])
    config = tiny_config(data__path=str(tmp_path / "far.npy"))
    mj.train(config, tmp_path / "run", "prior", finished / "vae.safetensors")
    assert logged(tmp_path / "run", "prior", "loss")[0] < 2 * logged(finished, "prior", "loss")[0]


def test_a_workdir_comes_before_a_shipped_model_of_its_name(copy, monkeypatch):
    monkeypatch.chdir(copy.rename(copy.with_name("chair")).parent)
    assert mj.load("chair").config.points == 128


def test_more_steps_continue_a_stage(copy):
    mj.train(tiny_config(distill__steps=12), copy)
    assert logged(copy, "distill", "step") == [2, 4, 6, 8, 9, 10, 12]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"distill__huber": 0.5}, "config.distill.huber was 0.02 and is now 0.5"),
        ({"model__denoiser__width": 32}, "config.model.denoiser.width was 16"),
        ({"vae__steps": 4}, "config.vae.steps is 4, but"),
        ({"vae__steps": 16}, "prior .* earlier stage"),
    ],
)
def test_a_changed_run_is_refused_with_nothing_touched(copy, changes, message):
    before = {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}
    with pytest.raises(ValueError, match=message):
        mj.train(tiny_config(**changes), copy)
    assert before == {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}


def test_stages_built_on_a_retrained_one_are_not_reused(copy):
    mj.train(tiny_config(vae__steps=10), copy, "vae")
    with pytest.raises(ValueError, match="not trained on the present vae"):
        mj.load(copy)
    with pytest.raises(ValueError, match="earlier stage"):
        mj.train(tiny_config(vae__steps=10), copy)


def test_a_lone_stage_needs_matching_earlier_weights(finished, tmp_path):
    with pytest.raises(FileNotFoundError, match="train the prior stage first"):
        mj.train(tiny_config(), tmp_path, "distill")
    with pytest.raises(ValueError, match="does not hold a trained prior"):
        mj.train(tiny_config(), tmp_path, "distill", finished / "vae.safetensors")
    with pytest.raises(ValueError, match="code_size was 8"):
        mj.train(tiny_config(model__latents__code_size=4), tmp_path, "prior", finished / "vae.safetensors")


@pytest.mark.parametrize(("file", "stage"), [("vae", "prior"), ("prior", "distill")])
def test_a_partly_trained_model_says_what_it_lacks(finished, file, stage):
    with pytest.raises(ValueError, match=f"until its {stage} stage"):
        mj.load(finished / f"{file}.safetensors").sample(1, sampler="consistency")


def test_a_non_finite_step_changes_nothing():
    stage, points = stages(tiny_config())[0], np.full((4, 128, 3), np.nan, np.float32)
    state = initial_state(stage, {}, points)
    before = unpacked(state.params)
    state, _ = train_step(stage, state, {}, points)
    assert model_file.extends(unpacked(state.params), before)
    assert (state.step, state.skipped) == (1, 1)


def test_a_diverged_stage_stops_and_writes_no_model(tmp_path):
    with pytest.raises(FloatingPointError, match=r"vae stage stopped .* config\.vae\.learning_rate"):
        mj.train(tiny_config(vae__learning_rate=1e6, vae__steps=80), tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))
    assert np.isfinite(mj.train(tiny_config(), tmp_path, "vae").encode(np.eye(3) / 3).points).all()  # A lower rate.


def test_someone_else_s_files_are_not_overwritten(tmp_path):
    (tmp_path / "config.json").write_text('{"model": "mine"}')
    with pytest.raises(FileExistsError, match="another workdir"):
        mj.train(tiny_config(), tmp_path)
    assert [path.read_text() for path in tmp_path.glob("[!.]*")] == ['{"model": "mine"}']


@on_cpu
@pytest.mark.parametrize("damage", ["cut", "changed", "gone"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(copy, finished, damage, capsys):
    def spoil(step):
        for file in (file for file in (copy / f"distill/checkpoints/{step}").rglob("*") if file.is_file()):
            content = bytearray(file.read_bytes())
            if damage == "gone":
                file.unlink()
            elif len(content) > 20_000:
                content[len(content) // 2] ^= 1
                file.write_bytes(content[:100] if damage == "cut" else content)
        (copy / "distill.safetensors").unlink()

    spoil(8)
    mj.train(tiny_config(), copy)
    assert re.search("8 is damaged.*resuming after step 6", capsys.readouterr().err, re.DOTALL)
    assert same_weights(copy, finished)
    spoil(8)
    shutil.rmtree(copy / "distill/checkpoints/6")
    with pytest.raises(OSError, match=r"no checkpoint in .* can be read"):
        mj.train(tiny_config(), copy)


@pytest.mark.parametrize("failures", [2, 99])
def test_a_fault_of_the_network_sets_no_checkpoint_aside(copy, finished, failures, monkeypatch):
    restore, left = ocp.CheckpointManager.restore, iter(range(failures))

    def failing(*arguments, **options):
        if next(left, None) is not None:
            raise ValueError("UNAVAILABLE: connection reset")
        return restore(*arguments, **options)

    monkeypatch.setattr(ocp.CheckpointManager, "restore", failing)
    monkeypatch.setattr("mlpcm_jax.training.checkpoints._PAUSES", (0, 0))
    (copy / "distill.safetensors").unlink()
    with pytest.raises(OSError, match="left as it is") if failures == 99 else contextlib.nullcontext():
        mj.train(tiny_config(), copy)
        assert same_weights(copy, finished)
    assert sorted(path.name for path in copy.glob("distill/*checkpoint*/*")) == ["6", "8"]


@on_cpu
def test_a_time_limit_saves_and_the_run_goes_on(finished, tmp_path):
    with pytest.raises(mj.Stopped, match="time limit at step 3 of the vae stage"):
        mj.train(tiny_config(), tmp_path, time_limit=1e-9)
    mj.train(tiny_config(), tmp_path, profile=True)
    assert same_weights(tmp_path, finished)
    assert any(tmp_path.glob("prior/tensorboard/**/*.xplane.pb"))


def test_accumulated_parts_give_the_whole_batch_s_gradient(random):
    class Quadratic(VAEStage):
        def loss(self, weights, inputs):
            return ((inputs.points - weights["w"]) ** 2).mean(), {}

    points = random.normal(size=(4, 5, 3)).astype(np.float32)
    state = State(0, {"w": Packed.of(np.ones(3, np.float32), lambda shape: False)}, None, {}, {}, 0, 0)
    (loss, _), gradient = _loss_and_gradient(
        Quadratic(checked(tiny_config(vae__accumulate=2))), state, {}, (points, None), jax.random.key(0)
    )
    np.testing.assert_allclose(loss, ((points - 1) ** 2).mean(), rtol=1e-5)
    np.testing.assert_allclose(gradient["w"].unpacked(), 2 * (1 - points.mean((0, 1))) / 3, rtol=1e-5)


def test_a_dry_run_counts_the_real_parameters(finished):
    data, line = dry_run(tiny_config(), "distill")
    assert "16 training shapes" in data
    assert f"{sum(leaf.size for leaf in jax.tree.leaves(mj.load(finished).weights['student'])):,} parameters" in line
