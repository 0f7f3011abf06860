"""Text tables of points (XYZ, PTS, TXT, CSV), as programs and spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mlpcm_jax.io.contents import Contents, Options, check_complete, check_count, check_last_number
from mlpcm_jax.runtime.checks import require

_SEPARATORS = (";", "\t", "|", ",", " ")
_NUMBER = re.compile(r"[-+]?(?:(?:\d[\d.,' ]*|[.,]\d+)(?:e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*")
_AXIS_NAMES = (("x", "y", "z"), ("easting", "northing", "elevation"), ("easting", "northing", "height"))
_SUMMARY = re.compile(r"\s*(grand total|totals?|sum|mean|average):?\s*", re.IGNORECASE)  # A spreadsheet's last row.
_TWO_COMMAS = "commas seem to be both its separator and its decimal mark; save it with semicolons"
_SAMPLE = 200

Rows = dict[int, list[str]]
"""Cells by line number."""


def _split(lines: Sequence[str], separator: str) -> list[list[str]]:
    if separator == " ":
        return [line.split() for line in lines]
    return list(csv.reader(lines, delimiter=separator, skipinitialspace=True))


def _is_number(cell: str) -> bool:
    cell = cell.strip()
    # A space may group thousands, but in "5 2" it shows that the separator is the wrong one.
    return bool(_NUMBER.fullmatch(cell)) and not re.search(r" (?!\d{3}(?:\D|$))|[.,]\d* ", cell)


def _is_missing(cell: str) -> bool:
    return cell.strip().lower() in ("", "na", "n/a", "#n/a", "null")


def _is_point(row: list[str]) -> bool:
    """Three numbers, or two and a gap."""
    numbers = sum(map(_is_number, row))
    return numbers >= 3 or (
        numbers == 2 and len(row) >= 3 and all(_is_number(cell) or _is_missing(cell) for cell in row)
    )


def _axis_columns(header: list[str]) -> list[int] | None:
    """Where a header has x, y and z, perhaps with a prefix or a unit: "pos_x", "X (m)", "Points:0"."""
    cells = [re.sub(r"points:([012])", lambda m: "xyz"[int(m[1])], cell.lower()) for cell in header]
    words = [re.findall(r"[a-z]+", re.sub(r"[(\[].*", "", cell)) for cell in cells]
    for names in _AXIS_NAMES:
        # The plainest name wins, so that "x" is preferred to "normal_x".
        found = [
            sorted((len(w), i) for i, w in enumerate(words) if name in w and not w[0].startswith("norm"))
            for name in names
        ]
        if all(found):
            return [matches[0][1] for matches in found]
    return None


def _decimal_mark(cells: Sequence[str]) -> str:
    marks = [mark for mark in ".," if any(mark in cell for cell in cells)]
    if marks in ([], ["."]):
        return "."
    certain = {
        max(".,", key=cell.rfind): cell
        for cell in cells
        if ("." in cell or "," in cell) and not _GROUPED.fullmatch(cell.strip())
    }
    require(len(certain) < 2, f"it mixes decimal marks, as in {' and '.join(certain.values())}")
    example = next(cell for cell in cells if "," in cell)
    require(certain, f"{example} may have a decimal comma or a thousands separator; save it with decimal points")
    return next(iter(certain))


def _numbers(columns: list[list[str]], line_numbers: list[int]) -> np.ndarray:
    """Columns of cells -> (N, columns) float64. An empty cell is NaN."""
    try:
        return np.array(columns, np.float64).T
    except ValueError:
        mark = _decimal_mark([cell for column in columns for cell in column])
    plain = str.maketrans({"." if mark == "," else ",": None, mark: ".", " ": None, "'": None})
    table = np.empty((len(line_numbers), len(columns)))
    for i, row in enumerate(zip(*columns, strict=True)):
        for j, cell in enumerate(row):
            try:
                table[i, j] = np.nan if _is_missing(cell) else float(cell.translate(plain))
            except ValueError:
                raise ValueError(f"line {line_numbers[i]} has {cell!r} where a number belongs") from None
    return table


def _unnamed_columns(rows: list[list[str]], separator: str) -> list[int]:
    """The first three columns of numbers, after one that numbers the rows."""
    sample = rows[:_SAMPLE]
    filled = [[cell for cell in column if not _is_missing(cell)] for column in zip(*sample, strict=True)]
    numeric = [i for i, cells in enumerate(filled) if 2 * sum(map(_is_number, cells)) > len(cells)]
    require(len(numeric) >= 3, "it has fewer than three columns of numbers")
    if len(numeric) == 3:
        return numeric
    whole = [all(re.fullmatch(r"\s*-?\d+\s*", row[i]) for row in sample) for i in numeric]
    if separator == "," and all(whole) and len(numeric) >= 6:
        halves = any(re.match(r"0\d|-0$", cell) for row in sample for cell in row)
        require(not halves, _TWO_COMMAS)
    steps = np.diff([int(row[numeric[0]]) for row in sample]) if whole[0] else np.zeros(1)
    if len(steps) and (steps > 0).all():
        if not all(whole[1:4]):
            return numeric[1:4]
        require((steps > 1).any(), "its first column may be x or a row number; add a header that names x, y and z")
    return numeric[:3]


def _used_width(row: list[str]) -> int:
    return max((i + 1 for i, cell in enumerate(row) if cell.strip()), default=0)


def _is_count(row: list[str]) -> bool:
    return _used_width(row) == 1 and row[0].strip().isdigit()


def _separator(sample: list[str]) -> str:
    separator = max(_SEPARATORS, key=lambda candidate: sum(map(_is_point, _split(sample, candidate))))
    # Runs of tabs are empty cells if every row has as many, and otherwise only align the columns.
    aligned = separator == "\t" and any("\t\t" in line for line in sample)
    return " " if aligned and len({line.count("\t") for line in sample[len(sample) // 2 :]}) > 1 else separator


def _take_heading(rows: Rows) -> Rows:
    """Removes and returns the titles, counts and headers above the points."""
    points = [row for row in itertools.islice(rows.values(), _SAMPLE) if _is_point(row)]
    require(points, "no line has three numbers (text is read as UTF-8)")
    typical, heading = points[len(points) // 2], {}
    for number, row in rows.items():
        cells = [cell for cell in row if cell.strip()] or [""]
        mostly_numbers = 2 * sum(map(_is_number, cells)) > len(cells)
        # A title may hold numbers too, such as a date. Where points start with a label, it could be one of them.
        is_title = _is_number(typical[0]) and not _is_number(cells[0]) and len(cells) != _used_width(typical)
        # pandas heads an array of floats with 0, 1, 2.
        is_labels = cells == [str(i) for i in range(len(cells))] and len(points) > 2
        is_labels = is_labels and all(re.search("[.e]|nan", cell) for point in points[1:] for cell in point[-3:])
        if not (is_title or is_labels or _is_count(row)):
            if _is_point(row):
                break
            require(not mostly_numbers, f"line {number} is an incomplete point")
        heading[number] = row
    return {number: rows.pop(number) for number in heading}


def _even_out(rows: Rows) -> None:
    """Gives all rows one length. They may differ only by empty cells at their ends."""
    first = next(iter(rows.values()))
    for number, row in rows.items():
        if len(row) != len(first):
            fits = max(_used_width(row), _used_width(first)) <= min(len(row), len(first))
            require(fits, f"line {number} has {len(row)} columns, not {len(first)}")
            row[:] = (row + [""] * len(first))[: len(first)]


def _named_columns(header: list[str], rows: list[list[str]], separator: str) -> list[int] | None:
    if separator == " ":  # Units are words of their own.
        header = [cell for cell in header if cell[0] not in "(["]
    found, named, used = _axis_columns(header), _used_width(header), _used_width(rows[0])
    if found is None or named > len(rows[0]):
        return None
    require(not (separator == "," and used == 2 * named and "." not in "".join(rows[0])), _TWO_COMMAS)
    # R writes row names without a heading.
    first_cells = [row[0].strip('" ') for row in rows[:3]]
    shift = used == named + 1 and first_cells in (["0", "1", "2"], ["1", "2", "3"])
    return [i + shift for i in found]


def read_table(path: Path, options: Options) -> Contents:
    text = path.read_text("utf-8-sig", "replace").replace("\N{MINUS SIGN}", "-").replace("\N{NO-BREAK SPACE}", " ")
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip(' \t,;|"\x1a')}
    comments = {n: lines.pop(n) for n in [n for n, line in lines.items() if line.lstrip()[:1] in "#/%"]}
    separator = _separator(list(itertools.islice(lines.values(), _SAMPLE)))
    rows = dict(zip(lines, _split(list(lines.values()), separator), strict=True))
    heading = _take_heading(rows)
    while len(rows) > 1 and _SUMMARY.fullmatch(rows[max(rows)][0]):
        del rows[max(rows)]

    counts = [row for row in heading.values() if _is_count(row)]
    if counts:  # A PTS file has a count before each of its scans.
        counts += [rows.pop(n) for n in [n for n, row in rows.items() if _is_count(row)]]
    _even_out(rows)
    numbers, body = list(rows), list(rows.values())
    if counts:
        declared = check_count(sum(int(row[0]) for row in counts))
        check_complete(declared, len(body), "points")
        require(declared == len(body), f"it declares {declared:,} points and has {len(body):,}")
        check_last_number(body, text)

    # A header may be a comment, as in "# columns: x y z". The one nearest the points wins.
    heading |= {
        n: _split([re.sub(r"^[\s#/%]*(\w+: )?", "", x)], separator)[0] for n, x in comments.items() if n < numbers[0]
    }
    named = (_named_columns(heading[number], body, separator) for number in sorted(heading, reverse=True))
    columns = next(filter(None, named), None) or _unnamed_columns(body, separator)
    return Contents(_numbers([[row[i] for row in body] for i in columns], numbers))
