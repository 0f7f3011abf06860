"""Collects the instructions of a fused kernel, gives its cells their places in scratch memory, and launches it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..fusion import cpu
from ..fusion.cpu import HEADER, RESERVED, TILE
from ..fusion.rules import Points
from ..native.lanes import WIDTH
from ..native.loader import launch, workers_for

type Cells = np.ndarray
"""Integers. From 0 up they number cells, and ~offset is a uniform float in scratch memory."""

_CODES = {name: cpu.FIRST_ELEMENTWISE + i for i, name in enumerate(cpu.ELEMENTWISE)}
_MOST_TASKS = 64
_FEWEST_SUMS = 4  # Each task has its own copy of a sum over the batch, so there are few while the tiles are few.
_TILES_A_SUM = 32
_MOST_PREFETCHED = 1024  # Words at once.
_NONE = np.zeros(0, int)


@dataclass(eq=False)
class Buffer:
    rows: int
    """Which row an instruction means, such as `cpu.OF_SHAPE`."""
    size: int
    array: Any = None
    """The matrix, once there is one."""
    a_tile: int = 0
    """The words that each tile takes in turn, if it is read or written from start to end."""


@dataclass
class _Instruction:
    operation: int
    buffer: Buffer | None
    numbers: Sequence[int]
    table: np.ndarray
    is_cell: np.ndarray | bool
    writes: Cells
    reusable: Sequence[Cells]
    """Operands whose cells the results may take, if nothing else needs them."""


class Assembly:
    def __init__(self, points: Points) -> None:
        self.points, self._cells, self._floats = points, 0, RESERVED
        self._instructions: list[_Instruction] = []
        self._inputs: list[Buffer] = []
        self._outputs: list[Buffer] = []
        self._constants: dict[bytes, int] = {}
        self._cycles = 0.0

    def input(self, array: Array | np.ndarray, rows: int) -> Buffer:
        """(R, ...) of 32-bit numbers."""
        self._inputs.append(Buffer(rows, array.size // len(array), array))
        return self._inputs[-1]

    def output(self, size: int, rows: int, start: float | None = None) -> Buffer:
        """A `start`, which is 0 or -inf, makes it a sum or a maximum."""
        self._outputs.append(Buffer(rows, size))
        if start is not None:
            self.add(cpu.CLEAR, self._outputs[-1], [start != 0])
        return self._outputs[-1]

    def fresh(self, shape: tuple[int, ...]) -> Cells:
        self._cells += math.prod(shape)
        return np.arange(self._cells - math.prod(shape), self._cells).reshape(shape)

    def constant(self, value: Any) -> Cells:
        key = np.float32(value).tobytes()
        if key not in self._constants:
            self._constants[key], self._floats = self._floats, self._floats + 1
        return np.array(~self._constants[key])

    def uniform(self, buffer: Buffer) -> Cells:
        self.add(cpu.UNIFORM, buffer, [buffer.size, self._floats])
        self._floats += buffer.size
        return ~np.arange(self._floats - buffer.size, self._floats)

    def add(
        self,
        operation: int,
        buffer: Buffer | None,
        numbers: Sequence[int],
        table: np.ndarray = _NONE,
        writes: Cells = _NONE,
        *,
        is_cell: np.ndarray | bool = True,
        reusable: Sequence[Cells] = (),
    ) -> None:
        self._cycles += (
            numbers[0] * numbers[1 if operation == cpu.PRODUCT else 2] if operation <= cpu.OUTER else table.size
        )
        if operation in (cpu.READ_TILE, cpu.WRITE_TILE) or (operation == cpu.ROWS and len(numbers) == 1):
            buffer.a_tile = numbers[0] * TILE  # type: ignore[union-attr]
        self._instructions.append(
            _Instruction(operation, buffer, numbers, table.ravel(), is_cell, writes.ravel(), reusable)
        )

    def map(self, name: str, *operands: Cells) -> Cells:
        """One of `cpu.ELEMENTWISE`. Operands broadcast."""
        spread = np.broadcast_arrays(*operands)
        result = self.fresh(spread[0].shape)
        whole = [own for own in operands if own.size == result.size]
        self.add(_CODES[name], None, [result.size], np.stack([result, *spread], -1), result, reusable=whole)
        return result

    def vectors(self, cells: Cells) -> Cells:
        """For the instructions that take no uniform floats."""
        uniform = cells < 0
        if uniform.any():
            cells = cells.copy()
            cells[uniform] = self.map("copy", cells[uniform])
        return cells

    def _slots(self) -> np.ndarray:
        """Each cell's place. The one freed last is taken first, as it is the likeliest to be in the cache."""
        last_use, slots, total = np.zeros(self._cells, int), np.zeros(self._cells, int), 0
        used = [each.table[each.is_cell & (each.table >= 0)] for each in self._instructions]
        for i, cells in enumerate(used):
            last_use[cells] = i
        free: list[int] = []
        for i, (instruction, cells) in enumerate(zip(self._instructions, used, strict=True)):
            writes, (distinct, uses) = instruction.writes, np.unique(cells, return_counts=True)
            finished = distinct[(last_use[distinct] == i) & (uses == 1)]
            spare = next((own.ravel() for own in instruction.reusable if np.isin(own, finished).all()), None)
            if spare is not None:
                slots[writes], last_use[spare] = slots[spare], -1
            else:
                left = max(0, len(free) - len(writes))
                new = len(writes) - len(free) + left
                slots[writes], total = free[left:] + list(range(total, total + new)), total + new
                del free[left:]
            free += slots[distinct[last_use[distinct] == i]].tolist()
        return slots

    def _encoded(self, numbers: dict[Buffer, int]) -> tuple[np.ndarray, int]:
        """The program, and the words of scratch memory that it needs."""
        offsets = TILE * (math.ceil(self._floats / TILE) + np.append(self._slots(), 0))
        words = []
        for each in self._instructions:
            table = np.where(each.is_cell & (each.table >= 0), offsets[each.table.clip(0, self._cells)], each.table)
            last = table[-3 if each.operation == cpu.PRODUCT else -1 :] if len(table) else np.zeros(1, int)
            table = np.concatenate([table, np.tile(last, WIDTH - 1)])
            target = (numbers[each.buffer], each.buffer.rows) if each.buffer else (0, 0)
            words += [np.array([each.operation, len(table), *target, *each.numbers, 0, 0, 0, 0][:HEADER]), table]
        return np.concatenate(words).astype(np.int32), int(offsets.max()) + TILE

    def _streams(self, numbers: dict[Buffer, int]) -> list[int]:
        """What the kernel prefetches, spread over the blocks of its products."""
        streams = [each for each in numbers if each.a_tile >= 8 * TILE and each.rows != cpu.SHARED]
        blocks = sum(math.ceil(each.numbers[1] / 8) for each in self._instructions if each.operation == cpu.PRODUCT)
        at_once = TILE * math.ceil(1.2 * sum(each.a_tile for each in streams) / max(1, blocks) / TILE)
        entries = ((numbers[each], each.a_tile, each.rows == cpu.OF_TILE) for each in streams)
        return [min(at_once, _MOST_PREFETCHED), *itertools.chain(*entries)]

    def run(self) -> None:
        """Launches the kernel, which gives each output buffer its matrix."""
        (batch, count), tiles = self.points, math.ceil(self.points.each / TILE)
        # How the work is cut depends on sizes alone, so sums do not depend on the number of threads.
        summed = any(buffer.rows in (cpu.OF_TASK, cpu.OF_PART) for buffer in self._outputs)
        wanted = min(_MOST_TASKS, max(_FEWEST_SUMS, batch * tiles // _TILES_A_SUM)) if summed else _MOST_TASKS
        runs, parts = min(batch, wanted), min(tiles, math.ceil(wanted / batch))
        workers = workers_for(runs * parts, batch * tiles * self._cycles)

        constants = np.zeros((1, self._floats - RESERVED + 1), np.float32)
        for key, offset in self._constants.items():
            constants[0, offset - RESERVED] = np.frombuffer(key, np.float32)[0]
        self.add(cpu.UNIFORM, self.input(constants, cpu.SHARED), [constants.size - 1, RESERVED])
        self._instructions.insert(0, self._instructions.pop())

        numbers = {buffer: 2 + i for i, buffer in enumerate([*self._inputs, *self._outputs])}
        program, scratch = self._encoded(numbers)
        sizes = [batch, count, runs, parts, 2 + len(numbers), *self._streams(numbers)]
        inputs = [jnp.reshape(buffer.array, (-1, buffer.size)) for buffer in self._inputs]
        heights = {
            cpu.OF_SHAPE: batch,
            cpu.OF_TILE: batch * tiles,
            cpu.OF_TASK: runs * parts,
            cpu.OF_PART: batch * parts,
        }
        shapes = [*((heights[buffer.rows], buffer.size) for buffer in self._outputs), (workers, scratch)]
        results = [(shape, np.float32) for shape in shapes]
        *arrays, _ = launch(cpu.TARGET, [runs * parts], workers, [program, sizes, *inputs], results)
        for buffer, array in zip(self._outputs, arrays, strict=True):
            buffer.array = array
