"""Top-k pooling into fixed sizes: the kept nodes and edges are new axes, with padding and masks of their own."""

import math
from importlib import import_module
from typing import Any, Optional

import torch
from torch import Tensor
from torch_geometric.nn.pool.connect import ConnectOutput, FilterEdges
from torch_geometric.utils import scatter

from padlight.masking.axes import Axes
from padlight.masking.indices import Index
from padlight.masking.layers.registry import Stock, replacing

# PyG computes each graph's share in the dtype of the scores, and bfloat16 can round it up by this factor.
_ROUNDING = 1.02


@replacing(import_module("torch_geometric.nn.pool.select.topk"), "topk")
def _topk(
    axes: Axes,
    stock: Stock,
    x: Tensor,
    ratio: Any,
    batch: Tensor,
    min_score: Optional[float] = None,
    tol: float = 1e-7,
) -> Tensor:
    index = axes.indices.index(batch)
    if index is None or index.axes != ("graph",) or index.along is None:
        return stock(x, ratio, batch, min_score, tol)
    scores, graphs, ranks = x.detach().view(-1), axes.sizes["graph"], torch.arange(len(batch), device=x.device)
    if min_score is not None:
        best = scatter(scores, batch, 0, graphs, "max").index_select(0, batch)
        order, keep, most = ranks, scores > (best - tol).clamp(max=min_score), len(batch)
    else:
        counts = scatter(torch.ones_like(batch), batch, 0, graphs)
        quota = torch.full_like(counts, int(ratio)) if ratio >= 1 else (ratio * counts.to(x.dtype)).ceil().long()
        by_score = torch.sort(scores, descending=True, stable=True)[1]
        owners, by_graph = torch.sort(batch.index_select(0, by_score), stable=True)
        order = by_score.index_select(0, by_graph)
        keep = ranks < (counts.cumsum(0) - counts + quota).index_select(0, owners)
        most = int(ratio) * graphs if ratio >= 1 else math.ceil(ratio * _ROUNDING * len(batch)) + graphs

    # Padding graphs keep their share too. Copies of a node of the last one fill the rest.
    # Layers that keep the same share of the same nodes get one axis, so that their results can be added.
    name = f"top {ratio} of {index.along}" if min_score is None else None
    size = axes.sizes.get(name or "") or axes.free_size(min(most, len(batch)) + 1)
    slots = torch.where(keep, keep.long().cumsum(0) - 1, size)
    kept = batch.argmax().repeat(size + 1).scatter(0, slots, order)[:size]
    name = axes.add(index.along, axes.mask("graph").index_select(0, batch.index_select(0, kept)), name)
    return axes.indices.add(kept, Index((index.along,), name, complete=False))


@replacing(FilterEdges, "forward")
def _filter_edges(
    axes: Axes,
    stock: Stock,
    layer: Any,
    select_output: Any,
    edge_index: Tensor,
    edge_attr: Optional[Tensor] = None,
    batch: Optional[Tensor] = None,
) -> Any:
    kept = select_output.node_index
    selection, edges = axes.indices.index(kept), axes.indices.index(edge_index)
    nodes = selection and selection.along
    if not nodes or nodes not in axes.added or batch is None:
        return stock(layer, select_output, edge_index, edge_attr, batch)
    numbers = kept.new_full((select_output.num_nodes,), -1).scatter(0, kept, select_output.cluster_index)
    ends, last = numbers[edge_index], len(kept) - 1
    # An edge that lost an end becomes a loop of the last node, which is padding.
    ends = torch.where((ends >= 0).all(0), ends, last)
    spare = axes.free_size(ends.size(1) + 1) - ends.size(1)
    ends = torch.cat([ends, ends.new_full((2, spare), last)], 1)
    if edge_attr is not None:
        edge_attr = torch.cat([edge_attr, edge_attr[-1:].detach().expand(spare, *edge_attr.shape[1:])])
    name = axes.add((edges and edges.along) or "edge", axes.mask(nodes).index_select(0, ends[0]))
    axes.indices.add(ends, Index((nodes, nodes), name if edges and edges.along else None))
    vector = axes.indices.index(batch)
    pooled = axes.indices.add(batch.index_select(0, kept), Index(("graph",), nodes, bool(vector and vector.ordered)))
    return ConnectOutput(ends, edge_attr, pooled)
