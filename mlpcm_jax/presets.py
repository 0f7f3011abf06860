"""Loads a config by preset name or file, and changes its settings from text."""

import ast
import inspect
import re
import runpy
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from mlpcm_jax import configs
from mlpcm_jax.runtime.checks import require
from mlpcm_jax.runtime.settings import require_known
from mlpcm_jax.runtime.storage import location
from mlpcm_jax.training.workdir import read_config

_FOLDER = Path(next(iter(configs.__path__)))


def names() -> list[str]:
    return sorted(file.stem for file in _FOLDER.glob("*.py") if file.stem != "base")


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_tuples(inner) for name, inner in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def load(source: str) -> ConfigDict:
    """`source` is a preset's name or a Python file with `get_config`, optionally followed by ":argument".

    It may also be a workdir's config.json, for a run with the same settings.
    """
    name, *argument = re.split(r":(?![\\/])", source, maxsplit=1)
    path = location(_FOLDER / f"{name}.py" if name in (*names(), "base") else name)
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(f"{name} is neither a config file nor a preset ({', '.join(names())})")
    if path.suffix == ".json":
        return ConfigDict(_with_tuples(read_config(path)) | {"origin": {"preset": "", "chosen": ()}}).lock()
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        if get_config is None:
            raise ValueError(f"{path} does not define get_config()")
        require(len(argument) <= len(inspect.signature(get_config).parameters), f"{name} takes no argument")
        return get_config(*argument)
    except (AttributeError, KeyError, TypeError) as error:  # What a locked ConfigDict raises at a wrong name or type.
        raise ValueError(f"{path}: {' '.join(str(error).split())}") from None


def override(config: ConfigDict, name: str, text: str) -> None:
    """Sets the dotted `name` to `text`, read as the type that the setting has."""
    group, path = config, "config"
    *parents, leaf = name.split(".")
    for parent in parents:
        require_known(parent, group.keys(), path)
        group, path = group[parent], f"{path}.{parent}"
        require(isinstance(group, ConfigDict), f"{path} has no settings under it")
    require_known(leaf, group.keys(), path)
    old = group[leaf]
    try:
        value = text if isinstance(old, str) else ast.literal_eval(text.capitalize())
        if type(old) is int and isinstance(value, float) and value.is_integer():
            value = int(value)
        group[leaf] = _with_tuples(value)
    except (ValueError, SyntaxError, TypeError):
        raise ValueError(f"config.{name} must be of type {type(old).__name__}, not {text!r}") from None
    if "origin" in config:
        config.origin.chosen += (name,)
