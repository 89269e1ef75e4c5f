"""Gathering the rows of several batches from a table at once, on the host or on a device."""

import math
from functools import cached_property
from typing import Callable, Dict, List, Mapping, Optional, Sequence, Tuple, Union

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch

from padlight import compat
from padlight.batching.padding.spare_rows import Entry, PaddingNeeds
from padlight.batching.schema.bounds import Bounds
from padlight.batching.schema.field_names import Typed, base_name, fields_of, store_of, suffixed, typed_name
from padlight.batching.schema.layout import Layout, count_rows
from padlight.batching.schema.nesting import assign
from padlight.batching.schema.table import OBJECT, Column, Table

Rows = Tuple[str, int]  # An axis, and how many rows a field has for each of the axis's own.

_NUMPY_TYPES = (torch.float32, torch.float64, torch.int64, torch.int32)
_MANY_ENTRIES, _WIDE_ROW = 1 << 17, 16


class CheckedTable:
    """A table whose graphs have been checked against a layout, with all that gathering needs to know of them.

    Attributes:
        counts: Each graph's rows, by axis.
        parts: For items that are tuples or dicts of graphs, each part by its path.
    """

    def __init__(self, table: Table, layout: Layout) -> None:
        self.table = table
        self.layout = layout
        self.counts = count_rows(table, layout)
        self.parts = {path: CheckedTable(part, layout.parts[path]) for path, part in table.parts.items()}

    def bounds(self, positions: np.ndarray) -> Bounds:
        counts = {axis: per_graph[positions] for axis, per_graph in self.counts.items()}
        return Bounds.of_graphs(counts, self.table.degrees[positions])

    @cached_property
    def starts(self) -> Dict[str, np.ndarray]:
        """Each graph's first row in the table by axis, and then the number of rows."""
        return {axis: np.concatenate([[0], rows.cumsum()]) for axis, rows in self.counts.items()}

    @cached_property
    def blank(self) -> Batch:
        """A batch that has each store, and no field."""
        blank = compat.empty_batch(self.table.data_class)
        for store in self.layout.stores:
            blank[store]  # A look makes the store.
        return blank

    @cached_property
    def keys(self) -> Dict[str, Rows]:
        """The fields of a batch in order, each with the rows that it has, or that it counts."""
        found: Dict[str, Rows] = {}
        for key, field in self.layout.fields.items():
            followed = [suffixed(key, "batch"), suffixed(key, "ptr")] if key in self.layout.follow_batch else []
            found.update(dict.fromkeys([key, *followed], (field.level, field.rows)))
        for axis in self.layout.axes_of("node"):
            names = ["num_nodes"] * self.table.states_count(axis) + ["batch"] * self.table.has_nodes + ["ptr"]
            found.update({typed_name(store_of(axis), name): (axis, 1) for name in names})
        return {**found, **{suffixed(axis, "mask"): (axis, 1) for axis in self.layout.masked_axes}}

    @cached_property
    def needs(self) -> PaddingNeeds:
        return PaddingNeeds(self.layout, self.table.has_nodes)

    @cached_property
    def entries(self) -> Dict[str, List[Entry]]:
        """Those of ``needs``. Some aggregations insist on edges that are sorted by column, so padding keeps to that."""
        entries = dict(self.needs.entries)
        for key in entries:
            if base_name(key) == "edge_index" and _sorted_by_column(self.table.columns[key]):
                source, target = entries[key]
                entries[key] = [source._replace(place=target.place), target._replace(place=source.place)]
        return entries


class DeviceTable:
    """The columns of a table on a device, each copied there when it is first needed.

    ``upload`` joins vectors of the host on that device, without waiting for it.
    """

    def __init__(self, table: Table, device: torch.device, upload: Callable[[List[Tensor]], Tensor]) -> None:
        self.table = table
        self.device = device
        self.upload = upload
        self.columns: Dict[str, Tensor] = {}

    def column(self, key: str) -> Tensor:
        if key not in self.columns:
            self.columns[key] = self.table.columns[key].values.to(self.device, copy=True)
        return self.columns[key]

    def tensors(self, arrays: Sequence[np.ndarray]) -> List[Tensor]:
        """Arrays of integers on the device, in one copy."""
        parts = self.upload([torch.from_numpy(array.astype(np.int64).ravel()) for array in arrays])
        return [part.view(array.shape) for array, part in zip(arrays, parts.split([each.size for each in arrays]))]


class Gatherer:
    """Gathers the fields ``keys`` of several batches, whose graphs are at the positions ``steps`` of the table.

    Without ``sizes`` there are only real rows. With them, each batch is filled up with arbitrary rows, which a traced
    graph ignores. What has an entry for each graph is worked out in NumPy, and only the rows are made on the device.

    Attributes:
        is_real: ``[batches, graph slots]``.
        lengths: By axis, the rows of each slot, in the same shape.
        ptr: Where each slot's rows begin in its batch.
        shifts: By field of indices, ``[batches, graph slots, entries]``: what batching adds to those of each slot.
    """

    def __init__(
        self,
        checked: CheckedTable,
        steps: Sequence[np.ndarray],
        sizes: Optional[Mapping[str, int]],
        keys: Sequence[str],
        on_device: Optional[DeviceTable] = None,
    ) -> None:
        self.checked = checked
        self.layout = checked.layout
        self.steps = steps
        self.on_device = on_device
        self.positions = np.concatenate(steps)
        counts = np.array([[len(step)] for step in steps])
        self.is_real = np.arange(counts.max() if sizes is None else sizes["graph"]) < counts
        self.lengths = {axis: self._by_slot(rows) for axis, rows in checked.counts.items()}
        if sizes is not None:
            self._share_out({axis: sizes[axis] - rows.sum(1) for axis, rows in self.lengths.items()})
        needed = dict.fromkeys(checked.keys[key] for key in keys)
        self.ptr = {(axis, repeat): _pointers(self.lengths[axis] * repeat) for axis, repeat in needed}
        self.shifts = {key: self._shifts(key) for key in keys if getattr(self.layout.fields.get(key), "points", ())}
        self._firsts = {rows: _pointers(ptr[None, :, -1])[0].tolist() for rows, ptr in self.ptr.items()}
        self._per_slot = self._arrays_by_slot()
        self._sources: Dict[Rows, Tensor] = {}
        self._joined: Dict[str, Tensor] = {}

    def stacked(self, key: str) -> Tensor:
        """``[batches, *]``: a field of all batches, which must have been given ``sizes``."""
        dim, count = self.layout.extents[key].dim or 0, len(self.steps)
        joined = self._join(key)
        return joined.unflatten(dim, (count, joined.size(dim) // count)).movedim(dim, 0).contiguous()

    def fill(self, batch: Batch, number: int, sizes: Mapping[str, int]) -> None:
        """Give an empty ``batch`` the fields of batch ``number``, which has these ``sizes``."""
        fields, slots = fields_of(batch), sizes["graph"]
        for key in self.checked.keys:
            assign(fields, key, self._field(key, number, sizes))
        ptr = {rows: torch.from_numpy(each[number, : slots + 1]) for rows, each in self.ptr.items()}
        slices = {key: ptr[self.checked.keys[key]] for key in self.layout.fields}
        offsets = {key: self._offsets(key, number, slots) if key in self.shifts else None for key in slices}
        compat.set_graph_boundaries(batch, by_store(self.layout, slices), by_store(self.layout, offsets))

    def _share_out(self, spare: Mapping[str, np.ndarray]) -> None:
        """Give the padding slots of each batch its ``spare`` rows."""
        for axis, rows in spare.items():
            self.lengths[axis][:, -1] = rows

    def _by_slot(self, per_graph: np.ndarray) -> np.ndarray:
        per_slot = np.zeros((*self.is_real.shape, *per_graph.shape[1:]), np.int64)
        per_slot[self.is_real] = per_graph[self.positions]
        return per_slot

    def _shifts(self, key: str) -> np.ndarray:
        field, is_padding = self.layout.fields[key], ~self.is_real
        steps = self.checked.counts[field.selects][:, None] if field.selects else self.checked.table.columns[key].steps
        own = self._by_slot(steps)
        for entry, target in enumerate(field.points):
            if target is not None:
                own[is_padding, entry] = self.lengths[target][is_padding]
        return own.cumsum(1) - own

    def _arrays_by_slot(self) -> Dict[object, Union[np.ndarray, Tensor]]:
        """All that rows are made from, as ``[*, batches * graph slots]``, so that a device gets it in one copy."""
        slots = np.tile(np.arange(self.is_real.shape[1]), len(self.steps))
        arrays: Dict[object, np.ndarray] = {"slot": slots, "is real": self.is_real.ravel()}
        for rows, ptr in self.ptr.items():
            lengths = arrays["lengths", rows] = self.lengths[rows[0]].ravel() * rows[1]
            starts = self._by_slot(self.checked.starts[rows[0]]).ravel() * rows[1]
            arrays["distance", rows], arrays["ptr", rows] = starts - lengths.cumsum() + lengths, ptr.ravel()
        arrays.update({("shifts", key): shifts.reshape(len(slots), -1).T for key, shifts in self.shifts.items()})
        return dict(zip(arrays, self.on_device.tensors([*arrays.values()]) if self.on_device else arrays.values()))

    def _for_each_row(self, name: object, rows: Rows) -> Tensor:
        per_slot, lengths = self._per_slot[name], self._per_slot["lengths", rows]
        if isinstance(per_slot, Tensor):
            return per_slot.repeat_interleave(torch.as_tensor(lengths), -1, output_size=self._firsts[rows][-1])
        return torch.from_numpy(per_slot.repeat(np.asarray(lengths), -1))

    def _find_sources(self, rows: Rows) -> Tensor:
        """The row of the table behind each row."""
        sources = self._for_each_row(("distance", rows), rows)
        sources += torch.arange(len(sources), device=sources.device)
        return sources.clamp_(max=max(int(self.checked.starts[rows[0]][-1]) * rows[1] - 1, 0))

    def _read(self, key: str, rows: Rows) -> Tensor:
        """A column's rows as the table has them: along the first dimension, and with indices within each graph."""
        values = self.checked.table.columns[key].values if self.on_device is None else self.on_device.column(key)
        if rows not in self._sources:
            self._sources[rows] = self._find_sources(rows)
        if len(values):
            return take(values, self._sources[rows])
        # A float may be a length or a weight, to be divided by.
        return values.new_full((len(self._sources[rows]), *values.shape[1:]), int(values.is_floating_point()))

    def _join(self, key: str) -> Tensor:
        """A field of all batches, one after the other along the dimension that batching concatenates."""
        rows, extent = self.checked.keys[key], self.layout.extents[key]
        if key not in self.layout.fields:
            if extent.extra:
                return torch.as_tensor(self._per_slot["ptr", rows]).clone()
            is_mask = base_name(key).endswith("mask")
            return self._for_each_row("is real", rows).bool() if is_mask else self._for_each_row("slot", rows)
        values = self._read(key, rows)
        if key in self.shifts:  # With the long dimension innermost, the sum is far faster.
            entries = values.reshape(len(values), math.prod(values.shape[1:])).t()
            shifts = self._for_each_row(("shifts", key), rows)
            values = torch.add(entries, shifts, out=entries.new_empty(entries.shape)).t().reshape(values.shape)
        return values.movedim(0, extent.dim) if extent.dim else values

    def _field(self, key: str, number: int, sizes: Mapping[str, int]) -> Union[Tensor, int, List[object]]:
        extent, column = self.layout.extents[key], self.checked.table.columns.get(key)
        count = extent.rows(sizes)
        if extent.dim is None:
            return count
        if column is not None and column.spec.kind == OBJECT:
            own = [column.values[position] for position in self.steps[number].tolist()]
            return own + ["" if isinstance(column.values[0], str) else column.values[0]] * (count - len(own))
        if len(self.steps) == 1:
            return self._join(key).contiguous()
        if key not in self._joined:
            self._joined[key] = self._join(key)
        first = number * (self.is_real.shape[1] + 1) if extent.extra else self._firsts[self.checked.keys[key]][number]
        # Views of one tensor would share autograd's version count, and each be saved with all the others.
        return torch.narrow_copy(self._joined[key], extent.dim, first, count).contiguous()

    def _offsets(self, key: str, number: int, slots: int) -> Tensor:
        """What each graph's indices were shifted by, in the shape in which PyG notes that."""
        field, offsets = self.layout.fields[key], torch.from_numpy(self.shifts[key][number, :slots])
        if len(field.points) == 1:
            return offsets[:, 0].to(field.spec.dtype)
        return offsets.view(slots, *field.spec.shape).unsqueeze(1 + (field.spec.dim or 0)).to(field.spec.dtype)


def by_store(layout: Layout, notes: Mapping[str, Optional[Tensor]]) -> dict:
    """Notes on each field, nested as PyG has them."""
    nested: dict = {store: {} for store in layout.stores}
    for key, note in notes.items():
        assign(nested[key.store] if isinstance(key, Typed) else nested, base_name(key), note)
    return nested


def _pointers(lengths: np.ndarray) -> np.ndarray:
    ptr = np.zeros((len(lengths), lengths.shape[1] + 1), np.int64)
    lengths.cumsum(1, out=ptr[:, 1:])
    return ptr


def take(values: Tensor, index: Tensor) -> Tensor:
    """NumPy copies short rows faster than torch does, but on one thread only."""
    is_plain = type(values) is Tensor and values.is_cpu and values.is_contiguous() and not values.requires_grad
    width = values.shape[1:].numel()
    is_large = width >= _WIDE_ROW and len(index) * width >= _MANY_ENTRIES
    if is_plain and values.dtype in _NUMPY_TYPES and not (is_large and torch.get_num_threads() > 1):
        return torch.from_numpy(values.numpy().take(index.numpy(), 0))
    return values.index_select(0, index)


def _sorted_by_column(edges: Column) -> bool:
    if not len(edges.values):
        return False
    descents = np.flatnonzero(np.diff(edges.values.numpy()[:, 1]) < 0) + 1
    return len(descents) < len(edges.rows) and bool(np.isin(descents, edges.rows.cumsum()).all())
