"""Normalisation. Statistics are those of real entries."""

from typing import Any, Optional, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from padlight.lowering.counts import Number, Scalar, Size, product, tensor_of
from padlight.lowering.masks import agreed, filled, fitted, masked, sealed
from padlight.lowering.rules.registry import composite, rule
from padlight.lowering.rules.rowwise import require_fixed, with_weights
from padlight.lowering.tensor import Padded, Stock, map_arguments, slots_of
from padlight.lowering.writes import write


@rule(F.batch_norm)
def _batch_norm(
    func: Stock,
    input: Padded,
    running_mean: Optional[Padded],
    running_var: Optional[Padded],
    weight: Optional[Padded] = None,
    bias: Optional[Padded] = None,
    training: bool = False,
    momentum: Scalar = 0.1,
    eps: float = 1e-5,
) -> Padded:
    """With fewer than two real values there is no variance, so the running statistics serve and stay as they are."""
    require_fixed("batch_norm", (running_mean, running_var, weight, bias))
    channels = next((each.dims[0] for each in (running_mean, weight) if each is not None), input.dims[1])
    x = fitted(input, (input.dims[0], agreed(input.dims[1], channels), *input.dims[2:]))
    if not training or not (x.padded_axes or isinstance(momentum, Number)):
        state = map_arguments(slots_of, (running_mean, running_var, weight, bias))
        h = filled(x).contiguous()  # Otherwise the kernel lays its result out in another way than a trace expects.
        return sealed(func(h, *state, training, momentum if training else 0.0, eps), x.dims)
    axes, shape = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))
    h = filled(x).to(torch.promote_types(x.dtype, torch.float32))
    count = torch.as_tensor(tensor_of(product([x.dims[axis] for axis in axes])), device=h.device).to(h.dtype)
    divisor = count.clamp(min=1)

    # The result does not depend on the centre, so it needs no gradient. That saves the backward pass a reduction.
    centre = h.detach().sum(axes) / divisor
    centred = masked(h - centre.view(shape), x.dims)
    offset = centred.sum(axes) / divisor
    variance = ((centred * centred).sum(axes) / divisor - offset * offset).clamp(min=0)
    if running_mean is not None and running_var is not None:
        enough = count > 1
        offset = torch.where(enough, offset, running_mean.slots - centre)
        variance = torch.where(enough, variance, running_var.slots)
        with torch.no_grad():
            _blend(running_mean, centre, momentum, enough)
            _blend(running_var, variance * divisor / (count - 1).clamp(min=1), momentum, enough)

    scale = torch.rsqrt(variance + eps) if weight is None else torch.rsqrt(variance + eps) * weight.slots
    shift = -offset * scale if bias is None else bias.slots - offset * scale
    return sealed((centred * scale.view(shape) + shift.view(shape)).to(x.dtype), x.dims)


def _blend(buffer: Padded, value: Tensor, momentum: Scalar, wanted: Tensor) -> None:
    share = tensor_of(momentum)
    write(buffer, Padded(torch.where(wanted, buffer.slots * (1 - share) + value * share, buffer.slots), buffer.dims))


@rule(F.instance_norm)
@composite
def _instance_norm(
    func: Stock,
    input: Padded,
    running_mean: Optional[Padded] = None,
    running_var: Any = None,
    weight: Optional[Padded] = None,
    bias: Optional[Padded] = None,
    use_input_stats: bool = True,
    momentum: Scalar = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not use_input_stats:
        return F.batch_norm(input, running_mean, running_var, weight, bias, False, 0.0, eps)
    axes, shape = list(range(2, input.ndim)), (-1, *[1] * (input.ndim - 2))
    variance, mean = torch.var_mean(input, axes, unbiased=False, keepdim=True)
    if running_mean is not None:
        with torch.no_grad():
            for buffer, value in ((running_mean, input.mean(axes)), (running_var, input.var(axes))):
                buffer.copy_(buffer * (1 - momentum) + value.mean(0) * momentum)
    out = (input - mean) * torch.rsqrt(variance + eps)
    out = out if weight is None else out * weight.view(shape)
    return out if bias is None else out + bias.view(shape)


@rule("layer_norm rms_norm")
def _layer_norm(
    func: Stock, input: Padded, normalized_shape: Sequence[Size], *args: object, **kwargs: object
) -> Padded:
    lead = input.ndim - len(normalized_shape)
    x = fitted(input, (*input.dims[:lead], *map(agreed, input.dims[lead:], normalized_shape)))
    return with_weights(len(normalized_shape), func, x, normalized_shape, *args, **kwargs)
