"""A sample as a step. A batch has one real graph, so its padding is simply what follows the real rows."""

import math
from dataclasses import replace
from typing import Dict, List, Mapping, NamedTuple, Optional, Sequence

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch

from padlight import compat
from padlight.batching.padding.gather import DeviceTable, by_store
from padlight.batching.padding.metadata import SEED_ROWS, Padding, ScoredRows
from padlight.batching.padding.positions import place_on_ellipsoid, position_keys
from padlight.batching.padding.real_rows import cut
from padlight.batching.padding.steps import Steps
from padlight.batching.schema.bounds import Bounds
from padlight.batching.schema.field_names import base_name, fields_of, store_in, store_of, suffixed, typed_name
from padlight.batching.schema.frames import blank_frame, frame_tensors, is_frame, tensors_with_rows
from padlight.batching.schema.layout import Extent, Field, Layout, overflow_error
from padlight.batching.schema.nesting import assign, inner_name, outer_name
from padlight.batching.schema.table import TENSOR, FieldSpec
from padlight.sampling.contents import Content, cycled, row_dim
from padlight.sampling.fields import read_rows, rows_in

_FILLS = {"seed_mask": False, "input_id": -1}  # No padding row is a seed.
# PyG's `Batch` cannot cut these out of a batch again.
_BESIDE_BATCHING = ("batch", "dst_neg_index")


class Form:
    """What the batches of one split share, as ``content`` shows it. ``sizes`` has those of its axes, and maybe more."""

    def __init__(self, content: Content, sizes: Mapping[str, int], max_degree: int) -> None:
        self.layout = layout = _layout_of(content)
        self.sizes = {axis: sizes.get(axis) or sizes[base_name(axis)] for axis in layout.masked_axes}
        bounds = Bounds.of_sizes(self.sizes)
        self.bounds = replace(bounds, max_degree=min(bounds.max_degree, max_degree))
        self.sizes.update({hop: self.sizes[hop_axis(key)] for key, hops in layout.hops.items() for hop in hops})
        self.blank = content.table.blank if layout.stores else compat.empty_sample_batch()
        counters = [
            typed_name(store_of(a), name) for a in layout.axes_of("node") for name in ("num_nodes", "batch", "ptr")
        ]
        masks = [suffixed(axis, "mask") for axis in layout.masked_axes]
        self.keys = list(dict.fromkeys([*layout.fields, *content.placed, *counters, *masks]))
        self.typed_keys = {key: key for key in layout.extents}
        self.axes, self.node_axes = layout.masked_axes, layout.axes_of("node")
        self.batched = {key: field for key, field in layout.fields.items() if key not in layout.carried}
        self.positions = position_keys(layout)


class Devices(NamedTuple):
    """Where a step's batches are, and where the tensors are that a replay gets."""

    batches: torch.device
    replay: torch.device


class PaddedSample(Steps):
    """Pads each field when it is first needed.

    Args:
        form: That of the split.
        content: The fields.
        seeds: What is scored.
        devices: Where they are wanted.
        kept: If every step has the whole graph, the padded fields that they share.
    """

    def __init__(
        self, form: Form, content: Content, seeds: ScoredRows, devices: Devices, kept: Optional[Dict[str, object]]
    ) -> None:
        layout, sizes = form.layout, form.sizes
        counts = dict(content.counts)
        for key, axes in layout.hops.items():
            counts.update(zip(axes, content.hops[key]))
        for axis, size in sizes.items():
            if counts[axis] >= size:
                raise overflow_error("The batch", axis, counts[axis], size)
        per_graph = {axis: np.array([counts[axis]]) for axis in sizes}
        self.padding = Padding(layout, sizes, sizes, form.bounds, np.zeros(1, np.int64), per_graph, True, seeds)
        self.padding.real_sizes = {axis: counts[axis] for axis in sizes}
        super().__init__(form.blank, form.keys, [self.padding])
        # A trace takes a number among the fields for a constant.
        constants = [each.values for each in content.placed.values() if isinstance(each.values, (int, float))]
        self.form += (constants,)  # type: ignore[assignment]
        self.shared = form
        self.content = content
        self.counts = counts
        self.devices = devices
        self.kept = kept
        self.own: Dict[str, object] = {}

    def batch(self, number: int, padding: Padding) -> Batch:
        batch, layout = self.empty_batch(self.padding), padding.layout
        fields = fields_of(batch)
        for key in self.shared.keys:
            field = layout.fields.get(key)
            # Traces rely on the bounds of indices and masks, so no edit may reach those that a replay gets.
            is_made_anew = self.kept is None and key in layout.extents and (field is None or bool(field.points))
            value = self._padded(key, layout.extents[key]) if is_made_anew else self._field(key)
            if isinstance(value, Tensor) or (key in layout.extents and is_frame(value)):
                value = value.to(self.devices.batches)  # type: ignore[attr-defined]
            if isinstance(value, Tensor) and self.kept is not None and self._needs_copy(field, padding):
                value = value.clone()
            assign(fields, key, value)
        self._note_boundaries(batch)
        if not padding.is_padded:
            return cut(batch, padding)
        self._spread_positions(batch)
        self.padding.add_numbers(batch)
        return batch

    def fixed_size(self, keys: Sequence[str], on_device: Optional[DeviceTable] = None) -> List[Tensor]:
        found = (self._field(self.shared.typed_keys[key]) for key in keys)
        return [each.to(self.devices.replay)[None] for each in found]  # type: ignore[attr-defined]

    def _needs_copy(self, field: Optional[Field], padding: Padding) -> bool:
        """For the whole graph. An edit of one step's features is not to reach the next, if those have links."""
        if field is not None and field.spec.dim and not padding.is_padded:
            return False  # Cutting copies it.
        has_links = padding.seeds is not None and base_name(padding.seeds.axis) == "link"
        return field is None or bool(field.points) or has_links

    def _field(self, key: str) -> object:
        extent = self.padding.layout.extents.get(key)
        is_of_seeds = base_name(key) in _FILLS or extent is None or base_name(extent.axis) == "link"
        known = self.own if self.kept is None or is_of_seeds else self.kept
        if key not in known:
            value = self.content.placed[key].values if extent is None else self._padded(key, extent)
            known[key] = value.to(self.devices.replay) if known is self.kept and isinstance(value, Tensor) else value
        return known[key]

    def _padded(self, key: str, extent: Extent) -> object:
        sizes, table = self.padding.sizes, self.content.table.table
        size, real, dim = extent.rows(sizes), extent.rows(self.counts), extent.dim or 0
        if key in self.content.placed:
            values = self.content.placed[key].values
        elif key in table.columns:
            values = table.columns[key].values
            values = values.movedim(0, dim) if dim else values
        elif outer_name(key) != key:
            return frame_tensors(self._field(outer_name(key)))[base_name(key).key]  # type: ignore[attr-defined]
        else:
            return self._bookkeeping(key, size, real)
        if not isinstance(values, Tensor):
            return _cycled_rows(values, size)
        if values.size(dim) == size:
            return values
        points = self.padding.layout.fields[key].points
        if points:
            return torch.cat([values, self._links_among_padding(values, dim, size - real, points)], dim)
        if base_name(key) in _FILLS:
            return torch.cat([values, values.new_full((size - real,), _FILLS[base_name(key)])])
        return cycled(values, dim, size)

    def _bookkeeping(self, key: str, size: int, real: int) -> object:
        name = base_name(key)
        if name == "num_nodes":
            return size
        if name == "ptr":
            return torch.from_numpy(self._pointers(typed_name(store_of(key), "node")))
        by_row = [0, self.padding.sizes["graph"] - 1] if name == "batch" else [True, False]
        return torch.from_numpy(np.concatenate([np.full(*each) for each in zip((real, size - real), by_row)]))

    def _links_among_padding(self, values: Tensor, dim: int, count: int, points: Sequence[Optional[str]]) -> Tensor:
        """They run round a ring of the padding rows. Some aggregations insist on an order, so the real one goes on."""

        def ring(axis: Optional[str], ahead: bool) -> np.ndarray:
            real, size = (0, 1) if axis is None else (self.counts[axis], self.padding.sizes[axis])
            rows = real + ahead + (np.arange(1, count + 1) * (size - real) - 1) // count
            return np.where(rows < size, rows, real)

        if not dim:
            rows = torch.from_numpy(ring(points[0], False)).to(values)
            return rows.view(-1, *[1] * (values.dim() - 1)).expand(-1, *values.shape[1:])
        targets = values.numpy()[1] if values.is_cpu else np.zeros(0)
        is_by_target = not (targets[1:] < targets[:-1]).any()
        return torch.from_numpy(np.stack([ring(points[0], is_by_target), ring(points[-1], not is_by_target)])).to(
            values
        )

    def _pointers(self, axis: Optional[str]) -> np.ndarray:
        """Where each graph's rows begin, and their end. The last graph has all padding."""
        slots = self.padding.sizes["graph"]
        if axis in (None, "graph"):
            return np.arange(slots + 1) * bool(axis)
        return np.array([0, *[self.counts[axis]] * (slots - 1), self.padding.sizes[axis]])

    def _note_boundaries(self, batch: Batch) -> None:
        """What ``Batch.get_example`` reads."""
        layout, slices = self.padding.layout, {}
        offsets: Dict[str, Optional[Tensor]] = {}
        pointers = {axis: self._pointers(axis) for axis in (None, *self.shared.axes)}
        for key, field in self.shared.batched.items():
            slices[key], offsets[key] = torch.from_numpy(pointers[field.level] * field.rows), None
            if field.points:
                starts = np.array([pointers[axis][:-1] for axis in field.points])
                offsets[key] = torch.from_numpy(starts.T[..., None] if len(starts) > 1 else starts[0])
        compat.set_graph_boundaries(batch, by_store(layout, slices), by_store(layout, offsets))
        for axis in self.shared.node_axes:
            counts = pointers[axis]
            compat.set_node_counts(store_in(batch, store_of(axis)), (counts[1:] - counts[:-1]).tolist())

    def _spread_positions(self, batch: Batch) -> None:
        for turn, key in enumerate(self.shared.positions):
            field, name = self.padding.layout.fields[key], typed_name(None, "edge_index")
            edges = self.content.placed[name].values if name in self.content.placed and field.level == "node" else None
            values: Tensor = self._field(key).to("cpu", copy=True)  # type: ignore[attr-defined]
            numbers = np.arange(self.padding.sizes[field.level] - self.counts[field.level])
            joining = edges.cpu() if isinstance(edges, Tensor) else None
            place_on_ellipsoid(values.movedim(field.spec.dim or 0, 0), numbers, joining, turn / math.pi)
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


def _cycled_rows(values: object, size: int) -> object:
    """As ``cycled``, for a list, an array or a frame."""
    if count := rows_in(values):
        return read_rows(values, torch.arange(size) % count)
    if isinstance(values, np.ndarray):
        return np.zeros((size, *values.shape[1:]), values.dtype)
    return blank_frame(values, size) if is_frame(values) else [""] * size
