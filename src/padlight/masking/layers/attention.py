"""Linear attention, which sums its keys over empty slots too: confined to the slots that an unpadded batch has."""

from importlib import import_module
from typing import Any, Optional

import torch
from torch import Tensor

from padlight.masking.axes import Axes
from padlight.masking.layers.registry import Overriding, Stock, replacing

_ATTENTION = import_module("torch_geometric.nn.attention")


def _slots(axes: Axes, mask: Any) -> Optional[Tensor]:
    dense = axes.indices.dense(mask)
    return None if dense is None else torch.arange(mask.size(1), device=mask.device) < dense.width


@replacing(_ATTENTION.PerformerAttention, "forward")
@replacing(getattr(_ATTENTION, "PolynormerAttention", None), "forward")
def _with_own_keys(axes: Axes, stock: Stock, layer: Any, x: Tensor, mask: Optional[Tensor] = None) -> Tensor:
    slots = _slots(axes, mask)
    if slots is None:
        return stock(layer, x, mask)

    def performer_sum(func: Stock, keys: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return func(keys * slots[:, None] if kwargs.get("dim") == -2 else keys, *args, **kwargs)

    def polynormer_sum(func: Stock, equation: str, *operands: Tensor) -> Tensor:
        return func(equation, operands[0] * slots[:, None, None]) if len(operands) == 1 else func(equation, *operands)

    with Overriding({Tensor.sum: performer_sum, torch.einsum: polynormer_sum}):
        return stock(layer, x, mask)


@replacing(getattr(_ATTENTION, "SGFormerAttention", None), "forward")
def _sgformer(axes: Axes, stock: Stock, layer: Any, x: Tensor, mask: Optional[Tensor] = None) -> Tensor:
    slots = _slots(axes, mask)
    if mask is None or slots is None:
        return stock(layer, x, mask)
    query, key, value = (part(x).unflatten(-1, (layer.heads, -1)) for part in (layer.q, layer.k, layer.v))
    query, key = (torch.where(part == 0, 1e-6, part) for part in (query, key))
    query, key = (part / part.norm(dim=-1, keepdim=True) for part in (query, key))
    key, value = key * slots[:, None, None], torch.where(mask[:, :, None, None], value, 0)
    width = slots.sum().to(value.dtype)  # The layer weights each node's own value by it.
    mixed = torch.einsum("gnhk,ghkv->gnhv", query, torch.einsum("gnhk,gnhv->ghkv", key, value))
    total = (query * key.sum(1, keepdim=True)).sum(-1, keepdim=True)
    return ((mixed + width * value) / (total + width)).mean(2)
