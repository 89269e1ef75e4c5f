"""Operators along dimensions, whose translations skip a NaN, round integers, or fail on no rows."""

import math
from typing import List, Optional, Sequence, Tuple, Union

import torch
from torch import Tensor, where

from padlight.exporting.onnx.rewriting import Operator, cast, refuse, rewrite, wide

Dims = Union[None, int, List[int]]
Pair = Tuple[Tensor, Tensor]


def _listed(x: Tensor, dims: Dims) -> List[int]:
    """List ``dims`` as counted from 0, since onnxruntime ignores a negative dimension of an empty tensor."""
    given = [dims] if isinstance(dims, int) else dims or range(x.dim())
    return [dim % x.dim() for dim in given if x.dim()]


def _count(x: Tensor, dims: Dims) -> Tensor:
    return cast(math.prod(x.size(dim) for dim in _listed(x, dims)), x.dtype)


@rewrite("sum.dim_IntList")
def _sum(
    operator: Operator, x: Tensor, dims: Dims, keepdim: bool = False, dtype: Optional[torch.dtype] = None
) -> Tensor:
    dtype = operator(x, dims, keepdim, dtype=dtype).dtype
    terms, dims = wide(cast(x, dtype)), _listed(x, dims)
    if dims and (terms.is_floating_point() or x.dtype == torch.bool):
        return cast(terms.sum(dims, keepdim), dtype)
    for dim in dims:  # onnxruntime would add integers as floats, but not in a running sum.
        zero = terms.new_zeros([1 if each == dim else size for each, size in enumerate(terms.shape)])
        terms = torch.cat([zero, terms], dim).cumsum(dim).select(dim, -1).unsqueeze(dim)
    return cast(terms.squeeze(dims) if dims and not keepdim else terms, dtype)


@rewrite("prod prod.dim_int")
def _prod(
    _: Operator, x: Tensor, dim: Optional[int] = None, keepdim: bool = False, dtype: Optional[torch.dtype] = None
) -> Tensor:
    dtype, is_mask = dtype or (x.dtype if x.is_floating_point() else torch.int64), x.dtype == torch.bool
    x = wide(cast(x, dtype))
    x, dim = (x.reshape(-1), 0) if dim is None or not x.dim() else (x, dim % x.dim())
    if x.is_floating_point() or is_mask:
        return cast(x.prod(dim, keepdim), dtype)
    if not isinstance(x.size(dim), int):
        refuse("it multiplies a varying number of integers, which onnxruntime would round", "Multiply floats")
    while x.size(dim) > 1:
        half = x.size(dim) // 2
        first, second, rest = x.split([half, half, x.size(dim) % 2], dim)
        x = torch.cat([first * second, rest], dim)
    found = x if x.size(dim) else x.sum(dim, True) + 1
    return cast(found if keepdim else found.squeeze(dim), dtype)


@rewrite("cumsum")
def _cumsum(operator: Operator, x: Tensor, dim: int, dtype: Optional[torch.dtype] = None) -> Tensor:
    dtype = operator(x, dim, dtype=dtype).dtype
    x = cast(x, dtype)
    return cast((x.double() if x.is_floating_point() else x.long()).cumsum(dim), dtype)  # As torch accumulates.


@rewrite("mean mean.dim")
def _mean(
    _: Operator, x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: Optional[torch.dtype] = None
) -> Tensor:
    terms = wide(cast(x, dtype or x.dtype))
    return cast(terms.sum(_listed(x, dims), keepdim) / _count(terms, dims), dtype or x.dtype)


@rewrite("var.correction")
def _var(
    _: Operator, x: Tensor, dims: Dims = None, correction: Optional[float] = None, keepdim: bool = False
) -> Tensor:
    terms, dims = x.double(), _listed(x, dims)
    freedom = (_count(terms, dims) - (1 if correction is None else correction)).clamp(0)
    return cast((terms - terms.mean(dims, True)).square().sum(dims, keepdim) / freedom, x.dtype)


@rewrite("var_mean.correction")
def _var_mean(
    _: Operator, x: Tensor, dims: Dims = None, correction: Optional[float] = None, keepdim: bool = False
) -> Pair:
    return x.var(dims, correction=correction, keepdim=keepdim), x.mean(dims, keepdim)


@rewrite("any any.dim any.dims")
def _any(operator: Operator, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    found = x != 0 if dims == [] else (x != 0).sum(_listed(x, dims), keepdim) > 0
    return cast(found, torch.uint8 if x.dtype == torch.uint8 else torch.bool)


@rewrite("amax amin max min")
def _extreme(operator: Operator, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    reduce, dims = torch.amax if "max" in operator.__name__ else torch.amin, _listed(x, dims)
    found = reduce(wide(x), dims, keepdim)
    return cast(where(x.isnan().any(dims, keepdim), math.nan, found) if x.is_floating_point() else found, x.dtype)


def _key(x: Tensor, nan: float) -> Tensor:
    """Numbers in the same order, among which a NaN has become ``nan`` and lies beyond the infinities."""
    if not x.is_floating_point():
        return wide(x)
    largest = torch.finfo(torch.float64).max
    return where(x.isnan(), nan, x.double().clamp(-largest, largest))


@rewrite("argmax argmin")
def _place_of_extreme(operator: Operator, x: Tensor, dim: Optional[int] = None, keepdim: bool = False) -> Tensor:
    key = _key(x, math.inf if "max" in operator.__name__ else -math.inf)
    if dim is None or not x.dim():
        return operator(key.reshape(-1), 0).view([1] * x.dim() * keepdim)
    return operator(key, dim % x.dim(), keepdim)


@rewrite("max.dim min.dim")
def _extreme_and_place(operator: Operator, x: Tensor, dim: int, keepdim: bool = False) -> Pair:
    if "max" in operator.__name__:
        return x.amax(dim, keepdim), x.argmax(dim, keepdim)
    return x.amin(dim, keepdim), x.argmin(dim, keepdim)


@rewrite("max_pool1d max_pool2d")
def _max_pool(operator: Operator, x: Tensor, *window: object, **options: object) -> Tensor:
    kinds = operator(cast(x != -math.inf, x.dtype) + x.isnan(), *window, **options)
    return where(kinds == 0, -math.inf, where(kinds == 2, math.nan, operator(x, *window, **options)))


@rewrite("topk")
def _topk(_: Operator, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Pair:
    places = _key(x, math.inf).topk(k, dim, largest).indices
    return x.gather(dim, places), places


@rewrite("sort sort.stable")
def _sort(
    operator: Operator, x: Tensor, dim: int = -1, descending: bool = False, stable: Optional[bool] = None
) -> Pair:
    if operator is not torch.ops.aten.sort.default:  # ONNX's order is always stable.
        return x.sort(dim, descending)
    places = operator(_key(x, math.inf), dim, descending)[1]
    return x.gather(dim, places), places


@rewrite("_unique2")
def _unique(operator: Operator, x: Tensor, *args: bool, **options: bool) -> Tuple[Tensor, ...]:
    if x.is_floating_point():
        refuse("it takes the unique values of floats, among which onnxruntime loses its way at a NaN")
    values, *others = operator(wide(x), *args, **options)
    return (cast(values, x.dtype), *others)


@rewrite("_softmax _log_softmax")
def _softmax(operator: Operator, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = wide(x) - wide(x).amax(dim, True)
    total = shifted.exp().sum(dim, True)
    return cast(shifted - total.log() if "log" in operator.__name__ else shifted.exp() / total, x.dtype)


@rewrite("linalg_vector_norm")
def _norm(
    _: Operator,
    x: Tensor,
    order: float = 2,
    dims: Dims = None,
    keepdim: bool = False,
    dtype: Optional[torch.dtype] = None,
) -> Tensor:
    sizes, dims = wide(cast(x, dtype or x.dtype)).abs(), _listed(x, dims)
    if math.isinf(order):
        found = (sizes.amax if order > 0 else sizes.amin)(dims, keepdim)
    else:
        found = (sizes**order).sum(dims, keepdim) ** (1 / order) if order else (sizes != 0).sum(dims, keepdim)
    return cast(found, dtype or x.dtype)


@rewrite("_cdist_forward")
def _cdist(_: Operator, x: Tensor, y: Tensor, order: float, mode: Optional[int]) -> Tensor:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), order, -1)


def _normalised(x: Tensor, dims: List[int], eps: float) -> Tuple[Tensor, Tensor, Tensor]:
    variance, mean = torch.var_mean(wide(x), dims, correction=0, keepdim=True)
    scale = (variance + eps).rsqrt()
    return (x - mean) * scale, mean, scale


def _affine(x: Tensor, weight: Optional[Tensor], bias: Optional[Tensor], shape: Sequence[int]) -> Tensor:
    x = x if weight is None else x * weight.view(shape)
    return x if bias is None else x + bias.view(shape)


@rewrite("native_layer_norm")
def _layer_norm(
    _: Operator, x: Tensor, shape: Sequence[int], weight: Optional[Tensor], bias: Optional[Tensor], eps: float
) -> Tuple[Tensor, ...]:
    found, *statistics = _normalised(x, list(range(-len(shape), 0)), eps)
    return (cast(_affine(found, weight, bias, shape), x.dtype), *statistics)


@rewrite("native_group_norm")
def _group_norm(
    _: Operator,
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    rows: int,
    channels: int,
    places: int,
    groups: int,
    eps: float,
) -> Tuple[Tensor, ...]:
    found, mean, scale = _normalised(x.reshape(rows, groups, channels // groups * places), [2], eps)
    found = _affine(found.reshape(x.shape), weight, bias, [-1] + [1] * (x.dim() - 2))
    return cast(found, x.dtype), mean[..., 0], scale[..., 0]


@rewrite("_native_batch_norm_legit_no_training")
def _batch_norm(
    _: Operator,
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
) -> Tuple[Tensor, ...]:
    shape = [-1] + [1] * (x.dim() - 2)
    found = (wide(x) - mean.view(shape)) * (wide(variance) + eps).rsqrt().view(shape)
    return cast(_affine(found, weight, bias, shape), x.dtype), mean[:0], mean[:0]


@rewrite("_native_batch_norm_legit.no_stats")
def _batch_norm_without_statistics(
    _: Operator,
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    training: bool,
    momentum: float,
    eps: float,
) -> Tuple[Tensor, ...]:
    found, mean, scale = _normalised(x, [0, *range(2, x.dim())], eps)
    return cast(_affine(found, weight, bias, [-1] + [1] * (x.dim() - 2)), x.dtype), mean.flatten(), scale.flatten()
