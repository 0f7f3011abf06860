"""Text tables of points (XYZ, PTS, TXT, CSV), as programs and spreadsheets save them."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mlpcm_jax.io.contents import Contents, Options, check_complete, check_count, check_last_number
from mlpcm_jax.schema import require

_SEPARATORS = (";", "\t", "|", ",", " ")
_NUMBER = re.compile(r"[-+]?(?:(?:\d[\d.,' ]*|[.,]\d+)(?:e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*")
_AXIS_NAMES = (("x", "y", "z"), ("easting", "northing", "elevation"), ("easting", "northing", "height"))
_SUMMARY = re.compile(r"\s*(grand total|totals?|sum|mean|average):?\s*", re.IGNORECASE)  # A spreadsheet's last row.
_SAMPLE = 200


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


def _unnamed_columns(rows: list[list[str]], line_numbers: list[int], separator: str) -> list[int]:
    """The first three columns of numbers, after one that numbers the rows."""
    sample = rows[:_SAMPLE]
    filled = [[cell for cell in column if not _is_missing(cell)] for column in zip(*sample, strict=True)]
    numeric = [i for i, cells in enumerate(filled) if 2 * sum(map(_is_number, cells)) > len(cells)]
    require(len(numeric) >= 3, "it has fewer than three columns of numbers")
    if len(numeric) == 3:
        return numeric
    advice = "add a header that names x, y and z"
    whole = [all(re.fullmatch(r"\s*-?\d+\s*", row[i]) for row in sample) for i in numeric]
    if separator == "," and all(whole) and len(numeric) >= 6:
        halves = any(re.match(r"0\d|-0$", cell) for row in sample for cell in row)
        require(not halves, "commas seem to be both its separator and its decimal mark; save it with semicolons")
    steps = np.diff([int(row[numeric[0]]) for row in sample]) if whole[0] else np.zeros(1)
    if len(steps) and (steps > 0).all():
        if not all(whole[1:4]):
            return numeric[1:4]
        require(
            (steps > 1).any(),
            f"its first column, from line {line_numbers[0]}, may be x or a row number; {advice}",
        )
    return numeric[:3]


def read_table(path: Path, options: Options) -> Contents:
    text = path.read_text("utf-8-sig", "replace").replace("\N{MINUS SIGN}", "-").replace("\N{NO-BREAK SPACE}", " ")
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip(' \t,;|"\x1a')}
    comments = {n: lines.pop(n).lstrip(" #/%") for n in [n for n, line in lines.items() if line.lstrip()[:1] in "#/%"]}
    sample = list(lines.values())[:_SAMPLE]
    separator = max(_SEPARATORS, key=lambda candidate: sum(map(_is_point, _split(sample, candidate))))
    if separator == "\t" and any("\t\t" in line for line in sample):  # Runs of tabs align columns, or are empty cells.
        separator = "\t" if len({line.count("\t") for line in sample[len(sample) // 2 :]}) == 1 else " "
    rows = dict(zip(lines, _split(list(lines.values()), separator), strict=True))
    first = next((number for number, row in rows.items() if _is_point(row)), None)
    if first is None:
        raise ValueError("no line has three numbers (text is read as UTF-8)")

    def is_count(row: list[str]) -> bool:
        return row[0].strip().isdigit() and not "".join(row[1:]).strip()

    # A PTS file has a count before each of its scans.
    counted = is_count(rows[min(rows)]) or any(is_count(row) for n, row in rows.items() if n < first)
    counts = [int(rows.pop(n)[0]) for n in [n for n, row in rows.items() if counted and is_count(row)]]
    above = {n: _split([line], separator)[0] for n, line in comments.items() if n < first and line}
    for number in [n for n in rows if n < first]:
        above[number] = rows.pop(number)
        filled = [cell for cell in above[number] if cell.strip()]
        require(2 * sum(map(_is_number, filled)) <= len(filled), f"line {number} is an incomplete point")
    cells = [cell for cell in rows[first] if cell]
    if cells == [str(i) for i in range(len(cells))] and any("." in "".join(row) for row in list(rows.values())[1:3]):
        del rows[first]  # The column labels that pandas gives an array.

    while len(rows) > 1 and _SUMMARY.fullmatch("".join(rows[max(rows)][:1])):
        del rows[max(rows)]

    numbers, body = list(rows), list(rows.values())
    width = len(body[0])
    for number, row in rows.items():
        if len(row) != width:
            longer, shorter = sorted((row, body[0]), key=len, reverse=True)
            require(not "".join(longer[len(shorter) :]).strip(), f"line {number} has {len(row)} columns, not {width}")
            row += [""] * (width - len(row))
    if counts:
        check_complete(check_count(sum(counts)), len(body), "points")
        require(sum(counts) == len(body), f"it declares {sum(counts):,} points and has {len(body):,}")
        check_last_number(body, text)

    columns = None
    for _, header in sorted(above.items()):
        if separator == " ":
            header = [cell for cell in header if cell[0] not in "(["]
        used, named = (
            len(row) - next(i for i, cell in enumerate([*row[::-1], "."]) if cell.strip()) for row in (body[0], header)
        )
        if (found := _axis_columns(header)) and named <= width:
            # R writes row names without a heading. Any other unnamed column leaves the names' places open.
            shifted = used == named + 1 and [row[0].strip('" ') for row in body[:3]] in (
                ["0", "1", "2"],
                ["1", "2", "3"],
            )
            halves = separator == "," and used == 2 * named and "." not in "".join(body[0])
            require(not halves, "commas seem to be both its separator and its decimal mark; save it with semicolons")
            columns = [i + shifted for i in found]
    columns = columns or _unnamed_columns(body, numbers, separator)
    return Contents(_numbers([[row[i] for row in body] for i in columns], numbers))
