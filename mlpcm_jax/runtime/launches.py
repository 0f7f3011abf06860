"""The kernels that a program compiled for a GPU launches, read from its HLO."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_FREE = {"parameter", "constant", "bitcast", "get-tuple-element", "tuple", "after-all", "opt-barrier", "add-dependency"}
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?(%[\w.-]+) = (.*?) ([a-z][a-z-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")


class Launch(NamedTuple):
    name: str
    """Of the JAX operation that it came from."""
    times: int
    """A loop's kernels count once for each turn."""
    bytes: int
    """Of its operands and results."""
    is_mosaic: bool
    sorts: tuple[int, ...]
    """The shape whose last axis it sorts, if it is a sort."""


def _bytes(shape: str, most_elements: float = math.inf) -> int:
    arrays = _ARRAY.findall(shape)
    return int(sum(int(bits or 8) // 8 * min(math.prod(_sizes(sizes)), most_elements) for bits, sizes in arrays))


def _sizes(sizes: str) -> tuple[int, ...]:
    return tuple(int(size) for size in sizes.split(",") if size)


def launches(compiled: Any) -> list[Launch]:
    """A library call counts as one, and so does a loop whose length is not known."""
    text = compiled.as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?(%[\w.-]+) [^\n]*{\n(.*?)^}", text, re.MULTILINE | re.DOTALL))

    def within(computation: str, times: int) -> Iterator[Launch]:
        instructions = _INSTRUCTION.findall(bodies[computation])
        shapes = {name: shape for name, shape, *_ in instructions}
        for name, shape, opcode, operands, rest in instructions:
            called = re.findall(r"%[\w.-]+", rest.partition("metadata=")[0])
            if opcode in ("while", "call", "conditional"):
                turns = re.search(r'known_trip_count":{"n":"(\d+)"', rest)
                for inner in re.findall(r"body=(%[\w.-]+)", rest) if turns else called:
                    yield from within(inner, times * (int(turns[1]) if turns else 1))
            elif opcode not in _FREE and not opcode.endswith("-done"):
                source = re.search(r'op_name="([^"]*)"', rest)
                # An elementwise kernel or a gather reads no more elements of an operand than it writes.
                written = sum(math.prod(_sizes(sizes)) for _, sizes in _ARRAY.findall(shape))
                most = written if "kind=kLoop" in rest and "reduce" not in name else math.inf
                traffic = _bytes(shape) + sum(_bytes(shapes[x], most) for x in re.findall(r"%[\w.-]+", operands))
                is_sort = opcode == "sort" or "RadixSort" in rest or any(" sort(" in bodies.get(x, "") for x in called)
                sorts = _sizes(_ARRAY.findall(shape)[0][1]) if is_sort else ()
                yield Launch(f"{source[1] if source else ''} {name}", times, traffic, "mosaic_gpu" in rest, sorts)

    return list(within(re.findall(r"^ENTRY (%[\w.-]+)", text, re.MULTILINE)[0], 1))


def count(compiled: Any) -> int:
    return sum(launch.times for launch in launches(compiled))
