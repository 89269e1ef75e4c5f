"""A padded batch from a table and a row of graph positions, by vectorised indexing."""

import copy
import math
from typing import Any, Dict, Iterator, List, Mapping, Optional, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch

from padlight import compat
from padlight.batching.padding.metadata import Padding, set_padding
from padlight.batching.padding.padding_graphs import connect_padding_rows, share_out
from padlight.batching.padding.positions import place, position_keys
from padlight.batching.padding.row_map import AxisRows, RowMap
from padlight.batching.padding.spare_rows import PaddingNeeds, SpareRows
from padlight.batching.schema.bounds import Bounds
from padlight.batching.schema.field_names import Typed, base_name, fields_of, store_of, suffixed, typed_name
from padlight.batching.schema.layout import Layout, count_rows, overflow_error
from padlight.batching.schema.nesting import assign
from padlight.batching.schema.table import OBJECT, Column, Table

_Values = Mapping[str, Sequence[Any]]
_STEPS_AT_ONCE, _ENTRIES_AT_ONCE = 16, 1 << 19  # More would fall out of the processor's cache.
_NUMPY_TYPES = (torch.float32, torch.float64, torch.int64, torch.int32)


class Gatherer:
    """Makes batches of a table's graphs. Padding rows repeat real ones, so they are valid input to any layer."""

    def __init__(self, table: Table, layout: Layout) -> None:
        self.layout = layout
        self.blank = compat.empty_batch(table.data_class)
        for store in layout.stores:
            self.blank[store]  # A look makes the store.
        self.node_axes = layout.axes_of("node")
        self.masked_axes = layout.masked_axes
        self.needs = PaddingNeeds(layout, table.has_nodes)
        self.position_keys = position_keys(layout)
        self._serve(table, count_rows(table, layout))

    def over(self, table: Table, counts: Dict[str, np.ndarray]) -> "Gatherer":
        """A gatherer for other graphs with the same fields, and ``counts`` rows on each axis. Nothing is checked."""
        other = copy.copy(self)
        other._serve(table, counts)
        return other

    def _serve(self, table: Table, counts: Dict[str, np.ndarray]) -> None:
        self.table = table
        self.counts = counts
        self.starts = {axis: np.cumsum(rows) - rows for axis, rows in counts.items()}
        self.entries = dict(self.needs.entries)
        for key in self.entries:
            if base_name(key) == "edge_index" and _sorted_by_column(table.columns[key]):
                # Some aggregations insist on that order, so padding edges keep it.
                source, target = self.entries[key]
                self.entries[key] = [source._replace(place=target.place), target._replace(place=source.place)]

    def __call__(
        self,
        positions: np.ndarray,
        sizes: Optional[Mapping[str, int]],
        bounds: Optional[Bounds] = None,
        spare_rows: SpareRows = SpareRows.EVERY_GRAPH,
    ) -> Batch:
        """The graphs at ``positions``, padded to ``sizes`` (not at all if None).

        ``bounds`` and ``spare_rows`` hold for all of the caller's batches.
        """
        return self._batches([positions], sizes, bounds, spare_rows)[0]

    def in_turn(
        self, steps: Sequence[np.ndarray], sizes: Mapping[str, int], bounds: Bounds, spare_rows: SpareRows
    ) -> Iterator[Batch]:
        """The batch of each step. Small ones are made several at once, as the calls cost more than the copying."""
        entries = self.layout.num_entries(sizes)
        count = min(max(_ENTRIES_AT_ONCE // max(entries, 1), 1), _STEPS_AT_ONCE)
        for first in range(0, len(steps), count):
            yield from self._batches(steps[first : first + count], sizes, bounds, spare_rows)

    def _batches(
        self,
        steps: Sequence[np.ndarray],
        sizes: Optional[Mapping[str, int]],
        bounds: Optional[Bounds],
        spare_rows: SpareRows,
    ) -> List[Batch]:
        paddings, shares = zip(*(self._share_out(step, sizes, bounds, spare_rows) for step in steps))
        row_map = RowMap(steps, [padding.counts for padding in paddings], shares)
        kinds = {(field.level, field.rows) for field in self.layout.fields.values()}
        kinds.update((name, 1) for name in ("graph", *self.node_axes, *self.masked_axes))
        axes = {kind: AxisRows(row_map, *kind, self.starts[kind[0]]) for kind in kinds}
        # Each has a value for every batch.
        fields: Dict[str, Sequence[Any]] = {}
        slices: Dict[str, Sequence[Any]] = {}
        offsets: Dict[str, Sequence[Any]] = {}
        pointers = {kind: _tensors(axis.ptr) for kind, axis in axes.items()}
        for key, field in self.layout.fields.items():
            axis, slices[key] = axes[field.level, field.rows], pointers[field.level, field.rows]
            fields[key], offsets[key] = self._field(key, axis, row_map)
            if key in self.layout.follow_batch:
                fields[suffixed(key, "batch")] = _tensors(axis.owners())
                fields[suffixed(key, "ptr")] = _tensors(axis.ptr.copy())
        for number, key in enumerate(self.position_keys if sizes is not None else ()):
            self._place(fields, key, axes, number / math.pi)
        for name in self.node_axes:
            nodes, store = axes[name, 1], store_of(name)
            if self.table.states_count(name):
                fields[typed_name(store, "num_nodes")] = [nodes.size] * len(steps)
            if self.table.has_nodes:
                fields[typed_name(store, "batch")] = _tensors(nodes.owners())
            fields[typed_name(store, "ptr")] = _tensors(nodes.ptr.copy())
        for name in self.masked_axes:
            fields[suffixed(name, "mask")] = _tensors(axes[name, 1].mask())
        return [self._assemble(n, fields, slices, offsets, padding) for n, padding in enumerate(paddings)]

    def _share_out(
        self, positions: np.ndarray, sizes: Optional[Mapping[str, int]], bounds: Optional[Bounds], spare_rows: SpareRows
    ) -> Tuple[Padding, Dict[str, np.ndarray]]:
        """One batch's notes, and the rows of each of its padding graphs."""
        counts = {axis: per_graph[positions] for axis, per_graph in self.counts.items()}
        real = {axis: int(per_graph.sum()) for axis, per_graph in counts.items()}
        for name, needed in real.items():
            if sizes is not None and needed >= sizes[name]:
                raise overflow_error("The batch", name, needed, sizes[name], ", or pass fewer graphs")
        if bounds is None:
            bounds = self.bounds(positions) if sizes is None else Bounds.of_sizes(sizes)
        spare = {axis: (sizes or real)[axis] - rows for axis, rows in real.items()}
        if sizes is None:
            shares = dict.fromkeys(spare, np.zeros(0, np.int64))
        else:
            spare_rows = min(spare_rows, self.needs.spare_rows(spare))
            shares = share_out(self.needs, spare)
        ids = self.table.ids[positions]
        return Padding(self.layout, dict(sizes or real), bounds, ids, counts, sizes is not None, spare_rows), shares

    def _assemble(self, number: int, fields: _Values, slices: _Values, offsets: _Values, padding: Padding) -> Batch:
        result = copy.copy(self.blank)
        batch = fields_of(result)
        for key, values in fields.items():
            assign(batch, key, values[number])
        notes = ({key: values[number] for key, values in each.items()} for each in (slices, offsets))
        compat.set_graph_boundaries(result, *map(self._by_store, notes))
        if self.layout.stores:
            compat.set_num_graphs(result, padding.sizes["graph"])
        set_padding(result, padding)
        return result

    def _by_store(self, notes: Dict[str, Any]) -> Dict[Any, Any]:
        """Nested as PyG has them."""
        nested: Dict[Any, Any] = {store: {} for store in self.layout.stores}
        for key, note in notes.items():
            assign(nested[key.store] if isinstance(key, Typed) else nested, base_name(key), note)
        return nested

    def bounds(self, positions: np.ndarray) -> Bounds:
        counts = {axis: per_graph[positions] for axis, per_graph in self.counts.items()}
        return Bounds.of_graphs(counts, self.table.degrees[positions])

    def _field(self, key: str, axis: AxisRows, row_map: RowMap) -> Tuple[Sequence[Any], Sequence[Optional[Tensor]]]:
        """Each batch's value, and what each of its graphs' indices were shifted by."""
        column, field, count = self.table.columns[key], self.layout.fields[key], len(row_map.steps)
        spec = field.spec
        if spec.kind == OBJECT:
            filler = "" if isinstance(column.values[0], str) else column.values[0]
            objects = ([column.values[position] for position in step.tolist()] for step in row_map.steps)
            return [own + [filler] * (axis.size - real) for own, real in zip(objects, axis.real)], [None] * count
        if len(column.values):
            values = _take(column.values, axis.index.ravel())
        else:
            # A float may be a length or a weight, to be divided by.
            values = column.values.new_full((axis.index.size, *spec.shape), int(column.values.is_floating_point()))
        offsets = self._shift(key, values, axis, row_map) if field.points else [None] * count
        parts = values.split([axis.size] * count) if count > 1 else [values]
        if spec.dim == 1 and len(spec.shape) == 1 and 0 < spec.shape[0] <= 4:
            return [torch.stack(part.unbind(1)) for part in parts], offsets  # Faster than a transposing copy.
        parts = [part.movedim(0, spec.dim) for part in parts] if spec.dim else parts
        # Views of one tensor would share autograd's version count, and each be saved with all the others.
        return [
            part.clone(memory_format=torch.contiguous_format) if count > 1 else part.contiguous() for part in parts
        ], offsets

    def _place(self, fields: _Values, key: str, axes: Mapping[Tuple[str, int], AxisRows], phase: float) -> None:
        field = self.layout.fields[key]
        axis = axes[field.level, 1]
        for number, (values, owners, real) in enumerate(zip(fields[key], axis.owners(), axis.real)):
            joining = (
                fields[name][number][:, : axes[edges.level, 1].real[number]]
                for name, edges in self.layout.fields.items()
                if base_name(name) == "edge_index" and set(edges.points) == {field.level}
            )
            numbers = np.arange(real, axis.size) - axis.ptr[number, owners[real:]]
            place(values.movedim(field.spec.dim, 0) if field.spec.dim else values, numbers, next(joining, None), phase)

    def _shift(self, key: str, values: Tensor, axis: AxisRows, row_map: RowMap) -> Sequence[Tensor]:
        """Number the indices in ``values`` through each batch, in place."""
        field, steps, is_padding = self.layout.fields[key], self.table.columns[key].steps, ~row_map.is_real
        own = np.zeros((*row_map.is_real.shape, len(field.points)), steps.dtype)
        own[row_map.is_real] = (self.counts[field.selects][:, None] if field.selects else steps)[row_map.positions]
        for entry, target in enumerate(field.points):
            if target is not None and target in row_map.shares:
                own[is_padding, entry] = row_map.shares[target]
        shifts = own.cumsum(1) - own
        entries = values.numpy().reshape(len(values), math.prod(field.spec.shape))
        owner = np.arange(len(row_map.shares["graph"])).repeat(axis.lengths[is_padding])
        padding_indices = np.zeros((len(owner), entries.shape[1]), entries.dtype)
        if padding_indices.size:
            connect_padding_rows(self.needs, row_map.shares, field.level, owner, self.entries[key], padding_indices)
            entries[np.flatnonzero(~axis.mask())] = padding_indices
        per_row = shifts.reshape(-1, len(field.points)).T.repeat(axis.lengths.ravel(), 1)
        np.add(entries.T, per_row, out=entries.T, order="C")  # With the long dimension innermost, it is far faster.
        per_graph = field.spec.shape if len(field.points) > 1 else ()
        offsets = torch.from_numpy(shifts).to(values.dtype).view(*row_map.is_real.shape, *per_graph)
        return (offsets.unsqueeze(2 + (field.spec.dim or 0)) if per_graph else offsets).unbind()


def _tensors(rows: np.ndarray) -> List[Tensor]:
    return list(map(torch.from_numpy, rows))


def _take(values: Any, index: np.ndarray) -> Tensor:
    """NumPy copies short rows faster than torch does."""
    is_plain = type(values) is Tensor and values.is_cpu and values.is_contiguous() and not values.requires_grad
    if is_plain and values.dtype in _NUMPY_TYPES:
        return torch.from_numpy(values.numpy().take(index, 0))
    return values.index_select(0, torch.from_numpy(index))


def _sorted_by_column(edges: Column) -> bool:
    if not len(edges.values):
        return False
    descents = np.flatnonzero(np.diff(edges.values.numpy()[:, 1]) < 0) + 1
    return len(descents) < len(edges.rows) and bool(np.isin(descents, edges.rows.cumsum()).all())
