"""A padded batch from a table and a row of graph positions, by vectorised indexing."""

import copy
import math
from dataclasses import dataclass
from typing import Any, Dict, Mapping, NamedTuple, Optional, Tuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch

from padlight import compat
from padlight.batching.bounds import Bounds
from padlight.batching.budget import overflow_error
from padlight.batching.layout import Field, Layout, count_rows
from padlight.batching.table import OBJECT, Table


@dataclass(frozen=True)
class Padding:
    """What a padded batch knows of itself on the host. A traced step sees neither ``ids`` nor ``counts``."""

    layout: Layout
    sizes: Dict[str, int]
    bounds: Bounds
    ids: Optional[np.ndarray] = None  # Each real graph's index in its dataset.
    counts: Optional[Dict[str, np.ndarray]] = None  # Each real graph's rows on each axis.
    present: bool = True  # False for a batch that has masks, but was cut to its real size.

    @property
    def widths(self) -> Dict[str, int]:
        """For each axis, an upper bound on the rows of a real graph. A trace may keep it; padding may exceed it."""
        self.bounds.used = True
        return self.bounds.widths

    @property
    def max_degree(self) -> int:
        """Likewise for the in- and out-degree of a real node in ``edge_index``."""
        self.bounds.used = True
        return self.bounds.max_degree

    def rows_per_graph(self, axis: str) -> np.ndarray:
        assert self.counts is not None, "real counts are not known while tracing"
        return self.counts[axis]

    def real(self, axis: str) -> int:
        return int(self.rows_per_graph(axis).sum())

    def real_count(self, count: Optional[int]) -> int:
        """What a step means by ``count``: a padded size stands for the axis's real rows, None for the real graphs."""
        if count is None:
            return self.real("graph")
        return next((self.real(axis) for axis in ("graph", *self.sizes) if self.sizes[axis] == count), count)


def padding_of(batch: Any) -> Optional[Padding]:
    return getattr(batch, "_padding", None)


def set_padding(batch: Batch, padding: Padding) -> None:
    # PyG keeps a name with a leading underscore out of the fields, and carries it through copies and pickles.
    batch._padding = padding


class _Axis(NamedTuple):
    rows: Tensor  # The table row behind each slot.
    real: int
    owner: np.ndarray  # The graph of each slot.
    ptr: Tensor


class Gatherer:
    """Makes batches of a table's graphs. Padding rows repeat real ones, so they are valid input to any layer."""

    def __init__(self, table: Table, layout: Layout) -> None:
        self.table, self.layout = table, layout
        self.counts = count_rows(table, layout)
        self.starts = {axis: np.cumsum(counts) - counts for axis, counts in self.counts.items()}
        self.blank = compat.empty_batch(table.data_class)

    def __call__(
        self,
        positions: np.ndarray,
        sizes: Optional[Mapping[str, int]],
        bounds: Optional[Bounds] = None,
        filler: Optional[np.ndarray] = None,
    ) -> Batch:
        """The graphs at ``positions``, padded to ``sizes`` (not at all if None) with rows of the ``filler`` graphs."""
        counts = {axis: per_graph[positions] for axis, per_graph in self.counts.items()}
        real = {axis: int(per_graph.sum()) for axis, per_graph in counts.items()}
        for name, needed in real.items():
            if sizes is not None and needed >= sizes[name]:
                raise overflow_error("The batch", name, needed, sizes[name], ", or pass fewer graphs")
        if bounds is None:
            bounds = self.bounds(positions) if sizes is None else Bounds.of_sizes(sizes)
        padding = Padding(
            self.layout, dict(sizes or real), bounds, self.table.ids[positions], counts, sizes is not None
        )

        kinds = {("node", 1), ("graph", 1), *((field.level, field.rows) for field in self.layout.fields.values())}
        axes = {kind: self._axis(*kind, positions, filler, padding) for kind in kinds}
        batch = copy.copy(self.blank)
        slices: Dict[str, Tensor] = {}
        offsets: Dict[str, Optional[Tensor]] = {}
        for key, field in self.layout.fields.items():
            axis = axes[field.level, field.rows]
            batch[key], offsets[key] = self._field(key, field, axis, positions, padding, real)
            slices[key] = axis.ptr
            if key in self.layout.follow_batch:
                batch[f"{key}_batch"], batch[f"{key}_ptr"] = torch.tensor(axis.owner), axis.ptr.clone()
        if self.table.stores_num_nodes:
            batch["num_nodes"] = padding.sizes["node"]
        nodes = axes["node", 1]
        if self.table.has_nodes:
            batch["batch"] = torch.from_numpy(nodes.owner)
        batch["ptr"] = nodes.ptr.clone()
        for name in self.layout.masked_axes:
            batch[f"{name}_mask"] = torch.from_numpy(np.arange(padding.sizes[name]) < real[name])
        compat.set_graph_boundaries(batch, slices, offsets)
        set_padding(batch, padding)
        return batch

    def bounds(self, positions: np.ndarray, margin: int = 0) -> Bounds:
        counts = {axis: per_graph[positions] for axis, per_graph in self.counts.items()}
        return Bounds.of_graphs(counts, self.table.degrees[positions], margin)

    def _rows(self, level: str, rows: int, positions: np.ndarray) -> np.ndarray:
        if level == "graph":
            return positions if rows == 1 else (positions[:, None] * rows + np.arange(rows)).ravel()
        counts = self.counts[level][positions]
        index = (self.starts[level][positions] - counts.cumsum() + counts).repeat(counts)
        return index + np.arange(len(index))

    def _axis(
        self, level: str, rows: int, positions: np.ndarray, filler: Optional[np.ndarray], padding: Padding
    ) -> _Axis:
        real = self._rows(level, rows, positions)
        spare = padding.sizes[level] * rows - len(real)
        source = real if filler is None else self._rows(level, rows, filler)
        index = np.concatenate([real, source[np.arange(spare) % len(source)] if len(source) else np.zeros(spare, int)])
        counts = np.full(padding.sizes["graph"], rows if level == "graph" else 0)
        if level != "graph":
            # The last graph takes all padding, so that `batch.max() + 1` is the number of graph slots.
            counts[: len(positions)] = padding.rows_per_graph(level)
            counts[-1] += spare
        owner = np.arange(len(counts)).repeat(counts)
        ptr = np.zeros(len(counts) + 1, np.int64)
        counts.cumsum(out=ptr[1:])
        return _Axis(torch.from_numpy(index), len(real), owner, torch.from_numpy(ptr))

    def _field(
        self, key: str, field: Field, axis: _Axis, positions: np.ndarray, padding: Padding, real: Dict[str, int]
    ) -> Tuple[Any, Optional[Tensor]]:
        column, form = self.table.columns[key], field.form
        if form.kind == OBJECT:
            objects = [column.values[position] for position in positions.tolist()]
            filler = "" if isinstance(column.values[0], str) else column.values[0]
            return objects + [filler] * (len(axis.rows) - axis.real), None
        if len(column.values):
            values = column.values.index_select(0, axis.rows)
        else:
            values = column.values.new_zeros(len(axis.rows), *form.shape)
        offsets = None
        if field.points:
            steps = padding.rows_per_graph(field.selects)[:, None] if field.selects else column.steps[positions]
            shifts = np.empty((padding.sizes["graph"], steps.shape[1]), steps.dtype)
            shifts[:] = steps.sum(0)
            shifts[: len(steps)] = np.cumsum(steps, 0) - steps
            entries = values.numpy().reshape(len(values), math.prod(form.shape))
            entries += shifts.take(axis.owner, 0)
            spare = [padding.sizes[to] - real[to] if to in real else 1 for to in field.points]
            entries[axis.real :] = shifts[-1] + _spread(len(entries) - axis.real, entries.shape[1], np.array(spare))
            per_graph = form.shape if steps.shape[1] > 1 else ()
            offsets = torch.from_numpy(shifts).to(values.dtype).view(len(shifts), *per_graph)
            if per_graph:
                offsets = offsets.unsqueeze(1 + (form.dim or 0))
        return values.movedim(0, form.dim).contiguous() if form.dim else values, offsets


def _spread(num_rows: int, width: int, spare: np.ndarray) -> np.ndarray:
    """``[num_rows, width]`` indices below ``spare``: padding edges that join neighbouring padding nodes both ways.

    Edges piled on one node would multiply its features in every layer, until they overflow.
    """
    from_end = np.arange(num_rows - 1, -1, -1)[:, None]
    first = (from_end - from_end % 2) * np.maximum(spare - width + 1, 1) // max(num_rows, 1)
    return np.maximum(spare - 1 - first - (from_end + np.arange(width)) % width, 0)
