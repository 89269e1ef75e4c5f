"""``BatchNorm1d`` over real rows only."""

from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Iterator, MutableMapping, Optional, Set
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import BatchNorm1d
from torch_geometric.nn import MessagePassing

from padlight.masking.running import Running, current, describe, expand_rows

# The rows inside `propagate` of an edge_index that the model made, such as the edges with self-loops added.
_MESSAGES = "messages"
_UNPADDED = "unpadded"

_stock_forward = BatchNorm1d.forward
_probed_axes: MutableMapping[torch.nn.Module, Set[str]] = WeakKeyDictionary()
_LEARNING: ContextVar[bool] = ContextVar("padlight_learning_axes", default=False)


@contextmanager
def learning_axes() -> Iterator[None]:
    """Note which axis each layer normalises over. Only for a batch whose sizes all differ."""
    token = _LEARNING.set(True)
    try:
        yield
    finally:
        _LEARNING.reset(token)


def needs_probe(model: torch.nn.Module) -> bool:
    layers = (module for module in model.modules() if isinstance(module, BatchNorm1d))
    return any(_uses_batch_statistics(layer) and layer not in _probed_axes for layer in layers)


def track_messages(state: Running, stack: ExitStack) -> None:
    """Let layers inside a message function see which edges their rows stand for."""

    def enter(module: MessagePassing, inputs: Any) -> None:
        state.messages.append(inputs[0])

    def leave(module: MessagePassing, inputs: Any, output: Any) -> None:
        state.messages.pop()

    for conv in state.model.modules():
        if isinstance(conv, MessagePassing) and any(isinstance(part, BatchNorm1d) for part in conv.modules()):
            stack.enter_context(conv.register_propagate_forward_pre_hook(enter))
            stack.enter_context(conv.register_propagate_forward_hook(leave))


def forward(self: BatchNorm1d, input: Tensor) -> Tensor:
    """Stands in for ``BatchNorm1d.forward`` under ``padded``."""
    state = current()
    if state is None or state.padding is None or not _uses_batch_statistics(self) or input.dim() not in (2, 3):
        return _stock_forward(self, input)
    mask = _real_rows(state, self, input)
    return _stock_forward(self, input) if mask is None else masked_batch_norm(self, input, mask)


def masked_batch_norm(layer: BatchNorm1d, x: Tensor, mask: Tensor) -> Tensor:
    """Normalise ``x`` (``[rows, C]`` or ``[rows, C, L]``) by the statistics of the rows where ``mask`` is True.

    Padding rows come out as copies of the first row, so they cannot grow from layer to layer. Fewer than two real
    values have no variance: the running statistics then serve and stay as they are, as with PyG's
    ``allow_single_element``.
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
                _track(layer, enough, centre + offset, variance * divisor / (count - 1).clamp(min=1))

    scale = torch.rsqrt(variance + layer.eps)
    if layer.weight is not None:
        scale = scale * layer.weight
    shift = -offset * scale if layer.bias is None else layer.bias - offset * scale
    rows = centred * scale.view(per_channel) + shift.view(per_channel)
    # Detached from the statistics too, or the gradient of a sum over all rows, as for forces, would reach real rows.
    return torch.where(real, rows, rows[:1].detach()).to(x.dtype)


def _track(layer: Any, enough: Tensor, mean: Tensor, variance: Tensor) -> None:
    layer.num_batches_tracked.add_(enough.long())
    momentum = layer.momentum
    if momentum is None:
        momentum = 1 / layer.num_batches_tracked.clamp(min=1).to(mean.dtype)
    for buffer, value in ((layer.running_mean, mean), (layer.running_var, variance)):
        buffer.copy_(torch.where(enough, buffer * (1 - momentum) + value * momentum, buffer))


def _uses_batch_statistics(layer: BatchNorm1d) -> bool:
    return layer.training or layer.running_mean is None


def _real_rows(state: Running, layer: BatchNorm1d, x: Tensor) -> Optional[Tensor]:
    assert state.padding is not None
    layout = state.padding.layout
    sizes = {axis: state.padding.sizes[axis] for axis in layout.masked_axes}
    edges = state.messages[-1] if state.messages else None
    if isinstance(edges, Tensor) and not any(edges is state.batch[key] for key in layout.fields if key in state.batch):
        sizes[_MESSAGES] = edges.size(1)
        del sizes["edge"]
    axes = {axis for axis, size in sizes.items() if size == len(x)}
    if _LEARNING.get():
        _probed_axes.setdefault(layer, set()).update(axes or {_UNPADDED})
    if layer in _probed_axes:
        axes = axes & _probed_axes[layer] or _probed_axes[layer] & {_UNPADDED} or axes
    if len(axes) != 1:
        remedy = "Use a budget whose sizes all differ." if axes else "Give it one row for each node, edge or graph."
        raise ValueError(
            f"{describe(state.model, layer)} got shape {list(x.shape)} and the padded sizes are {sizes}, so it "
            f"cannot tell real rows from padding. {remedy}"
        )
    (axis,) = axes
    if axis == _MESSAGES:
        return state.batch.node_mask.index_select(0, state.messages[-1][1])
    return None if axis == _UNPADDED else state.batch[f"{axis}_mask"]
