"""A target's column gives the numbers or the classes that were meant, or a message that names it."""

import csv
import math
import re
from pathlib import Path

import pytest

from padlight.datasets import GraphCSV


def read(cells, classes=None):
    with open("nodes.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("id", "f", "kind"), *((i, i, cell) for i, cell in enumerate(cells))])
    Path("edges.csv").write_text("source,target\n0,1\n")
    return GraphCSV(".", ["kind"], classes=None if classes is None else {"kind": classes}, split=[1])


def labels(dataset):
    return [None if math.isnan(value) else value for value in dataset[0].y[:, 0].tolist()]


@pytest.mark.parametrize("cell", ["NaN", "nan", "n/a", "NA", "#N/A", "null", "None", "<NA>"])
def test_a_missing_number_is_a_missing_label(cell):
    assert labels(read(["0.5", cell, "2"])) == [0.5, None, 2]
    assert labels(read(["1.0", cell, "0"])) == [1, None, 0]
    assert labels(read(["3.0", cell, "1"], ["1", "2", "3"])) == [2, None, 0]


@pytest.mark.parametrize(
    "cell",
    [
        *("Not active", "not  active", "not_active", "not-active", "not\N{NO-BREAK SPACE}active", "not active."),
        *("'not active'", "not active\N{ZERO WIDTH SPACE}", "\N{FULLWIDTH LATIN SMALL LETTER N}ot active"),
    ],
)
def test_a_class_that_is_typed_otherwise_is_refused_until_the_classes_are_listed(cell):
    cells = ["active", "not active", "not active", cell]
    with pytest.raises(ValueError, match=r"""(?s)line 5: in the column 'kind'.*\{"kind": \["active", "not active"]}"""):
        read(cells)
    assert labels(read(cells, ["active", "not active"])) == [0, 1, 1, 1]


@pytest.mark.parametrize(
    "cell",
    [
        "not tested",
        "n.a.",
        "Unknown",
        "--",
        "#NUM!",
        "TBD",
        "inf",
        "<LOD",
        "Y",
        "TRUE",
        "yes;no",
        "None",
        "T",
        "kind",
        "see the notes",
        "yse",
    ],
)
def test_text_that_is_no_class_is_refused_with_its_line(cell):
    with pytest.raises(ValueError, match=r"line 32: .*kind"):
        read(["yes", "no"] * 15 + [cell] * (1 if cell in ("see the notes", "yse") else 3))


@pytest.mark.parametrize(
    "classes",
    [
        ["A", "A+", "A-"],
        ["+", "-", "++"],
        ["C", "C#", "C++"],
        ["mild", "none", "severe"],
        ["v1.1", "v11"],
        ["cs.AI", "cs.LG"],
    ],
)
def test_names_that_are_alike_stay_apart(classes):
    given = classes if "-" in classes else None  # A lone dash is guessed to be a gap.
    assert sorted(read(classes * 10, given).classes["kind"]) == sorted(classes)


@pytest.mark.parametrize("codes", [[0, 1, 2], [1, 2], [-1, 1], [10, 20, 30], range(1, 8), range(40)])
def test_numbers_that_may_be_codes_are_ambiguous_until_the_user_chooses(codes):
    cells, names = [f"{code}.0" for code in codes] * 10, list(map(str, codes))
    assert re.search(r"'kind'.*classes=", read(cells).ambiguities[0])
    assert not read(cells, []).ambiguities and labels(read(cells, [])) == list(codes) * 10
    assert not read(cells, names).ambiguities and labels(read(cells, names)) == list(range(len(codes))) * 10


@pytest.mark.parametrize("cells", [[0, 1] * 10, [0.5, 1, 2] * 10, list(range(20, 70)) * 10, list(range(30)) * 2])
def test_other_numbers_are_not(cells):
    assert not read(cells).ambiguities
