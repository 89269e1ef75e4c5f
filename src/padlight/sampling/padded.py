"""A sample as a step. A batch has one real graph, so its padding is simply what follows the real rows."""

import copy
import math
from dataclasses import replace
from typing import Dict, List, Mapping, NamedTuple, Optional, Sequence, cast

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.typing import TensorFrame

from padlight import compat
from padlight.batching.padding.gather import DeviceTable, by_store
from padlight.batching.padding.metadata import SEED_ROWS, Padding, ScoredRows
from padlight.batching.padding.positions import place_on_ellipsoid, position_keys
from padlight.batching.padding.steps import Steps
from padlight.batching.schema.bounds import Bounds
from padlight.batching.schema.field_names import base_name, fields_of, store_in, store_of, suffixed, typed_name
from padlight.batching.schema.frames import blank_frame, frame_tensors, is_frame, tensors_with_rows
from padlight.batching.schema.layout import Extent, Field, Layout, overflow_error
from padlight.batching.schema.nesting import assign, collated_as, inner_name, outer_name
from padlight.batching.schema.table import TENSOR, FieldSpec
from padlight.sampling.contents import Content, cycled, row_dim
from padlight.sampling.fields import read_rows, rows_in

_FILLS = {"seed_mask": False, "input_id": -1}  # No padding row is a seed.
_COUNTERS = ("num_nodes", "batch", "ptr")
_BESIDE_BATCHING = ("batch", "dst_neg_index")  # PyG's `Batch` cannot cut these out of a batch again.


class Form:
    """What the batches of one split share, as ``content`` shows it. ``sizes`` has those of its axes, and maybe more."""

    def __init__(self, content: Content, sizes: Mapping[str, int], max_degree: int) -> None:
        self.layout = layout = _layout_of(content)
        self.axes = layout.masked_axes
        self.node_axes = layout.axes_of("node")
        self.sizes = {axis: sizes.get(axis) or sizes[base_name(axis)] for axis in self.axes}
        bounds = Bounds.of_sizes(self.sizes)
        self.bounds = replace(bounds, max_degree=min(bounds.max_degree, max_degree))
        self.sizes.update({hop: self.sizes[hop_axis(key)] for key, hops in layout.hops.items() for hop in hops})
        self.blank = content.table.blank if layout.stores else compat.empty_sample_batch()
        counters = [typed_name(store_of(axis), name) for axis in self.node_axes for name in _COUNTERS]
        masks = [suffixed(axis, "mask") for axis in self.axes]
        self.keys = list(dict.fromkeys([*layout.fields, *content.placed, *counters, *masks]))
        self.typed_keys = {key: key for key in layout.extents}
        self.batched = {key: field for key, field in layout.fields.items() if key not in layout.carried}
        self.positions = position_keys(layout)


class Devices(NamedTuple):
    """Where a step's batches are, and where the tensors are that a replay gets."""

    batches: torch.device
    replay: torch.device


class PaddedSample(Steps):
    """Makes only the fields that are asked for, with or without their padding.

    Args:
        shared: What all steps of the split have in common.
        content: The fields.
        seeds: What is scored.
        devices: Where they are wanted.
        kept: If every step has the whole graph, its padded fields as far as they have been made.
    """

    def __init__(
        self, shared: Form, content: Content, seeds: ScoredRows, devices: Devices, kept: Optional[Dict[str, object]]
    ) -> None:
        layout, sizes, counts = shared.layout, shared.sizes, dict(content.counts)
        for key, axes in layout.hops.items():
            counts.update(zip(axes, content.hops[key]))
        for axis, size in sizes.items():
            if counts[axis] >= size:
                raise overflow_error("The batch", axis, counts[axis], size)
        per_graph = {axis: np.array([counts[axis]]) for axis in sizes}
        self.padding = Padding(layout, sizes, sizes, shared.bounds, np.zeros(1, np.int64), per_graph, True, seeds)
        self.counts = self.padding.real_sizes = {axis: counts[axis] for axis in sizes}
        super().__init__(shared.blank, shared.keys, [self.padding])
        # A trace takes a number among the fields for a constant.
        constants = [each.values for each in content.placed.values() if isinstance(each.values, (int, float))]
        self.form += (constants,)  # type: ignore[assignment]
        self.shared = shared
        self.content = content
        self.devices = devices
        self.kept = kept

    def batch(self, number: int, padding: Padding) -> Batch:
        batch, layout = self.empty_batch(padding), padding.layout
        fields, is_shared = fields_of(batch), self.kept is not None  # An edit of a batch must reach no other step.
        for key in self.shared.keys:
            field, value = layout.fields.get(key), self._field(key, padding.sizes)
            if isinstance(value, Tensor) and key in layout.extents:
                # Traces rely on the bounds of indices and masks, so no edit may reach those that a replay gets.
                is_copied = is_shared or (field is not None and bool(field.points) and not padding.is_padded)
                value = value.to(self.devices.batches, copy=is_copied).contiguous()
            elif is_frame(value):
                value = cast(TensorFrame, copy.deepcopy(value) if is_shared else value).to(self.devices.batches)
            assign(fields, key, value)
        self._note_boundaries(batch, padding.sizes)
        if padding.is_padded:
            self._spread_positions(batch)
            padding.add_numbers(batch)
        else:
            padding.complete_real_rows(batch)
        return batch

    def fixed_size(self, keys: Sequence[str], on_device: Optional[DeviceTable] = None) -> List[Tensor]:
        found = (self._field(self.shared.typed_keys[key], self.padding.sizes) for key in keys)
        return [cast(Tensor, each).to(self.devices.replay)[None] for each in found]

    def _field(self, key: str, sizes: Mapping[str, int]) -> object:
        """A field of the batch that has these ``sizes``."""
        extent = self.padding.layout.extents.get(key)
        if extent is None:
            return self.content.placed[key].values
        is_of_seeds = base_name(key) in _FILLS or base_name(extent.axis) == "link"
        if self.kept is None or is_of_seeds or extent.dim is None or extent.extra:
            return self._made(key, extent, sizes)
        if key not in self.kept:
            value = self._made(key, extent, self.padding.sizes)
            self.kept[key] = value.to(self.devices.replay) if isinstance(value, Tensor) else value
        return _first_rows(self.kept[key], extent.dim, extent.rows(sizes))

    def _made(self, key: str, extent: Extent, sizes: Mapping[str, int]) -> object:
        columns = self.content.table.table.columns
        size, real, dim = extent.rows(sizes), extent.rows(self.counts), extent.dim or 0
        if key in self.content.placed:
            values = self.content.placed[key].values
        elif key in columns:
            values = columns[key].values
            values = values.movedim(0, dim).clone() if isinstance(values, Tensor) else list(values)
        elif outer_name(key) != key:
            return frame_tensors(self._field(outer_name(key), sizes))[collated_as(key)]
        else:
            return self._bookkeeping(key, extent, sizes)
        if not isinstance(values, Tensor):
            return values if size == real else _cycled_rows(values, size)
        if values.size(dim) >= size:
            return _first_rows(values, dim, size)
        points = self.padding.layout.fields[key].points
        if points:
            return torch.cat([values, self._links_among_padding(values, dim, size - real, points)], dim)
        if base_name(key) in _FILLS:
            return torch.cat([values, values.new_full((size - real,), _FILLS[base_name(key)])])
        return cycled(values, dim, size)

    def _bookkeeping(self, key: str, extent: Extent, sizes: Mapping[str, int]) -> object:
        if extent.dim is None:
            return sizes[extent.axis]
        if extent.extra:
            return torch.from_numpy(self._pointers(typed_name(store_of(key), "node"), sizes))
        is_batch = base_name(key) == "batch"
        values, real = np.empty(sizes[extent.axis], np.int64 if is_batch else bool), self.counts[extent.axis]
        values[:real], values[real:] = (0, sizes["graph"] - 1) if is_batch else (True, False)
        return torch.from_numpy(values)

    def _links_among_padding(self, values: Tensor, dim: int, count: int, points: Sequence[Optional[str]]) -> Tensor:
        """They run round a ring of the padding rows. Some aggregations insist on an order, so the real one goes on."""

        def ring(axis: Optional[str], ahead: bool) -> np.ndarray:
            real, size = (0, 1) if axis is None else (self.counts[axis], self.padding.sizes[axis])
            spare = size - real
            first = (real + ahead) * count + spare - 1
            rows = np.arange(first, first + spare * count, spare) // count
            rows[rows.searchsorted(size) :] = real
            return rows

        if not dim:
            rows = torch.from_numpy(ring(points[0], False)).to(values)
            return rows.view(-1, *[1] * (values.dim() - 1)).expand(-1, *values.shape[1:])
        targets = values.numpy()[1] if values.is_cpu else np.zeros(0)
        by_target = not (targets[1:] < targets[:-1]).any()
        return torch.from_numpy(np.array([ring(points[0], by_target), ring(points[-1], not by_target)])).to(values)

    def _pointers(self, axis: Optional[str], sizes: Mapping[str, int]) -> np.ndarray:
        """Where each graph's rows begin, and their end. The last graph has all padding."""
        if axis is None or axis == "graph":
            return np.arange(sizes["graph"] + 1) * bool(axis)
        return np.array([0, *[self.counts[axis]] * (sizes["graph"] - 1), sizes[axis]])

    def _note_boundaries(self, batch: Batch, sizes: Mapping[str, int]) -> None:
        """What ``Batch.get_example`` reads."""
        pointers = {axis: self._pointers(axis, sizes) for axis in (None, *self.shared.axes)}
        slices, offsets = {}, cast(Dict[str, Optional[Tensor]], dict.fromkeys(self.shared.batched))
        for key, field in self.shared.batched.items():
            slices[key] = torch.from_numpy(pointers[field.level] * field.rows)
            if field.points:
                starts = np.array([pointers[axis][:-1] for axis in field.points])
                offsets[key] = torch.from_numpy(starts.T[..., None] if len(starts) > 1 else starts[0])
        compat.set_graph_boundaries(batch, by_store(self.shared.layout, slices), by_store(self.shared.layout, offsets))
        for axis in self.shared.node_axes:
            compat.set_node_counts(store_in(batch, store_of(axis)), (pointers[axis][1:] - pointers[axis][:-1]).tolist())

    def _spread_positions(self, batch: Batch) -> None:
        for turn, key in enumerate(self.shared.positions):
            field = self.shared.layout.fields[key]
            values = cast(Tensor, self._field(key, self.padding.sizes)).to("cpu", copy=True)
            has_edges = field.level == "node" and "edge_index" in self.shared.batched
            edges = cast(Tensor, self._field("edge_index", self.counts)).cpu() if has_edges else None
            numbers = np.arange(self.padding.sizes[field.level] - self.counts[field.level])
            place_on_ellipsoid(values.movedim(field.spec.dim or 0, 0), numbers, edges, turn / math.pi)
            assign(fields_of(batch), key, values.to(self.devices.batches))


def hop_axis(key: str) -> str:
    """The axis whose rows a field such as ``num_sampled_nodes`` counts."""
    return typed_name(store_of(key), "node" if base_name(key) == "num_sampled_nodes" else "edge")


def _layout_of(content: Content) -> Layout:
    fields: Dict[str, Field] = {k: f for k, f in content.table.layout.fields.items() if k not in content.placed}
    carried: Dict[str, Optional[Extent]] = {}
    for key, (values, axis, points) in content.placed.items():
        extent = None if axis is None else Extent(axis, row_dim(key))
        if axis is not None and isinstance(values, Tensor):
            shape = tuple(size for dim, size in enumerate(values.shape) if dim != row_dim(key))
            fields[key] = Field(FieldSpec(TENSOR, values.dtype, row_dim(key), shape), axis, 1, points)
        if key not in fields or base_name(key) in _BESIDE_BATCHING or base_name(axis or "") == SEED_ROWS:
            carried[key] = extent
        if axis is not None and is_frame(values):
            carried.update({inner_name(key, name): extent for name in tensors_with_rows(values)})
    hops = {key: tuple(f"hop {n} of {hop_axis(key)}" for n in range(len(each))) for key, each in content.hops.items()}
    return replace(content.table.layout, fields=fields, carried=carried, hops=hops)


def _first_rows(values: object, dim: int, size: int) -> object:
    if isinstance(values, Tensor):
        return values if values.size(dim) == size else values.narrow(dim, 0, size)
    return cast(Sequence[object], values)[:size]


def _cycled_rows(values: object, size: int) -> object:
    """As ``cycled``, for a list, an array or a frame."""
    if count := rows_in(values):
        return read_rows(values, torch.arange(size) % count)
    if isinstance(values, np.ndarray):
        return np.zeros((size, *values.shape[1:]), values.dtype)
    return blank_frame(values, size) if is_frame(values) else [""] * size
