"""The flags that choose a model and how it samples."""

import argparse
import runpy
from pathlib import Path
from typing import Any

import numpy as np

from mlpcm_jax.loading import load_as
from mlpcm_jax.mlpcm.model import Model
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.storage import local_copy


def add_backbone(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backbone", metavar="FILE", help="for a denoiser of your own: a Python file with get_backbone()"
    )


def backbone(flags: argparse.Namespace) -> Any:
    if not flags.backbone:
        return None
    make = runpy.run_path(str(Path(flags.backbone).expanduser())).get("get_backbone")
    if make is None:
        raise ValueError(f"{flags.backbone} does not define get_backbone()")
    return make()


def add_model(parser: argparse.ArgumentParser, default: str = "chair") -> None:
    sources = "a shipped model, a .safetensors file, a workdir or an hf:// path"
    parser.add_argument("--model", default=default, help=f"{sources} (default: {default})")
    if default == "chair":
        add_backbone(parser)


def generator(flags: argparse.Namespace, source: str | None = None) -> Model:
    return load_as(Model, source or flags.model, backbone(flags))


def add_sampler(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps", type=int, help="1 to 8 for the student (default: 4); the teacher's samplers take up to 1000")
    add("--sampler", choices=("consistency", "ddim", "heun", "ddpm"), help="the student (default), or the teacher's")
    add("--label", help="the class to sample, for a model trained on several (default: any)")
    add("--condition", metavar="FILE", help="an .npy vector, or one for each shape, for a model trained with vectors")
    add("--guidance", type=float, default=1.0, help="above 1 follows the label or condition more strictly (default: 1)")


def sampler_options(flags: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `Model.sample` that `add_sampler` has flags for."""
    options = {name: getattr(flags, name) for name in ("steps", "sampler", "label", "guidance")}
    if flags.condition:
        require(flags.condition.lower().endswith(".npy"), f"--condition must be an .npy file, not {flags.condition}")
        options["condition"] = np.load(local_copy(flags.condition))
    return options
