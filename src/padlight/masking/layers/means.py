"""Stock methods that average over all rows of the batch, run with ``mean`` and ``std`` confined to the real ones."""

import math
from typing import Any, Callable, Optional

import torch
import torch_geometric.nn as gnn
from torch import Tensor

from padlight.masking.axes import Axes, PaddingError
from padlight.masking.layers.registry import Overriding, Stock, always, replacing
from padlight.masking.running import describe


def real_means(real_rows: Callable[[int], Optional[Tensor]], rows: int = 0) -> Overriding:
    """Inside, a mean or deviation across dimension ``rows`` takes in only what ``real_rows(its length)`` marks."""

    def reduce(func: Stock, x: Tensor, dim: Any = None, **options: Any) -> Tensor:
        dims = list(range(x.dim())) if dim is None else [d % x.dim() for d in ([dim] if type(dim) is int else dim)]
        mask = real_rows(x.size(rows)) if rows in dims else None
        if mask is None:
            return func(x, **options) if dim is None else func(x, dim, **options)
        real, h = mask.view(-1, *[1] * (x.dim() - rows - 1)), x.to(torch.promote_types(x.dtype, torch.float32))
        count = mask.to(h.dtype).sum().clamp(min=1) * math.prod(x.size(d) for d in dims if d != rows)
        result = torch.where(real, h, 0).sum(dims, keepdim=True) / count
        if func is Tensor.std:
            deviations = torch.where(real, h - result, 0)
            variance = (deviations * deviations).sum(dims, keepdim=True) / (count - int(options.get("unbiased", 1)))
            # As in torch, a deviation of zero has a gradient of zero.
            result = torch.where(variance == 0, 0, torch.where(variance == 0, 1, variance).sqrt())
        kept = [size for d, size in enumerate(result.shape) if options.get("keepdim") or d not in dims]
        return result.view(kept).to(x.dtype)

    return Overriding(dict.fromkeys((Tensor.mean, torch.mean, Tensor.std), reduce))


@replacing(gnn.VGAE, "kl_loss", reduces=always)
@replacing(gnn.ARGA, "reg_loss", reduces=always)
@replacing(gnn.ARGA, "discriminator_loss", reduces=always)
@replacing(gnn.DeepGraphInfomax, "loss", reduces=always)
@replacing(gnn.aggr.EquilibriumAggregation, "reg", reduces=always)
def _over_real_rows(axes: Axes, stock: Stock, layer: Any, *args: Any, **kwargs: Any) -> Any:
    with real_means(lambda count: axes.real_rows(layer, count)):
        return stock(layer, *args, **kwargs)


@replacing(gnn.GAE, "recon_loss", reduces=always)
def _recon_loss(
    axes: Axes, stock: Stock, model: Any, z: Tensor, pos_edge_index: Tensor, neg_edge_index: Optional[Tensor] = None
) -> Tensor:
    if neg_edge_index is None:
        raise PaddingError(
            f"recon_loss of {describe(axes.model, model)} would draw negative edges among padding nodes. Draw them "
            "for each graph in a dataset transform, and pass them as neg_edge_index."
        )
    return _over_real_rows(axes, stock, model, z, pos_edge_index, neg_edge_index)


@replacing(gnn.HANConv, "forward", reduces=always)
def _han(axes: Axes, stock: Stock, layer: Any, *args: Any, **kwargs: Any) -> Any:
    with real_means(lambda count: axes.real_rows(layer, count), rows=1):
        return stock(layer, *args, **kwargs)
