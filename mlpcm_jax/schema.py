"""Builds checked, frozen dataclasses from nested mappings, such as a `ConfigDict` or parsed JSON."""

import dataclasses
import difflib
import math
import numbers
import typing
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

# A rule is (what a value must be, a test of it).
Count = Annotated[int, ("at least 1", lambda value: value >= 1)]
Natural = Annotated[int, ("at least 0", lambda value: value >= 0)]
Positive = Annotated[float, ("above 0", lambda value: value > 0)]
NonNegative = Annotated[float, ("at least 0", lambda value: value >= 0)]
Share = Annotated[float, ("from 0 to 1", lambda value: 0 <= value <= 1)]
Rate = Annotated[float, ("at least 0 and below 1", lambda value: 0 <= value < 1)]


def require(condition: object, message: str) -> None:
    """For `__post_init__`. The message starts with a field's name, to which `parse` adds the path."""
    if not condition:
        raise ValueError(message)


def whole(name: str, value: Any, least: int, most: int = 2**31 - 1) -> int:
    require(
        isinstance(value, numbers.Integral) and least <= int(value) <= most,
        f"{name} must be a whole number from {least} to {most}, not {value!r}",
    )
    return int(value)


def require_known(name: str, known: Collection[str], path: str) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, list(known), 1)
        raise ValueError(f"{path}.{name} is not a setting" + (f"; did you mean {path}.{close[0]}?" if close else ""))


def parse(kind: Any, value: Any, path: str) -> Any:
    """Converts `value` to the type `kind`, or raises a ValueError that names the setting at `path`."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        return _parse_fields(kind, value, path)
    if origin is Annotated:
        value = parse(arguments[0], value, path)
        wanted, test = arguments[1]
        require(test(value), f"{path} must be {wanted}, not {value}")
    elif origin is Literal:
        require(value in arguments, f"{path} must be one of {', '.join(map(repr, arguments))}, not {value!r}")
    elif origin is tuple:
        require(isinstance(value, tuple | list), f"{path} must be a tuple, not {value!r}")
        value = tuple(parse(arguments[0], item, f"{path}[{i}]") for i, item in enumerate(value))
    elif kind is float:
        require(type(value) in (int, float) and math.isfinite(value), f"{path} must be a number, not {value!r}")
        value = float(value)
    else:
        require(type(value) is kind, f"{path} must be of type {kind.__name__}, not {value!r}")
    return value


def _parse_fields(kind: Any, values: Any, path: str) -> Any:
    require(isinstance(values, Mapping), f"{path} must be a group of settings, not {values!r}")
    kinds = typing.get_type_hints(kind, include_extras=True)
    for name in values:
        require_known(name, kinds, path)
    fields = {name: parse(kinds[name], value, f"{path}.{name}") for name, value in values.items()}
    try:
        return kind(**fields)
    except ValueError as error:
        raise ValueError(f"{path}.{error}") from None
    except TypeError as error:
        raise ValueError(f"{path} is incomplete: {error}") from None


def flatten(settings: Any) -> dict[str, Any]:
    """A dataclass as {dotted name: value}."""
    flat: dict[str, Any] = {}
    for name, value in vars(settings).items():
        if dataclasses.is_dataclass(value):
            flat |= {f"{name}.{inner}": leaf for inner, leaf in flatten(value).items()}
        else:
            flat[name] = value
    return flat
