import pytest
from conftest import checked

from mlpcm_jax import presets
from mlpcm_jax.cli import main

VARIANTS = ["compact:cpu", "shapenet:airplane,per_shape"] + [
    f"shapenet:car,no_{part}" for part in ("point_latents", "shape_latents", "spatial_bias")
]


def test_every_preset_is_valid_and_distinct():
    names = [*presets.names(), *VARIANTS]
    assert len({checked(presets.load(name)) for name in names}) == len(names)


def test_shapenet_has_the_published_budget():
    assert [presets.load(f"shapenet:{name}").vae.steps for name in ("airplane", "chair", "car")] == [
        176e3,
        288e3,
        152e3,
    ]


def test_text_becomes_the_type_of_its_setting():
    config = presets.load("compact")
    texts = {"vae.steps": "1e3", "vae.clip": "2", "data.path": "123", "model.latents.super_points": "[16, 64]"}
    for name, text in texts.items():
        presets.override(config, name, text)
    presets.override(config, "model.latents.point_level", "true")
    found = checked(config)
    assert (found.vae.steps, found.vae.clip, found.data.path) == (1000, 2.0, "123")
    assert found.model.latents.super_points == (16, 64)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("prior.stpes", "5", "did you mean config.prior.steps"),
        ("modle.points", "5", "did you mean config.model"),
        ("seed.value", "5", "config.seed has no settings"),
        ("prior.steps", "many", "config.prior.steps must be of type int"),
        ("prior.steps", "2.5", "config.prior.steps must be of type int"),
        ("prior.steps", "0", "config.prior.steps must be at least 1"),
        ("vae.learning_rate", "-1", "config.vae.learning_rate must be above 0"),
        ("distill.target_ema", "1", "below 1"),
        ("distill.solver", "euler", "must be one of 'ddim', 'heun'"),
        ("model.points", "100", "config.model.points is 100, but .* need 512"),
        ("model.denoiser.centres", "(64, 256, 32, 16)", "config.model.denoiser.centres must decrease"),
        ("model.denoiser.grids", "(8,)", "grids has 1 entries, but centres has 4"),
        ("model.denoiser.up_widths", "((96,), (100,), (96,), (96,))", "multiples of 8"),
        ("model.latents.super_points", "(48,)", "larger multiple"),
        ("model.latents.code_size", "0", r"super_points must be \(\)"),
    ],
)
def test_a_wrong_setting_is_named(name, text, message):
    config = presets.load("compact")
    with pytest.raises(ValueError, match=message):
        presets.override(config, name, text)
        checked(config)


def test_a_misspelling_in_a_config_file_is_named(tmp_path):
    lines = ["from mlpcm_jax.configs import smoke", "def get_config():", " c = smoke.get_config()", " c.vae.stesp = 3"]
    (tmp_path / "mine.py").write_text("\n".join(lines))
    with pytest.raises(ValueError, match="stesp"):
        presets.load(str(tmp_path / "mine.py"))


@pytest.mark.parametrize("source", ["shapenet:sofa", "shapenet:car,fast", "smoke:big", "compact:tpu"])
def test_a_wrong_argument_is_refused(source):
    with pytest.raises(ValueError, match=source.split(":")[0]):
        presets.load(source)


@pytest.mark.parametrize("preset", ["base", "lila"])
def test_every_setting_has_its_meaning(preset, capsys):
    main(["train", f"--config={preset}", "--settings"])
    lines = capsys.readouterr().out.splitlines()
    assert "config.seed = 0" in lines
    assert [name for name, meaning in zip(lines[::2], lines[1::2], strict=True) if not meaning.strip()] == []
