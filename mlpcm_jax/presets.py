"""Loads a config by preset name or file, and changes its settings from text."""

import ast
import inspect
import json
import re
import runpy
from pathlib import Path

from ml_collections import ConfigDict

from mlpcm_jax import schema

_FOLDER = Path(__file__).parent / "configs"


def names() -> list[str]:
    return sorted(file.stem for file in _FOLDER.glob("*.py") if file.stem != "base")


def _with_tuples(group: dict) -> dict:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in group.items()}


def load(source: str) -> ConfigDict:
    """`source` is a preset's name or a Python file with `get_config`, optionally followed by ":argument".

    It may also be a workdir's config.json, which goes on with that run whatever its preset has since become.
    """
    name, *argument = re.split(r":(?![\\/])", source, maxsplit=1)
    path = _FOLDER / f"{name}.py" if name in names() else Path(name).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"{name} is neither a config file nor a preset ({', '.join(names())})")
    if path.suffix == ".json":
        try:
            return ConfigDict(json.loads(path.read_bytes(), object_hook=_with_tuples)).lock()
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path} is not a run's config: {error}") from None
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        if get_config is None:
            raise ValueError(f"{path} does not define get_config()")
        schema.require(len(argument) <= len(inspect.signature(get_config).parameters), f"{name} takes no argument")
        return get_config(*argument)
    except (AttributeError, KeyError, TypeError) as error:  # What a locked ConfigDict raises at a wrong name or type.
        raise ValueError(f"{path}: {' '.join(str(error).split())}") from None


def override(config: ConfigDict, name: str, text: str) -> None:
    """Sets the dotted `name` to `text`, read as the type that the setting has."""
    group, path = config, "config"
    *parents, leaf = name.split(".")
    for parent in parents:
        schema.require_known(parent, group.keys(), path)
        group, path = group[parent], f"{path}.{parent}"
        schema.require(isinstance(group, ConfigDict), f"{path} has no settings under it")
    schema.require_known(leaf, group.keys(), path)
    old = group[leaf]
    try:
        value = text if isinstance(old, str) else ast.literal_eval(text.capitalize())
        if type(old) is int and isinstance(value, float) and value.is_integer():
            value = int(value)
        group[leaf] = tuple(value) if isinstance(value, list) else value
    except (ValueError, SyntaxError, TypeError):
        raise ValueError(f"config.{name} must be of type {type(old).__name__}, not {text!r}") from None
