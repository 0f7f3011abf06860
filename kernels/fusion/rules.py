"""Which primitives treat each point on its own, and so can run a tile of points at a time.

Axis 0 of an array is the batch. Its point axis is 1 unless a primitive has moved it. All other axes are features.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.lax import GatherScatterMode

from ..fusion.cpu import ELEMENTWISE
from ..fusion.graph import Node, Var

_FEWEST_POINTS = 16  # Fewer would leave most of a tile empty.
_MOST_FEATURES = 2048  # More would push a tile out of the cache.
_MOST_WEIGHTS = 2**16  # XLA's blocked products do better with a larger matrix.
_POWERS = (-2, -1, 1, 2, 3)
REDUCTIONS = ("reduce_sum", "reduce_max")
_SLOW_IN_XLA = ("dot_general", "gather", "exp", "logistic", "sin", "cos", *REDUCTIONS)

# Primitives that only rearrange features, as NumPy does them.
REARRANGE: dict[str, Callable[..., Any]] = {
    "convert_element_type": lambda x, **_: x,
    "transpose": lambda x, permutation: x.transpose(permutation),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
}


class Points(NamedTuple):
    """The points that a primitive runs over."""

    batch: int
    each: int


class Use(NamedTuple):
    """How a primitive reads an operand."""

    var: Var
    axis: int | None
    """The axis that runs over the points, or None for a table, a matrix or indices, which are read whole."""
    shape: tuple[int, ...]
    """The operand's shape with the axes of size 1 that broadcasting implies."""


class Placed(NamedTuple):
    points: Points
    axis: int | None
    """The point axis of the results, or None if they are sums or maxima over points."""
    uses: list[Use]
    heavy: bool
    """Whether it, or a primitive that it can be fused with, is worth taking from XLA."""


type _Match = tuple[tuple[int, ...], int, int | None, list[Use]]
"""A shape and its point axis, the results' point axis, and how operands are read."""


def features(shape: Sequence[int], axis: int) -> tuple[int, ...]:
    """`shape` for one point."""
    return tuple(1 if i in (0, axis) else size for i, size in enumerate(shape))


def dot_axes(node: Node, side: int) -> tuple[list[int], list[int], list[int]]:
    """The batch, contracted and free axes of one operand."""
    contracted, batch = (list(pair[side]) for pair in node.params["dimension_numbers"])
    return batch, contracted, [i for i in range(len(node.inputs[side].shape)) if i not in batch + contracted]


class Rules:
    """Which of a graph's nodes, given in order, can be fused."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.placed: dict[Any, Placed] = {}
        tests = [node for node in nodes if node.name in ("eq", "ne") and not any(v.is_literal for v in node.inputs)]
        self.compared = {var.node for node in tests for var in node.inputs}
        """These are computed only once: a maximum's gradient looks for its equal, which a rounding would hide."""
        for node in nodes:
            self._place(node)

    def _axis(self, var: Var) -> int | None:
        return self.placed[var.node].axis if var.node in self.placed else None

    def is_heavy(self, node: Node | None) -> bool:
        return node in self.placed and self.placed[node].heavy

    def is_fused(self, use: Use, points: Points) -> bool:
        """Whether a kernel over `points` can compute the operand, and need not read it from memory."""
        source = self.placed.get(use.var.node)
        return bool(source and use.axis and source.points == points and (source.axis, use.var.shape) == use[1:])

    def _place(self, node: Node) -> None:
        arrays = [*node.inputs, *node.outputs]
        if not node.outputs or not all(
            0 < getattr(var.aval, "size", 0) < 2**31 for var in arrays
        ):  # Offsets are int32.
            return
        if not any(len(var.shape) >= 3 or self._axis(var) for var in arrays):
            return
        found = self._rule(node)
        if found is None:
            return
        shape, over, axis, uses = found
        points = Points(shape[0], shape[over])
        tiled = [(use.var, use.shape, use.axis) for use in uses if use.axis]
        tiled += [(var, var.shape, axis) for var in node.outputs if axis]
        fits = all(
            var.aval.dtype in (np.float32, np.bool_) and math.prod(features(shape, axis)) <= _MOST_FEATURES
            for var, shape, axis in tiled
        )
        if fits and points.each >= _FEWEST_POINTS:
            heavy = any(self.is_fused(use, points) and self.is_heavy(use.var.node) for use in uses)
            own = node.name in _SLOW_IN_XLA and math.prod(features(shape, over)) > 4 and bool(axis)
            if axis or heavy or node.name not in REDUCTIONS:
                self.placed[node] = Placed(points, axis, uses, heavy or own or not axis or node in self.compared)

    def _rule(self, node: Node) -> _Match | None:
        name, params, result = node.name, node.params, node.outputs[0]
        if name in ("dot_general", "gather", "scatter-add"):
            if any(var.aval.dtype != np.float32 for var in (*node.inputs[: 1 + (name == "dot_general")], result)):
                return None
            return self._product(node) if name == "dot_general" else self._indexed(node)
        first = max(node.inputs, key=lambda var: (self.is_heavy(var.node), bool(self._axis(var))), default=result)
        axis, shape = self._axis(first) or 1, first.shape
        if name == "broadcast_in_dim":
            kept = params["broadcast_dimensions"]
            follows = self._axis(first) and kept[0] == 0 and shape[0] == result.shape[0]
            if follows:
                return result.shape, kept[axis], kept[axis], [Use(first, axis, shape)]
            spread = tuple(shape[kept.index(i)] if i in kept else 1 for i in range(len(result.shape)))
            return (result.shape, 1, 1, [Use(first, 1, spread)]) if len(spread) > 1 else None
        if name in ELEMENTWISE or (name == "integer_pow" and params["y"] in _POWERS):
            is_choice = name != "select_n" or (len(node.inputs) == 3 and node.inputs[0].aval.dtype == np.bool_)
            uses = [Use(var, axis, var.shape or (1,) * len(result.shape)) for var in node.inputs]
            return (result.shape, axis, axis, uses) if is_choice and len(result.shape) > axis else None
        if len(shape) <= axis:
            return None
        uses = [Use(var, axis, var.shape or (1,) * len(shape)) for var in node.inputs]
        if name in REDUCTIONS and axis in params["axes"]:
            return shape, axis, None, uses
        moved = _moved_axis(node, shape, axis)
        return (shape, axis, moved, uses) if moved else None

    def _product(self, node: Node) -> _Match | None:
        sides = sorted(range(2), key=lambda side: not self.is_heavy(node.inputs[side].node))
        for side in sides:
            own, other = node.inputs[side], node.inputs[1 - side]
            (batch, contracted, free), (other_batch, other_contracted, other_free) = (
                dot_axes(node, each) for each in (side, 1 - side)
            )
            axis, per_shape = self._axis(own) or 1, batch[:1] == other_batch[:1] == [0]
            if len(own.shape) < 3:
                continue
            if axis in contracted:  # A sum of outer products, as in the gradient of a matrix.
                other_axis = other_contracted[contracted.index(axis)]
                shared = not batch and 0 in contracted and other_contracted[contracted.index(0)] == 0
                aligned = self._axis(other) == other_axis or not self.is_heavy(other.node)
                small = node.outputs[0].aval.size // (own.shape[0] if per_shape else 1) <= _MOST_WEIGHTS
                if (per_shape or shared) and aligned and small and other_axis:
                    uses = [Use(own, axis, own.shape), Use(other, other_axis, other.shape)]
                    return own.shape, axis, None, uses[:: 1 - 2 * side]
            keeps_batch = per_shape or (not batch and 0 in free and side == 0)
            small = other.aval.size // (own.shape[0] if per_shape else 1) <= _MOST_WEIGHTS
            if axis in free and len(contracted) == 1 and keeps_batch and small:  # A dense layer.
                uses = [Use(own, axis, own.shape), Use(other, None, other.shape)]
                return own.shape, axis, len(batch) + side * len(other_free) + free.index(axis), uses[:: 1 - 2 * side]
        return None

    def _indexed(self, node: Node) -> _Match | None:
        """`ops.gather` from a (B, N, C) table, and its transpose."""
        table, index, *updates = node.inputs
        rows = (updates or node.outputs)[0]
        numbers = tuple(tuple(map(int, axes)) for axes in node.params["dimension_numbers"])
        is_rows = numbers == ((len(rows.shape) - 1,), (1,), (1,), (0,), (0,)) and len(table.shape) == 3
        if not is_rows or rows.shape[-1] != table.shape[2] or len(rows.shape) < 3 or index.aval.dtype != np.int32:
            return None
        if node.params["mode"] not in (GatherScatterMode.CLIP, GatherScatterMode.PROMISE_IN_BOUNDS):
            return None
        if (
            updates and table.aval.size > 4 * rows.aval.size
        ):  # Clearing and adding the tables would be most of the work.
            return None
        uses = [Use(table, None, table.shape), Use(index, None, index.shape), *(Use(x, 1, x.shape) for x in updates)]
        return rows.shape, 1, None if updates else 1, uses


def _moved_axis(node: Node, shape: tuple[int, ...], axis: int) -> int | None:
    """Where a primitive on features leaves the point axis, or None if it touches that or the batch."""
    name, params, result = node.name, node.params, node.outputs[0].shape
    removed = [params["axis"]] if name == "unstack" else params.get("axes") or params.get("dimensions") or ()
    if name in ("squeeze", "unstack", *REDUCTIONS):
        return None if {0, axis} & set(removed) else axis - sum(i < axis for i in removed)
    if name == "transpose":
        return params["permutation"].index(axis) if params["permutation"][0] == 0 else None
    if name == "stack":
        return params["axis"] and axis + (params["axis"] <= axis)
    if name == "reshape":
        return axis if params["dimensions"] is None and result[: axis + 1] == shape[: axis + 1] else None
    if name == "pad":
        widths = params["padding_config"]
        return axis if not any((*widths[0], *widths[axis])) and all(min(w) >= 0 == w[2] for w in widths) else None
    if name == "convert_element_type":
        return axis if node.outputs[0].aval.dtype == np.float32 else None
    if name in ("slice", "concatenate", "split"):
        whole = all(var.shape[0] == shape[0] and var.shape[axis] == shape[axis] for var in node.outputs)
        return axis if whole else None
    return None
