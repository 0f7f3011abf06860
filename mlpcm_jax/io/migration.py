"""Turns what earlier releases stored into today's formats. Nothing else in the package knows of an old format.

A stored config names every setting, so a dataclass's default never decides what an old file means.
"""

import copy
from typing import Any

from mlpcm_jax.runtime.checks import require

MODEL_FORMAT = 2
WORKDIR_FORMAT = 2

# What format 1 meant by leaving a setting out. Release 0.2.0 wrote some of these, and 0.1.0 none.
_MLPCM_MODEL = {
    "backbone": "unet",
    "conditioning": "code",
    "start_time": 1000.0,
    "decoder_layers": 0,
    "latents.attention_blocks": 0,
    "latents.encoder_points": 0,
    "sampling.upper_spread": 1.0,
    "sampling.single_step_time": 1000.0,
    "sampling.refined_renoise": 1.0,
}
_ANY_RUN = {
    "data.hold_out": "shapes",
    "data.conditions": "none",
    "data.up": "auto",
    "data.front": "+x",
    "finetune.init": "",
}
_MLPCM_RUN = {
    **{f"model.{name}": value for name, value in _MLPCM_MODEL.items()},
    "prior.upper_steps_factor": 0.0,
    "classes.steps": 0,
    "refine.steps": 0,
}
_LILA_MODEL = {"start": "random", "symmetric": False, "filters.cell": 0.0}
_LILA_RUN = {
    **{f"model.{name}": value for name, value in _LILA_MODEL.items()},
    "autoencoder.strays": 0.0,
    "made_up.sweeps": 0,
    "made_up.solids": 0,
}


def _filled(settings: dict[str, Any], implied: dict[str, Any]) -> dict[str, Any]:
    settings = copy.deepcopy(settings)
    for name, value in implied.items():
        group, (*parents, leaf) = settings, name.split(".")
        for parent in parents:
            group = group.setdefault(parent, {})
        group.setdefault(leaf, value)
    return settings


def _with_condition(model: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in model.items() if name != "classes"} | {
        "condition": {"classes": model.get("classes", [])}
    }


def _format(stored: dict[str, Any], newest: int) -> int:
    found = stored.get("format", 1)
    require(found <= newest, f"it has format {found}, and this release reads up to {newest}; upgrade")
    return found


def model_description(stored: dict[str, Any]) -> dict[str, Any]:
    """The metadata of a model file."""
    if _format(stored, MODEL_FORMAT) == 1:
        is_mlpcm = stored["kind"] == "mlpcm"
        config = _filled(stored["config"], _MLPCM_MODEL if is_mlpcm else _LILA_MODEL)
        config = _with_condition(config) if is_mlpcm else config
        axes: dict[str, Any] = {"up": "y" if is_mlpcm else "z", "front": "+x", "classes": []}
        return stored | {"config": config, "normalization": stored["normalization"] | axes, "crc32": None}
    return stored


def run_config(stored: dict[str, Any]) -> dict[str, Any]:
    """The settings in a workdir's config.json."""
    settings = {name: value for name, value in stored.items() if name != "format"}
    if _format(stored, WORKDIR_FORMAT) == 1:
        settings = _filled(settings, _ANY_RUN | (_MLPCM_RUN if "vae" in settings else _LILA_RUN))
        if "vae" in settings:
            settings["model"] = _with_condition(settings["model"])
    return settings


def stage_record(stored: dict[str, Any]) -> dict[str, Any]:
    """A stage's run.json."""
    if _format(stored, WORKDIR_FORMAT) == 1:
        settings = {
            name.replace("model.classes", "model.condition.classes"): x for name, x in stored["settings"].items()
        }
        return stored | {"settings": _ANY_RUN | _MLPCM_RUN | _LILA_RUN | settings}
    return stored
