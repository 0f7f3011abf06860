"""Turns a region's primitives into instructions.

A value is a NumPy array of cells, shaped as the value is for one point. So NumPy does the slicing, joining and
broadcasting here, once, and the kernel never does.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..fusion import cpu
from ..fusion.assembly import Assembly, Buffer, Cells
from ..fusion.graph import Node, Var, read
from ..fusion.plan import Region
from ..fusion.rules import REARRANGE, REDUCTIONS, Rules, Use, dot_axes, features

# A primitive, the one that makes its operand, and the instruction that does both.
_PAIRS = {
    **{(add, "dot_general"): "product" for add in ("add", "add_any")},
    **{(add, "mul"): "multiply_add" for add in ("add", "add_any")},
    **{("reduce_sum", product): "reduce" for product in ("mul", "square")},
    ("sub", "mul"): "subtract_product",
    ("select_n", "gt"): "where_above",
    ("mul", "logistic"): "silu",
}


def _runs(cells: Cells, shape: tuple[int, ...], axis: int) -> Iterator[tuple[int, Cells]]:
    """The features that lie side by side in an array of `shape`, and their column in the first point's row."""
    width = math.prod(shape[axis + 1 :])
    return ((i * shape[axis] * width, run) for i, run in enumerate(cells.reshape(-1, width)))


def _grouped(array: np.ndarray, *groups: list[int]) -> np.ndarray:
    """Merges each group of axes into one."""
    sizes = [math.prod(array.shape[axis] for axis in group) for group in groups]
    return array.transpose([axis for group in groups for axis in group]).reshape(sizes)


class Translator:
    def __init__(self, rules: Rules, region: Region, values: dict[Var, Any], tiles: dict[Var, Array]) -> None:
        self.rules, self.region, self.values, self.tiles = rules, region, values, tiles
        self.code = Assembly(region.points)
        self.cells: dict[Any, Cells] = {}
        self.finishers: dict[Var, Callable[[], Array]] = {}
        """Each makes a result from its buffer, after the launch."""
        self.buffers: dict[tuple[Var, int], Buffer] = {}
        readers = collections.Counter([*region.results, *region.kept, *(v for n in region.nodes for v in n.inputs)])
        self.single = {node for node in region.nodes if readers[node.outputs[0]] == 1}
        self.merged: dict[Node, Node] = {}
        for node in region.nodes:
            if other := self._mergeable(node):
                self.merged[node] = other

    def _mergeable(self, node: Node) -> Node | None:
        """The operand's primitive, if only `node` reads it and one instruction can do both."""
        placed = self.rules.placed[node]
        uses = {"sub": placed.uses[1:], "select_n": placed.uses[:1]}.get(node.name, placed.uses[::-1])
        for use in uses if placed.axis else ():
            other = use.var.node
            if other not in self.single or (node.name, other.name) not in _PAIRS or other in self.merged:
                continue
            same_size = node.name == "reduce_sum" or use.shape == node.outputs[0].shape
            is_silu = node.name != "mul" or set(node.inputs) == {use.var, other.inputs[0]}
            if same_size and is_silu and self.rules.is_fused(use, placed.points):
                return other
        return None

    def run(self) -> None:
        skipped, results = set(self.merged.values()), set(self.region.results)
        kept = {}
        for node in self.region.nodes:
            axis = self.rules.placed[node].axis
            if node in skipped:
                continue
            if not axis:
                self.finishers[node.outputs[0]] = self._over_points(node)
                continue
            made = self._compute(node, axis)
            for var, cells in zip(node.outputs, made if isinstance(made, list) else [made], strict=True):
                self.cells[var] = cells = cells.reshape(features(var.shape, axis))
                if var in results:
                    self.finishers[var] = self._write(var, cells, axis)
                if var in self.region.kept:
                    kept[var] = self.code.output(cells.size * cpu.TILE, cpu.OF_TILE)
                    self.code.add(cpu.WRITE_TILE, kept[var], [cells.size], self.code.vectors(cells))
        self.code.run()
        self.values.update({var: finish().reshape(var.shape) for var, finish in self.finishers.items()})
        self.tiles.update({var: buffer.array for var, buffer in kept.items()})

    def _buffer(self, var: Var, per_shape: bool) -> Buffer:
        rows = cpu.OF_SHAPE if per_shape else cpu.SHARED
        if (var, rows) not in self.buffers:
            array = jnp.asarray(read([var], self.values)[0])
            array = array.astype(np.float32) if array.dtype == np.bool_ else array
            self.buffers[var, rows] = self.code.input(array if per_shape else array[None], rows)
        return self.buffers[var, rows]

    def _operand(self, use: Use) -> Cells:
        var, axis, shape = use
        assert axis
        fused = self.rules.is_fused(use, self.region.points)
        key = var if fused else use
        if key in self.cells:
            return self.cells[key]
        own = features(shape, axis)
        if var.is_literal and not var.shape:
            cells = self.code.constant(var.value)
        elif fused and var in self.tiles:
            cells = self.code.fresh(own)
            self.code.add(cpu.READ_TILE, self.code.input(self.tiles[var], cpu.OF_TILE), [cells.size], cells, cells)
        elif shape[axis] == 1:
            cells = self.code.uniform(self._buffer(var, shape[0] > 1))
        else:
            cells, buffer = self.code.fresh(own), self._buffer(var, shape[0] > 1)
            self.code.add(cpu.ROWS, buffer, [math.prod(shape[axis + 1 :])])
            for column, run in _runs(cells, shape, axis):
                self.code.add(cpu.READ, buffer, [len(run), column], run, run)
        return self.cells.setdefault(key, cells.reshape(own))

    def _operands(self, node: Node, without: Node | None = None) -> list[Cells]:
        return [
            self._operand(use) for use in self.rules.placed[node].uses if not without or use.var.node is not without
        ]

    def _write(self, var: Var, cells: Cells, axis: int) -> Callable[[], Array]:
        buffer, cells = self.code.output(math.prod(var.shape[1:]), cpu.OF_SHAPE), self.code.vectors(cells)
        self.code.add(cpu.ROWS, buffer, [math.prod(var.shape[axis + 1 :])])
        for column, run in _runs(cells, var.shape, axis):
            self.code.add(cpu.WRITE, buffer, [len(run), column], run)
        return lambda: buffer.array.astype(var.aval.dtype)

    def _compute(self, node: Node, axis: int) -> Any:
        name, params, code, other = node.name, node.params, self.code, self.merged.get(node)
        own = features(node.outputs[0].shape, axis)
        if name == "gather":
            cells, source = code.fresh(own), self._buffer(node.inputs[0], True)
            for run in self._indexed_runs(node, cells):
                code.add(cpu.READ, source, [len(run), 0], run, run)
            return cells
        if name == "dot_general":
            return self._product(node, np.broadcast_to(code.constant(0), own))
        if name in REDUCTIONS:
            operands = self._operands(other or node) * (2 if other and other.name == "square" else 1)
            kept = [i for i in range(operands[0].ndim) if i not in params["axes"]]
            terms = [_grouped(x, kept, list(params["axes"])) for x in np.broadcast_arrays(*map(code.vectors, operands))]
            cells, kind = code.fresh((len(terms[0]), 1)), 2 if other else REDUCTIONS.index(name)
            table = np.concatenate([cells, np.stack(terms, -1).reshape(len(cells), -1)], 1)
            code.add(cpu.REDUCE, None, [kind, *terms[0].shape], table, cells)
            return cells
        operands = self._operands(node, other)
        if other and other.name == "dot_general":
            return self._product(other, np.broadcast_to(operands[0], own))
        if other:
            return code.map(_PAIRS[name, other.name], *([] if name == "mul" else self._operands(other)), *operands)
        if name in cpu.ELEMENTWISE:
            return code.map(name, *operands)
        if name in REARRANGE:
            return REARRANGE[name](*operands, **params)
        cells = operands[0]
        if name == "integer_pow":
            power = functools.reduce(functools.partial(code.map, "mul"), [cells] * abs(params["y"]))
            return power if params["y"] > 0 else code.map("div", code.constant(1), power)
        if name == "broadcast_in_dim":
            missing = tuple(i for i in range(len(own)) if i not in params["broadcast_dimensions"])
            return np.broadcast_to(cells if cells.ndim == len(own) else np.expand_dims(cells, missing), own)
        if name == "slice":
            bounds = params["start_indices"], params["limit_indices"], params["strides"] or [1] * cells.ndim
            return cells[tuple(map(slice, *bounds))]
        if name == "pad":
            return np.pad(cells, [width[:2] for width in params["padding_config"]], constant_values=operands[1].item())
        return cells  # A reshape.

    def _indexed_runs(self, node: Node, cells: Cells) -> Iterator[Cells]:
        """Each of a point's rows of a table, once the kernel has been told where those rows start."""
        _, count, width = node.inputs[0].shape
        for i, run in enumerate(runs := cells.reshape(-1, width)):
            self.code.add(cpu.ROWS, self._buffer(node.inputs[1], True), [width, count, i, len(runs)])
            yield run

    def _product(self, node: Node, start: Cells) -> Cells:
        """`start` plus the product of each point's features with a matrix."""
        uses = self.rules.placed[node].uses
        side = int(uses[0].axis is None)
        matrix, (batch, contracted, free) = uses[1 - side].var, dot_axes(node, 1 - side)
        per_shape = bool(batch)
        window: Any = ()
        source = matrix.node
        if source and source.name == "slice" and len(matrix.shape) == 2 and not (per_shape or source.params["strides"]):
            window = tuple(map(slice, source.params["start_indices"], source.params["limit_indices"]))
            # A layer's rows are read in place, where XLA would copy them.
            matrix, window = (source.inputs[0], window) if source.inputs[0].node is None else (matrix, ())
        shape = (1, *matrix.shape[1:]) if per_shape else matrix.shape
        offsets = _grouped(np.arange(math.prod(shape)).reshape(shape)[window], batch, contracted, free)
        inputs = _grouped(self.code.vectors(self._operand(uses[side])), *dot_axes(node, side)).swapaxes(1, 2)
        # Results have their axes in the order batch, left, right.
        grouped = (len(inputs), *(inputs.shape[1], offsets.shape[2])[:: 1 - 2 * side])
        results = self.code.fresh(grouped)
        outputs, starts = (x.swapaxes(1, 2) if side else x for x in (results, start.reshape(grouped)))
        stride, buffer = math.prod(matrix.shape[contracted[0] + 1 :]), self._buffer(matrix, per_shape)
        for group, row in np.ndindex(inputs.shape[:2]):
            own, made, first = inputs[group, row], outputs[group, row], starts[group, row]
            table = np.concatenate([own, np.stack([made, first, offsets[group, 0]], 1).ravel()])
            is_cell = np.concatenate([np.ones(len(own), bool), np.tile([True, True, False], len(made))])
            self.code.add(
                cpu.PRODUCT,
                buffer,
                [len(own), len(made), stride, (np.diff(offsets[group, 0]) == 1).all()],
                table,
                made,
                is_cell=is_cell,
                reusable=[first],
            )
        return results

    def _over_points(self, node: Node) -> Callable[[], Array]:
        """Each task has a result of its own, and XLA joins them."""
        code, uses, (batch, _) = self.code, self.rules.placed[node].uses, self.region.points
        operands = [code.vectors(self._operand(use)) for use in uses if use.axis]
        is_maximum = node.name == "reduce_max"
        per_shape = 0 not in (dot_axes(node, 0)[1] if node.name == "dot_general" else node.params.get("axes", ()))
        size = node.outputs[0].aval.size // (batch if per_shape else 1)
        buffer = code.output(size, cpu.OF_PART if per_shape else cpu.OF_TASK, -np.inf if is_maximum else 0)

        def joined() -> Array:
            parts = jnp.unstack(buffer.array.reshape(batch if per_shape else 1, -1, size), axis=1)
            return functools.reduce(jnp.maximum if is_maximum else jnp.add, parts)

        if node.name == "scatter-add":
            for run in self._indexed_runs(node, operands[0]):
                code.add(cpu.WRITE, buffer, [len(run), 0, True], run)
            return lambda: read(node.inputs[:1], self.values)[0] + joined().reshape(node.inputs[0].shape)
        if node.name in REDUCTIONS:
            axes = list(node.params["axes"])
            terms = _grouped(operands[0], [i for i in range(operands[0].ndim) if i not in axes], axes)
            cells = terms if terms.shape[1] == 1 else code.fresh((len(terms), 1))
            if terms.shape[1] > 1:
                code.add(cpu.REDUCE, None, [is_maximum, *terms.shape], np.concatenate([cells, terms], 1), cells)
            code.add(cpu.OVER_POINTS, buffer, [size, is_maximum], cells)
            return joined
        left, right = (_grouped(cells, *dot_axes(node, side)) for side, cells in enumerate(operands))
        # One side is transposed into the lanes, 32 features at a time: the one that leaves fewer of them empty.
        swap = _padded(left, right) < _padded(right, left)
        lanes, others = (left, right) if swap else (right, left)
        for group, term in np.ndindex(lanes.shape[:2]):
            numbers = [lanes.shape[2], group * lanes.shape[2] * others.shape[2], others.shape[2]]
            code.add(cpu.OUTER, buffer, numbers, np.concatenate([lanes[group, term], others[group, term]]))
        return (lambda: joined().reshape(-1, others.shape[2], lanes.shape[2]).swapaxes(1, 2)) if swap else joined


def _padded(lanes: Cells, others: Cells) -> int:
    return math.ceil(lanes.shape[2] / cpu.TILE) * math.ceil(others.shape[2] / 8)
