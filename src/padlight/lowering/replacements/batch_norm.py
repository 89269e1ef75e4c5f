"""BatchNorm on fewer than two rows, which the last batch of an epoch may have. The running statistics then serve."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch_geometric.nn import BatchNorm

from padlight import compat
from padlight.lowering.counts import Number
from padlight.lowering.replacements.registry import Stock, replacing


def _values_per_channel(x: Tensor) -> Any:
    return x.size(0) * x.shape[2:].numel()


def _counting_if(is_counted: Tensor, layer: Any, x: Tensor) -> Tensor:
    """Without a branch on the number of rows. The rule of ``batch_norm`` leaves the statistics as they are."""
    layer.num_batches_tracked.add_(is_counted.long())
    momentum = 1 / layer.num_batches_tracked.clamp(min=1).double().item() if layer.momentum is None else layer.momentum
    return F.batch_norm(x, layer.running_mean, layer.running_var, layer.weight, layer.bias, True, momentum, layer.eps)


def _tracks_padded_rows(layer: Any, x: Tensor) -> bool:
    is_tracking = layer.training and layer.track_running_stats and layer.num_batches_tracked is not None
    return is_tracking and x.dim() > 1 and isinstance(_values_per_channel(x), Number)


@replacing(compat.BATCH_NORM, "forward")
def _batch_norm(stock: Stock, layer: Any, input: Tensor) -> Tensor:
    if not _tracks_padded_rows(layer, input):
        return stock(layer, input)
    compat.check_input_of_batch_norm(layer, input)
    return _counting_if(torch.as_tensor(_values_per_channel(input)) != 1, layer, input)


@replacing(BatchNorm, "forward")
def _lenient_batch_norm(stock: Stock, layer: BatchNorm, x: Tensor) -> Tensor:
    if not layer.allow_single_element or x.dim() != 2 or type(layer.module) is not torch.nn.BatchNorm1d:
        return stock(layer, x)
    if not _tracks_padded_rows(layer.module, x):
        return layer.module(x) if isinstance(x.size(0), Number) else stock(layer, x)
    return _counting_if(torch.as_tensor(x.size(0)) > 1, layer.module, x)


_STOCK = compat.BATCH_NORM.forward


def eager_batch_norm(layer: Any, input: Tensor) -> Tensor:
    """The same on real rows, in place of torch's error."""
    if input.dim() < 2 or _values_per_channel(input) != 1 or not (layer.training or layer.running_mean is None):
        return _STOCK(layer, input)
    if layer.running_mean is None:
        return F.batch_norm(torch.cat([input, input]), None, None, layer.weight, layer.bias, True, 0.0, layer.eps)[:1]
    return F.batch_norm(input, layer.running_mean, layer.running_var, layer.weight, layer.bias, False, 0.0, layer.eps)
