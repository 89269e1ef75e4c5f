"""PyG's graph norms. Called without ``batch``, they treat the real rows as one graph."""

from typing import Any, Optional

import torch
import torch_geometric.nn as gnn
from torch import Tensor
from torch_geometric.utils import scatter

from padlight.masking.axes import Axes
from padlight.masking.layers.batch_norm import blend
from padlight.masking.layers.means import real_means
from padlight.masking.layers.registry import Stock, always, replacing
from padlight.masking.running import reset_padding


@replacing(gnn.LayerNorm, "forward", reduces=lambda layer: layer.mode == "graph")
@replacing(gnn.PairNorm, "forward", reduces=always)
@replacing(gnn.MeanSubtractionNorm, "forward", reduces=always)
def _with_real_means(
    axes: Axes, stock: Stock, layer: Any, x: Tensor, batch: Optional[Tensor] = None, *args: Any, **kwargs: Any
) -> Tensor:
    real = axes.real_rows(layer, len(x)) if batch is None else None
    if real is None:
        return stock(layer, x, batch, *args, **kwargs)
    # Rows are divided by their deviation. That of no rows is zero, so a batch of padding alone stands in for itself.
    counted = real | ~real.any()
    with real_means(lambda _: counted):
        return reset_padding(stock(layer, x), counted)


@replacing(gnn.GraphNorm, "forward", reduces=always)
@replacing(gnn.GraphSizeNorm, "forward", reduces=always)
def _as_two_graphs(
    axes: Axes, stock: Stock, layer: Any, x: Tensor, batch: Optional[Tensor] = None, batch_size: Optional[int] = None
) -> Tensor:
    real = axes.real_rows(layer, len(x)) if batch is None else None
    return stock(layer, x, batch, batch_size) if real is None else stock(layer, x, (~real).long(), 2)


@replacing(gnn.InstanceNorm, "forward", reduces=lambda layer: layer.training or not layer.track_running_stats)
def _instance_norm(
    axes: Axes, stock: Stock, layer: Any, x: Tensor, batch: Optional[Tensor] = None, batch_size: Optional[int] = None
) -> Tensor:
    if batch is None:
        real = axes.real_rows(layer, len(x))
        if real is None:
            return stock(layer, x)
        batch, counted = (~real).long(), torch.stack([real.any(), torch.zeros_like(real[0])])
    elif layer.running_mean is None:
        return stock(layer, x, batch, batch_size)
    else:
        slots = axes.real_rows(layer, batch_size or int(batch.max()) + 1)
        if slots is None:
            return stock(layer, x, batch, batch_size)
        counted = slots

    h = x.to(torch.promote_types(x.dtype, torch.float32))
    count = scatter(torch.ones_like(h[:, :1]), batch, 0, len(counted)).clamp(min=1)
    mean = scatter(h, batch, 0, len(counted)) / count
    centred = h - mean.index_select(0, batch)
    squares = scatter(centred * centred, batch, 0, len(counted))
    if layer.running_mean is not None:
        with torch.no_grad():
            graphs = counted.to(h.dtype).sum().clamp(min=1)
            statistics = (mean, squares / (count - 1).clamp(min=1))
            means = [torch.where(counted[:, None], value, 0).sum(0) / graphs for value in statistics]
            blend(layer, counted.any(), layer.momentum, *means)
    out = centred * torch.rsqrt(squares / count + layer.eps).index_select(0, batch)
    return (out if layer.weight is None else out * layer.weight + layer.bias).to(x.dtype)
