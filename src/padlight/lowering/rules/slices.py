"""Parts of one dimension. A part that starts at a computed place, or counts from the end, is gathered."""

import functools
from typing import Any, List, Optional, Sequence, Tuple

import torch

from padlight.lowering.counts import Number, Size, apply, assume, capacity, decide, identical, pin, span, tensor_of
from padlight.lowering.indices import bounds_of_row
from padlight.lowering.masks import positions, resized, sealed
from padlight.lowering.rules.registry import Axes, Sizes, axes_of, axis_of, constant, no_rule, rule, scalar, sizes_in
from padlight.lowering.rules.views import reshaped
from padlight.lowering.tensor import Padded, SizeLike, Stock, with_strides
from padlight.lowering.writes import as_view, viewing


def with_size(x: Padded, axis: int, *sizes: Size) -> Tuple[Size, ...]:
    return (*x.dims[:axis], *sizes, *x.dims[axis + 1 :])


def taken(x: Padded, axis: int, index: torch.Tensor, size: Size) -> Padded:
    """The slots at ``index`` along ``axis``. Beyond ``size``, the index may point anywhere."""
    slots = x.slots.index_select(axis, index.clamp(min=0, max=x.slots.size(axis) - 1))
    return sealed(slots, with_size(x, axis, size), x.facts.of_a_part())


def part(x: Padded, axis: int, start: Size, length: Size, step: int = 1) -> Padded:
    if identical(length, x.dims[axis]) and identical(start, 0):
        return x
    if isinstance(start, Number):
        result = taken(x, axis, positions(length) * step + tensor_of(start), length)
    else:
        slots = resized(x.slots[(slice(None),) * axis + (slice(start, None, step),)], axis, capacity(length))
        is_fixed = not isinstance(length, Number) and not isinstance(x.dims[axis], Number)
        result = Padded(slots, with_size(x, axis, length), x.facts.of_a_part(), x.zeroed and is_fixed)
        if isinstance(length, Number):  # Real entries beyond the part have become its padding.
            result = sealed(slots, result.dims, result.facts)
    return with_strides(result, [*x.strides[:axis], apply("mul", x.strides[axis], step), *x.strides[axis + 1 :]])


def _place(given: Optional[SizeLike], size: Size, default: Size) -> Size:
    if given is None:
        return default
    given = scalar(given)
    is_negative = span(given)[0] < 0 and decide("lt", given, 0)
    return apply("max", given + size, 0) if is_negative else apply("min", given, size)


def sliced(x: Padded, axis: int, key: slice) -> Padded:
    size, step = x.dims[axis], constant(1 if key.step is None else key.step)
    if step < 1:
        raise ValueError("step must be greater than zero")
    start, stop = _place(key.start, size, 0), _place(key.stop, size, size)
    if type(key.start) is int and key.start >= 0:
        start = key.start  # If that is past the end, nothing is read.
    length = (apply("max", stop - start, 0) + (step - 1)) // step
    return part(x, axis, start, length, step)


def selected(x: Padded, axis: int, index: Size) -> Padded:
    size = x.dims[axis]
    is_negative = span(index)[0] < 0 and decide("lt", index, 0)
    place = index + size if is_negative else index
    if not (assume("le", 0, place) if is_negative else assume("lt", place, size)):
        raise IndexError(f"index {index} is out of bounds for dimension {axis} with size {size}")
    row = part(x, axis, place, 1)
    facts = x.facts.of_a_part()
    if axis == x.ndim - 1:  # Another dimension becomes the last.
        is_last = x.ndim == 1 and x.facts.is_sorted and identical(place, size - 1)
        facts = x.facts.of_entries()._replace(largest=x.facts.largest if is_last else None)
    facts = facts if axis else facts._replace(below=bounds_of_row(x, place))
    result = Padded(row.slots.squeeze(axis), with_size(x, axis), facts, x.zeroed)
    return with_strides(result, [*x.strides[:axis], *x.strides[axis + 1 :]])


@rule("select")
@viewing
def _select(func: Stock, input: Padded, dim: int, index: SizeLike) -> Padded:
    return selected(input, axis_of(dim, input.ndim), scalar(index))


@rule("narrow")
@viewing
def _narrow(func: Stock, input: Padded, dim: int, start: SizeLike, length: SizeLike) -> Padded:
    axis, start, length = axis_of(dim, input.ndim), scalar(start), scalar(length)
    start = start + input.dims[axis] if span(start)[0] < 0 and decide("lt", start, 0) else start
    if not (assume("le", 0, start) and assume("le", 0, length) and assume("le", start + length, input.dims[axis])):
        raise RuntimeError(f"start ({start}) + length ({length}) exceeds dimension size ({input.dims[axis]}).")
    return part(input, axis, start, length)


@rule("unbind")
def _unbind(func: Stock, input: Padded, dim: int = 0) -> Tuple[Padded, ...]:
    return tuple(_select(func, input, dim, index) for index in range(pin(input.dims[dim])))


def _pieces(x: Padded, dim: int, lengths: Sequence[Size]) -> Tuple[Padded, ...]:
    axis = axis_of(dim, x.ndim)
    if not (assume("eq", sum(lengths), x.dims[axis]) and all(assume("le", 0, length) for length in lengths)):
        raise RuntimeError(f"split expects the sizes {list(lengths)} to sum exactly to {x.dims[axis]}")
    starts = [sum(lengths[:number]) for number in range(len(lengths))]
    return tuple(as_view(x, lambda base, at=at: part(base, axis, *at)) for at in zip(starts, lengths))  # type: ignore[misc]


@rule("split split_with_sizes unsafe_split")
def _split(func: Stock, input: Padded, *given: Any, dim: int = 0, **sizes: Any) -> Tuple[Padded, ...]:
    each, dim = (*sizes.values(), *given, dim)[:2]
    if isinstance(each, (list, tuple)):
        return _pieces(input, dim, list(map(scalar, each)))
    size, each = input.dims[dim], scalar(each)
    if not assume("lt", 0, each):
        no_rule("Splitting into pieces without entries")
    count = max(pin(size // each if identical(size // each * each, size) else (size + each - 1) // each), 1)
    return _pieces(input, dim, [*[each] * (count - 1), size - each * (count - 1)])


@rule("chunk unsafe_chunk")
def _chunk(func: Stock, input: Padded, chunks: int, dim: int = 0) -> Tuple[Padded, ...]:
    size = input.dims[dim]
    each = size // chunks if identical(size % chunks, 0) else (size + chunks - 1) // chunks
    if not isinstance(size, Number) or identical(each * chunks, size) or not decide("lt", each * (chunks - 1), size):
        return _split(func, input, each, dim)
    return _pieces(input, dim, [*[each] * (chunks - 1), size - each * (chunks - 1)])


@rule("tensor_split")
def _tensor_split(func: Stock, input: Padded, sections: Sizes, dim: int = 0) -> Tuple[Padded, ...]:
    size = input.dims[dim]
    if isinstance(sections, int):
        return _pieces(input, dim, [(size + sections - 1 - number) // sections for number in range(sections)])
    ends = [None, *(_unbind(func, sections) if isinstance(sections, Padded) else sections), None]
    keys, axis = map(slice, ends, ends[1:]), axis_of(dim, input.ndim)
    return tuple(as_view(input, functools.partial(sliced, axis=axis, key=key)) for key in keys)


@rule("flip")
def _flip(func: Stock, input: Padded, *given: Axes, dims: Axes = None) -> Padded:
    chosen: List[int] = [axis_of(dim, input.ndim) for dim in sizes_in(given or [dims]) if input.ndim]
    fixed = [axis for axis in chosen if axis not in input.padded_axes]
    x = Padded(input.slots.flip(fixed), input.dims, input.facts.of_a_part(), input.zeroed)
    for axis in set(chosen) - set(fixed):
        x = taken(x, axis, tensor_of(x.dims[axis]) - 1 - positions(x.dims[axis]), x.dims[axis])
    return x


@rule("roll")
def _roll(func: Stock, input: Padded, shifts: Sizes, dims: Axes = None) -> Padded:
    x = reshaped(input, [input.numel()]) if dims in (None, (), []) else input
    for shift, axis in zip(shifts if isinstance(shifts, (list, tuple)) else [shifts], axes_of(dims, x.ndim)):
        size = x.dims[axis]
        x = taken(x, axis, (positions(size) - tensor_of(scalar(shift))) % tensor_of(apply("max", size, 1)), size)
    return reshaped(x, input.dims)
