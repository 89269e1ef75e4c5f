"""Dense batches of a fixed width: the most rows that a real graph, or the most edges that a real node, can have."""

from typing import Any, Optional, Tuple

import torch
from torch import Tensor
from torch_geometric import utils

from padlight.batching.names import base
from padlight.masking.axes import Axes
from padlight.masking.indices import Dense, Index
from padlight.masking.layers.registry import Stock, replacing
from padlight.masking.running import expand_rows


class Groups:
    """Where each entry of ``index`` goes in a dense batch. Padding groups may be wider than that, and are cut."""

    def __init__(self, axes: Axes, index: Tensor, real: Tensor, width: Optional[int]) -> None:
        facts = axes.indices.index(index)
        self.index, self.real = index, real
        self.counts = utils.scatter(torch.ones_like(index), index, 0, len(real))
        self.starts = self.counts.cumsum(0) - self.counts
        # Even if the real edges are sorted, the padding edges need not be.
        self.order = None if facts is not None and facts.ordered else torch.sort(index, stable=True)[1]
        self.widest = torch.where(real, self.counts, 0).max()
        self.bound = None if width is not None else _bound(axes, facts)
        self.width = max(width or self.bound or int(self.widest), 1)

    def positions(self) -> Tensor:
        ranks = torch.arange(len(self.index), device=self.index.device)
        ranks = ranks if self.order is None else ranks.scatter(0, self.order, ranks)
        return ranks - self.starts.index_select(0, self.index)

    def checked(self, values: Tensor) -> Tensor:
        """The bound fails if the user has put other indices into the batch. NaN then keeps that from going unseen."""
        return values if self.bound is None else _nan_unless(self.widest <= self.bound, values)

    def dense(self, x: Tensor, fill_value: Any) -> Tuple[Tensor, Tensor]:
        slots = torch.arange(self.width, device=x.device)
        # An empty padding group gets one entry, as attention over none is NaN.
        mask = slots < torch.where(self.real, self.counts, self.counts.clamp(min=1))[:, None]
        sources = (self.starts[:, None] + slots).clamp(max=len(x) - 1).flatten()
        sources = sources if self.order is None else self.order.index_select(0, sources)
        rows = x.index_select(0, sources).view(*mask.shape, *x.shape[1:])
        fill = fill_value.to(x.dtype) if isinstance(fill_value, Tensor) else x.new_full((), fill_value)
        return self.checked(torch.where(expand_rows(mask, rows), rows, fill)), mask

    def select(self, slots: Tensor) -> Tensor:
        positions = self.positions()
        rows = slots.index_select(0, self.index * self.width + positions.clamp(max=self.width - 1))
        if self.bound is not None:
            return rows
        # Stock PyG has no row for what a given width cut off.
        fits = (positions < self.width) | ~self.real.index_select(0, self.index)
        return _nan_unless(expand_rows(fits, rows), rows)


def _nan_unless(condition: Tensor, values: Tensor) -> Tensor:
    return torch.where(condition, values, float("nan")) if values.is_floating_point() else values


def _bound(axes: Axes, index: Optional[Index]) -> Optional[int]:
    if index is None or index.along is None:
        return None
    along = axes.origin(index.along)
    is_degree = base(along) == "edge" and base(axes.origin(index.axes[0])) == "node"
    return max(axes.padding.max_degree if is_degree else axes.padding.widths[along], 1)


def real_groups(axes: Axes, index: Any, count: Optional[int]) -> Optional[Tensor]:
    """The mask of the axis that ``index`` is known to point into, if that has ``count`` rows."""
    facts = axes.indices.index(index)
    if facts is None or index.dim() != 1 or (count is None and not facts.bounded):
        return None
    real = axes.mask(facts.axes[0])
    return real if count in (None, len(real)) else None


def dense_batch(
    axes: Axes, x: Tensor, index: Tensor, real: Tensor, fill_value: Any = 0.0, width: Optional[int] = None
) -> Tuple[Tensor, Tensor]:
    groups = Groups(axes, index, real, width)
    dense, mask = groups.dense(x, fill_value)
    own_width = groups.widest.clamp(min=1) if width is None else torch.full_like(groups.widest, width)
    return dense, axes.indices.add(mask, Dense(groups.select, own_width))


@replacing(utils, "to_dense_batch", importable=True)
def _to_dense_batch(
    axes: Axes,
    stock: Stock,
    x: Tensor,
    batch: Optional[Tensor] = None,
    fill_value: Any = 0.0,
    max_num_nodes: Optional[int] = None,
    batch_size: Optional[int] = None,
) -> Tuple[Tensor, Tensor]:
    real = real_groups(axes, batch, batch_size)
    if batch is None or real is None:
        return stock(x, batch, fill_value, max_num_nodes, batch_size)
    return dense_batch(axes, x, batch, real, fill_value, max_num_nodes)


@replacing(utils, "to_dense_adj", importable=True)
def _to_dense_adj(
    axes: Axes,
    stock: Stock,
    edge_index: Tensor,
    batch: Optional[Tensor] = None,
    edge_attr: Optional[Tensor] = None,
    max_num_nodes: Optional[int] = None,
    batch_size: Optional[int] = None,
) -> Tensor:
    real = real_groups(axes, batch, batch_size)
    if batch is None or real is None:
        return stock(edge_index, batch, edge_attr, max_num_nodes, batch_size)
    groups = Groups(axes, batch, real, max_num_nodes)
    width, cells = groups.width, len(real) * groups.width**2
    row, column = groups.positions()[edge_index]
    cell = (batch.index_select(0, edge_index[0]) * width + row) * width + column
    values = torch.ones(len(cell), device=cell.device) if edge_attr is None else edge_attr
    flat = utils.scatter(values, torch.where((row < width) & (column < width), cell, cells), 0, cells + 1)
    return groups.checked(flat[:-1].view(len(real), width, width, *values.shape[1:]))
