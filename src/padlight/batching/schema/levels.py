"""Settling each field's level from the sizes that it has across many graphs."""

import re
from typing import Any, Dict, List, Mapping, Optional, Sequence, Tuple

import numpy as np
import torch
from torch_geometric.data import Data

from padlight.batching.schema.field_names import (
    LEVELS,
    Typed,
    as_name,
    axis_in,
    base_name,
    end_axes,
    meant_by,
    own_axis,
    store_of,
    typed_name,
)
from padlight.batching.schema.layout import Field, Layout, basic_counts
from padlight.batching.schema.table import OBJECT, FieldSpec, Table, spec_error

# PyG fixes the meaning of these names, so another size is a fault in the data.
FIXED_LEVELS = {
    **dict.fromkeys(("x", "pos"), "node"),
    **dict.fromkeys(("edge_index", "edge_attr", "edge_weight", "edge_type"), "edge"),
}
_SELECTOR_NAME = re.compile(r".*_mask|(train|val|valid|test)_idx")
_SELECTOR_LEVELS = {"node_index": "node", "edge_index": "edge"}


def settle_layout(tables: Sequence[Table], levels: Mapping[Any, str], follow_batch: Sequence[Any]) -> Layout:
    """One layout for all ``tables``. A table may lack fields, as a prediction set lacks labels."""
    survey = _Survey(tables)
    for argument, keys in (("levels", levels), ("follow_batch", follow_batch)):
        for key in keys:
            if not meant_by(key, survey.specs):
                raise ValueError(f"{argument} names {key!r}, but the graphs have the fields {sorted(survey.specs)}.")
    follow_batch = [key for given in follow_batch for key in meant_by(given, survey.specs)]
    # What is said of one type's field overrules what is said of all.
    declared = sorted(levels.items(), key=lambda item: isinstance(as_name(item[0]), Typed))
    levels = {key: axis_in(store_of(key), level) for given, level in declared for key in meant_by(given, survey.specs)}
    for key in meant_by("edge_index", survey.specs):
        _check_edge_index(survey.holders(key)[0], key)

    selectors = {key: _selected_level(survey, key, levels.get(key)) for key in survey.specs}
    found = {key: key if selectors[key] else levels.get(key) or _inferred_level(survey, key) for key in survey.specs}
    for key, level in found.items():
        if level and not selectors[key]:
            survey.add_axis(level, key)
    for key in survey.specs:
        # A ragged field starts a further axis only if something shows that it is one.
        if not found[key] and (survey.is_shifted(key) or key in follow_batch or survey.is_pointed_into(key)):
            survey.add_axis((survey.axes_along(key) or [key])[0], key)

    fields = {}
    for key, spec in survey.specs.items():
        level = found[key] or _further_axis(survey, key)
        rows = int(survey.holders(key)[0].columns[key].rows[0]) if level == "graph" else 1
        points = (selectors[key],) if selectors[key] else _pointed_axes(survey, key)
        fields[key] = Field(spec, level, rows, points, selectors[key])
    stores = sorted(tables[0].empty_stores or (), key=lambda store: isinstance(store, tuple))
    layout = Layout(fields, tuple(follow_batch), tuple(stores))
    _check_names(survey, layout)
    return layout


class _Survey:
    """Questions about a field, answered over every table that has it."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables = tables
        self.counts = {id(table): basic_counts(table) for table in tables}
        self.specs: Dict[str, FieldSpec] = {}
        for table in tables:
            for key, spec in table.specs.items():
                if self.specs.setdefault(key, spec) != spec:
                    raise spec_error(table.graph(0), key, spec, self.specs[key])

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
        # A field may point into any type, but another type's rows are as many as its own by chance only.
        axes = [a for a in self.counts[id(holders[0])] if entry is not None or store_of(a) in (None, store_of(key))]
        return [axis for axis in axes if all(matches(table, axis) for table in holders)]

    def has_axis(self, axis: str) -> bool:
        return axis in self.counts[id(self.tables[0])]

    def joins_own_ends(self, key: str) -> bool:
        """Whether this field of an edge type holds pairs of its nodes. That holds even if there are none."""
        store = store_of(key)
        if not isinstance(store, tuple) or self.holders(key)[0].columns[key].steps.shape[1] != 2:
            return False
        return all(axis in self.axes_along(key, entry) for entry, axis in enumerate(end_axes(store)))

    def is_shifted(self, key: str) -> bool:
        return self.joins_own_ends(key) or any(table.columns[key].steps.any() for table in self.holders(key))

    def is_pointed_into(self, key: str) -> bool:
        return all(
            any((other.steps == table.columns[key].rows[:, None]).all(0).any() for other in table.columns.values())
            for table in self.holders(key)
        )


def _check_edge_index(table: Table, key: str) -> None:
    spec = table.columns[key].spec
    if spec.shape != (2,) or spec.dim != 1 or spec.dtype not in (torch.int64, torch.int32):
        raise ValueError(
            f"{table.graph(0)} has {spec} as {key!r}. It must be a torch.int64 tensor of shape [2, num_edges]; "
            "a list of pairs becomes one with torch.tensor(pairs).t()."
        )


def _selected_level(survey: _Survey, key: str, declared: Optional[str]) -> Optional[str]:
    """The level that ``key`` picks rows of, if it is an index-valued mask."""
    spec = survey.specs[key]
    is_indices = spec.dtype in (torch.int64, torch.int32) and spec.dim == 0 and not spec.shape
    store, declared = store_of(key), declared and base_name(declared)
    if declared in _SELECTOR_LEVELS and not is_indices:
        raise ValueError(f"levels declares {key!r} as {declared!r}, which needs a vector of integers; it is {spec}.")
    if declared is not None:
        return typed_name(store, _SELECTOR_LEVELS[declared]) if declared in _SELECTOR_LEVELS else None
    if not is_indices or not _SELECTOR_NAME.fullmatch(base_name(key)) or survey.is_shifted(key):
        return None
    if store is None and not survey.has_axis("node"):
        return None
    is_binary = all(table.columns[key].high.max() <= 1 for table in survey.holders(key))
    if is_binary and survey.axes_along(key):
        if survey.rows(key).max() > 2:
            return None  # One 0 or 1 for every row: flags, as a list of indices would not repeat itself.
        raise ValueError(
            f"The field {key!r} holds 0 and 1, which could be flags or indices. Make it boolean for flags, or pass "
            f"levels={{{key!r}: 'node_index'}} for indices."
        )
    return own_axis(store) if store is not None else "edge" if "edge" in key else "node"


def _inferred_level(survey: _Survey, key: str) -> Optional[str]:
    spec = survey.specs[key]
    if spec.kind == OBJECT or spec.dim is None:
        return "graph"
    store = store_of(key)
    if base_name(key) in FIXED_LEVELS and survey.has_axis(typed_name(store, FIXED_LEVELS[base_name(key)])):
        return typed_name(store, FIXED_LEVELS[base_name(key)])
    if store is not None and own_axis(store) in survey.axes_along(key):
        return own_axis(store)
    if survey.joins_own_ends(key):
        return None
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
    axes = filter(survey.has_axis, (typed_name(store_of(key), level) for level in ("node", "edge")))
    guesses = {base_name(axis): np.concatenate([survey.counts[id(table)][axis] for table in holders]) for axis in axes}
    guesses["graph"] = np.full_like(rows, np.bincount(rows).argmax())
    level = max(guesses, key=lambda level: (guesses[level] == rows).sum())
    first = int((guesses[level] != rows).argmax())
    table, position = [(table, position) for table in holders for position in range(len(table))][first]
    raise ValueError(
        f"{table.graph(position)} has {rows[first]} rows in {key!r}, where a {level}-level field needs "
        f"{guesses[level][first]}; no other level fits every graph either. Mend the field, leave it out with "
        f"exclude_keys=[{key!r}], give it an axis of its own with levels={{{key!r}: {base_name(key)!r}}}, or, if it "
        f"lists nodes, pass levels={{{key!r}: 'node_index'}}."
    )


def _pointed_axes(survey: _Survey, key: str) -> Tuple[Optional[str], ...]:
    if not survey.is_shifted(key):
        return ()
    if survey.joins_own_ends(key):
        return end_axes(store_of(key))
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
        level = base_name(field.selects or field.level)
        if level not in LEVELS and level.lower().rstrip("s") in LEVELS:
            raise ValueError(f"levels gives {key!r} the level {level!r}. The built-in levels are {LEVELS}.")
        if level in LEVELS and (field.selects or field.level) not in layout.basic_axes:
            raise ValueError(
                f"levels gives {key!r} the level {level!r}, but it is not a field of a {level} type. Move it to that "
                "type's store, or name the field with its type, as in levels={('paper', 'y'): 'node'}."
            )
        if field.level != "graph" and field.spec.dim is None:
            raise ValueError(f"levels gives {key!r} the level {field.level!r}, but it has one value for each graph.")
