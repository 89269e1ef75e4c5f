"""Columns of numbers, and of vectors."""

import re
from typing import Iterable, List, Optional, Tuple

import numpy as np

from padlight.datasets.reading import Problems, Sheet

# How pandas, R, spreadsheets and databases write a missing number.
MISSING = ("", "nan", "-nan", "na", "n/a", "n.a.", "#n/a", "<na>", "null", "none", "\\n", "?")
NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_ONE_NUMBER = re.compile(r"[-+]?([1-9][0-9]{0,2}([\s,.'][0-9]{2,3})*[\s,.'][0-9]{3}|[0-9]*)([.,][0-9]+)?([eE].*)?")
_BOUND = re.compile(r"[<>≤≥]")
_LARGEST = float(np.finfo(np.float32).max)


def numbers_in(sheet: Sheet, name: str) -> Tuple[np.ndarray, Problems]:
    """Read a column, with NaN for a missing value. Commas are decimal marks, unless they could separate thousands."""
    cells = _cells(sheet, name)
    commas = _numbers_with(",", cells)
    has_points = bool(_numbers_with(".", cells))
    is_decimal = not has_points and (sheet.separator == ";" or not all(map(_THOUSANDS.fullmatch, commas)))
    values, problems = np.full(len(cells), np.nan), {}
    ambiguous = _ambiguous_mark(sheet, cells)
    for row, cell in enumerate(cells):
        plain = cell.replace(",", ".") if is_decimal else cell
        if ambiguous and _THOUSANDS.fullmatch(cell):
            problems[row] = (
                f"{name} is {cell!r}, whose {ambiguous!r} may separate thousands, since another column has the "
                "other decimal mark"
            )
        elif _is_number(plain):
            values[row] = float(plain)
        elif cell.casefold() not in MISSING:
            problems[row] = f"{name} is {cell[:80]!r}, {_why_not(plain)}"
    return values, problems


def vectors_in(sheet: Sheet, name: str) -> Tuple[np.ndarray, Problems]:
    """``[rows, entries]`` from cells such as ``0.5, 2`` or ``[0.5 2]``, or from plain numbers. None may be missing."""
    values, problems = numbers_in(sheet, name)
    cells = _cells(sheet, name)
    others = (cells[row] for row in problems if not _ONE_NUMBER.fullmatch(cells[row]))
    first = next(filter(None, map(_entries, others)), None)
    if first is None:
        missing = {row: f"{name} is {cells[row] or 'blank'}" for row in np.flatnonzero(np.isnan(values)).tolist()}
        return values[:, None], {**missing, **problems}
    values, problems = np.zeros((len(cells), len(first))), {}
    for row, entries in enumerate(map(_entries, cells)):
        if entries is None or len(entries) != len(first):
            problems[row] = f"{name} is {cells[row][:80]!r}, but other rows have a vector of {len(first)} numbers"
        else:
            values[row] = entries
    return values, problems


def _cells(sheet: Sheet, name: str) -> List[str]:
    return [cell.replace("\N{MINUS SIGN}", "-") for cell in sheet.text(name)]


def _is_number(text: str) -> bool:
    return bool(NUMBER.fullmatch(text)) and abs(float(text)) <= _LARGEST


def _why_not(cell: str) -> str:
    if _BOUND.match(cell):
        return "which is no number but a bound, and padlight does not train on bounded labels"
    is_ambiguous = "," in cell and _ONE_NUMBER.fullmatch(cell)
    return "whose comma may be a decimal mark or separate thousands" if is_ambiguous else "which is no number"


def _entries(cell: str) -> Optional[List[float]]:
    inner = cell[1:-1] if cell[:1] + cell[-1:] in ("[]", "()", "{}") else cell
    parts = [part.strip() for part in inner.split(next((mark for mark in ";," if mark in inner), None))]
    return list(map(float, parts)) if all(map(_is_number, parts)) else None


def _ambiguous_mark(sheet: Sheet, cells: List[str]) -> str:
    """The mark of a column whose numbers look like 1.250 where the file has 0,5 too, or the other way round."""
    for mark, other in (".,", ",.") if sheet.separator != "," else ():
        marked = _numbers_with(mark, cells)
        if marked and all(map(_THOUSANDS.fullmatch, marked)):
            others = _numbers_with(other, map(str.strip, sheet.cells.flat))
            return "" if all(map(_THOUSANDS.fullmatch, others)) else mark
    return ""


def _numbers_with(mark: str, cells: Iterable[str]) -> List[str]:
    return [cell for cell in cells if mark in cell and NUMBER.fullmatch(cell.replace(mark, "."))]
