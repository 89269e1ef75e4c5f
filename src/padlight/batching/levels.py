"""Settling each field's level from the sizes that it has across many graphs."""

import re
from typing import Dict, List, Mapping, Optional, Sequence, Tuple

import numpy as np
import torch
from torch_geometric.data import Data

from padlight.batching.budget import LEVELS
from padlight.batching.layout import Field, Layout, basic_counts
from padlight.batching.table import OBJECT, Form, Table, form_error

# PyG fixes the meaning of these names, so another size is a fault in the data.
_FIXED = {"x": "node", "pos": "node", **dict.fromkeys(("edge_index", "edge_attr", "edge_weight", "edge_type"), "edge")}
_SELECTOR_NAME = re.compile(r".*_mask|(train|val|valid|test)_idx")
_SELECTOR_LEVELS = {"node_index": "node", "edge_index": "edge"}


def settle_layout(tables: Sequence[Table], levels: Mapping[str, str], follow_batch: Sequence[str]) -> Layout:
    """One layout for all ``tables``. A table may lack fields, as a prediction set lacks labels."""
    survey = _Survey(tables)
    for argument, keys in (("levels", levels), ("follow_batch", follow_batch)):
        for key in keys:
            if key not in survey.forms:
                raise ValueError(f"{argument} names {key!r}, but the graphs have the fields {sorted(survey.forms)}.")
    if "edge_index" in survey.forms:
        _check_edge_index(survey.holders("edge_index")[0])

    selectors = {key: _selected_level(survey, key, levels.get(key)) for key in survey.forms}
    found = {key: key if selectors[key] else levels.get(key) or _inferred_level(survey, key) for key in survey.forms}
    for key, level in found.items():
        if level and not selectors[key]:
            survey.add_axis(level, key)
    for key in survey.forms:
        # A ragged field starts a further axis only if something shows that it is one.
        if not found[key] and (survey.is_shifted(key) or key in follow_batch or survey.is_pointed_into(key)):
            survey.add_axis((survey.axes_along(key) or [key])[0], key)

    fields = {}
    for key, form in survey.forms.items():
        level = found[key] or _further_axis(survey, key)
        rows = int(survey.holders(key)[0].columns[key].rows[0]) if level == "graph" else 1
        points = (selectors[key],) if selectors[key] else _pointed_axes(survey, key)
        fields[key] = Field(form, level, rows, points, selectors[key])
    layout = Layout(fields, tuple(follow_batch))
    _check_names(survey, layout)
    return layout


class _Survey:
    """Questions about a field, answered over every table that has it."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables = tables
        self.counts = {id(table): basic_counts(table) for table in tables}
        self.forms: Dict[str, Form] = {}
        for table in tables:
            for key, form in table.forms.items():
                if self.forms.setdefault(key, form) != form:
                    raise form_error(table.graph(0), key, form, self.forms[key])

    def holders(self, key: str) -> List[Table]:
        return [table for table in self.tables if key in table.columns]

    def add_axis(self, axis: str, key: str) -> None:
        for table in self.holders(key):
            self.counts[id(table)].setdefault(axis, table.columns[key].rows)

    def rows(self, key: str) -> np.ndarray:
        return np.concatenate([table.columns[key].rows for table in self.holders(key)])

    def axes_along(self, key: str, entry: Optional[int] = None) -> List[str]:
        """The axes whose size equals, in every graph, the field's rows or else one entry of its ``__inc__``."""

        def matches(table: Table, axis: str) -> bool:
            column = table.columns[key]
            measured = column.rows if entry is None else column.steps[:, entry]
            return np.array_equal(measured, self.counts[id(table)].get(axis, ()))

        holders = self.holders(key)
        return [axis for axis in self.counts[id(holders[0])] if all(matches(table, axis) for table in holders)]

    def is_shifted(self, key: str) -> bool:
        return any(table.columns[key].steps.any() for table in self.holders(key))

    def is_pointed_into(self, key: str) -> bool:
        return all(
            any((other.steps == table.columns[key].rows[:, None]).all(0).any() for other in table.columns.values())
            for table in self.holders(key)
        )


def _check_edge_index(table: Table) -> None:
    form = table.columns["edge_index"].form
    if form.shape != (2,) or form.dim != 1 or form.dtype not in (torch.int64, torch.int32):
        raise ValueError(
            f"{table.graph(0)} has {form} as 'edge_index'. It must be a torch.int64 tensor of shape [2, num_edges]; "
            "a list of pairs becomes one with torch.tensor(pairs).t()."
        )


def _selected_level(survey: _Survey, key: str, declared: Optional[str]) -> Optional[str]:
    """The level that ``key`` picks rows of, if it is an index-valued mask."""
    form = survey.forms[key]
    is_indices = form.dtype in (torch.int64, torch.int32) and form.dim == 0 and not form.shape
    if declared in _SELECTOR_LEVELS and not is_indices:
        raise ValueError(f"levels declares {key!r} as {declared!r}, which needs a vector of integers; it is {form}.")
    if declared is not None:
        return _SELECTOR_LEVELS.get(declared)
    if not is_indices or not _SELECTOR_NAME.fullmatch(key) or survey.is_shifted(key):
        return None
    is_binary = all(table.columns[key].high.max() <= 1 for table in survey.holders(key))
    if is_binary and survey.axes_along(key):
        if survey.rows(key).max() > 2:
            return None  # One 0 or 1 for every row: flags, as a list of indices would not repeat itself.
        raise ValueError(
            f"The field {key!r} holds 0 and 1, which could be flags or indices. Make it boolean for flags, or pass "
            f"levels={{{key!r}: 'node_index'}} for indices."
        )
    return "edge" if "edge" in key else "node"


def _inferred_level(survey: _Survey, key: str) -> Optional[str]:
    form = survey.forms[key]
    if form.kind == OBJECT or form.dim is None:
        return "graph"
    if key in _FIXED:
        return _FIXED[key]
    rows = survey.rows(key)
    candidates = [axis for axis in survey.axes_along(key) if axis in ("node", "edge")]
    if rows[0] > 0 and (rows == rows[0]).all():
        candidates.append("graph")
    named = "node" if key in ("z", "n_id") else "edge" if key == "e_id" else key.split("_")[0]
    if named in candidates:
        return named
    if len(candidates) > 1:
        raise ValueError(
            f"The field {key!r} could be {'-level or '.join(candidates)}-level: its size fits each of them in all "
            f"{len(rows)} graphs. Say which, as in levels={{{key!r}: {candidates[0]!r}}}."
        )
    return candidates[0] if candidates else None


def _further_axis(survey: _Survey, key: str) -> str:
    for axis in survey.axes_along(key):
        return axis
    # Blame a graph that departs from the level that most graphs suggest.
    rows = survey.rows(key)
    holders = survey.holders(key)
    guesses: Dict[str, np.ndarray] = {
        level: np.concatenate([survey.counts[id(table)][level] for table in holders]) for level in ("node", "edge")
    }
    guesses["graph"] = np.full_like(rows, np.bincount(rows).argmax())
    level = max(guesses, key=lambda level: (guesses[level] == rows).sum())
    first = int((guesses[level] != rows).argmax())
    table, position = [(table, position) for table in holders for position in range(len(table))][first]
    raise ValueError(
        f"{table.graph(position)} has {rows[first]} rows in {key!r}, where a {level}-level field needs "
        f"{guesses[level][first]}; no other level fits every graph either. Mend the field, leave it out with "
        f"exclude_keys=[{key!r}], give it an axis of its own with levels={{{key!r}: {key!r}}}, or, if it lists "
        f"nodes, pass levels={{{key!r}: 'node_index'}}."
    )


def _pointed_axes(survey: _Survey, key: str) -> Tuple[Optional[str], ...]:
    if not survey.is_shifted(key):
        return ()
    table = survey.holders(key)[0]
    stock = getattr(table.data_class, "__inc__", None) is Data.__inc__ or key == "edge_index"
    points: List[Optional[str]] = []
    for entry in range(table.columns[key].steps.shape[1]):
        axes = survey.axes_along(key, entry)
        points.append(axes[0] if len(axes) == 1 or (stock and "node" in axes) else None)
    return tuple(points)


def _check_names(survey: _Survey, layout: Layout) -> None:
    for key in layout.bookkeeping_keys:
        if key in layout.fields:
            raise ValueError(
                f"{survey.holders(key)[0].graph(0)} has a field {key!r}, a name that a padded batch needs for itself. "
                f"Rename the field, or leave it out with exclude_keys=[{key!r}]."
            )
    for key, field in layout.fields.items():
        if field.level not in LEVELS and field.level.lower().rstrip("s") in LEVELS:
            raise ValueError(f"levels gives {key!r} the level {field.level!r}. The built-in levels are {LEVELS}.")
        if field.level != "graph" and field.form.dim is None:
            raise ValueError(f"levels gives {key!r} the level {field.level!r}, but it has one value for each graph.")
