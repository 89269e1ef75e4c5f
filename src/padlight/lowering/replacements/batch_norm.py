"""BatchNorm on fewer than two rows, which the last batch of an epoch may have. The running statistics then serve."""

from typing import Any, ContextManager

import torch
from torch import Tensor
from torch.nn import functional as F
from torch_geometric.nn import BatchNorm

from padlight import compat
from padlight.compat import patches
from padlight.lowering.counts import Number, Size
from padlight.lowering.replacements.registry import replacing
from padlight.lowering.state import LOWERING
from padlight.lowering.tensor import Stock


def _values_per_channel(x: Tensor) -> Size:
    return x.size(0) * x.shape[2:].numel()


def _counting_if(is_counted: Tensor, layer: Any, x: Tensor) -> Tensor:
    """Run a BatchNorm ``layer`` in training, and count the batch only if ``is_counted``, without a branch."""
    layer.num_batches_tracked.add_(is_counted.long())
    momentum = 1 / layer.num_batches_tracked.clamp(min=1).double().item() if layer.momentum is None else layer.momentum
    return F.batch_norm(x, layer.running_mean, layer.running_var, layer.weight, layer.bias, True, momentum, layer.eps)


def _tracks_padded_rows(layer: Any, x: Tensor) -> bool:
    is_tracking = layer.training and layer.track_running_stats and layer.num_batches_tracked is not None
    return is_tracking and x.dim() > 1 and isinstance(_values_per_channel(x), Number)


@replacing(patches.BATCH_NORM, compat.BATCH_NORM, "forward")
def _batch_norm(stock: Stock, layer: Any, input: Tensor) -> Tensor:
    if not _tracks_padded_rows(layer, input):
        return stock(layer, input)
    compat.check_input_of_batch_norm(layer, input)
    return _counting_if(torch.as_tensor(_values_per_channel(input)) != 1, layer, input)


@replacing(patches.PYG_BATCH_NORM, BatchNorm, "forward")
def _lenient_batch_norm(stock: Stock, layer: BatchNorm, x: Tensor) -> Tensor:
    if not layer.allow_single_element or x.dim() != 2 or type(layer.module) is not torch.nn.BatchNorm1d:
        return stock(layer, x)
    if not _tracks_padded_rows(layer.module, x):
        return layer.module(x) if isinstance(x.size(0), Number) else stock(layer, x)
    return _counting_if(torch.as_tensor(x.size(0)) > 1, layer.module, x)


def allowing_single_rows() -> ContextManager[None]:
    """Let BatchNorm take a single real row in an eager step, as it does in a trace, instead of raising."""
    return patches.SINGLE_ROW.entered(compat.BATCH_NORM, "forward", _eager_batch_norm)


def _eager_batch_norm(stock: Stock) -> Stock:
    def forward(layer: Any, input: Tensor) -> Tensor:
        is_wanted = patches.SINGLE_ROW.is_entered() and LOWERING.get() is None
        uses_batch_statistics = layer.training or layer.running_mean is None
        if not (is_wanted and uses_batch_statistics and input.dim() >= 2 and _values_per_channel(input) == 1):
            return stock(layer, input)
        weight, bias = layer.weight, layer.bias
        if layer.running_mean is None:
            return F.batch_norm(torch.cat([input, input]), None, None, weight, bias, True, 0.0, layer.eps)[:1]
        return F.batch_norm(input, layer.running_mean, layer.running_var, weight, bias, False, 0.0, layer.eps)

    return forward
