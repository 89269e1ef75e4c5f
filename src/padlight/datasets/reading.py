"""A CSV file as people save it, read as text, with the line of each row."""

import codecs
import csv
import io
import re
from pathlib import Path
from typing import Any, Dict, Iterable, List, NamedTuple, Sequence, Tuple

import numpy as np

MOST_BYTES = 2**31
_SEPARATORS = ",;\t"
_TITLE_LINES = 100
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_LARGEST = float(np.finfo(np.float32).max)

Problems = Dict[int, str]  # What is wrong, by row.


class Sheet(NamedTuple):
    """``cells`` has the text of each row that is not empty, unchanged, and ``lines`` the line where that row starts."""

    path: str
    header: List[str]
    cells: np.ndarray
    lines: np.ndarray
    separator: str

    def has(self, name: str) -> bool:
        return bool(_places(self.header, name))

    def place(self, name: str) -> int:
        places = _places(self.header, name)
        if len(places) != 1:
            problem = f"{len(places)} columns named {name!r}. Rename one" if places else f"no column {name!r}"
            raise ValueError(f"{self.path} has {problem}. Its columns are {self.header}.")
        return places[0]

    def text(self, name: str) -> List[str]:
        return [cell.strip() for cell in self.cells[:, self.place(name)]]

    def filled(self, name: str, rows: Sequence[int]) -> List[str]:
        """The text of these ``rows``, none of which may be blank."""
        cells = self.text(name)
        self.refuse({row: f"{name} is blank" for row in rows if not cells[row]}, "Fill it in.")
        return [cells[row] for row in rows]

    def numbers(self, name: str) -> Tuple[np.ndarray, Problems]:
        """A blank cell is NaN. Commas are decimal marks, unless they could be separating thousands."""
        cells = [cell.replace("\N{MINUS SIGN}", "-") for cell in self.text(name)]
        commas = _numbers_with(",", cells)
        has_points = bool(_numbers_with(".", cells))
        is_decimal = not has_points and (self.separator == ";" or not all(map(_THOUSANDS.fullmatch, commas)))
        values, problems = np.full(len(cells), np.nan), {}
        doubtful = self._doubtful_mark(cells)
        for row, cell in enumerate(cells):
            plain = cell.replace(",", ".") if is_decimal else cell
            if doubtful and _THOUSANDS.fullmatch(cell):
                problems[row] = (
                    f"{name} is {cell!r}, whose {doubtful!r} may separate thousands, since another column has the "
                    "other decimal mark"
                )
            elif _NUMBER.fullmatch(plain) and abs(float(plain)) <= _LARGEST:
                values[row] = float(plain)
            elif cell:
                why = (
                    "whose comma may be a decimal mark or separate thousands" if "," in plain else "which is no number"
                )
                problems[row] = f"{name} is {cell!r}, {why}"
        return values, problems

    def _doubtful_mark(self, cells: List[str]) -> str:
        """The mark of a column whose numbers look like 1.250 where the file has 0,5 too, or the other way round."""
        for mark, other in (".,", ",.") if self.separator != "," else ():
            marked = _numbers_with(mark, cells)
            if marked and all(map(_THOUSANDS.fullmatch, marked)):
                others = _numbers_with(other, map(str.strip, self.cells.flat))
                return "" if all(map(_THOUSANDS.fullmatch, others)) else mark
        return ""

    def describe(self, problems: Problems) -> str:
        shown = [f"{self.path}, line {self.lines[row]}: {problems[row]}." for row in sorted(problems)[:10]]
        return "\n".join(shown + [f"There are {len(problems) - 10:,} more such rows."] * (len(problems) > 10))

    def refuse(self, problems: Problems, remedy: str) -> None:
        if problems:
            raise ValueError(f"{self.describe(problems)}\n{remedy}")


def read_sheet(path: Any, keys: Sequence[str], argument: str) -> Sheet:
    """The header is the line that has one of the columns ``keys``. The user names another with ``argument``."""
    try:
        import pandas
    except ImportError as error:
        raise ImportError("Reading a CSV file needs pandas. Install padlight with its 'csv' extra.") from error
    text = _text_of(Path(path).expanduser())
    top = text.split("\n", _TITLE_LINES)[:_TITLE_LINES]
    skipped, separator = _find_header(path, top, keys, argument)
    body = io.StringIO(text[sum(len(line) + 1 for line in top[:skipped]) :])
    try:
        # With a header of its own, pandas would rename repeated columns, and take a cell too many for an index.
        frame = pandas.read_csv(body, sep=separator, header=None, dtype=object, na_filter=False, skip_blank_lines=False)
    except pandas.errors.ParserError as error:
        body.seek(0)
        raise ValueError(f"{path}, {_malformed(body, separator, skipped) or error}") from None
    cells = frame.to_numpy()
    joined = ["".join(row) for row in cells]
    heights = np.array([1 + row.count("\n") for row in joined])
    if heights.max() > 1:  # pandas lets a stray quotation mark swallow the rows up to the next one.
        body.seek(0)
        problem = _malformed(body, separator, skipped)
        if problem:
            raise ValueError(f"{path}, {problem}")
    lines = skipped + 1 + heights.cumsum() - heights
    rows = np.flatnonzero([bool(row.strip()) for row in joined])[1:]
    if not len(rows):
        raise ValueError(f"{path} has no rows below its header.")
    return Sheet(str(path), [_tidy(name) for name in cells[0]], cells[rows], lines[rows], separator)


def _text_of(path: Path) -> str:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"{path} has {path.stat().st_size:,} bytes, and the limit is {MOST_BYTES:,}. Split it up.")
    raw = path.read_bytes()
    is_wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if not is_wide and b"\0" in raw:
        raise ValueError(f"{path} is not text, but perhaps a workbook or an archive. Save it as CSV, in UTF-8.")
    try:
        return raw.decode("utf-16" if is_wide else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path} is not UTF-8 text, from line {line} on. Save it as UTF-8.") from None


def _find_header(path: Any, lines: List[str], keys: Sequence[str], argument: str) -> Tuple[int, str]:
    """The number of lines above it, and the separator. A title may have a key too, but has fewer cells."""
    found = []
    for number in range(len(lines)):
        for separator in _SEPARATORS:
            names = [_tidy(name) for name in _first_row(lines[number:], separator)]
            if any(_places(names, key) for key in keys):
                found.append((max(place for place, name in enumerate(names) if name), number, separator))
    if not found:
        first = next((line for line in lines if line.strip()), "")
        raise ValueError(
            f"{path} has no header with a column {keys[0]!r}, between commas, semicolons or tabs. It begins with "
            f"{first[:200]!r}. Add a header, or name the column with the dataset's argument {argument}."
        )
    _, number, separator = max(found, key=lambda each: each[0])
    if any(line.strip(f" {_SEPARATORS}") for line in lines[found[0][1] + 1 : number]):
        raise ValueError(
            f"{path}, lines {found[0][1] + 1} and {number + 1}: both look like the header, and the rows between them "
            "would be lost. Keep one header, and remove a title that names a column."
        )
    return number, separator


def _first_row(lines: List[str], separator: str) -> List[str]:
    """A name may be wrapped inside its cell, and a title may have a stray quotation mark."""
    try:
        return next(csv.reader((f"{line}\n" for line in lines), delimiter=separator, strict=True))
    except csv.Error:
        return next(csv.reader([lines[0][: csv.field_size_limit()]], delimiter=separator))


def _malformed(body: io.StringIO, separator: str, skipped: int) -> str:
    """pandas counts rows, not lines."""
    reader, line, width = csv.reader(body, delimiter=separator, strict=True), skipped + 1, 0
    try:
        for row in reader:
            width = width or len(row)
            if len(row) > width:
                ending = "" if row[-1].strip() else f" If each row ends in {separator!r}, end the header in one too."
                return (
                    f"line {line}: there are {len(row)} cells, but the header has {width}.{ending} Put quotes around "
                    f"a cell that holds {separator!r}, such as a name or a number with a decimal comma."
                )
            if any("\n" in cell and cell[0] in (separator, "\n") and cell[-1] == separator for cell in row):
                return f"line {line}: a quotation mark stands alone, and joins this row to the next ones. Remove it."
            line = skipped + reader.line_num + 1
    except csv.Error:
        return f"line {line}: a quotation mark is not closed at the end of its cell."
    return ""


def _numbers_with(mark: str, cells: Iterable[str]) -> List[str]:
    return [cell for cell in cells if mark in cell and _NUMBER.fullmatch(cell.replace(mark, "."))]


def _tidy(name: str) -> str:
    return " ".join(name.split())


def _places(header: List[str], name: str) -> List[int]:
    """Letter case counts only where it tells two columns apart."""
    exact = [place for place, each in enumerate(header) if each == _tidy(name)]
    return exact or [place for place, each in enumerate(header) if each.casefold() == _tidy(name).casefold()]
