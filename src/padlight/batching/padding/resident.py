"""A table of graphs that stays on a device, and gathers the tensors of many steps there."""

from typing import Dict, Mapping, NamedTuple, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from padlight.batching.padding.gather import Gatherer
from padlight.batching.schema.field_names import base_name, store_of, typed_name


class _Rows(NamedTuple):
    """The rows of one axis, in each of several steps."""

    owners: Tensor  # [steps, rows]: the graph slot of each.
    sources: Tensor  # [steps, rows]: the row of the table behind each.
    is_real: Tensor  # [steps, rows]
    ends: Tensor  # [steps, graph slots]: where each graph's rows end.


class ResidentTable:
    """Real rows equal those of the ``Gatherer``. Padding rows are arbitrary, which suits a lowered graph only."""

    def __init__(self, gatherer: Gatherer, device: torch.device) -> None:
        self.table = gatherer.table
        self.layout = gatherer.layout
        self.device = device
        self.counts = {axis: torch.tensor(rows, device=device) for axis, rows in gatherer.counts.items()}
        self.starts = {axis: torch.tensor(rows, device=device) for axis, rows in gatherer.starts.items()}
        self.values: Dict[str, Tensor] = {}
        self.increments: Dict[str, Tensor] = {}

    def gather(self, positions: Tensor, sizes: Mapping[str, int], keys: Sequence[str]) -> Dict[str, Tensor]:
        """The fields ``keys`` of several padded batches, stacked.

        ``positions`` is ``[steps, graph slots]``, with each graph's position in the table, and -1 for padding.
        """
        is_graph, positions = positions >= 0, positions.clamp(min=0)
        axes: Dict[tuple, _Rows] = {}

        def rows_of(axis: str, repeat: int) -> _Rows:
            if (axis, repeat) not in axes:
                lengths = self.counts[axis][positions] * is_graph * repeat
                axes[axis, repeat] = _rows(lengths, self.starts[axis][positions] * repeat, sizes[axis] * repeat)
            return axes[axis, repeat]

        found = {}
        for key in keys:
            extent = self.layout.extents[key]
            if extent.extra:  # A `ptr` counts the rows that the `batch` vector of the same name assigns.
                extent = self.layout.extents[_batch_vector_of(key)]
            rows = rows_of(extent.axis, extent.factor)
            if key in self.layout.fields:
                found[key] = self._field(key, rows, positions, is_graph)
            elif base_name(key).endswith("ptr"):
                found[key] = F.pad(rows.ends, (1, 0))
            else:
                found[key] = rows.is_real if base_name(key).endswith("mask") else rows.owners
        return found

    def _field(self, key: str, rows: _Rows, positions: Tensor, is_graph: Tensor) -> Tensor:
        field, column = self.layout.fields[key], self.table.columns[key]
        if key not in self.values:
            self.values[key] = (
                column.values if len(column.values) else column.values.new_zeros(1, *field.spec.shape)
            ).to(self.device)
        if field.points and key not in self.increments:
            own = self.counts[field.selects][:, None] if field.selects else torch.tensor(np.asarray(column.steps))
            self.increments[key] = own.to(self.device)
        values = self.values[key].index_select(0, rows.sources.flatten())
        if field.points:
            increments = self.increments[key][positions] * is_graph[..., None]
            owners = rows.owners[..., None].expand(-1, -1, increments.size(2))
            shifts = (increments.cumsum(1) - increments).gather(1, owners).to(values.dtype)
            values = (values.view(*rows.owners.shape, -1) + shifts) * rows.is_real[..., None]
        return values.view(*rows.owners.shape, *field.spec.shape).movedim(1, 1 + (field.spec.dim or 0)).contiguous()


def _batch_vector_of(ptr: str) -> str:
    return typed_name(store_of(ptr), base_name(ptr)[: -len("ptr")] + "batch")


def _rows(lengths: Tensor, starts: Tensor, size: int) -> _Rows:
    """``lengths`` and ``starts`` are ``[steps, graph slots]``: each graph's rows, and its first row in the table."""
    ends, numbers = lengths.cumsum(1), torch.arange(size, device=lengths.device)
    boundaries = ends.new_zeros(len(ends), size).scatter_add_(1, ends, torch.ones_like(ends))
    owners = boundaries.cumsum(1).clamp_(max=lengths.size(1) - 1)
    is_real = numbers < ends[:, -1:]
    return _Rows(owners, ((starts - ends + lengths).gather(1, owners) + numbers) * is_real, is_real, ends)
