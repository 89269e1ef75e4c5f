"""Sorting and ranking. Padding stays behind the real entries, whatever the direction."""

import math
from typing import Any, Optional, Tuple

import torch
from torch import Tensor

from padlight.lowering.counts import Number, Size, apply, assume, capacity, tensor_of
from padlight.lowering.masks import filled, resized
from padlight.lowering.requirements import require
from padlight.lowering.rules.gathers import gather
from padlight.lowering.rules.reductions import neutral_bound
from padlight.lowering.rules.registry import Results, Tensors, axis_of, bounded, composite, no_rule, rule, scalar
from padlight.lowering.rules.slices import part, with_size
from padlight.lowering.rules.views import reshaped
from padlight.lowering.state import lowering
from padlight.lowering.tensor import Facts, Operand, Padded, SizeLike, Stock, like

# The order of ties in an unstable sort depends on the number of entries, so torch's own kernel gets the real ones.
LIBRARY = torch.library.Library("padlight", "DEF")
LIBRARY.define("stock_order(Tensor x, Tensor count, Tensor? k, bool descending, bool sorted) -> Tensor")


def stock_order(x: Tensor, count: Tensor, k: Optional[Tensor], descending: bool, sorted: bool) -> Tensor:
    real = x[..., : max(int(count), 0)]
    if k is None:
        order = real.sort(descending=descending)[1]
    else:
        order = real.topk(max(min(int(k), real.size(-1)), 0), largest=descending, sorted=sorted)[1]
    return resized(order, x.dim() - 1, x.size(-1)).contiguous()


LIBRARY.impl("stock_order", stock_order, "CPU")
LIBRARY.impl("stock_order", lambda x, *_: x.new_empty(x.shape, dtype=torch.long), "Meta")
LIBRARY.define("stock_rank(Tensor x, Tensor count, Tensor? k) -> Tensor")


def _stock_rank(x: Tensor, count: Tensor, k: Optional[Tensor]) -> Tensor:
    real = x[..., : max(int(count), 1)]
    found = real.median(-1, True) if k is None else real.kthvalue(min(max(int(k), 1), real.size(-1)), -1, True)
    return found[1].contiguous()


LIBRARY.impl("stock_rank", _stock_rank, "CPU")
LIBRARY.impl("stock_rank", lambda x, *_: x.new_empty(*x.shape[:-1], 1, dtype=torch.long), "Meta")


def _order(
    x: Padded, axis: int, descending: bool, stable: bool, k: Optional[Size] = None, sorted: bool = True
) -> Tuple[Padded, Padded]:
    """Return the first ``k`` values along ``axis`` in sorted order, or all of them, and their indices."""
    size, state = x.dims[axis], lowering()
    with torch.no_grad():
        if not isinstance(size, Number) and k is None:
            order = x.slots.sort(dim=axis, descending=descending, stable=stable)[1]
        elif not isinstance(size, Number) and not isinstance(k, Number):
            order = x.slots.topk(k, axis, descending, sorted)[1]
        elif not stable and state.stock_ties and x.is_cpu:
            count, most = (n if n is None else torch.as_tensor(tensor_of(n)) for n in (size, k))
            order = torch.ops.padlight.stock_order(x.slots.detach().movedim(axis, -1), count, most, descending, sorted)
            order = order.movedim(-1, axis)
        else:
            last = math.nan if x.dtype.is_floating_point and not descending else neutral_bound(x, descending)
            order = filled(x, last, [axis]).sort(dim=axis, descending=descending, stable=True)[1]
    dims = with_size(x, axis, size if k is None else k)
    facts = Facts((0, capacity(size) - 1), 1 if axis == x.ndim - 1 else math.inf)
    indices = Padded(resized(order, axis, capacity(dims[axis])), dims, facts)
    values = gather(torch.gather, x, axis, indices)
    kept = x.facts._replace(repeats=x.facts.repeats if axis == x.ndim - 1 else math.inf, is_sorted=False)
    return like(values, values.slots, values.zeroed, kept) if k is None else values, indices


@rule("sort argsort")
def _sort(
    func: Stock, input: Padded, dim: int = -1, descending: bool = False, stable: Optional[bool] = False
) -> Results:
    found = _order(input, axis_of(dim, input.ndim), descending, bool(stable))
    return found[1] if func.__name__ == "argsort" else torch.return_types.sort(found)


@rule("topk")
def _topk(func: Stock, input: Padded, k: SizeLike, dim: int = -1, largest: bool = True, sorted: bool = True) -> Tensors:
    axis, k = axis_of(dim, input.ndim), bounded(k)
    if not (assume("le", 0, k) and assume("le", k, input.dims[axis])):
        raise RuntimeError("selected index k out of range")
    return torch.return_types.topk(_order(input, axis, largest, False, k, sorted))


def _at_rank(x: Padded, dim: int, keepdim: bool, k: Optional[Size]) -> Tuple[Padded, Padded]:
    """The ``k``-th smallest values and their indices, or for None the medians."""
    axis = axis_of(dim, x.ndim)
    size, dims = x.dims[axis], with_size(x, axis, 1)
    if not (assume("le", 1, size if k is None else k) and (k is None or assume("le", k, size))):
        raise IndexError(f"There is no such rank in dimension {axis}, which has the size {size}.")
    if lowering().stock_ties and x.is_cpu:
        count, rank = (n if n is None else torch.as_tensor(tensor_of(n)) for n in (size, k))
        places = torch.ops.padlight.stock_rank(x.slots.detach().movedim(axis, -1), count, rank).movedim(-1, axis)
    else:
        places = part(_order(x, axis, False, True)[1], axis, (size - 1) // 2 if k is None else k - 1, 1).slots
        if k is None and x.dtype.is_floating_point:
            has_nan, first = filled(x).isnan().long().max(axis, True)
            places = torch.where(has_nan > 0, first, places)
    indices = Padded(places, dims, Facts((0, capacity(size) - 1)))
    shape = dims if keepdim else with_size(x, axis)
    return reshaped(gather(torch.gather, x, axis, indices), shape), reshaped(indices, shape)


@rule("kthvalue")
def _kthvalue(func: Stock, input: Padded, k: SizeLike, dim: int = -1, keepdim: bool = False) -> Tensors:
    return torch.return_types.kthvalue(_at_rank(input, dim, keepdim, scalar(k)))


@rule("median")
def _median(func: Stock, input: Padded, dim: Optional[int] = None, keepdim: bool = False) -> Results:
    return _median_of_all(input) if dim is None else torch.return_types.median(_at_rank(input, dim, keepdim, None))


@composite
def _median_of_all(x: Padded) -> Tensor:
    entries = x.detach().reshape(-1)
    if not x.is_floating_point():
        if not assume("lt", 0, x.numel()):
            no_rule("The median of no integers")
        return entries.median(0)[0]
    ranked = torch.cat([entries.sort(stable=True)[0], entries.new_full([1], math.nan)])  # That of no entries.
    middle = torch.where(
        entries.isnan().any(), math.nan, ranked.narrow(0, apply("max", entries.size(0) - 1, 0) // 2, 1).sum()
    )
    if not x.requires_grad:
        return middle
    # The gradient is shared among the entries that are equal to it.
    is_tied = (x == middle) | x.isnan()
    tied = torch.where(is_tied, x, 0).sum() / is_tied.sum().clamp(min=1)
    return torch.where(middle.isinf(), tied, middle + (tied - tied.detach()))


@rule("quantile")
@composite
def _quantile(
    func: Stock,
    input: Padded,
    q: Operand,
    dim: Optional[int] = None,
    keepdim: bool = False,
    interpolation: str = "linear",
) -> Tensor:
    ranked: Any = (input.reshape(-1) if dim is None else input.movedim(dim, -1)).sort(-1)[0]
    if not assume("le", 1, ranked.size(-1)):
        raise RuntimeError("quantile() input tensor must be non-empty")
    share = torch.as_tensor(q, dtype=input.dtype, device=input.device)
    require((share >= 0) & (share <= 1), RuntimeError, "quantile() got {value} as q, which is not in [0, 1]", share)
    last = ranked.size(-1) - 1
    place = torch.where(ranked.isnan().any(-1, True), last, share.clamp(0, 1).nan_to_num().view(-1) * last)
    rounding = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}.get(interpolation)
    result = ranked.gather(-1, (rounding or torch.floor)(place).long())
    if rounding is None:
        weight = torch.full_like(place, 0.5) if interpolation == "midpoint" else place - place.detach().floor()
        result = torch.lerp(result, ranked.gather(-1, place.ceil().long()), weight)
    result = result.movedim(-1, 0)
    if keepdim:
        result = result.view(-1, *[1] * input.ndim) if dim is None else result.unsqueeze(axis_of(dim, input.ndim) + 1)
    return result if share.dim() else result[0]


@rule("bucketize searchsorted")
def _search(func: Stock, first: Padded, second: Padded, **options: object) -> Padded:
    is_bucketize = func.__name__ == "bucketize"
    values, bounds = (first, second) if is_bucketize else (second, first)
    if bounds.ndim != 1 or not isinstance(values, Padded) or options.get("sorter") is not None:
        no_rule(f"This form of {func.__name__}")
    given = values.slots.contiguous(), filled(bounds, neutral_bound(bounds, False))
    places = func(*(given if is_bucketize else given[::-1]), **options)
    places = places.clamp(max=tensor_of(bounds.dims[0])).to(places.dtype)
    return like(values, places, facts=Facts((0, capacity(bounds.dims[0]))))
