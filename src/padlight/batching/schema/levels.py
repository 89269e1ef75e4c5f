"""Settling each field's level from the sizes that it has across many graphs."""

import re
from typing import Any, Dict, List, Mapping, Optional, Sequence, Tuple

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.data.hypergraph_data import HyperGraphData

from padlight.batching.schema.field_names import (
    BESIDE,
    LEVELS,
    Typed,
    as_name,
    axis_in,
    base_name,
    end_axes,
    meant_by,
    own_axis,
    store_of,
    suffixed,
    typed_name,
)
from padlight.batching.schema.layout import Field, Layout, basic_counts
from padlight.batching.schema.nesting import field_name, inner_name, outer_name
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
    if any(table.parts for table in tables):
        return _settle_parts(tables, levels, follow_batch)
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
    fitting = {key: [key] if selectors[key] else _fitting_levels(survey, key, levels.get(key)) for key in survey.specs}
    found = {key: options[0] for key, options in fitting.items() if options}
    for key, level in found.items():
        if not selectors[key]:
            survey.add_axis(level, key)
    for key in survey.specs:
        # These name the further axes. Any other ragged field joins one of them if it can.
        if key not in found and (survey.is_shifted(key) or key in follow_batch or survey.is_pointed_into(key)):
            survey.add_axis((survey.axes_along(key) or [key])[0], key)
    widths: Dict[str, int] = {}
    for key, spec in survey.specs.items():
        if key not in found and not survey.axes_along(key):
            _check_ragged(survey, key)
            survey.add_axis(key, key)
            widths[key] = int(survey.rows(key).max())
        found.setdefault(key, next(iter(survey.axes_along(key)), key))
        if spec.matrix and found[key] == key:
            widths[key] = int(survey.rows(key).max())

    fields = {}
    for key, spec in survey.specs.items():
        rows = int(survey.holders(key)[0].columns[key].rows[0]) if found[key] == "graph" else 1
        points = (selectors[key],) if selectors[key] else _pointed_axes(survey, key, found[key], widths)
        fields[key] = Field(spec, found[key], rows, points, selectors[key], tuple(fitting[key][1:]))
    stores = sorted(tables[0].empty_stores or (), key=lambda store: isinstance(store, tuple))
    layout = Layout(fields, tuple(follow_batch), tuple(stores), widths)
    _check_names(survey, layout)
    return layout


def _settle_parts(tables: Sequence[Table], levels: Mapping[Any, str], follow_batch: Sequence[Any]) -> Layout:
    """A name in ``levels`` or ``follow_batch`` stands for that field in every part that has it."""
    paths = [[path for path in table.parts if path != BESIDE] for table in tables]
    for table, own in zip(tables, paths):
        if own != paths[0]:
            raise TypeError(
                f"The items of {table.name} have graphs at {own or 'the top'}, but those of {tables[0].name} at "
                f"{paths[0] or 'the top'}. Give all datasets one structure, or each a datamodule of its own."
            )
    parts, unused = {}, {*levels, *follow_batch}
    for path in dict.fromkeys(path for table in tables for path in table.parts):
        holders = [table.parts[path] for table in tables if path in table.parts]
        known = {key for key in (*levels, *follow_batch) if any(meant_by(key, part.columns) for part in holders)}
        declared = {key: level for key, level in levels.items() if key in known}
        parts[path] = settle_layout(holders, declared, [key for key in follow_batch if key in known])
        unused -= known
    if unused:
        raise ValueError(f"levels or follow_batch names {sorted(unused, key=str)}, which no graph of an item has.")
    return Layout.of_parts(parts)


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
        if self.specs[key].matrix or self.joins_own_ends(key):
            return True
        return any(table.columns[key].steps.any() for table in self.holders(key))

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


def _fitting_levels(survey: _Survey, key: str, declared: Optional[str]) -> List[str]:
    """The basic levels that a field's sizes allow, the best first. Each of them gives a batch the same real rows."""
    spec = survey.specs[key]
    if declared is not None:
        return [declared]
    if spec.kind == OBJECT or spec.dim is None:
        return ["graph"]
    store, entries = store_of(key), inner_name(outer_name(key), "index")
    if entries in survey.specs and survey.specs[entries].matrix:
        return [axis for axis in survey.axes_along(key) if base_name(axis) == "edge"]
    if _has_fixed_level(survey, key):
        return [typed_name(store, FIXED_LEVELS[base_name(key)])]
    if store is not None and own_axis(store) in survey.axes_along(key):
        return [own_axis(store)]
    if survey.joins_own_ends(key):
        return []
    rows = survey.rows(key)
    candidates = [axis for axis in survey.axes_along(key) if axis in ("node", "edge")]
    if rows[0] > 0 and (rows == rows[0]).all():
        # As a multiple of the graph count, its size suits both `view(num_graphs, -1)` and a row for each node. One
        # graph is no evidence of a fixed size, and would take that many rows in every slot.
        candidates.insert(len(candidates) if len(rows) == 1 else 0, "graph")
    named = "node" if key in ("z", "n_id") else "edge" if key == "e_id" else key.split("_")[0]
    return sorted(candidates, key=lambda level: level != named)


def _has_fixed_level(survey: _Survey, key: str) -> bool:
    level, table = FIXED_LEVELS.get(base_name(key)), survey.holders(key)[0]
    if level is None or not survey.has_axis(typed_name(store_of(key), level)):
        return False
    # A hypergraph has these for each hyperedge, and a matrix has fewer entries than edges if some were repeated.
    has_own_rows = issubclass(table.data_class, HyperGraphData) or any(spec.matrix for spec in table.specs.values())
    return level == "node" or base_name(key) == "edge_index" or not has_own_rows


def _check_ragged(survey: _Survey, key: str) -> None:
    """A ragged field is fine, unless it has a level in so many graphs that the others must be at fault."""
    rows = survey.rows(key)
    holders = survey.holders(key)
    axes = filter(survey.has_axis, (typed_name(store_of(key), level) for level in ("node", "edge")))
    guesses = {base_name(axis): np.concatenate([survey.counts[id(table)][axis] for table in holders]) for axis in axes}
    guesses["graph"] = np.full_like(rows, np.bincount(rows).argmax())
    level = max(guesses, key=lambda level: (guesses[level] == rows).sum())
    share, is_label = (guesses[level] == rows).mean(), base_name(key) == "y"
    if share <= (0.5 if is_label else 0.9) or (level == "graph" and not is_label):
        return
    first = int((guesses[level] != rows).argmax())
    table, position = [(table, position) for table in holders for position in range(len(table))][first]
    raise ValueError(
        f"{table.graph(position)} has {rows[first]} rows in {key!r}, where a {level}-level field needs "
        f"{guesses[level][first]}; no other level fits every graph either. Mend the field, leave it out with "
        f"exclude_keys=[{field_name(key)!r}], give it an axis of its own with "
        f"levels={{{key!r}: {base_name(key)!r}}}, or, if it lists nodes, pass levels={{{key!r}: 'node_index'}}."
    )


def _pointed_axes(survey: _Survey, key: str, level: str, widths: Dict[str, int]) -> Tuple[Optional[str], ...]:
    """The axis that each entry of a row indexes. A numbering that no field lies along is added to ``widths``."""
    if not survey.is_shifted(key):
        return ()
    matrix, table = survey.specs[key].matrix, survey.holders(key)[0]
    if survey.joins_own_ends(key) and not matrix:
        return end_axes(store_of(key))
    stock = getattr(table.data_class, "__inc__", None) is Data.__inc__ or key == "edge_index"
    columns = [holder.columns[key] for holder in survey.holders(key)]
    points: List[Optional[str]] = []
    for entry in range(table.columns[key].steps.shape[1]):
        axes = survey.axes_along(key, entry)
        is_numbering = level != "graph" and all(
            c.spec.dtype in (torch.int64, torch.int32) and ((c.low >= 0) & (c.high < c.steps))[:, entry].all()
            for c in columns
        )
        if matrix and matrix.sizes[entry] is not None:
            points.append(None)
        elif len(axes) == 1 or (stock and "node" in axes) or (matrix and axes):
            points.append(axes[0])
        elif is_numbering:
            axis = suffixed(key, f"range{entry or ''}")
            widths[axis] = max(int(column.steps[:, entry].max()) for column in columns)
            points.append(axis)
        else:
            points.append(None)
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
