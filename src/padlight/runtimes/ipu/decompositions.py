"""Operators that PopTorch lacks, written with others that give the same values and the same gradients."""

import math
from typing import Callable, Dict, List, Optional, Sequence, Tuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from padlight.lowering.spelling import log_sigmoid
from padlight.passes.editing import aten

Function = TypeVar("Function", bound=Callable[..., object])

# Torch's own decompositions promise values only. These have the operator's gradients too, at its kinks as well.
_KEEP_GRADIENTS = """
    _adaptive_avg_pool2d _log_softmax_backward_data _softmax_backward_data addr
    gelu_backward glu_backward hardtanh_backward leaky_relu_backward lerp logaddexp
    logit mse_loss mse_loss_backward nan_to_num native_batch_norm native_layer_norm select_backward sigmoid_backward
    silu_backward slice_backward soft_margin_loss tanh_backward threshold_backward
"""
KEEP_GRADIENTS = frozenset(_KEEP_GRADIENTS.split())

# Each gets the arguments of the ATen operator, and returns None for those that it cannot take.
DECOMPOSITIONS: Dict[str, Callable[..., object]] = {
    "alias": torch.clone,
    "celu": lambda x, alpha=1.0: alpha * F.elu(x / alpha),
    "empty": lambda size, memory_format=None, **options: aten.zeros(size, **options),
    "empty_like": aten.zeros_like,
    "exp2": lambda x: torch.full_like(x * 1.0, 2) ** x,
    "fill": lambda x, value: value.expand(x.shape) if isinstance(value, Tensor) else torch.full_like(x, value),
    "fmax": lambda x, y: torch.where((x >= y) | y.isnan(), x, y),
    "fmin": lambda x, y: torch.where((x <= y) | y.isnan(), x, y),
    "hypot": lambda x, y: torch.stack(torch.broadcast_tensors(x, y)).norm(dim=0),
    "isinf": lambda x: x.abs() == math.inf if x.is_floating_point() else torch.zeros_like(x, dtype=torch.bool),
    "log_sigmoid_backward": lambda gradient, x, buffer: gradient * torch.sigmoid(-x),
    "log_sigmoid_forward": lambda x: (log_sigmoid(x), torch.zeros_like(x)),
    "logical_xor": lambda x, y: x.bool() != y.bool(),
    "new_empty": aten.new_zeros,
    "new_empty_strided": lambda x, size, stride, **options: aten.new_zeros(x, size, **options),
    "sgn": torch.sign,
    "trace": lambda x: x.diagonal().sum(),
    "_embedding_bag_forward_only": aten._embedding_bag,
    "_euclidean_dist": lambda x, y: aten._cdist_forward(x, y, 2.0, None),
}


def _decomposition(names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        DECOMPOSITIONS.update(dict.fromkeys(names.split(), function))
        return function

    return register


@_decomposition("cumsum")
def _cumsum(x: Tensor, dim: int, dtype: Optional[torch.dtype] = None) -> Tensor:
    """Each round doubles the number of terms in every sum."""
    x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.long))
    x, size = x.to(torch.float32 if x.dtype == torch.float16 else x.dtype), x.size(dim) if x.dim() else 0
    for shift in (2**power for power in range(max(size - 1, 0).bit_length())):
        x = torch.cat(
            [x.narrow(dim, 0, shift), x.narrow(dim, shift, size - shift) + x.narrow(dim, 0, size - shift)], dim
        )
    return x.clone()


@_decomposition("diagonal")
def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    x = x.movedim((dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    return x.flatten(-2)[..., :: x.size(-1) + 1][..., : min(x.shape[-2:])]


@_decomposition("searchsorted")
def _searchsorted(bounds: Tensor, x: Tensor, right: bool = False, **options: object) -> Optional[Tensor]:
    is_plain = bounds.dim() == 1 and options.get("sorter") is None
    return torch.bucketize(x, bounds, right=right or options.get("side") == "right") if is_plain else None


def _spread_like(index: Tensor, dim: int, source: Tensor) -> Tensor:
    shape = [-1 if axis == dim % source.dim() else 1 for axis in range(source.dim())]
    return index.long().view(shape).expand(source.shape)


@_decomposition("index_add")
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Optional[Tensor]:
    source = source if alpha == 1 else source * alpha
    return x.scatter_add(dim, _spread_like(index, dim, source), source) if source.dim() else None


@_decomposition("scatter")
def _scatter_flag(flags: Tensor, dim: int, index: Tensor, value: bool) -> Tensor:
    return flags.int().scatter(dim, index, torch.full_like(index, bool(value), dtype=torch.int32)) != 0


@_decomposition("index_copy")
def _index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Optional[Tensor]:
    return x.scatter(dim, _spread_like(index, dim, source), source) if source.dim() else None


@_decomposition("index_put _unsafe_index_put")
def _index_put(
    x: Tensor, indices: List[Optional[Tensor]], values: Tensor, accumulate: bool = False
) -> Optional[Tensor]:
    """PopTorch's own ignores ``accumulate``."""
    first, scatter = indices[0], Tensor.scatter_add if accumulate else Tensor.scatter
    if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
        if first is None or len(indices) > 1 or math.prod(values.shape[: values.dim() + first.dim() - x.dim()]) > 1:
            return None
        mask = first.bool().view(*first.shape, *[1] * (x.dim() - first.dim()))
        return torch.where(mask, x + values if accumulate else values, x).view(x.shape)
    if len(indices) == 1 and first is not None:
        rows = values.expand(*first.shape, *x.shape[1:]).reshape(first.numel(), *x.shape[1:])
        return scatter(x, 0, _spread_like(torch.where(first < 0, first + len(x), first), 0, rows), rows)
    places = aten.index(torch.arange(x.numel(), device=x.device).view(x.shape), indices)
    return scatter(x.flatten(), 0, places.flatten(), values.expand(places.shape).flatten()).view(x.shape)


@_decomposition("slice_scatter")
def _slice_scatter(
    x: Tensor, source: Tensor, dim: int = 0, start: Optional[int] = None, end: Optional[int] = None, step: int = 1
) -> Tensor:
    start, end, _ = slice(start, end).indices(x.size(dim))
    if step > 1:
        return x.index_copy(dim, torch.arange(start, max(start, end), step, device=x.device), source)
    parts = x.narrow(dim, 0, start), source, aten.slice(x, dim, max(start, end))
    return torch.cat([part for part in parts if part.size(dim)], dim)


@_decomposition("select_scatter")
def _select_scatter(x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    return _slice_scatter(x, source.unsqueeze(dim), dim, index, index + 1 or None)


@_decomposition("xlogy")
def _xlogy(x: Tensor, y: Tensor) -> Tensor:
    x, y = (
        each if isinstance(each, Tensor) else torch.full((), each, dtype=torch.result_type(x, y)) for each in (x, y)
    )
    return x * torch.where((x == 0) & ((y <= 0) | (y == math.inf)), 1, y).log()


@_decomposition("_trilinear")
def _trilinear(x: Tensor, y: Tensor, z: Tensor, *axes: Sequence[int]) -> Tensor:
    """``axes`` has those that each factor lacks, and then those to sum over."""
    letters = "abcdefghijklmnop"[: x.dim() + len(axes[0])]
    *factors, result = ("".join(c for axis, c in enumerate(letters) if axis not in lacking) for lacking in axes[:4])
    return torch.einsum(f"{','.join(factors)}->{result}", x, y, z)


@_decomposition("_safe_softmax")
def _safe_softmax(x: Tensor, dim: int, dtype: Optional[torch.dtype] = None) -> Tensor:
    is_empty = (x == -math.inf).all(dim, True)
    return torch.where(is_empty, 0, torch.where(is_empty, 0, x).softmax(dim, dtype))


@_decomposition("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Optional[Tensor] = None,
    scale: Optional[float] = None,
) -> Optional[Tuple[Tensor, Tensor]]:
    if dropout_p or query.size(-3) != key.size(-3):
        return None
    scores = query @ key.transpose(-2, -1) * (query.size(-1) ** -0.5 if scale is None else scale)
    scores = scores if attn_mask is None else scores + attn_mask
    if is_causal:
        scores = torch.where(torch.ones_like(scores, dtype=torch.bool).tril(), scores, -math.inf)
    return _safe_softmax(scores, -1) @ value, scores.logsumexp(-1)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if not reduction else losses.mean() if reduction == 1 else losses.sum()


@_decomposition("smooth_l1_loss")
def _smooth_l1(x: Tensor, target: Tensor, reduction: int = 1, beta: float = 1.0) -> Tensor:
    error = (x - target).abs()
    small = torch.where(error < beta, error, 0)  # The square of an infinite one would have a gradient of NaN.
    return _reduced(torch.where(error < beta, 0.5 * small * small / (beta or 1), error - 0.5 * beta), reduction)


@_decomposition("huber_loss")
def _huber(x: Tensor, target: Tensor, reduction: int = 1, delta: float = 1.0) -> Tensor:
    return delta * _smooth_l1(x, target, reduction, delta)


@_decomposition("nll_loss_forward nll_loss2d_forward")
def _nll(x: Tensor, target: Tensor, weight: Optional[Tensor], reduction: int, ignored: int) -> Tuple[Tensor, Tensor]:
    axis, is_counted = min(x.dim() - 1, 1), target != ignored
    labels = torch.where(is_counted, target, 0).long()
    weights = is_counted.to(x.dtype) if weight is None else weight[labels.flatten()].view(labels.shape) * is_counted
    losses = torch.where(is_counted, -x.gather(axis, labels.unsqueeze(axis)).squeeze(axis) * weights, 0)
    return losses if not reduction else losses.sum() / (weights.sum() if reduction == 1 else 1), weights.sum()


@_decomposition("binary_cross_entropy_with_logits")
def _cross_entropy_of_logits(
    x: Tensor, target: Tensor, weight: Optional[Tensor] = None, pos_weight: Optional[Tensor] = None, reduction: int = 1
) -> Tensor:
    losses = (1 - target) * x - log_sigmoid(x) * (1 if pos_weight is None else (pos_weight - 1) * target + 1)
    return _reduced(losses if weight is None else losses * weight, reduction)


@_decomposition("binary_cross_entropy")
def _cross_entropy(x: Tensor, target: Tensor, weight: Optional[Tensor] = None, reduction: int = 1) -> Tensor:
    """Torch bounds the value and the slope apart, so that both are finite at 0 and 1."""
    x, target = (each.to(torch.promote_types(each.dtype, torch.float32)) for each in (x, target))
    p = x.detach()
    slope = (p - target.detach()) / (p * (1 - p)).clamp(min=1e-12)
    losses = (target - 1) * (-p).log1p().clamp(min=-100) - target * p.log().clamp(min=-100) + (x - p) * slope
    return _reduced(losses if weight is None else losses * weight, reduction)


# The rest serve inner gradients. Torch's forms of the first two overflow where their result is not used.
@_decomposition("softplus_backward")
def _softplus_backward(gradient: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    return torch.where(x * beta > threshold, gradient, gradient * torch.sigmoid(x * beta))


@_decomposition("elu_backward")
def _elu_backward(
    gradient: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor
) -> Tensor:
    negative = torch.where(x < 0, x, 0)
    below = negative + alpha * scale if is_result else alpha * scale * (negative * input_scale).exp()
    return gradient * torch.where(x > 0, scale, below * input_scale)


@_decomposition("embedding_dense_backward")
def _embedding_backward(gradient: Tensor, index: Tensor, rows: int, padding_idx: int, scales: bool) -> Optional[Tensor]:
    gradient = torch.where((index == padding_idx).unsqueeze(-1), 0, gradient).reshape(index.numel(), -1)
    return None if scales else gradient.new_zeros(rows, gradient.size(1)).index_add(0, index.flatten(), gradient)


@_decomposition("native_layer_norm_backward")
def _layer_norm_backward(
    gradient: Tensor, x: Tensor, shape: List[int], mean: Tensor, scale: Tensor, weight: Optional[Tensor], *_: object
) -> Tuple[Tensor, Tensor, Tensor]:
    """The saved ``mean`` and ``scale`` have no gradient, although they depend on ``x``."""
    axes = list(range(x.dim() - len(shape), x.dim()))
    centred = x - x.mean(axes, True)
    variance = (centred * centred).mean(axes, True)
    scale = scale.detach() - 0.5 * scale.detach() ** 3 * (variance - variance.detach())
    normal, inner = centred * scale, gradient if weight is None else gradient * weight
    of_x = scale * (inner - inner.mean(axes, True) - normal * (inner * normal).mean(axes, True))
    return of_x, (gradient * normal).sum_to_size(shape), gradient.sum_to_size(shape)
