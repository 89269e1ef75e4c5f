"""Reductions and scans. Padding is filled with what changes nothing, and a mean divides by the real count."""

import math
from typing import List, Optional, Sequence, Tuple, Union

import torch
from torch import Tensor

from padlight.lowering.counts import Scalar, Size, apply, assume, capacity, product, tensor_of
from padlight.lowering.expressions import span_of
from padlight.lowering.masks import filled, sealed
from padlight.lowering.rules.pointwise import pointwise
from padlight.lowering.rules.registry import Axes, Dtype, Results, axes_of, axis_of, composite, constant, no_rule, rule
from padlight.lowering.rules.views import reshaped
from padlight.lowering.tensor import Facts, Padded, Stock, like, map_arguments

Order = Union[float, str]  # Of a norm.

_NEUTRAL = {"prod": 1, "all": True, "logsumexp": -math.inf, "cumprod": 1, "logcumsumexp": 0}


def _reduced(x: Padded, axes: Sequence[int], keepdim: bool) -> List[Size]:
    return [1 if axis in axes else size for axis, size in enumerate(x.dims) if keepdim or axis not in axes]


def _mixes_padding(x: Padded, axes: Sequence[int]) -> bool:
    return not set(axes).isdisjoint(x.padded_axes)


def _without_padding(x: Padded, axes: Sequence[int], neutral: Union[Tensor, float] = 0) -> Tensor:
    return filled(x, neutral, axes) if _mixes_padding(x, axes) else x.slots


def _as_float(x: Padded, dtype: Dtype = None) -> Padded:
    """Convert integers and flags to floats, so that their padding can be filled with an infinity."""
    return x if x.dtype.is_floating_point else like(x, x.slots.to(dtype or torch.get_default_dtype()))


def _span(x: Padded) -> Tuple[float, float]:
    return span_of("min", span_of("max", x.facts.span, (0, 0)), (1, 1)) if x.dtype == torch.bool else x.facts.span


@rule("sum nansum prod any all logsumexp special_logsumexp count_nonzero")
def _total(func: Stock, input: Padded, dim: Axes = None, keepdim: bool = False, **options: object) -> Padded:
    name, axes = func.__name__.replace("special_", ""), axes_of(dim, input.ndim)
    slots = _without_padding(_as_float(input) if name == "logsumexp" else input, axes, _NEUTRAL.get(name, 0))
    result = func(slots, **options) if dim is None else func(slots, dim, *[True] * keepdim, **options)
    dims = _reduced(input, axes, keepdim)
    most = product([capacity(input.dims[axis]) for axis in axes])
    spans = {"sum": span_of("mul", _span(input), (0, most)), "count_nonzero": (0, most), "any": (0, 1), "all": (0, 1)}
    facts = Facts(spans[name]) if name in spans else Facts()
    return Padded(result.reshape(list(map(capacity, dims))), dims, facts, input.zeroed and name == "sum")


def widened(x: Tensor) -> Tensor:
    """Return ``x`` in float32 at least, as half precision cannot hold a long sum."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


@rule("mean nanmean")
def _mean(func: Stock, input: Padded, dim: Axes = None, keepdim: bool = False, dtype: Dtype = None) -> Tensor:
    axes = axes_of(dim, input.ndim)
    if not _mixes_padding(input, axes):
        return Padded(func(input.slots, axes, keepdim, dtype=dtype), _reduced(input, axes, keepdim))
    if not (dtype or input.dtype).is_floating_point:
        raise RuntimeError(f"mean(): the input dtype must be a floating point or complex dtype. Got: {input.dtype}")
    return _real_mean(func.__name__ == "nanmean", input, axes, keepdim, dtype or input.dtype)


@composite
def _real_mean(skips_nan: bool, x: Padded, axes: List[int], keepdim: bool, dtype: torch.dtype) -> Tensor:
    wide = widened(x.to(dtype))
    count = (~x.isnan()).sum(axes, keepdim) if skips_nan else product([x.dims[axis] for axis in axes])
    return ((wide.nansum if skips_nan else wide.sum)(axes, keepdim) / count).to(dtype)


@rule("var std var_mean std_mean")
def _spread(
    func: Stock,
    input: Padded,
    dim: Axes = None,
    unbiased: Optional[bool] = None,
    keepdim: bool = False,
    correction: Optional[float] = None,
) -> Results:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    axes, correction = axes_of(dim, input.ndim), int(unbiased is not False) if correction is None else correction
    if not _mixes_padding(input, axes):
        result = func(input.slots, axes, correction=correction, keepdim=keepdim)
        return map_arguments(lambda slots: Padded(slots, _reduced(input, axes, keepdim)), result)
    return _real_spread(func.__name__, input, axes, keepdim, correction)


@composite
def _real_spread(name: str, input: Padded, axes: List[int], keepdim: bool, correction: float) -> Results:
    x = widened(input)
    entries = product([input.dims[axis] for axis in axes])
    count = torch.as_tensor((entries - correction) * (apply("min", entries, 1) if correction < 0 else 1), dtype=x.dtype)
    count = count.clamp(min=0)
    spread = (x - x.mean(axes, True)).square().sum(axes, keepdim) / count
    if name.startswith("std"):  # As in torch, a deviation of zero has a gradient of zero.
        spread = torch.where(spread == 0, 0, torch.where(spread == 0, 1, spread).sqrt())
    return (spread.to(input.dtype), input.mean(axes, keepdim)) if name.endswith("mean") else spread.to(input.dtype)


def neutral_bound(x: Padded, to_largest: bool) -> Union[Tensor, float]:
    """Return a fill that cannot win a max, or else a min. It is no 64-bit limit, which an IPU lacks."""
    if x.dtype.is_floating_point or x.dtype == torch.bool:
        return not to_largest if x.dtype == torch.bool else -math.inf if to_largest else math.inf
    bound = x.facts.span[0 if to_largest else 1]
    return int(bound) if abs(bound) < 2**31 else x.slots.min() if to_largest else x.slots.max()


@rule("max min amax amin argmax argmin")
def _extreme(
    func: Stock,
    input: Padded,
    dim: Union[Axes, Padded] = None,
    keepdim: bool = False,
    other: Optional[Padded] = None,
    empty: Optional[int] = None,
) -> Results:
    """Lower a maximum or a minimum. Other rules pass ``empty`` as the maximum of no entries, which torch refuses."""
    name = func.__name__
    if isinstance(dim, Padded) or other is not None:
        return pointwise(getattr(torch, f"{name}imum"), input, dim if other is None else other)
    x = reshaped(input, [input.numel()]) if dim is None and name.startswith("arg") else input
    axes = axes_of(dim, x.ndim)
    for axis in axes if empty is None else ():
        if not assume("le", 1, x.dims[axis]):
            raise IndexError(f"{name}(): Expected reduction dim {axis} to have non-zero size.")
    slots = _without_padding(x, axes, neutral_bound(x, "max" in name) if empty is None else empty)
    result = func(slots) if dim is None else func(slots, dim, keepdim)
    dims = _reduced(input, axes_of(dim, input.ndim), keepdim)
    places = Facts((0, product([capacity(x.dims[axis]) for axis in axes]) - 1))
    low, high = x.facts.span
    values = Facts((low if empty is None else min(low, empty), high))
    values = values._replace(largest=x.facts.largest if "max" in name and not dims else None)
    if isinstance(result, Tensor) and result.requires_grad and _mixes_padding(x, axes):
        # If all entries are the infinity that fills the padding, that would get a share of the gradient.
        alike = filled(x, 0, axes).sum(axes, keepdim) / tensor_of(product([x.dims[axis] for axis in axes]))
        result = torch.where(result == neutral_bound(x, "max" in name), alike.view(result.shape), result)
    if isinstance(result, Tensor):
        return Padded(result.reshape(list(map(capacity, dims))), dims, places if name.startswith("arg") else values)
    return type(result)([Padded(result[0], dims, values), Padded(result[1], dims, places)])


@rule("aminmax")
@composite
def _aminmax(func: Stock, input: Padded, dim: Axes = None, keepdim: bool = False) -> Results:
    axes = axes_of(dim, input.ndim)
    return torch.return_types.aminmax((input.amin(axes, keepdim), input.amax(axes, keepdim)))


@rule("linalg_vector_norm")
def _vector_norm(
    func: Stock, x: Padded, ord: Scalar = 2, dim: Axes = None, keepdim: bool = False, dtype: Dtype = None
) -> Padded:
    axes = axes_of(dim, x.ndim)
    ord = constant(ord)
    if ord == -math.inf and _mixes_padding(x, axes):
        return _extreme(torch.amin, like(x, x.slots.to(dtype or x.dtype).abs()), axes, keepdim)
    slots = _without_padding(x, axes, math.inf if ord < 0 else 0)
    return Padded(torch.linalg.vector_norm(slots, ord, axes, keepdim, dtype=dtype), _reduced(x, axes, keepdim))


@rule("norm frobenius_norm", torch.norm)
def _norm(
    func: Stock, input: Padded, p: Order = "fro", dim: Axes = None, keepdim: bool = False, dtype: Dtype = None
) -> Padded:
    if p == "nuc":
        return _matrix_norm(func, input, p, dim or (-2, -1), keepdim, dtype)
    return _vector_norm(func, input, 2 if p in ("fro", None) else p, dim, keepdim, dtype)


@rule("linalg_matrix_norm")
def _matrix_norm(
    func: Stock, input: Padded, ord: Order = "fro", dim: Axes = (-2, -1), keepdim: bool = False, dtype: Dtype = None
) -> Padded:
    axes = axes_of(dim, input.ndim)
    # Padding adds singular values of zero, and sums of zero.
    if (ord == "nuc" or (not isinstance(ord, str) and ord < 0)) and _mixes_padding(input, axes):
        no_rule(f"A matrix norm of order {ord}")
    slots = torch.linalg.matrix_norm(filled(input), ord, axes, keepdim, dtype=dtype)
    return Padded(slots, _reduced(input, axes, keepdim))


@rule("linalg_norm")
def _any_norm(
    func: Stock, input: Padded, ord: Optional[Order] = None, dim: Axes = None, *args: object, **kwargs: object
) -> Padded:
    if ord is not None and len(axes_of(dim, input.ndim)) == 2:
        return _matrix_norm(func, input, ord, dim or (0, 1), *args, **kwargs)
    return _vector_norm(func, input, 2 if ord is None else ord, dim, *args, **kwargs)


@rule("softmax log_softmax special_softmax special_log_softmax")
def _softmax(func: Stock, input: Padded, dim: int, dtype: Dtype = None) -> Padded:
    axis = axis_of(dim, input.ndim)
    if axis not in input.padded_axes:
        return like(input, func(input.slots, axis, dtype=dtype))
    x = _as_float(input, dtype) if dtype else input
    return sealed(func(filled(x, -math.inf, [axis]), axis, dtype=dtype), input.dims)


@rule("cumsum cumprod logcumsumexp cummax cummin")
def _scan(func: Stock, input: Padded, dim: int, **options: object) -> Results:
    """Lower a running reduction. Real entries come first, so only the backward pass could take padding in."""
    axis, name = axis_of(dim, input.ndim), func.__name__
    slots = _without_padding(input, [axis], _NEUTRAL.get(name, 0)) if input.requires_grad else input.slots
    most = capacity(input.dims[axis]) if input.ndim else 1
    facts = Facts(span_of("mul", _span(input), (1, most))) if name == "cumsum" else Facts()
    return map_arguments(lambda result: sealed(result, input.dims, facts), func(slots, axis, **options))


@rule("trace")
@composite
def _trace(func: Stock, input: Padded) -> Tensor:
    return input.diagonal().sum()
