"""Aggregations whose Python depends on the size of the largest group."""

from typing import Optional, Union

import torch
from torch import Tensor
from torch_geometric.nn import aggr

from padlight.compat import patches
from padlight.lowering.counts import apply, assume, capacity
from padlight.lowering.indices import is_sorted, own_indices
from padlight.lowering.replacements.registry import replacing
from padlight.lowering.tensor import Padded, Stock


@replacing(patches.SORTED_INDEX, aggr.Aggregation, "assert_sorted_index")
def _assert_sorted_index(stock: Stock, layer: aggr.Aggregation, index: Optional[Tensor]) -> None:
    if isinstance(index, Padded) and not is_sorted(index):
        raise ValueError("Can not perform aggregation since the 'index' tensor is not sorted.")


def _with_columns(x: Tensor, count: int, value: Union[Tensor, float]) -> Tensor:
    """The first ``count`` columns of a dense batch, with ``value`` for those that it lacks."""
    columns = torch.arange(count, device=x.device)
    with own_indices():
        found = x[:, columns.clamp(max=apply("max", x.size(1) - 1, 0))]
    return torch.where((columns < x.size(1))[:, None], found, value)


@replacing(patches.SORT_AGGREGATION, aggr.SortAggregation, "forward")
def _sort(
    stock: Stock,
    layer: aggr.SortAggregation,
    x: Tensor,
    index: Optional[Tensor] = None,
    ptr: Optional[Tensor] = None,
    dim_size: Optional[int] = None,
    dim: int = -2,
    max_num_elements: Optional[int] = None,
) -> Tensor:
    lowest = x.detach().min() - 1
    dense, _ = layer.to_dense_batch(x, index, ptr, dim_size, dim, lowest, max_num_elements)
    order = dense[:, :, -1].sort(dim=-1, descending=True)[1]
    top = _with_columns(dense.gather(1, order[:, :, None].expand_as(dense)), layer.k, lowest)
    return top.masked_fill(top == lowest, 0).flatten(1)


@replacing(patches.LCM_AGGREGATION, aggr.LCMAggregation, "forward")
def _fold_pairs(
    stock: Stock,
    layer: aggr.LCMAggregation,
    x: Tensor,
    index: Optional[Tensor] = None,
    ptr: Optional[Tensor] = None,
    dim_size: Optional[int] = None,
    dim: int = -2,
    max_num_elements: Optional[int] = None,
) -> Tensor:
    """A tree as deep as the widest possible group needs. A column without a partner moves up as it is."""
    x = layer.lin(x).relu() if layer.project else x
    dense, _ = layer.to_dense_batch(x, index, ptr, dim_size, dim, max_num_elements=max_num_elements)
    width = dense.size(1)
    # Without any pair, stock's cell gets no gradient, which an optimizer tells from one of zero.
    dense = _with_columns(dense, capacity(width) if assume("lt", 1, width) else 1, 0)
    while dense.size(1) > 1:
        pairs = dense.size(1) // 2
        left, right = (dense[:, start : 2 * pairs : 2] for start in (0, 1))
        a, b = left.flatten(0, 1), right.flatten(0, 1)
        joined = ((layer.gru_cell(a, b) + layer.gru_cell(b, a)) / 2).view(left.shape)
        has_partner = 2 * torch.arange(pairs, device=x.device) + 1 < width
        dense = torch.cat([torch.where(has_partner[:, None], joined, left), dense[:, 2 * pairs :]], 1)
        width = (width + 1) // 2
    return dense.squeeze(1)
