"""Writing by index. Padding adds zero to entry 0, or else goes to a spare entry that is dropped."""

import math
from typing import Any, Optional, Tuple

import torch
from torch import Tensor

from padlight.lowering.counts import Scalar, Size, apply, capacity
from padlight.lowering.expressions import span_of
from padlight.lowering.indices import in_range, own_indices
from padlight.lowering.masks import agreed, expanded, filled, fitted, masked, resized
from padlight.lowering.rules.factories import full
from padlight.lowering.rules.gathers import size_along, within
from padlight.lowering.rules.pointwise import as_tensor, masked_fill
from padlight.lowering.rules.registry import RULES, axis_of, composite, no_rule, rule, scalar
from padlight.lowering.rules.slices import with_size
from padlight.lowering.rules.views import reshaped
from padlight.lowering.tensor import Facts, Operand, Padded, SizeLike, Stock, like


def _slots_that_fit(x: Padded, index: Padded, axis: int) -> torch.Tensor:
    within(x, index, axis)
    slots = x.slots if x.slots.size(axis) else resized(x.slots, axis, 1)
    for other, size in enumerate(index.slots.shape):
        slots = resized(slots, other, max(size, slots.size(other))) if other != axis else slots
    return slots


def _cut_to(x: Padded, slots: torch.Tensor) -> torch.Tensor:
    for axis, size in enumerate(x.slots.shape):
        slots = resized(slots, axis, size)
    return slots


@rule("scatter_add")
def scatter_add(func: Stock, input: Padded, dim: int, index: Padded, src: Padded) -> Padded:
    axis = axis_of(dim, input.ndim)
    src, places = within(src, index, -1), in_range(index, size_along(input, axis))
    # Even zeros are masked, as the mask tells a pass which entries it may leave out.
    terms = masked(src.slots, src.dims) if src.zeroed and src.dtype.is_floating_point else filled(src)
    slots = _cut_to(input, _slots_that_fit(input, index, axis).scatter_add(axis, places.slots, terms))
    most = min(index.facts.repeats if axis == input.ndim - 1 else math.inf, capacity(index.dims[axis]))
    bounds = span_of("add", input.facts.span, span_of("mul", src.facts.span, (0, most)))
    return like(input, slots, input.zeroed, Facts(bounds))


@rule("scatter_reduce")
def _scatter_reduce(
    func: Stock, input: Padded, dim: int, index: Padded, src: Padded, reduce: Optional[str], include_self: bool = True
) -> Padded:
    if reduce == "sum" and (include_self or (input.facts.span == (0, 0) and not input.requires_grad)):
        return scatter_add(func, input, dim, index, src)  # The form that passes and kernels know best.
    axis = axis_of(dim, input.ndim)
    src, spare = within(src, index, -1), input.slots.size(axis)
    wide, index = _slots_that_fit(input, index, axis), in_range(index, size_along(input, axis))
    wide, places = resized(wide, axis, spare + 1) if index.padded_axes else wide, filled(index, spare)
    if reduce is None:
        slots = wide.scatter(axis, places, src.slots)
    else:
        slots = wide.scatter_reduce(axis, places, src.slots, reduce, include_self=include_self)
    lows, highs = zip(input.facts.span, src.facts.span)
    is_a_choice = reduce in (None, "amax", "amin", "max", "min")
    return like(input, _cut_to(input, slots), input.zeroed, Facts((min(lows), max(highs))) if is_a_choice else Facts())


@rule("scatter")
def scatter(
    func: Stock,
    input: Padded,
    dim: int,
    index: Padded,
    src: Optional[Operand] = None,
    value: Any = None,
    reduce: Optional[str] = None,
) -> Padded:
    if not isinstance(src, Padded) or not src.ndim:
        src = expanded(as_tensor(value if src is None else src, input), index.dims)
    if reduce == "add":
        return scatter_add(func, input, dim, index, src)
    return _scatter_reduce(func, input, dim, index, src, reduce and "prod")


def _for_each_entry(
    x: Padded, dim: int, index: Padded, source: Operand, counts_back: bool = False
) -> Tuple[Padded, int, Padded, Padded]:
    """The arguments of the scatter that an ``index_`` function stands for, with an index that has been checked."""
    axis = axis_of(dim, x.ndim)
    index = in_range(index, size_along(x, axis), counts_back)
    index = reshaped(like(index, index.slots.long(), True, index.facts), [index.numel()])
    if isinstance(source, Padded) and source.ndim:
        index = fitted(index, [agreed(index.dims[0], source.dims[axis])])
    dims = with_size(x, axis, index.dims[0])
    spread = reshaped(index, [size if other == axis else 1 for other, size in enumerate(dims)])
    return x, axis, expanded(spread, dims), expanded(as_tensor(source, x), dims)


@rule("index_add")
def index_add(func: Stock, input: Padded, dim: int, index: Padded, source: Padded, alpha: Scalar = 1) -> Padded:
    source = source if type(alpha) is int and alpha == 1 else RULES["mul"](torch.mul, source, alpha)
    arguments = _for_each_entry(input, dim, index, source)
    with own_indices():
        return scatter_add(func, *arguments)


@rule("index_copy")
def _index_copy(func: Stock, input: Padded, dim: int, index: Padded, source: Any = None, **named: Padded) -> Padded:
    arguments = _for_each_entry(input, dim, index, next(iter(named.values()), source))
    with own_indices():
        return _scatter_reduce(func, *arguments, None)


@rule("index_fill")
def _index_fill(func: Stock, input: Padded, dim: int, index: Padded, value: Operand) -> Padded:
    """Fill through a mask, so that an index that is repeated hands ``value`` its gradient only once."""
    axis = axis_of(dim, input.ndim)
    arguments = _for_each_entry(full([size_along(input, axis)], 0, device=input.device), 0, index, 1, counts_back=True)
    with own_indices():
        marks = _scatter_reduce(func, *arguments, None)
    shape = [size if other == axis else 1 for other, size in enumerate(input.dims)]
    return masked_fill(func, input, reshaped(like(marks, marks.slots > 0), shape), value)


@rule("index_reduce")
def _index_reduce(
    func: Stock, input: Padded, dim: int, index: Padded, source: Padded, *args: object, **kwargs: object
) -> Padded:
    arguments = _for_each_entry(input, dim, index, source)
    with own_indices():
        return _scatter_reduce(func, *arguments, *args, **kwargs)


@rule("bincount")
@composite
def _bincount(func: Stock, input: Padded, weights: Any = None, minlength: SizeLike = 0) -> Tensor:
    if input.ndim != 1 or input.dtype.is_floating_point or input.dtype == torch.bool:
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    size = apply("max", RULES["max"](torch.max, input, empty=-1).item() + 1, scalar(minlength))
    weights = weights if weights is None or weights.dtype == torch.float32 else weights.double()
    weights = torch.ones_like(input, dtype=torch.long) if weights is None else weights
    return _zeros(size, weights).scatter_add(0, input.long(), weights)


def _zeros(size: Size, x: Tensor) -> Padded:
    return full([size], 0, dtype=x.dtype, device=x.device)


@rule("segment_reduce _segment_reduce")
@composite
def _segment_reduce(
    func: Stock, data: Padded, reduce: str, lengths: Any = None, offsets: Any = None, dim: int = 0, **options: Any
) -> Tensor:
    if axis_of(dim, data.ndim) or (offsets if lengths is None else lengths).ndim != 1:
        no_rule("A segment_reduce along another dimension than the first")
    if lengths is None:  # The rows before the first offset and after the last go to two groups that are dropped.
        offsets = in_range(offsets, apply("add", data.dims[0], 1))
        lengths = torch.cat([offsets[:1], offsets.diff(), data.dims[0] - offsets[-1:]])
        return _segment_reduce(func, data, reduce, lengths, **options).narrow(0, 1, offsets.dims[0] - 1).clone()
    owners = torch.repeat_interleave(lengths, output_size=data.dims[0])
    initial, reduce = options.get("initial"), {"amax": "max", "amin": "min"}.get(reduce, reduce)
    blank = {"sum": 0, "mean": math.nan, "max": -math.inf, "min": math.inf, "prod": 1}[reduce]
    start = data.new_full(with_size(data, 0, lengths.dims[0]), blank if initial is None else initial)
    owners = owners.view(-1, *[1] * (data.ndim - 1)).expand_as(data)
    name = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    return start.scatter_reduce(0, owners, data, name, include_self=reduce != "mean")
