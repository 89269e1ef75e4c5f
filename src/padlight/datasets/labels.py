"""A column to predict: numbers, or classes by name."""

import json
import re
import unicodedata
from collections import Counter
from typing import Dict, List, NamedTuple, Optional, Sequence

import numpy as np

from padlight.datasets.numbers import MISSING, NUMBER, numbers_in
from padlight.datasets.reading import Problems, Sheet

_LIKE_A_NUMBER = re.compile(r"[<>=~≤≥\s]*[-+\N{MINUS SIGN}]?[.,]?\d")
_NO_NAMES = ("na", "n/a", "#n/a", "nan", "null", "nd", "n.d.", "-", "?", "#div/0!", "#value!", "#ref!")
# As spelled by `spelling_of`. "None" is left out, as it is a common grade.
_PLACEHOLDER = re.compile(
    r"#(num|name\?|div/0|value|ref|null|n/a|spill|calc)|"
    r"[-?.*/\s\N{EN DASH}\N{EM DASH}]*|[<>≤≥].*|[-+]?inf(inity)?|<na>|\\n|n/?[adt]|nan|nil|null|tb[acd]|unk|"
    r"unknown|missing|blank|empty|pending|error|undefined|unlabell?ed|untested|undetermined|no(data|label|result|value)|"
    r"not(available|applicable|tested|measured|determined|known|reported|done)"
)
_SYNONYMS = {"y": "yes", "true": "yes", "n": "no", "false": "no"}
_MOST_GUESSED_CLASSES = 100
_ROWS_THAT_REPEAT = 20  # With fewer, a true class may well have one row.


class Labels(NamedTuple):
    """A column to predict. ``values`` has a number or a class's place for each row, or NaN.

    Attributes:
        ambiguity: Why these numbers could also be classes, and how to choose, or else empty.
    """

    classes: List[str]
    values: np.ndarray
    problems: Problems
    ambiguity: str = ""


def read_labels(sheet: Sheet, name: str, classes: Optional[List[str]], is_strict: bool) -> Labels:
    """Read a column as ``classes``, or as its cells suggest. If ``is_strict``, likely slips and codes are reported."""
    cells = sheet.text(name)
    if classes is None and not any(map(_LIKE_A_NUMBER.match, cells)):
        guessed = _named(name, cells, _guess_classes(sheet, name, cells, is_strict), False)
        remedy = "and is taken for a placeholder. Leave the cell blank, or list it in classes"
        return guessed._replace(problems={row: f"{problem}, {remedy}" for row, problem in guessed.problems.items()})
    if classes and not all(map(NUMBER.fullmatch, classes)):
        return _named(name, cells, classes, True)
    values, problems = numbers_in(sheet, name)
    known = values[~np.isnan(values)]
    if classes is None and np.isin(known, (0, 1)).all():
        return Labels(["0", "1"], values, problems)
    if classes:  # A column with a gap is often saved as 1.0 and 2.0.
        codes = {float(each): each for each in classes}
        cells = [
            cell if row in problems or cell in classes else codes.get(value, cell if value == value else "")
            for row, (cell, value) in enumerate(zip(cells, values.tolist()))
        ]
        return _named(name, cells, classes, False)
    return Labels([], values, problems, _ambiguity(sheet, name, known) if classes is None and is_strict else "")


def spelling_of(text: str) -> str:
    """What is left of a name without the ways of typing it. Signs stay, as A+ and A- are two classes."""
    text = "".join(c for c in unicodedata.normalize("NFKC", text) if unicodedata.category(c) != "Cf").casefold()
    text = re.sub(r"""(?<=[^\W\d])[-\N{HYPHEN}\N{EN DASH}.]+(?=\w)|[\s_"'`“”„]|(?<=\w)[.,;!]+$""", "", text)
    return _SYNONYMS.get(text, text)


def _named(name: str, cells: List[str], classes: List[str], any_spelling: bool) -> Labels:
    """Give each cell its class. With ``any_spelling``, it may be typed otherwise, if that fits one class only."""
    places: Dict[str, float] = {"": np.nan, **{each: place for place, each in enumerate(classes)}}
    spellings = list(map(spelling_of, classes))
    for cell in set(cells) - places.keys() if any_spelling else ():
        if spellings.count(spelling_of(cell)) == 1:
            places[cell] = spellings.index(spelling_of(cell))
    problems = {
        row: f"{name} is {cell!r}, which is none of the classes {classes}"
        for row, cell in enumerate(cells)
        if cell not in places
    }
    return Labels(classes, np.array([places.get(cell, np.nan) for cell in cells], float), problems)


def _guess_classes(sheet: Sheet, name: str, cells: List[str], is_strict: bool) -> List[str]:
    """Return the texts of a column that are names of classes, as against placeholders for a missing label."""
    counts = Counter(cell for cell in cells if cell and cell.casefold() not in _NO_NAMES)
    if len(counts) > _MOST_GUESSED_CLASSES:
        raise ValueError(
            f"The column {name!r} of {sheet.path} has {len(counts):,} different texts, such as {sorted(counts)[:6]}. "
            f"If these are classes, pass them as classes, since over {_MOST_GUESSED_CLASSES} are not guessed."
        )
    if not is_strict:
        return sorted(counts)
    names = {text: spelling_of(text) for text, _ in counts.most_common()}
    names = {text: each for text, each in names.items() if not _PLACEHOLDER.fullmatch(each) and text != name}
    others = {text: {"t": "yes", "f": "no"}.get(each, each) for text, each in names.items() if text != "None"}
    if set(others.values()) == {"yes", "no"}:
        names = others
    elif len(others) > 1 and all(map(str.islower, others)):  # Python wrote that None.
        names.pop("None", None)
    if all(text.casefold() in MISSING for text in names):
        return []
    usual = {spelling: text for text, spelling in reversed(list(names.items()))}
    suspect = {}
    for text, spelling in names.items():
        parts = re.split(r"[,;|/+&]", spelling)
        if usual[spelling] != text:
            suspect[text] = f"and {usual[spelling]!r} differ only in letter case or in how they are typed"
        elif len(parts) > 1 and set(parts) <= usual.keys():
            suspect[text] = "lists several classes, of which each needs a column of 0 and 1"
        elif counts[text] == 1 and len(usual) > 2 and sum(counts.values()) >= _ROWS_THAT_REPEAT:
            suspect[text] = "is in no other row, so it may be a slip or a remark, not a class"
    sheet.refuse(
        {cells.index(text): f"in the column {name!r}, {text!r} {why}" for text, why in suspect.items()},
        f"Correct such cells, or give the dataset {_argument(name, sorted(usual.values()))}, which any way of typing "
        "them then matches.",
    )
    return sorted(names)


def _ambiguity(sheet: Sheet, name: str, known: np.ndarray) -> str:
    """Return a message if the labels may be codes: whole numbers that repeat, and are few or count up from about 0."""
    codes = np.unique(known)
    if len(codes) < 2 or len(known) < len(codes) * (3 if len(codes) <= 10 else 5) or (codes % 1).any():
        return ""
    if len(codes) > 5 and not (abs(codes[0]) <= 1 and codes[-1] <= len(codes) + 1 <= _MOST_GUESSED_CLASSES + 1):
        return ""
    return (
        f"The column {name!r} of {sheet.path} has only {len(codes)} whole numbers, which may be amounts or the codes "
        f"of classes. For classes, give the dataset {_argument(name, [str(int(code)) for code in codes])}. For "
        f"amounts, give it {_argument(name, [])}."
    )


def _argument(name: str, classes: Sequence[str]) -> str:
    """Spell the argument ``classes`` as JSON, which suits a config, Python and, in single quotes, a shell."""
    return f"classes={json.dumps({name: classes}, ensure_ascii=False)}"
