"""Which axis each field lies along and points into, and the check that a table agrees."""

import math
from dataclasses import dataclass, replace
from dataclasses import field as attribute
from functools import cached_property
from typing import Any, Dict, List, Mapping, NamedTuple, Optional, Tuple

import numpy as np

from padlight.batching.schema.field_names import (
    LEVELS,
    InPart,
    Store,
    base_name,
    in_part,
    in_parts,
    own_axis,
    store_of,
    suffixed,
    typed_name,
)
from padlight.batching.schema.nesting import outer_name
from padlight.batching.schema.table import FieldSpec, Table


@dataclass(frozen=True)
class Field:
    """How one field is batched."""

    spec: FieldSpec
    level: str  # "node", "edge", "graph" or the name of a further axis.
    rows: int = 1  # Rows of a graph-level field in each graph.
    # For a field that batching shifts, the axis that its values index: one for all of a row, or one for each entry.
    # None stands for a numbering that no field lies along.
    points: Tuple[Optional[str], ...] = ()
    selects: Optional[str] = None  # The level whose rows an index-valued mask picks. Such a mask is its own axis.
    also_fits: Tuple[str, ...] = ()  # Other levels that the sizes allow, and that give the same real rows.


class Extent(NamedTuple):
    """Dimension ``dim`` of a field has ``factor`` entries for each row of ``axis``, and ``extra`` more."""

    axis: str
    dim: Optional[int]  # None for a field that is the count itself.
    factor: int = 1
    extra: int = 0

    def rows(self, sizes: Mapping[str, Any]) -> Any:
        return sizes[self.axis] * self.factor + self.extra


@dataclass(frozen=True)
class Layout:
    """The fields of a dataset's graphs, each with the axis that it lies along."""

    fields: Dict[str, Field]
    follow_batch: Tuple[str, ...] = ()
    stores: Tuple[Store, ...] = ()  # The types of heterogeneous graphs. Each has an axis for its nodes or edges.
    # The further axes that a budget need not size, each with the most rows that a graph has on it.
    widths: Dict[str, int] = attribute(default_factory=dict)
    parts: Dict[str, "Layout"] = attribute(default_factory=dict)  # By path, for tuples and dicts of graphs.
    # The fields of a sample that PyG's batching knows nothing of, such as a frame. None is for one that stays whole.
    carried: Dict[str, Optional[Extent]] = attribute(default_factory=dict)
    hops: Dict[str, Tuple[str, ...]] = attribute(default_factory=dict)  # The axes whose counts a field lists.

    @classmethod
    def of_parts(cls, parts: Dict[str, "Layout"]) -> "Layout":
        fields: Dict[str, Field] = {}
        for path, part in parts.items():
            for key, field in part.fields.items():
                level, selects, *points = (a and in_part(path, a) for a in (field.level, field.selects, *field.points))
                fields[InPart(path, key)] = replace(field, level=level, selects=selects, points=tuple(points))  # type: ignore[arg-type]
        stores: Any = tuple((path, store) for path, part in parts.items() for store in part.stores)
        return cls(fields, (), stores, parts=parts)

    @cached_property
    def matrices(self) -> Dict[str, Field]:
        """By the name of each sparse matrix, the field with the index of its entries."""
        return {outer_name(key): field for key, field in self.fields.items() if field.spec.matrix}

    @property
    def basic_axes(self) -> List[str]:
        if self.parts:
            return list(in_parts({path: dict.fromkeys(part.basic_axes) for path, part in self.parts.items()}))
        return [*map(own_axis, self.stores), "graph"] if self.stores else list(LEVELS)

    def axes_of(self, level: str) -> List[str]:
        """The axis of that name, or that of each type."""
        return [axis for axis in self.masked_axes if base_name(axis) == level]

    @property
    def masked_axes(self) -> List[str]:
        """The axes that have a ``<axis>_mask`` in a batch."""
        further = (field.level for field in self.fields.values() if not field.selects)
        pointed = (axis for field in self.fields.values() for axis in field.points if axis is not None)
        return list(dict.fromkeys([*self.basic_axes, *further, *pointed]))

    @property
    def bookkeeping_keys(self) -> List[str]:
        """The fields that batching adds."""
        followed = (suffixed(key, suffix) for key in self.follow_batch for suffix in ("batch", "ptr"))
        owners = (typed_name(store_of(axis), key) for axis in self.axes_of("node") for key in ("batch", "ptr"))
        return [*owners, *followed, *(suffixed(axis, "mask") for axis in self.masked_axes)]

    @cached_property
    def extents(self) -> Dict[str, Extent]:
        """For each field that a batch may have, how its size follows from the sizes of the axes."""
        found = {suffixed(axis, "mask"): Extent(axis, 0) for axis in self.masked_axes}
        pointers = Extent("graph", 0, extra=1)
        for axis in self.axes_of("node"):
            own = {"batch": Extent(axis, 0), "ptr": pointers, "num_nodes": Extent(axis, None)}
            found.update({typed_name(store_of(axis), key): extent for key, extent in own.items()})
        for key, field in self.fields.items():
            found[key] = Extent(field.level, field.spec.dim or 0, field.rows)
            if key in self.follow_batch:
                found.update({suffixed(key, "batch"): found[key]._replace(dim=0), suffixed(key, "ptr"): pointers})
        return {**found, **{key: extent for key, extent in self.carried.items() if extent}}

    @property
    def levels(self) -> Dict[str, str]:
        """The ``levels=`` argument that declares this layout."""
        own = {key: field for key, field in self.fields.items() if key not in self.carried}
        return {key: f"{base_name(f.selects)}_index" if f.selects else f.level for key, f in own.items()}

    def num_entries(self, sizes: Mapping[str, int]) -> int:
        """How many values the fields of one batch of these ``sizes`` hold."""
        return sum(sizes[field.level] * field.rows * math.prod(field.spec.shape) for field in self.fields.values())

    def restricted_to(self, table: Table) -> "Layout":
        if self.parts:
            return Layout.of_parts({path: self.parts[path].restricted_to(part) for path, part in table.parts.items()})
        fields = {key: self.fields[key] for key in table.columns}
        return Layout(fields, tuple(key for key in self.follow_batch if key in fields), self.stores, self.widths)


def basic_counts(table: Table) -> Dict[str, np.ndarray]:
    counts = dict(table.nodes)
    stores: List[Optional[Store]] = [None] if table.empty_stores is None else [*table.empty_stores]
    for store in stores:
        if not isinstance(store, str):
            # Without an `edge_index`, the entries of an adjacency matrix are the edges.
            names = (typed_name(store, name) for name in ("edge_index", "adj_t['index']", "adj['index']"))
            edges = next((table.columns[name] for name in names if name in table.columns), None)
            counts[typed_name(store, "edge")] = np.zeros_like(table.num_nodes) if edges is None else edges.rows
    return {**counts, "graph": np.ones_like(table.num_nodes)}


def count_rows(table: Table, layout: Layout) -> Dict[str, np.ndarray]:
    """Each graph's number of rows on each axis. Raises if a graph contradicts the layout."""
    if table.parts:
        return in_parts({path: count_rows(part, layout.parts[path]) for path, part in table.parts.items()})
    counts = basic_counts(table)
    for key, field in layout.fields.items():
        rows = table.columns[key].rows
        expected = counts.setdefault(field.level, rows) * field.rows
        for position in np.flatnonzero(rows != expected)[:1]:
            raise ValueError(
                f"{table.graph(position)} has {rows[position]} rows in {key!r}, but as a field of level "
                f"{base_name(field.level)!r} it needs {expected[position]}. Mend that graph, or state another level "
                f"with levels={{{key!r}: ...}}."
            )
    for key, field in layout.fields.items():
        for entry, axis in enumerate(field.points):
            if axis is not None and axis not in counts:  # A numbering that no field lies along, as of hyperedges.
                counts[axis] = table.columns[key].steps[:, entry].astype(np.int64)
        # PyG also shifts a graph's own number if its name contains "index". That is no fault of the data.
        if field.level != "graph":
            _check_range(table, key, field, counts)
    return counts


def _check_range(table: Table, key: str, field: Field, counts: Dict[str, np.ndarray]) -> None:
    column = table.columns[key]
    for entry, axis in enumerate(field.points):
        if axis not in counts:
            continue
        low, high = column.low[:, entry], column.high[:, entry]
        for position in np.flatnonzero((low < 0) | (high >= counts[axis]))[:1]:
            found = low[position] if low[position] < 0 else high[position]
            advice = f"If the field holds no indices, state its level with levels={{{key!r}: ...}}."
            raise ValueError(
                f"{table.graph(position)} has the index {found} in {key!r}, but only {counts[axis][position]} "
                f"{axis} rows, so it would point into another graph. Number each graph's rows from 0. "
                + (advice if field.selects else "If nodes without features are meant, set the graph's num_nodes.")
            )


def overflow_error(what: str, axis: str, needed: int, size: int, advice: str = "") -> ValueError:
    if isinstance(axis, InPart):
        return overflow_error(f"{what}, in its part {axis.path},", axis.name, needed, size, advice)
    setting = f"num_{axis}s" if axis in LEVELS else f"extra[{axis!r}]"
    rows = f"{axis}s" if axis in LEVELS else f"{axis!r} rows"
    if base_name(axis) in LEVELS and store_of(axis) is not None:
        setting, rows = f"num_{base_name(axis)}s[{store_of(axis)!r}]", f"{store_of(axis)!r} {base_name(axis)}s"
    return ValueError(
        f"{what} has {needed} {rows}, but {setting}={size} holds at most {size - 1} (one slot is kept for padding). "
        f"Raise {setting} to {needed + 1} or more{advice}."
    )
