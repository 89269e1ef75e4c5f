"""Aggregations: padding rows that do not grow, and results that depend on the width of a dense batch."""

from importlib import import_module
from typing import Any, Optional, Tuple

import torch
from torch import Tensor
from torch_geometric.nn import aggr
from torch_geometric.utils import scatter

from padlight.masking.axes import Axes
from padlight.masking.layers.dense import dense_batch, real_groups
from padlight.masking.layers.registry import Overriding, Stock, always, replacing
from padlight.masking.running import reset_padding


def without_growth(axes: Axes, out: Tensor, index: Any, dim: int) -> Tensor:
    """``out`` with copies of its first row for padding.

    One padding row can sum any number of others. It would overflow within a few layers, and although its own
    gradient is zero, that of a weight it meets would be NaN.
    """
    real = real_groups(axes, index, out.size(dim))
    return out if real is None else reset_padding(out, real, dim)


@replacing(aggr.Aggregation, "__call__")
def _aggregate(
    axes: Axes,
    stock: Stock,
    layer: Any,
    x: Tensor,
    index: Optional[Tensor] = None,
    ptr: Optional[Tensor] = None,
    dim_size: Optional[int] = None,
    dim: int = -2,
    **kwargs: Any,
) -> Any:
    out = stock(layer, x, index=index, ptr=ptr, dim_size=dim_size, dim=dim, **kwargs)
    return without_growth(axes, out, index, dim) if isinstance(out, Tensor) and out.dim() == x.dim() else out


@replacing(import_module("torch_geometric.nn.pool.glob"), "scatter")
def _pool(axes: Axes, stock: Stock, x: Tensor, batch: Tensor, dim: int, dim_size: Any, reduce: str) -> Tensor:
    out = stock(x, batch, dim=dim, dim_size=dim_size, reduce=reduce)
    return without_growth(axes, out, batch, dim) if reduce == "sum" else out


@replacing(aggr.Aggregation, "to_dense_batch")
def _to_dense_batch(
    axes: Axes,
    stock: Stock,
    layer: Any,
    x: Tensor,
    index: Optional[Tensor] = None,
    ptr: Optional[Tensor] = None,
    dim_size: Optional[int] = None,
    dim: int = -2,
    fill_value: Any = 0.0,
    max_num_elements: Optional[int] = None,
) -> Tuple[Tensor, Tensor]:
    if index is None or dim_size is None:
        return stock(layer, x, index, ptr, dim_size, dim, fill_value, max_num_elements)
    layer.assert_two_dimensional_input(x, dim)
    real = real_groups(axes, index, dim_size)
    real = index.new_ones(dim_size, dtype=torch.bool) if real is None else real
    return dense_batch(axes, x, index, real, fill_value, max_num_elements)


@replacing(aggr.QuantileAggregation, "forward")
def _quantile(axes: Axes, stock: Stock, *args: Any, **kwargs: Any) -> Tensor:
    def repeat_each(func: Stock, vector: Tensor, times: int, **options: Any) -> Tensor:
        return vector[:, None].expand(-1, times).flatten()

    # Torch 2.0 cannot tell the size of the result, and PopTorch lacks the operator.
    with Overriding({Tensor.repeat_interleave: repeat_each}):
        return stock(*args, **kwargs)


def _real(axes: Axes, layer: Any, index: Tensor, count: int) -> Optional[Tensor]:
    real = real_groups(axes, index, count)
    return axes.real_rows(layer, count) if real is None else real


def _widest(index: Tensor, real: Tensor) -> int:
    """Reads a value, which is exact but not static."""
    return max(int(torch.where(real, scatter(torch.ones_like(index), index, 0, len(real)), 0).max()), 1)


@replacing(aggr.LSTMAggregation, "forward", reduces=always)
@replacing(aggr.GRUAggregation, "forward", reduces=always)
@replacing(aggr.LCMAggregation, "forward", reduces=always)
@replacing(aggr.PatchTransformerAggregation, "forward", reduces=always)
def _sequence(
    axes: Axes,
    stock: Stock,
    layer: Any,
    x: Tensor,
    index: Any = None,
    ptr: Optional[Tensor] = None,
    dim_size: Optional[int] = None,
    dim: int = -2,
    max_num_elements: Optional[int] = None,
) -> Tensor:
    """These run on through the zeros that follow a short group, up to the length of the widest real one."""
    real = None
    if index is not None and max_num_elements is None:
        dim_size = dim_size or int(index.max()) + 1
        real = _real(axes, layer, index, dim_size)
    if real is None:
        return stock(layer, x, index, ptr, dim_size, dim, max_num_elements)
    if isinstance(layer, aggr.PatchTransformerAggregation):
        return stock(layer, x, index, ptr, dim_size, dim, max(_widest(index, real) + 1, layer.patch_size))
    rnn = getattr(layer, "lstm", getattr(layer, "gru", None))
    if rnn is not None and rnn.bidirectional:
        return stock(layer, x, index, ptr, dim_size, dim, _widest(index, real))

    layer.assert_two_dimensional_input(x, dim)
    dense, mask = dense_batch(axes, layer.lin(x).relu() if rnn is None and layer.project else x, index, real)
    facts: Any = axes.indices.dense(mask)
    if rnn is None:
        return _fold_pairs(layer.gru_cell, dense, facts.width)
    return rnn(dense)[0].index_select(1, (facts.width - 1).clamp(max=dense.size(1) - 1).view(1)).squeeze(1)


def _fold_pairs(cell: torch.nn.Module, dense: Tensor, width: Tensor) -> Tensor:
    """LCM's tree over the first ``width`` columns. A column without a partner moves up as it is."""
    while dense.size(1) > 1:
        pairs = dense.size(1) // 2
        left, right = (dense[:, start : 2 * pairs : 2] for start in (0, 1))
        a, b = left.flatten(0, 1), right.flatten(0, 1)
        joined = ((cell(a, b) + cell(b, a)) / 2).view(left.shape)
        has_partner = 2 * torch.arange(pairs, device=dense.device) + 1 < width
        dense = torch.cat([torch.where(has_partner[:, None], joined, left), dense[:, 2 * pairs :]], 1)
        width = (width.float() / 2).ceil()  # PopTorch floors floats only.
    return dense.squeeze(1)
