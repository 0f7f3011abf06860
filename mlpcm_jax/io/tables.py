"""Text tables of points (XYZ, PTS, TXT, CSV), as programs and spreadsheets save them."""

import contextlib
import csv
import itertools
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mlpcm_jax.io import text
from mlpcm_jax.io.contents import Contents, Options, check_complete, check_count, numbered
from mlpcm_jax.runtime.checks import require

_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?((\d[\d.,'\s]*|[.,]\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_GROUPED = re.compile(r"\D?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")  # Its mark may as well group thousands.
_MISSING = ("", "na", "n/a", "#n/a", "null")
_SUMMARY = re.compile(r"(grand total|totals?|sum|mean|average)\b", re.IGNORECASE)  # A spreadsheet's last row.
_MARKS = "#/%"  # That start a comment.
_SAMPLE = 500  # Lines that show a table's form.
_AXES = (("x", "east|easting|e"), ("y", "north|northing|n"), ("z", "up|elevation|elev|height|h"))
_AFFIX = "( ?(p|pt|pos|position|points?|coords?|coordinates?|loc|location|world|utm|vertex|m|mm|cm|ft)? ?)*"
_NOT_POSITION = r"(?!.*\b(n|norm|normals?|v|vel|velocity|a|acc|r|rot|q|d|f|force|scale|s|sd|std|sigma|err|error)\b)"
_NOT_AXIS = "t|time|timestamp|frame|id|index|no|point|label|class|intensity|lat|latitude|lon|long|longitude|[xyz]"
_TWO_COMMAS = "commas seem to be both its separator and its decimal mark; save it with semicolons"


def _rows(lines: list[str], separator: str | None, first: int = 1) -> Iterator[tuple[int, list[str]]]:
    """The number and cells of each line that has any, without the empty ones at its end."""
    source = lines if separator else (line.replace("\t", " ") for line in lines)
    reader, number = csv.reader(source, delimiter=separator or " ", skipinitialspace=True), first
    for row in reader:
        cells = [cell.strip().strip("\x1a") for cell in row]
        swallowed = any(_is_point(x.split(separator)) for cell in cells for x in cell.splitlines()[1:])
        require(not swallowed, f"a quotation mark in line {number} is never closed")
        if used := max((i + 1 for i, cell in enumerate(cells) if cell), default=0):
            yield number, cells[:used]
        number = first + reader.line_num


def _is_number(cell: str) -> bool:
    # A space may group thousands, but in "5 2" it shows that the separator is the wrong one.
    return bool(_NUMBER.fullmatch(cell)) and not re.search(r"\s(?!\d{3}(\D|$))|[.,]\d*\s", cell)


def _is_point(row: list[str]) -> bool:
    """Three numbers, or two and gaps, and no comment's mark before them."""
    found, gaps = sum(map(_is_number, row)), sum(cell.lower() in _MISSING for cell in row)
    return (found >= 3 or (found == 2 and 0 < gaps == len(row) - 2)) and not (row[0] and not row[0].strip(_MARKS))


def _name(cell: str) -> str:
    """Lower-case words without units: "posX (m)" is "pos x", and ParaView's "Points:0" is "points x"."""
    cell = re.sub(r"(?<=[Pp]oints)[:_]([012])", lambda match: " " + "xyz"[int(match[1])], cell)
    return " ".join(re.findall("[a-z]+", re.sub(r"[(\[].*|(?<=[a-z])(?=[A-Z])", " ", cell).lower()))


def _axis(header: list[str], letter: str, others: str) -> list[int]:
    """The columns whose names are the plainest for one axis: x, or else such as px, easting, or gps_x."""
    patterns = letter, _AFFIX + letter + _AFFIX, f"{_AFFIX}({others}){_AFFIX}", rf"{_NOT_POSITION}.*\b{letter}\b.*"
    matches = ([i for i, cell in enumerate(header) if re.fullmatch(x, _name(cell)[:24])] for x in patterns)
    return next(filter(None, matches), [])


class _Table:
    """The form of a table, from its first lines. `read` then takes a block of lines at a time."""

    def __init__(self, lines: list[str], with_others: bool) -> None:
        require(not any("\0" in line for line in lines), "it is binary or UTF-16, and text is read as UTF-8")
        # Runs of tabs are empty cells if every row has as many, and otherwise only align the columns.
        aligned = any("\t\t" in line for line in lines) and len({x.count("\t") for x in lines[len(lines) // 2 :]}) > 1
        separators = (";", *["\t"] * (not aligned), "|", ",", None)
        self.separator = max(separators, key=lambda x: sum(_is_point(r) for y in lines for _, r in _rows([y], x)))
        rows = list(_rows(lines, self.separator))
        require(points := [row for _, row in rows if _is_point(row)], "no line has three numbers")
        typical, self.labelled = points[len(points) // 2], not any(_is_number(row[0]) for row in points)
        self.counts: list[int] = []  # A PTS file has one before each of its scans.
        self.marks: dict[str, str] = {}  # Each decimal mark that has been seen, and where.
        self.headers = []
        for self.start, row in rows:
            cells = [cell for cell in row if cell]
            # A title may hold numbers, such as a date, and pandas heads an array of floats with 0, 1, 2.
            is_title = _is_number(typical[0]) and not _is_number(cells[0]) and len(cells) != len(typical)
            is_title = is_title and sum(_is_number(x) and bool(re.search("[.,]", x)) for x in cells[1:]) < 3
            is_labels = cells == [str(i) for i in range(len(cells))] and len(points) > 2
            is_labels = is_labels and all(re.search("[.e]|nan", cell) for point in points[1:] for cell in point[-3:])
            if len(row) == 1 and row[0].isdecimal():
                self.counts.append(check_count(int(row[0])))
            elif not (is_title or is_labels or self._is_comment(row)):
                if _is_point(row):
                    break
                require(2 * sum(map(_is_number, cells)) <= len(cells), f"line {self.start} is an incomplete point")
            self.headers.append(row)
        body = [row for number, row in rows if number >= self.start and _is_point(row) and not self._is_comment(row)]
        require(body, "no line has three numbers")
        self.width = max(map(len, body)) if self.separator else len(body[len(body) // 2])
        axes, numeric, names = self._columns([row + [""] * (self.width - len(row)) for row in body])
        others = [i for i in numeric if with_others and i not in axes]
        names += [""] * self.width
        self.columns = axes + others
        self.names = [names[i] if names.count(names[i]) == 1 and names[i] else f"column_{i + 1}" for i in others]

    def _is_comment(self, row: list[str]) -> bool:
        is_cell = re.fullmatch(r"#(N/A|[A-Z/0]+[!?])", row[0]) or (self.labelled and _is_point(row))  # Or its error.
        return row[0].startswith(tuple(_MARKS)) and not is_cell

    def _columns(self, body: list[list[str]]) -> tuple[list[int], list[int], list[str]]:
        """The columns of x, y and z, all those that hold numbers, and the headings."""
        filled = [[cell for cell in column if cell.lower() not in _MISSING] for column in zip(*body, strict=False)]
        numeric = [i for i, cells in enumerate(filled) if 2 * sum(map(_is_number, cells)) > len(cells)]
        whole = [i for i in numeric if all(re.fullmatch(r"-?\d+", cell) for cell in filled[i])]
        halved, unknown = self.separator == "," and whole == numeric and len(numeric) >= 6, []
        for row in reversed(self.headers):  # A header may be a comment, as in "# columns: x y z".
            header = [re.sub(rf"^[{_MARKS}\s]*(\w+:(\s+|$))?", "", row[0]), *row[1:]]
            header = [cell for cell in header if self.separator or re.fullmatch(r"[^(\[].*(?<!:)", cell)]
            found = [_axis(header, *names) for names in _AXES]
            if (
                all(found)
                and max(itertools.chain(*found)) < self.width
                and (self.separator or len(header) <= self.width)
            ):
                require(all(len(x) == 1 for x in found), f"its header, {', '.join(header)}, has several sets of axes")
                require(not (halved and self.width == 2 * len(header)), _TWO_COMMAS)
                shift = self.width == len(header) + 1 and [x[0] for x in body[:3]] in (list("012"), list("123"))
                # R writes row names without a heading.
                return [i + shift for (i,) in found], numeric[shift:], [""] * shift + header
            if len(header) == self.width and not any(map(_is_number, header)):
                unknown.append((header, self._is_comment(row) or len(numeric) == 3))
        require(len(numeric) >= 3, "it has fewer than three columns of numbers")
        require(not (halved and any(re.match(r"0\d|-0$", cell) for row in body for cell in row)), _TWO_COMMAS)
        steps = np.diff([int(cell) for cell in filled[numeric[0]]]) if whole[:1] == numeric[:1] else np.zeros(0)
        if len(numeric) > 3 and len(steps) and (steps > 0).all():  # The first column may number the rows.
            all_whole = set(numeric[1:4]) <= set(whole)
            require(not all_whole or steps.max() > 1, "its first column may be x or a row number; add a header")
            numeric = numeric if all_whole else numeric[1:]
        for header, harmless in unknown[:1]:
            clear = harmless and not any(re.fullmatch(_NOT_AXIS, _name(header[i])) for i in numeric[:3])
            require(clear, f"its header, {', '.join(header)}, does not say which columns are x, y and z")
        return numeric[:3], numeric, unknown[0][0] if unknown else []

    def _decimal_mark(self, cells: list[str]) -> str:
        marked = [cell for cell in cells if "." in cell or "," in cell]
        self.marks |= {max(".,", key=cell.rfind): cell for cell in marked if not _GROUPED.fullmatch(cell)}
        require(len(self.marks) < 2, f"it mixes decimal marks, as in {' and '.join(self.marks.values())}")
        doubt = next((cell for cell in marked if "," in cell and not self.marks), None)
        require(not doubt, f"{doubt} may have a decimal comma or a thousands separator; save it with decimal points")
        return next(iter(self.marks), ".")

    def read(self, lines: list[str], first: int, path: Path) -> np.ndarray:
        """(N, columns). NumPy parses a block of plain rows, and any other is gone through cell by cell."""
        block, commas = "\n" + "".join(lines), "," in self.marks
        special = any(f"\n{mark}" in block for mark in _MARKS) or _SUMMARY.search("".join(lines[-9:]))
        if self.marks and not special and not (commas and ("." in block or self.separator == ",")):
            with contextlib.suppress(ValueError):
                rows = [*filter(None, (block.replace(",", ".") if commas else block).split("\n"))]
                return text.numbers(rows, self.columns, self.width, self.separator)
        found, hidden = {}, 0
        for number, row in _rows(lines, self.separator, first):
            if self._is_comment(row):
                hidden += len(row) >= self.width and _is_point([row[0].lstrip(_MARKS + " ") or "x", *row[1:]])
            elif self.counts and len(row) == 1 and row[0].isdecimal():
                self.counts.append(int(row[0]))
            elif not (_SUMMARY.fullmatch(row[0].rstrip(":")) or (row in self.headers and not _is_point(row))):
                fits = len(row) == self.width or (self.separator and 1 < len(row) < self.width)
                require(fits, f"line {number} has {len(row)} columns, not {self.width}")
                found[number] = [row[i] if i < len(row) else "" for i in self.columns]
        if hidden:
            warnings.warn(f"{path}: left out {hidden:,} rows that are commented out", stacklevel=2)
        mark = self._decimal_mark([cell for cells in found.values() for cell in cells])
        plain = str.maketrans({"." if mark == "," else ",": None, mark: ".", "'": None, "\N{MINUS SIGN}": "-"})

        def value(number: int, cell: str) -> float:
            require(_is_number(cell) or cell.lower() in _MISSING, f"line {number} has {cell!r} where a number belongs")
            return np.nan if cell.lower() in _MISSING else float("".join(cell.translate(plain).split()))

        values = [[value(number, cell) for cell in cells] for number, cells in found.items()]
        return np.array(values).reshape(-1, len(self.columns))


def read_table(path: Path, options: Options) -> Contents:
    with text.decoded(path.open("rb")) as file:
        table = _Table(sample := list(itertools.islice(file, _SAMPLE)), options.columns)
        first, block, parts = table.start, sample[table.start - 1 :], []
        while block:
            if "".join(block).count('"') % 2:  # A quoted cell goes on, up to the next quotation mark.
                block += itertools.islice(text.through(file, '"'), _SAMPLE)
            parts.append(table.read(block, first, path))
            table.marks = table.marks or {".": "its first rows"}
            first, last, block = first + len(block), block, list(itertools.islice(file, text.BLOCK_LINES))
    points = np.concatenate(parts)
    if table.counts:
        check_complete(sum(table.counts), len(points), "points")
        require(sum(table.counts) == len(points), f"it declares {sum(table.counts):,} points and has {len(points):,}")
        text.check_last_number(last)
    return Contents(points[:, :3], None, numbered(points, table.names))
