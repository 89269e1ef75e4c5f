"""``x[key]`` and ``x[key] = value``, in terms of slices, gathers and scatters."""

from typing import Any, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import torch

from padlight.lowering.counts import Size, identical, product
from padlight.lowering.indices import in_range
from padlight.lowering.masks import agreed, broadcast_dims, expanded, filled, fitted, resized, true_entries
from padlight.lowering.rules.gathers import flat_index, rows_at
from padlight.lowering.rules.pointwise import as_tensor, masked_fill
from padlight.lowering.rules.registry import RULES, composite, is_mask, rule, scalar
from padlight.lowering.rules.selections import coordinates
from padlight.lowering.rules.slices import selected, sliced
from padlight.lowering.rules.views import permuted, reshaped
from padlight.lowering.state import lowering
from padlight.lowering.tensor import Facts, Operand, Padded, Stock, capacities, like
from padlight.lowering.writes import as_view, write


class _Key(NamedTuple):
    basic: List[Any]  # With a whole slice for each dimension that a tensor indexes.
    axes: List[int]  # Those dimensions, in the result of `basic`.
    tensors: List[Padded]


def _parsed(x: Padded, key: Any) -> _Key:
    is_nested = isinstance(key, list) and any(isinstance(item, (slice, list, tuple, Padded)) for item in key)
    items = [_item(x, item) for item in (key if isinstance(key, tuple) or is_nested else [key])]
    used = sum(item.ndim if is_mask(item) else 1 for item in items if item is not None and item is not ...)
    if used > x.ndim:
        raise IndexError(f"too many indices for tensor of dimension {x.ndim}")
    parsed, axis = _Key([], [], []), 0
    for item in items:
        is_tensor = isinstance(item, Padded)
        width = x.ndim - used if item is ... else item.ndim if is_mask(item) else int(not isinstance(item, int))
        parsed.basic.extend([slice(None)] * width if is_tensor or item is ... else [item])
        if is_tensor:
            parsed.axes.extend(range(axis, axis + width))
            parsed.tensors.append(item)
        axis += width
    return parsed


def _item(x: Padded, item: Any) -> Any:
    if isinstance(item, (list, tuple, range, np.ndarray)):
        if any(isinstance(part, Padded) or type(part).__name__ == "Count" for part in item):
            return RULES["tensor"](torch.tensor, list(item), device=x.device)
        values = np.asarray(item) if len(item) else np.zeros(0, np.int64)
        made = torch.tensor(values.tolist(), dtype=torch.bool if values.dtype == bool else torch.long, device=x.device)
        return Padded(made, made.shape, Facts((int(values.min(initial=0)), int(values.max(initial=0)))))
    if isinstance(item, bool) or (is_mask(item) and not item.ndim):
        raise NotImplementedError("A single boolean as an index has no rule for padded tensors.")
    if isinstance(item, Padded) and not item.ndim:
        return scalar(item)
    if isinstance(item, Padded) and item.dtype == torch.uint8:
        return like(item, item.slots.bool())
    return int(item) if isinstance(item, np.integer) else item


def _basic(x: Padded, key: Sequence[Any]) -> Padded:
    axis = 0
    for item in key:
        if item is None:
            x = reshaped(x, [*x.dims[:axis], 1, *x.dims[axis:]])
        else:
            x = sliced(x, axis, item) if isinstance(item, slice) else selected(x, axis, item)
        axis += item is None or isinstance(item, slice)
    return x


class _Rows(NamedTuple):
    """A tensor whose indexed dimensions are flattened into one, and the index into that."""

    x: Padded
    axis: int
    places: Padded
    order: List[int]
    dims: Sequence[Size]  # Of the tensor in that order, before flattening.


def _as_rows(x: Padded, key: _Key) -> _Rows:
    axes = key.axes
    first = axes[0] if axes == list(range(axes[0], axes[-1] + 1)) else 0
    others = [axis for axis in range(x.ndim) if axis not in axes]
    order = [*others[:first], *axes, *others[first:]]
    x = permuted(x, order)
    sizes = x.dims[first : first + len(axes)]

    def of_mask(mask: Padded, start: int) -> Padded:
        own = sizes[start : start + mask.ndim]
        for size, other in zip(mask.dims, own):
            agreed(size, other)
        # In a vector, the places do not depend on the capacity.
        return true_entries(mask if mask.ndim == 1 else fitted(mask, own))

    if len(key.tensors) == 1 and is_mask(key.tensors[0]):
        index = of_mask(key.tensors[0], 0)
    else:
        indices: List[Padded] = []
        for tensor in key.tensors:
            places = of_mask(tensor, len(indices)) if is_mask(tensor) else None
            own = sizes[len(indices) : len(indices) + tensor.ndim]
            indices += [tensor] if places is None else coordinates(places, own)
        given = {id(tensor) for tensor in key.tensors}
        shape = broadcast_dims(*(each.dims for each in indices))
        parts = [
            in_range(expanded(each, shape), size, counts_back=True) if id(each) in given else expanded(each, shape)
            for each, size in zip(indices, sizes)
        ]
        index = flat_index(parts, sizes)
    if len(axes) == 1:
        return _Rows(x, first, index, order, x.dims)
    dims = (*x.dims[:first], product(capacities(sizes)), *x.dims[first + len(axes) :])
    return _Rows(Padded(x.slots.reshape(capacities(dims)), dims, Facts(x.facts.span)), first, index, order, x.dims)


def _by_flag(x: Padded, key: object) -> Tuple[Padded, object]:
    """One flag as the key selects all of ``x`` or nothing, along a new dimension."""
    if not isinstance(key, Padded) or not is_mask(key) or key.ndim:
        return x, key
    mask = lowering().memo(("flag", key.token), lambda: Padded(key.slots.reshape(1), [1]))
    mask.is_learned = key.is_learned
    return as_view(x, lambda base: _basic(base, [None])), mask


@rule("__getitem__")
def _getitem(func: Stock, input: Padded, key: object) -> Padded:
    input, key = _by_flag(input, key)
    known = lowering().memos.get(("masked rows", input.token, key.token)) if isinstance(key, Padded) else None
    if known is not None and known.requires_grad == input.requires_grad:
        return like(known, known.slots.clone(), known.zeroed)
    parsed = _parsed(input, key)
    if not parsed.tensors:
        return as_view(input, lambda base: _basic(base, parsed.basic))
    x, axis, index, _, _ = _as_rows(_basic(input, parsed.basic), parsed)
    return rows_at(x, axis, filled(index), index.dims, index.facts.repeats)


def _put(x: Padded, key: _Key, value: Operand, accumulate: bool = False) -> Padded:
    value = as_tensor(value, x)
    if len(key.tensors) == 1 and is_mask(key.tensors[0]) and not accumulate and identical(value.numel(), 1):
        mask = key.tensors[0]
        mask = fitted(mask, [agreed(size, x.dims[axis]) for size, axis in zip(mask.dims, key.axes)])
        return masked_fill(
            torch.masked_fill, x, reshaped(mask, [*mask.dims, *[1] * (x.ndim - 1 - key.axes[-1])]), reshaped(value, ())
        )
    rows, axis, index, order, dims = _as_rows(x, key)
    value = _spread(value, (*rows.dims[:axis], *index.dims, *rows.dims[axis + 1 :]))
    size = rows.slots.size(axis)
    shape = (*rows.slots.shape[:axis], index.slots.numel(), *rows.slots.shape[axis + 1 :])
    if accumulate:
        places = filled(index).long().reshape(-1, *[1] * (len(shape) - 1 - axis)).expand(shape)
        slots = rows.slots.scatter_add(axis, places, filled(value).reshape(shape))
    else:
        wide = resized(rows.slots, axis, size + 1).movedim(axis, 0)
        entries = value.slots.reshape(shape).movedim(axis, 0)
        slots = wide.index_put((filled(index, size).reshape(-1),), entries)[:size].movedim(0, axis)
    lows, highs = zip(x.facts.span, value.facts.span)
    result = Padded(slots.reshape(capacities(dims)), dims, Facts() if accumulate else Facts((min(lows), max(highs))))
    return permuted(result, [order.index(axis) for axis in range(x.ndim)])


def _spread(value: Padded, dims: Sequence[Size]) -> Padded:
    """Broadcast an assigned ``value`` to ``dims``. As in torch, it may have further leading dimensions of size 1."""
    return expanded(reshaped(value, value.dims[max(value.ndim - len(dims), 0) :]), dims)


@rule("__setitem__")
def _setitem(func: Stock, input: Padded, key: object, value: Operand) -> None:
    input, key = _by_flag(input, key)
    parsed = _parsed(input, key)
    is_whole = all(isinstance(item, slice) and item.start is item.stop is item.step is None for item in parsed.basic)
    target = input if is_whole else as_view(input, lambda base: _basic(base, parsed.basic))
    new = _put(target, parsed, value) if parsed.tensors else _spread(as_tensor(value, input), target.dims)
    new.is_learned |= any(getattr(source, "is_learned", False) for source in (value, *parsed.tensors))
    write(target, new)


@rule("index_put")
def _index_put(
    func: Stock, input: Padded, indices: Sequence[Optional[Padded]], values: Padded, accumulate: bool = False
) -> Padded:
    return _put(input, _parsed(input, tuple(indices)), values, accumulate)


@rule("put")
@composite
def _put_flat(func: Stock, input: Padded, index: Padded, source: Padded, accumulate: bool = False) -> torch.Tensor:
    agreed(index.numel(), source.numel())
    return input.reshape(-1).index_put((index.reshape(-1),), source.reshape(-1), accumulate).view(input.shape)
