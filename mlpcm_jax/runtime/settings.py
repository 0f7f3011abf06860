"""Settings are the fields of frozen dataclasses: each has a type, a default, and its meaning in the docstring below it.

This turns them into nested mappings, such as a `ConfigDict` or JSON, and checks them on the way back.
"""

import ast
import dataclasses
import difflib
import inspect
import itertools
import math
import typing
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, Literal

from mlpcm_jax.runtime.checks import require

# A rule is (what a value must be, a test of it).
Count = Annotated[int, ("at least 1", lambda value: value >= 1)]
Natural = Annotated[int, ("at least 0", lambda value: value >= 0)]
Positive = Annotated[float, ("above 0", lambda value: value > 0)]
NonNegative = Annotated[float, ("at least 0", lambda value: value >= 0)]
Fraction = Annotated[float, ("from 0 to 1", lambda value: 0 <= value <= 1)]
Rate = Annotated[float, ("at least 0 and below 1", lambda value: 0 <= value < 1)]

DERIVED = {"role": "derived"}
"""The metadata of a field that is stored, but that the library fills in."""
TRANSIENT = {"role": "transient"}
"""The metadata of a field that is never stored."""


def require_known(name: str, known: Collection[str], path: str) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, list(known), 1)
        raise ValueError(f"{path}.{name} is not a setting" + (f"; did you mean {path}.{close[0]}?" if close else ""))


def parse(kind: Any, value: Any, path: str) -> Any:
    """Converts `value` to the type `kind`, or raises a ValueError that names the setting at `path`.

    A message from a dataclass's `__post_init__` starts with a field's name, and gets the path put before it.
    """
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
        require_known(name, [field.name for field in dataclasses.fields(kind) if field.metadata != TRANSIENT], path)
    fields = {name: parse(kinds[name], value, f"{path}.{name}") for name, value in values.items()}
    try:
        return kind(**fields)
    except ValueError as error:
        raise ValueError(f"{path}.{error}") from None
    except TypeError as error:
        raise ValueError(f"{path} is incomplete: {error}") from None


def to_dict(settings: Any, derived: bool = True) -> dict[str, Any]:
    """What `parse` reads. Without `derived`, only what a user may set."""
    left_out = (TRANSIENT,) if derived else (TRANSIENT, DERIVED)
    values = {f.name: getattr(settings, f.name) for f in dataclasses.fields(settings) if f.metadata not in left_out}
    return {name: to_dict(x, derived) if dataclasses.is_dataclass(x) else x for name, x in values.items()}


def flatten(settings: Any) -> dict[str, Any]:
    """A dataclass or nested mapping as {dotted name: value}."""
    flat: dict[str, Any] = {}
    for name, value in (settings if isinstance(settings, Mapping) else to_dict(settings)).items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{inner}": leaf for inner, leaf in flatten(value).items()}
        else:
            flat[name] = value
    return flat


def replace[Settings](settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """`dataclasses.replace` for dotted names. All change at once, so only the result has to be valid."""
    fields = {}
    for group, names in itertools.groupby(sorted(changes), lambda name: name.partition(".")[0]):
        inner = {name.partition(".")[2]: changes[name] for name in names}
        fields[group] = inner[""] if "" in inner else replace(getattr(settings, group), inner)
    return dataclasses.replace(settings, **fields)  # type: ignore[type-var]


def _meanings(kind: type) -> dict[str, str]:
    """Each field's docstring, or else that in a base class. Python keeps them in the source alone."""
    found = {}
    for base in filter(dataclasses.is_dataclass, reversed(kind.__mro__)):
        for statement, after in itertools.pairwise(ast.parse(inspect.getsource(base)).body[0].body):  # type: ignore[attr-defined]
            if isinstance(statement, ast.AnnAssign) and isinstance(after, ast.Expr):
                found[ast.unparse(statement.target)] = " ".join(ast.literal_eval(after.value).split())
    return found


def explain(settings: Any, path: str = "config") -> Iterator[tuple[str, Any, str]]:
    """The dotted name, value and meaning of everything that a user may set."""
    meanings = _meanings(type(settings))
    for name, value in to_dict(settings, derived=False).items():
        if isinstance(value, dict):
            yield from explain(getattr(settings, name), f"{path}.{name}")
        else:
            yield f"{path}.{name}", value, meanings.get(name, "")
