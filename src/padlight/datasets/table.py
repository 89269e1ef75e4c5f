"""What the datasets from CSV files share: label columns of numbers or of named classes."""

import re
from typing import Any, Dict, List, Optional, Sequence, Tuple

import numpy as np
from torch_geometric.data import InMemoryDataset

from padlight.datasets.reading import Problems, Sheet

Classes = Dict[str, List[str]]  # By column. A column of numbers has none.
_LIKE_A_NUMBER = re.compile(r"[<>=~≤≥\s]*[-+\N{MINUS SIGN}]?[.,]?\d")
_LIKE_A_BLANK = ("na", "n/a", "#n/a", "nan", "null", "nd", "n.d.", "-", "?", "#div/0!", "#value!", "#ref!")
_MOST_GUESSED_CLASSES = 100


class TableDataset(InMemoryDataset):
    """A dataset whose graphs or nodes are the rows of a file.

    Attributes:
        sheet: The file's text.
        key: The column that identifies a row.
        classes: For each target, in the order of the columns of ``y``, its classes. Numbers have none.
        labels: ``[rows of the sheet, targets]``. A class is given by its place, and a missing label is NaN.
        features: The columns that make up ``x``.
    """

    sheet: Sheet
    key: str
    classes: Classes
    labels: np.ndarray
    features: Sequence[str] = ()

    @property
    def rows(self) -> np.ndarray:
        """The sheet's row for each graph or node."""
        return np.arange(len(self.sheet.cells))

    def _read_labels(self, targets: Optional[Sequence[str]], classes: Optional[Classes]) -> Problems:
        names, given = listed("targets", targets), classes or {}
        if not set(given) <= set(names):
            raise ValueError(f"classes names the columns {list(given)}, but the targets are {names}.")
        self.classes, self.labels = {}, np.empty((len(self.sheet.cells), len(names)))
        problems: Problems = {}
        for place, name in enumerate(names):
            self.classes[name], self.labels[:, place], found = _label_column(self.sheet, name, given.get(name))
            problems = {**found, **problems}
        return problems


def listed(argument: str, names: Any) -> List[str]:
    if isinstance(names, str) or len(set(names or ())) < len(names or ()):
        raise ValueError(f"Got {names!r} as {argument}. Pass a list that has each name once.")
    return list(names or ())


def _label_column(sheet: Sheet, name: str, classes: Optional[List[str]]) -> Tuple[List[str], np.ndarray, Problems]:
    cells = sheet.text(name)
    if classes is None and not any(map(_LIKE_A_NUMBER.match, cells)):
        classes = _guess_classes(sheet, name, cells)
    if not classes:
        values, problems = sheet.numbers(name)
        known = values[~np.isnan(values)]
        is_binary = classes is None and np.isin(known, (0, 1)).all()
        return ["0", "1"] if is_binary else [], values, problems
    places = {each: place for place, each in enumerate(listed(f"the classes of {name}", [*map(str, classes)]))}
    unknown = {row: cell for row, cell in enumerate(cells) if cell and cell not in places}
    problems = {row: f"{name} is {cell!r}, which is none of the classes {classes}" for row, cell in unknown.items()}
    return list(places), np.array([places.get(cell, np.nan) for cell in cells]), problems


def _guess_classes(sheet: Sheet, name: str, cells: List[str]) -> List[str]:
    classes = sorted(cell for cell in set(cells) if cell and cell.casefold() not in _LIKE_A_BLANK)
    if len(classes) > _MOST_GUESSED_CLASSES or len({each.casefold() for each in classes}) < len(classes):
        raise ValueError(
            f"The column {name!r} of {sheet.path} has {len(classes):,} different texts, such as {classes[:6]}. They "
            f"are over {_MOST_GUESSED_CLASSES}, or differ only in letter case. Correct them, or pass them as classes."
        )
    return classes
