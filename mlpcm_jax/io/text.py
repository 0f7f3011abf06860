"""Reads lines of numbers a block at a time, through NumPy's parser, so that memory holds little beside the result."""

import io
import itertools
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np

from mlpcm_jax.io.contents import check_complete
from mlpcm_jax.runtime.checks import require

BLOCK_LINES = 50_000
_JUDGED_LINES = 50  # At the end of a file, whose decimals show whether its last number is cut.


def decoded(file: IO[bytes]) -> IO[str]:
    """Any line end becomes a newline. Numbers are ASCII, so a name in another encoding does no harm."""
    return io.TextIOWrapper(file, "utf-8-sig", "replace")


def filled(lines: Iterator[str]) -> Iterator[str]:
    return itertools.filterfalse(str.isspace, lines)


def through(lines: Iterator[str], mark: str) -> Iterator[str]:
    """Up to and with the first line that holds `mark`."""
    for line in lines:
        yield line
        if mark in line:
            return


def numbers(lines: Sequence[str], columns: Sequence[int], width: int, separator: str | None = None) -> np.ndarray:
    """(len(lines), len(columns)) float64. A ValueError means that some line is not `width` cells with numbers there."""
    row = np.dtype([(str(i), "f8" if i in columns else "U1") for i in range(width)])
    require(lines, "there are no lines")
    table = np.loadtxt(lines, row, comments=None, delimiter=separator, quotechar='"', ndmin=1)
    require(len(table) == len(lines), "a cell runs over several lines")
    return np.stack([table[str(i)] for i in columns], -1)


def check_last_number(lines: Sequence[str]) -> None:
    """Refuses text that ends inside a number, where that shows: no line end, and fewer decimals than lines above."""
    if len(lines) > 3 and not lines[-1][-1].isspace():
        cells = [line.replace(",", " ").split()[-1] for line in lines[-_JUDGED_LINES:] if line.strip(" \t,\n")]
        *others, last = (len(cell.partition(".")[2]) for cell in cells)
        require(len(set(others)) != 1 or last >= others[0], f"it is cut short inside its last number, {cells[-1]}")


def blocks(lines: Iterator[str], count: int, what: str) -> Iterator[list[str]]:
    """The next `count` of `lines`, which the file declares as so many of `what`."""
    for first in range(0, count, BLOCK_LINES):
        block = list(itertools.islice(lines, min(BLOCK_LINES, count - first)))
        check_complete(count, first + len(block) if len(block) < min(BLOCK_LINES, count - first) else count, what)
        check_last_number(block)
        yield block


def declared_points(lines: Iterator[str], count: int, columns: Sequence[int], width: int | None) -> np.ndarray:
    """(count, len(columns)) from lines of numbers between spaces. With a `width`, each must have exactly so many."""
    parts = [np.empty((0, len(columns)))]
    for block in blocks(lines, count, "points"):
        try:
            parts.append(numbers(block, columns, width) if width else np.loadtxt(block, usecols=columns, ndmin=2))
        except ValueError as error:
            cause = str(error).partition("; use")[0]
            raise ValueError(f"after point {sum(map(len, parts)):,}, {cause}") from None
    return np.concatenate(parts)
