"""Sorting and ranking. Padding stays behind the real entries, whatever the direction."""

import math
from typing import Any, Optional

import torch
from torch import Tensor

from padlight.lowering.counts import Number, Size, apply, assume, capacity, tensor_of
from padlight.lowering.masks import filled, resized
from padlight.lowering.rules.gathers import gather
from padlight.lowering.rules.reductions import losing
from padlight.lowering.rules.registry import axis_of, bounded, composite, no_rule, rule
from padlight.lowering.rules.slices import with_size
from padlight.lowering.state import lowering
from padlight.lowering.tensor import Facts, Padded, like

# The order of ties in an unstable sort depends on the number of entries, so torch's own kernel gets the real ones.
LIBRARY = torch.library.Library("padlight", "DEF")
LIBRARY.define("stock_order(Tensor x, Tensor count, Tensor? k, bool descending, bool sorted) -> Tensor")


def _stock_order(x: Tensor, count: Tensor, k: Optional[Tensor], descending: bool, sorted: bool) -> Tensor:
    real = x[..., : max(int(count), 0)]
    if k is None:
        order = real.sort(descending=descending)[1]
    else:
        order = real.topk(max(min(int(k), real.size(-1)), 0), largest=descending, sorted=sorted)[1]
    return resized(order, x.dim() - 1, x.size(-1)).contiguous()


LIBRARY.impl("stock_order", _stock_order, "CPU")
LIBRARY.impl("stock_order", lambda x, *_: x.new_empty(x.shape, dtype=torch.long), "Meta")


def _order(x: Padded, axis: int, descending: bool, stable: bool, k: Optional[Size] = None, sorted: bool = True) -> Any:
    """The values and the indices of the first ``k`` entries in order."""
    size, state = x.dims[axis], lowering()
    with torch.no_grad():
        if not isinstance(size, Number) and not isinstance(k, Number):
            order = (
                x.slots.topk(k, axis, descending, sorted)[1]
                if k is not None
                else x.slots.sort(dim=axis, descending=descending, stable=stable)[1]
            )
        elif not stable and state.stock_ties and x.is_cpu:
            count, most = (n if n is None else torch.as_tensor(tensor_of(n)) for n in (size, k))
            order = torch.ops.padlight.stock_order(x.slots.detach().movedim(axis, -1), count, most, descending, sorted)
            order = order.movedim(-1, axis)
        else:
            last = math.nan if x.dtype.is_floating_point and not descending else losing(x, descending)
            order = filled(x, last, [axis]).sort(dim=axis, descending=descending, stable=True)[1]
    dims = with_size(x, axis, size if k is None else k)
    facts = Facts((0, capacity(size) - 1), 1 if axis == x.ndim - 1 else math.inf)
    indices = Padded(resized(order, axis, capacity(dims[axis])), dims, facts)
    values = gather(None, x, axis, indices)
    return [
        like(values, values.slots, values.zeroed, x.facts._replace(is_sorted=False)) if k is None else values,
        indices,
    ]


@rule("sort argsort")
def _sort(func: Any, input: Padded, dim: int = -1, descending: bool = False, stable: Any = False) -> Any:
    found = _order(input, axis_of(dim, input.ndim), descending, bool(stable))
    return found[1] if func.__name__ == "argsort" else torch.return_types.sort(found)


@rule("topk")
def _topk(func: Any, input: Padded, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    axis, k = axis_of(dim, input.ndim), bounded(k)
    if not assume("le", k, input.dims[axis]):
        raise RuntimeError("selected index k out of range")
    return torch.return_types.topk(_order(input, axis, largest, False, k, sorted))


@rule("kthvalue")
@composite
def _kthvalue(func: Any, input: Padded, k: Any, dim: int = -1, keepdim: bool = False) -> Any:
    found = [each.narrow(dim, k - 1, 1) for each in input.sort(dim=dim, stable=True)]
    values, indices = (each if keepdim else each.squeeze(dim) for each in found)
    return torch.return_types.kthvalue((values, indices))


@rule("median")
@composite
def _median(func: Any, input: Padded, dim: Optional[int] = None, keepdim: bool = False) -> Any:
    if dim is None:
        # The gradient is shared among the entries that are equal to it.
        middle = input.detach().reshape(-1).median(0)[0]
        if not input.requires_grad:
            return middle
        return middle + (input - input.detach())[input == middle].mean()
    values, indices = input.kthvalue((input.dims[dim] + 1) // 2, dim, keepdim)
    if input.dtype.is_floating_point:
        values = torch.where(input.isnan().any(dim, keepdim), math.nan, values)
    return torch.return_types.median((values, indices))


@rule("quantile")
@composite
def _quantile(
    func: Any, input: Padded, q: Any, dim: Optional[int] = None, keepdim: bool = False, interpolation: str = "linear"
) -> Any:
    if interpolation != "linear" or (keepdim and dim is None):
        no_rule("This form of quantile")
    ranked: Any = (input.reshape(-1) if dim is None else input.movedim(dim, 0)).sort(0)[0]
    place = torch.as_tensor(q, dtype=input.dtype, device=input.device) * apply("max", ranked.dims[0] - 1, 0)
    share = (place - place.floor()).view(-1, *[1] * (ranked.ndim - 1))
    below, above = (ranked.index_select(0, end.long().view(-1)) for end in (place.floor(), place.ceil()))
    result = torch.where(ranked.isnan().any(0), math.nan, below + share * (above - below))
    result = result.unsqueeze(axis_of(dim, input.ndim) + 1) if keepdim else result
    return result if place.ndim else result[0]


@rule("bucketize searchsorted")
def _search(func: Any, first: Padded, second: Padded, **options: Any) -> Padded:
    is_bucketize = func.__name__ == "bucketize"
    values, bounds = (first, second) if is_bucketize else (second, first)
    if bounds.ndim != 1 or not isinstance(values, Padded) or options.get("sorter") is not None:
        no_rule(f"This form of {func.__name__}")
    given = values.slots.contiguous(), filled(bounds, losing(bounds, False))
    places = func(*(given if is_bucketize else given[::-1]), **options).clamp(max=tensor_of(bounds.dims[0]))
    return like(values, places, facts=Facts((0, capacity(bounds.dims[0]))))
