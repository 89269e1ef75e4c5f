"""Cutting graphs down to the subgraph on their first nodes."""

import math
from dataclasses import replace
from typing import Dict, Iterator, Mapping, NoReturn, Tuple

import numpy as np
import torch

from padlight.batching.schema.field_names import base_name
from padlight.batching.schema.layout import Layout, count_rows
from padlight.batching.schema.nesting import field_name
from padlight.batching.schema.table import OBJECT, Table

Kept = Dict[str, np.ndarray]  # For each axis, which of one graph's rows stay.


def trim(table: Table, layout: Layout, positions: np.ndarray, limits: Mapping[str, int]) -> Table:
    """A table in which the graphs at ``positions`` have at most ``limits`` rows. Its degrees are upper bounds."""
    if table.parts or layout.matrices:
        raise ValueError(
            f"{table.graph(positions[0])} cannot be trimmed: it has several graphs or a sparse matrix. Raise the "
            "budget, or pass oversized='skip'."
        )
    counts = count_rows(table, layout)
    starts = {axis: np.cumsum(rows) - rows for axis, rows in counts.items()}
    keep = {axis: np.ones(rows.sum(), bool) for axis, rows in counts.items()}
    left = {axis: rows.copy() for axis, rows in counts.items()}
    columns = {key: replace(column, steps=column.steps.copy()) for key, column in table.columns.items()}
    for key, field in layout.fields.items():
        if field.points:
            columns[key].values = columns[key].values.clone()
    for position in positions:
        spans = {
            axis: slice(starts[axis][position], starts[axis][position] + counts[axis][position]) for axis in counts
        }
        graph = _Graph(replace(table, columns=columns), layout, position, spans)
        kept = graph.largest_part(limits)
        graph.renumber(kept)
        for axis, rows in kept.items():
            keep[axis][spans[axis]], left[axis][position] = rows, rows.sum()
    for key, field in layout.fields.items():
        column = columns[key]
        if field.level != "graph":
            column.values = column.values[torch.from_numpy(keep[field.level])]
            column.rows = left[field.level]
        for entry, target in enumerate(field.points):
            if target is not None:
                column.high = column.high.copy()
                column.high[:, entry] = np.minimum(column.high[:, entry], left[target] - 1)
                column.steps[positions, entry] = 0 if field.selects else left[target][positions]
    typed_nodes = {axis: left[axis] for axis in table.typed_nodes}
    num_nodes = np.sum([left[axis] for axis in table.nodes], 0)
    return replace(table, columns=columns, num_nodes=num_nodes, typed_nodes=typed_nodes)


class _Graph:
    """One graph of a table, whose rows are at ``spans``."""

    def __init__(self, table: Table, layout: Layout, position: int, spans: Mapping[str, slice]) -> None:
        self.table = table
        self.layout = layout
        self.position = position
        self.spans = spans
        self.counts = {axis: span.stop - span.start for axis, span in spans.items()}

    def largest_part(self, limits: Mapping[str, int]) -> Kept:
        """As many of the first nodes as fit with all that joins them. Node types shrink in proportion."""
        most = {axis: min(self.counts[axis], limits[axis]) for axis in self.table.nodes}
        whole = max(*most.values(), 1)

        def part(share: int) -> Kept:
            return self._joined({axis: math.ceil(rows * share / whole) for axis, rows in most.items()})

        for axis, rows in part(1).items():
            if rows.sum() > limits[axis] or (axis in most and self.counts[axis] and not rows.any()):
                self._refuse(f"its {axis} rows do not fit even with a single node left", "Raise the budget")
        low, high = 1, whole
        while low < high:
            middle = (low + high + 1) // 2
            fits = all(rows.sum() <= limits[axis] for axis, rows in part(middle).items())
            low, high = (middle, high) if fits else (low, middle - 1)
        return part(low)

    def renumber(self, kept: Kept) -> None:
        """Let the indices count kept rows only, in place. Refuses a field that would no longer describe the graph."""
        cut = {self.counts[axis]: axis for axis, rows in kept.items() if not rows.all()}
        levels = {*self.layout.basic_axes, *(field.level for field in self.layout.fields.values())}
        for key, field in self.layout.fields.items():
            remedy = f"Leave it out with exclude_keys=[{field_name(key)!r}]"
            if field.also_fits and not all(kept[level].all() for level in (field.level, *field.also_fits)):
                options = " or ".join(f"{level}-level" for level in (field.level, *field.also_fits))
                self._refuse(f"{key!r} could be {options}", f"Say which with levels={{{key!r}: ...}}")
            if None in field.points or any(axis not in levels for axis in field.points):
                self._refuse(f"it is not known which rows {key!r} points to", remedy)
            if field.level == "graph" and not field.points and self._number_in(key) in cut:
                self._refuse(f"{key!r} seems to count or list its {cut[self._number_in(key)]} rows", remedy)
        for key, level, target, index in self._indices():
            rows = slice(None) if level == "graph" else kept[level]
            # PyG also shifts a graph's own number if its name contains "index". That points nowhere.
            if level == "graph" and not ((index >= 0) & (index < self.counts[target])).all():
                continue
            if not kept[target][index[rows]].all():
                remedy = f"Put those rows first, leave it out with exclude_keys=[{field_name(key)!r}]"
                self._refuse(f"{key!r} points to {target} rows that would be cut off", remedy)
            index[rows] = (np.cumsum(kept[target]) - 1)[index[rows]]

    def _joined(self, nodes: Mapping[str, int]) -> Kept:
        """The first ``nodes``, the edges among them, and the faces, triplets and index masks that rest on those."""
        kept = {axis: np.arange(rows) < nodes.get(axis, rows) for axis, rows in self.counts.items()}
        links = [
            (level, target, index)
            for key, level, target, index in self._indices()
            if base_name(key) == "edge_index" or base_name(level) not in ("node", "edge", "graph", base_name(target))
        ]
        before = None
        while before != (before := sum(int(rows.sum()) for rows in kept.values())):
            for level, target, index in links:
                kept[level] &= kept[target][index].all(1)
        return kept

    def _indices(self) -> Iterator[Tuple[str, str, str, np.ndarray]]:
        """Each field of indices with its axis, the axis that it points into, and a ``[rows, entries]`` view."""
        for key, field in self.layout.fields.items():
            for entry, target in enumerate(field.points):
                if target is not None:
                    index = self._values(key).numpy()
                    index = index.reshape(len(index), math.prod(field.spec.shape))
                    yield key, field.level, target, index if len(field.points) == 1 else index[:, entry : entry + 1]

    def _values(self, key: str) -> torch.Tensor:
        field = self.layout.fields[key]
        span = self.spans[field.level]
        return self.table.columns[key].values[span.start * field.rows : span.stop * field.rows]

    def _number_in(self, key: str) -> object:
        """The value of a graph-level integer, or the length of a list or an array."""
        values = self._values(key)
        if self.layout.fields[key].spec.kind == OBJECT:
            return len(values[0]) if isinstance(values[0], (list, tuple)) or np.ndim(values[0]) else None
        is_count = values.numel() == 1 and values.dtype in (torch.int64, torch.int32) and base_name(key) != "y"
        return values.item() if is_count else None

    def _refuse(self, reason: str, remedy: str) -> NoReturn:
        raise ValueError(
            f"{self.table.graph(self.position)} cannot be trimmed: {reason}. {remedy}, or pass oversized='skip'."
        )
