"""New tensors of a padded size."""

import math
from typing import Any, Dict, List, Optional, Sequence, Union

import torch
from torch import Tensor
from torch.types import Device

from padlight.lowering.counts import Number, Size, apply, assume, identical, span, tensor_of
from padlight.lowering.masks import expanded, positions
from padlight.lowering.rules.conversions import cast, clone
from padlight.lowering.rules.joins import stack
from padlight.lowering.rules.pointwise import typed_full
from padlight.lowering.rules.registry import Dtype, Sizes, bounded, composite, rule, scalar, sizes_in
from padlight.lowering.state import lowering
from padlight.lowering.tensor import Facts, Operand, Padded, SizeLike, Stock, capacities

_FILLS = {"zeros": 0, "ones": 1, "empty": 0, "new": 0}  # An empty tensor may hold anything.


def of_kind(x: Padded, options: Dict[str, Any]) -> Dict[str, Any]:
    """The options of a factory that takes its dtype and device from ``x``."""
    given = {key: value for key, value in options.items() if value is not None and key != "memory_format"}
    return {"dtype": x.dtype, "device": x.device, **given}


def full(dims: Sequence[Size], value: Operand, **options: Any) -> Padded:
    value, requires_grad = scalar(value), options.pop("requires_grad", False)
    if any(isinstance(size, Number) for size in dims):
        options["device"] = lowering().device  # Where its masks are.
    if isinstance(value, Number):
        made = expanded(_tensor(torch.tensor, value, **options), dims)
        slots = made.slots.clone(memory_format=torch.contiguous_format)
    else:
        slots = typed_full(capacities(dims), value, **options)
    is_zero = identical(value, 0)
    facts = Facts(span(value), largest=value if all(span(size)[0] > 0 for size in dims) else None)
    return Padded(slots.requires_grad_() if requires_grad else slots, dims, facts, is_zero)


@rule("zeros ones empty")
def _filled_with(func: Stock, *sizes: Sizes, **options: object) -> Padded:
    dims, options["dtype"] = sizes_in(sizes, options), options.get("dtype") or torch.get_default_dtype()
    return full(dims, _FILLS[func.__name__], **options)


@rule("full")
def _full(func: Stock, size: Sequence[SizeLike], fill_value: Operand, **options: object) -> Padded:
    return full(sizes_in([size]), fill_value, **options)


@rule("zeros_like ones_like empty_like full_like")
def _like(func: Stock, input: Padded, fill_value: Any = None, **options: object) -> Padded:
    return full(input.dims, _FILLS.get(func.__name__[:-5], fill_value), **of_kind(input, options))


@rule("new_zeros new_ones new_empty new")
def _new(func: Stock, input: Padded, *sizes: Sizes, **options: object) -> Padded:
    return full(sizes_in(sizes, options), _FILLS[func.__name__.split("_")[-1]], **of_kind(input, options))


@rule("new_full")
def _new_full(func: Stock, input: Padded, size: Sequence[SizeLike], fill_value: Operand, **options: object) -> Padded:
    return full(sizes_in([size]), fill_value, **of_kind(input, options))


@rule("tensor as_tensor scalar_tensor asarray")
def _tensor(
    func: Stock,
    data: Union[Operand, List[Operand]],
    dtype: Dtype = None,
    device: Device = None,
    requires_grad: bool = False,
) -> Padded:
    if isinstance(data, Padded):
        x = cast(Tensor.to, data, dtype=dtype or data.dtype)
        return x if func is torch.as_tensor else clone(func, Padded(x.slots.detach(), x.dims, x.facts, x.zeroed))
    if isinstance(data, (list, tuple)):
        return stack(func, [_tensor(torch.tensor, item, dtype, device) for item in data])
    dtype = dtype or (torch.get_default_dtype() if isinstance(data, float) else None)
    made = tensor_of(data) if isinstance(data, Number) else typed_full((), data, dtype=dtype, device=lowering().device)
    slots = made.to(dtype or made.dtype)
    return Padded(slots, (), Facts(span(data), largest=data))


@rule("new_tensor")
def _new_tensor(func: Stock, input: Padded, data: Union[Operand, List[Operand]], **options: object) -> Tensor:
    items = data if isinstance(data, (list, tuple)) else [data]
    is_plain = not any(isinstance(item, (Number, Padded)) for item in items)
    return func(input.slots, data, **options) if is_plain else _tensor(torch.tensor, data, **of_kind(input, options))


@rule("arange")
def arange(func: Stock, *given: Operand, **options: Any) -> Padded:
    names = ("end",) if len(given) == 1 and "end" not in options else ("start", "end", "step")
    bounds = {"start": 0, "step": 1, **dict(zip(names, given)), **options}
    start, end, step = (scalar(bounds[name]) for name in ("start", "end", "step"))
    is_integer = all(isinstance(number, int) for number in (start, end, step))
    steps = (end - start + step - 1) // step if is_integer and span(step)[0] > 0 else math.ceil((end - start) / step)
    if is_integer and identical((end - start) // step * step, end - start):
        steps = (end - start) // step
    if is_integer and not assume("le", 0, (end - start) * step):
        raise RuntimeError("upper bound and lower bound inconsistent with step sign")
    size = bounded(apply("max", steps, 0))
    slots = positions(size) if is_integer else positions(size).double()
    if not (identical(start, 0) and identical(step, 1)):
        slots = slots * tensor_of(step) + tensor_of(start)
    slots = slots.to(options.get("dtype") or (torch.long if is_integer else torch.get_default_dtype()))
    if span(step)[0] <= 0 or not is_integer:
        return Padded(slots, [size])
    last = start + (size - 1) * step
    largest = last if span(size)[0] > 0 or identical(start - step, -1) else None
    return Padded(slots, [size], Facts((span(start)[0], span(end)[1] - 1), 1, largest, True, (end,)))


@rule("linspace")
@composite
def _linspace(func: Stock, start: Operand, end: Operand, steps: Size, dtype: Dtype = None, **options: object) -> Tensor:
    """Count each entry from the nearer end, as torch does, so that both ends are exact."""
    start, end = (scalar(each) for each in (start, end))
    if dtype is not None and not dtype.is_floating_point:
        start, end = apply("trunc", start), apply("trunc", end)
    places, step = arange(torch.arange, steps, dtype=torch.float64), (end - start) / apply("max", steps - 1, 1)
    is_early = places < apply("max", steps // 2, 1)
    values = torch.where(is_early, start + places * step, end - (steps - 1 - places) * step)
    return values.to(dtype or torch.get_default_dtype())


@rule("eye")
def _eye(func: Stock, n: SizeLike, m: Optional[SizeLike] = None, dtype: Dtype = None, **options: object) -> Padded:
    dims = sizes_in([n, n if m is None else m])
    capacities(dims)
    slots = positions(dims[0])[:, None] == positions(dims[1])
    return Padded(slots.to(dtype or torch.get_default_dtype()), dims, Facts((0, 1)))


@rule("triu_indices tril_indices")
@composite
def _triangle(func: Stock, row: Size, col: Size, offset: int = 0, **options: object) -> Tensor:
    above = arange(torch.arange, col) - arange(torch.arange, row)[:, None]
    pairs = (above >= offset if func.__name__ == "triu_indices" else above <= offset).nonzero().t()
    return pairs.to(options.get("dtype") or torch.long)
