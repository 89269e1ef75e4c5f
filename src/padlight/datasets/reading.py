"""A CSV file as people save it, read as text, with the line of each row."""

import bz2
import codecs
import csv
import gzip
import lzma
import zlib
from pathlib import Path
from typing import Callable, Dict, Iterator, List, NamedTuple, Sequence, Tuple

import numpy as np

MOST_BYTES = 2**31
COMPRESSIONS: Dict[str, Callable] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_SEPARATORS = ",;\t"
_TITLE_LINES = 100

Problems = Dict[int, str]  # What is wrong, by row.


class Sheet(NamedTuple):
    """A CSV file: the unchanged text of each row that is not empty, and the line where that row starts."""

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

    def describe(self, problems: Problems) -> str:
        shown = [f"{self.path}, line {self.lines[row]}: {problems[row]}." for row in sorted(problems)[:10]]
        return "\n".join(shown + [f"There are {len(problems) - 10:,} more such rows."] * (len(problems) > 10))

    def refuse(self, problems: Problems, remedy: str) -> None:
        if problems:
            raise ValueError(f"{self.describe(problems)}\n{remedy}")


def read_sheet(path: str, keys: Sequence[str], argument: str) -> Sheet:
    """Read a CSV file whose header has one of the columns ``keys``, which the user chooses with ``argument``."""
    lines = _text_of(Path(path).expanduser()).split("\n")
    skipped, separator = _find_header(path, lines[:_TITLE_LINES], keys, argument)
    (_, header), *body = _rows(path, lines, skipped, separator)
    if not body:
        raise ValueError(f"{path} has no rows below its header.")
    named = 1 + max(place for place, name in enumerate(header) if name.strip())
    for line, row in body:
        if len(row) > len(header):
            ending = "" if row[-1].strip() else f" If each row ends in {separator!r}, end the header in one too."
            raise ValueError(
                f"{path}, line {line}: there are {len(row)} cells, but the header has {len(header)}.{ending} Put "
                f"quotes around a cell that holds {separator!r}, such as a name or a number with a decimal comma."
            )
        if len(row) < named:
            raise ValueError(
                f"{path}, line {line}: the row ends after {len(row)} of the header's {named} cells, so its values may "
                f"be in the wrong columns. Give it a {separator!r} for each blank cell, or remove it."
            )
        row += [""] * (len(header) - len(row))
    starts, cells = zip(*body)
    return Sheet(str(path), [_tidy(name) for name in header], np.array(cells, object), np.array(starts), separator)


def _text_of(path: Path) -> str:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"{path} has {path.stat().st_size:,} bytes, and the limit is {MOST_BYTES:,}. Split it up.")
    with COMPRESSIONS.get(path.suffix.lower(), open)(path, "rb") as file:
        try:
            raw = file.read(MOST_BYTES + 1)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"{path} cannot be read as a {path.suffix} file: {error}") from None
    if len(raw) > MOST_BYTES:
        raise ValueError(f"{path} unpacks to more than the limit of {MOST_BYTES:,} bytes. Split it up.")
    is_wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if not is_wide and b"\0" in raw:
        raise ValueError(f"{path} is not text, but perhaps a workbook or an archive. Save it as CSV, in UTF-8.")
    try:
        return raw.decode("utf-16" if is_wide else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path} is not UTF-8 text, from line {line} on. Save it as UTF-8.") from None


def _find_header(path: str, lines: List[str], keys: Sequence[str], argument: str) -> Tuple[int, str]:
    """Return the number of lines above the header, and the separator. A title may have a key, but has fewer cells."""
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
    """Parse the first row, which may be a header with a wrapped name, or a title with a stray quotation mark."""
    try:
        return next(csv.reader((f"{line}\n" for line in lines), delimiter=separator, strict=True))
    except csv.Error:
        return next(csv.reader([lines[0][: csv.field_size_limit()]], delimiter=separator))


def _rows(path: str, lines: List[str], skipped: int, separator: str) -> Iterator[Tuple[int, List[str]]]:
    """Each row that is not empty, after the number of its first line."""
    lines = [f"{line}\n" for line in (*lines, "")]  # An open quotation mark on the last line then spans two.
    reader, start = csv.reader(lines[skipped:], delimiter=separator), skipped
    try:
        for row in reader:
            end = skipped + reader.line_num
            if end > start + 1:  # A stray quotation mark swallows the rows up to the next one.
                next(csv.reader(lines[start:end], delimiter=separator, strict=True))
                if any("\n" in cell and cell[0] in (separator, "\n") and cell[-1] == separator for cell in row):
                    raise ValueError(
                        f"{path}, line {start + 1}: a quotation mark stands alone, and joins this row to the next "
                        "ones. Remove it."
                    )
            if any(map(str.strip, row)):
                yield start + 1, row
            start = end
    except csv.Error:
        raise ValueError(
            f"{path}, line {start + 1}: a quotation mark is not closed at the end of its cell, or a cell has over "
            f"{csv.field_size_limit():,} characters."
        ) from None


def _tidy(name: str) -> str:
    return " ".join(name.split())


def _places(header: List[str], name: str) -> List[int]:
    """Return the positions of the columns called ``name``. Letter case counts only where it tells two apart."""
    exact = [place for place, each in enumerate(header) if each == _tidy(name)]
    return exact or [place for place, each in enumerate(header) if each.casefold() == _tidy(name).casefold()]
