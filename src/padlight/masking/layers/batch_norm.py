"""Batch normalisation over real rows only."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import BatchNorm1d
from torch_geometric.nn import BatchNorm, HeteroBatchNorm
from torch_geometric.utils import scatter

from padlight.masking.axes import Axes, note_call
from padlight.masking.layers.registry import Stock, replacing
from padlight.masking.running import expand_rows, reset_padding


def _uses_batch_statistics(layer: Any) -> bool:
    return layer.training or layer.running_mean is None


@replacing(BatchNorm1d, "forward", reduces=_uses_batch_statistics)
def _batch_norm(axes: Axes, stock: Stock, layer: BatchNorm1d, input: Tensor) -> Tensor:
    mask = axes.real_rows(layer, len(input)) if input.dim() in (2, 3) else None
    return stock(layer, input) if mask is None else masked_batch_norm(layer, input, mask, axes.mask("graph")[0])


@replacing(BatchNorm, "forward")
def _lenient_batch_norm(axes: Axes, stock: Stock, layer: BatchNorm, x: Tensor) -> Tensor:
    """With ``allow_single_element``, PyG does not count a batch without rows."""
    if not layer.allow_single_element or type(layer.module) is not BatchNorm1d or not layer.module.training:
        return stock(layer, x)
    note_call(layer.module)
    mask = axes.real_rows(layer.module, len(x))
    return stock(layer, x) if mask is None else masked_batch_norm(layer.module, x, mask, torch.zeros_like(mask[0]))


def masked_batch_norm(layer: Any, x: Tensor, mask: Tensor, has_graphs: Tensor) -> Tensor:
    """Normalise ``x`` (``[rows, C]`` or ``[rows, C, L]``) by the statistics of the rows where ``mask`` is True.

    Fewer than two real values have no variance: the running statistics then serve and stay as they are, as with
    PyG's ``allow_single_element``.
    """
    dims = [0, *range(2, x.dim())]
    per_channel = (-1, *[1] * (x.dim() - 2))
    real = expand_rows(mask, x)
    h = x.to(torch.promote_types(x.dtype, torch.float32))
    count = mask.to(h.dtype).sum() * (x.size(2) if x.dim() == 3 else 1)
    divisor = count.clamp(min=1)

    # The result does not depend on the centre, so it needs no gradient. That saves the backward pass a reduction.
    centre = torch.where(real, h.detach(), 0).sum(dims) / divisor
    centred = torch.where(real, h - centre.view(per_channel), 0)
    offset = centred.sum(dims) / divisor
    variance = ((centred * centred).sum(dims) / divisor - offset * offset).clamp(min=0)

    if layer.running_mean is not None and layer.running_var is not None:
        enough = count > 1
        offset = torch.where(enough, offset, layer.running_mean - centre)
        variance = torch.where(enough, variance, layer.running_var)
        if layer.track_running_stats:
            with torch.no_grad():
                # Torch counts a batch that has no rows, such as one of graphs without edges.
                layer.num_batches_tracked.add_(enough.long() + (has_graphs & (count == 0)).long())
                _track(layer, enough, centre + offset, variance * divisor / (count - 1).clamp(min=1))

    scale = torch.rsqrt(variance + layer.eps)
    if layer.weight is not None:
        scale = scale * layer.weight
    shift = -offset * scale if layer.bias is None else layer.bias - offset * scale
    return reset_padding(centred * scale.view(per_channel) + shift.view(per_channel), mask).to(x.dtype)


def _track(layer: Any, enough: Tensor, mean: Tensor, variance: Tensor) -> None:
    momentum = layer.momentum
    if momentum is None:
        momentum = 1 / layer.num_batches_tracked.clamp(min=1).to(mean.dtype)
    blend(layer, enough, momentum, mean, variance)


def blend(layer: Any, wanted: Tensor, momentum: Any, mean: Tensor, variance: Tensor) -> None:
    """Move the running statistics where ``wanted``. In place, or a replay would lose the update."""
    for buffer, value in ((layer.running_mean, mean), (layer.running_var, variance)):
        buffer.copy_(torch.where(wanted, buffer * (1 - momentum) + value * momentum, buffer))


@replacing(HeteroBatchNorm, "forward", reduces=_uses_batch_statistics)
def _hetero_batch_norm(axes: Axes, stock: Stock, layer: HeteroBatchNorm, x: Tensor, type_vec: Tensor) -> Tensor:
    real = axes.real_rows(layer, len(x))
    if real is None:
        return stock(layer, x, type_vec)
    with torch.no_grad():
        # Padding is a further type, whose statistics are dropped.
        types, slots = torch.where(real, type_vec, layer.num_types), layer.num_types + 1
        mean, variance = (statistic[:-1] for statistic in layer.mean_var(x, types, dim_size=slots))
        if layer.training and layer.track_running_stats:
            momentum = layer.momentum
            if momentum is None:
                layer.num_batches_tracked.add_(real[0].long())
                momentum = 1 / layer.num_batches_tracked.clamp(min=1).to(mean.dtype)
            present = scatter(torch.ones_like(types), types, 0, slots)[:-1, None] > 0
            blend(layer, present, momentum, mean, variance)
    # A padding row's type may have no real row, and so no variance.
    centred = torch.where(expand_rows(real, x), x - mean[type_vec], 0)
    out = centred / variance.clamp(min=layer.eps).sqrt()[type_vec]
    out = out * layer.weight[type_vec] + layer.bias[type_vec] if layer.affine else out
    return reset_padding(out, real)
