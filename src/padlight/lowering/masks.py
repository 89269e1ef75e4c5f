"""What rules are made of: masks of real entries, filling and sealing, and making sizes agree."""

from typing import List, Optional, Sequence, Tuple, Union

import torch
from torch import Tensor

from padlight.lowering.counts import (
    Number,
    Size,
    apply,
    assume,
    capacity,
    hint,
    identical,
    key_of,
    learned_capacity,
    new_leaf,
    tensor_of,
)
from padlight.lowering.state import ADD_A_RULE, lowering, refuse
from padlight.lowering.strides import Dims
from padlight.lowering.tensor import Facts, Padded, capacities, same_dims

_MANY_PAIRS = 1 << 14  # Of a mask over pairs of rows, which tends to select few, so that its capacity is learned.


def positions(size: Size) -> Tensor:
    """Return ``arange`` over the slots of a dimension of this size."""
    slots, state = capacity(size), lowering()
    return state.memo(("positions", slots), lambda: torch.arange(slots, device=state.device))


def along(vector: Tensor, axis: int, ndim: int) -> Tensor:
    """Reshape ``vector`` so that it broadcasts along ``axis`` of a tensor with ``ndim`` dimensions."""
    return vector.view(-1, *[1] * (ndim - axis - 1)) if axis < ndim - 1 else vector


def real_entries(dims: Sequence[Size], axes: Optional[Sequence[int]] = None) -> Optional[Tensor]:
    """A mask that broadcasts to the slots, for the padding along ``axes``. None if there is none."""
    padded = [a for a, size in enumerate(dims) if isinstance(size, Number) and (axes is None or a in axes)]

    def make() -> Tensor:
        size, others = dims[padded[0]], real_entries(dims, padded[1:])
        flags = lowering().memo(("real", key_of(size)), lambda: positions(size) < tensor_of(size))
        mask = along(flags, padded[0], len(dims))
        return mask if others is None else mask & others

    key = ("mask", *((len(dims) - axis, key_of(dims[axis])) for axis in padded))
    return lowering().memo(key, make) if padded else None


def masked(
    slots: Tensor, dims: Sequence[Size], value: Union[Tensor, float] = 0, axes: Optional[Sequence[int]] = None
) -> Tensor:
    """Return ``slots`` with ``value`` in place of the padding along ``axes``, or along all padded dimensions."""
    mask = real_entries(dims, axes)
    if mask is None:
        return slots
    if slots.dtype == torch.bool:
        return slots | ~mask if value else slots & mask
    return torch.where(mask if mask.device == slots.device else mask.to(slots.device), slots, value)


def filled(x: Padded, value: Union[Tensor, float] = 0, axes: Optional[Sequence[int]] = None) -> Tensor:
    """Return the slots of ``x`` with ``value`` as the padding along ``axes``.

    A rule calls this before it reads padding.
    """
    is_zero = not isinstance(value, Tensor) and value == 0
    if not x.padded_axes or (is_zero and x.zeroed):
        return x.slots
    if is_zero and x.with_zeros is not None and (torch.is_grad_enabled() or not x.requires_grad):
        return x.with_zeros
    if x.narrow_slots is not None:
        return masked(x.narrow_slots, x.dims, value, axes).expand(x.slots.shape)
    result = masked(x.slots, x.dims, value, axes)
    is_whole = axes is None or set(x.padded_axes) <= set(axes)
    if is_zero and is_whole and result.requires_grad == x.requires_grad:
        x.with_zeros = result
    return result


def sealed(slots: Tensor, dims: Sequence[Size], facts: Facts = Facts(), zeroed: bool = False) -> Padded:  # noqa: B008
    """Wrap a result whose padding was made from real entries or weights, so that it hands them no gradient."""
    if slots.requires_grad:
        return Padded(masked(slots, dims), dims, facts, zeroed=True)
    return Padded(slots, dims, facts, zeroed)


def resized(slots: Tensor, axis: int, size: int) -> Tensor:
    """Cut ``slots`` to ``size`` along ``axis``, or extend them with zeros."""
    missing = size - slots.size(axis)
    if missing > 0:
        return torch.cat([slots, slots.new_zeros(*slots.shape[:axis], missing, *slots.shape[axis + 1 :])], axis)
    return slots.narrow(axis, 0, size) if missing else slots


def fitted(x: Padded, dims: Sequence[Size]) -> Padded:
    """``x`` under sizes that are known to be equal to its own, but may have other capacities."""
    if same_dims(x.dims, dims):
        return x
    slots = x.slots
    for axis, size in enumerate(dims):
        slots = resized(slots, axis, capacity(size))
    result = Padded(slots, dims, x.facts, x.zeroed)
    result.is_learned, result.strides = x.is_learned, x.strides
    return result


def _plainest(first: Size, second: Size) -> Size:
    def rank(size: Size) -> Tuple[int, int]:
        return (0, 0) if not isinstance(size, Number) else (2 - size.expression.on_host, capacity(size))

    return min(first, second, key=rank)


def agreed(first: Size, second: Size) -> Size:
    """Return the size that two dimensions must share, with a guard if they are not equal in every batch."""
    if not identical(first, second) and not assume("eq", first, second):
        raise RuntimeError(f"The sizes {first} and {second} must match.")
    return _plainest(first, second)


def broadcast_dims(*shapes: Sequence[Size]) -> Dims:
    """Broadcast shapes as torch does, for sizes that may be symbolic."""
    dims: List[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(dims) - len(shape)):
            known = dims[axis]
            if identical(known, 1) or identical(size, 1):
                dims[axis] = size if identical(known, 1) else known
            elif identical(known, size) or assume("eq", known, size):
                dims[axis] = _plainest(known, size)
            else:
                dims[axis] = agreed(size, size) if assume("eq", known, 1) else known if agreed(size, 1) else size
    return tuple(dims)


def aligned(x: Padded, dims: Sequence[Size]) -> Padded:
    """``x`` with each size either 1 or that of the ``dims`` that it broadcasts to."""
    wanted = zip(x.dims, dims[len(dims) - x.ndim :])
    return fitted(
        x,
        [
            to if identical(size, to) or (not identical(size, 1) and assume("eq", size, to)) else agreed(size, 1)
            for size, to in wanted
        ],
    )


def spreads_over_padding(x: Padded, dims: Sequence[Size]) -> bool:
    own = (1,) * (len(dims) - x.ndim) + x.dims
    return any(isinstance(size, Number) and not isinstance(mine, Number) for mine, size in zip(own, dims))


def expanded(x: Padded, dims: Sequence[Size]) -> Padded:
    """Broadcast ``x`` to ``dims``, without letting the new padding hand it a gradient."""
    x = aligned(x, dims)
    if same_dims(x.dims, dims):
        return x
    narrow, zeroed = x.slots if x.narrow_slots is None else x.narrow_slots, x.zeroed
    if spreads_over_padding(x, dims):
        zeroed = narrow.requires_grad and torch.is_grad_enabled()
        narrow = masked(narrow, dims) if zeroed else narrow
    result = Padded(narrow.expand(capacities(dims, 1)), dims, x.facts.of_entries(), zeroed)
    result.narrow_slots = narrow
    kept = [
        stride if identical(own, size) else 0 for own, size, stride in zip(x.dims[::-1], dims[::-1], x.strides[::-1])
    ]
    result.strides = (*[0] * (len(dims) - x.ndim), *kept[::-1])
    result.is_learned = x.is_learned
    return result


def compacted(flags: Tensor) -> Tuple[Tensor, Tensor]:
    """The positions of a vector's True entries, followed by zeros, and how many they are."""
    size, ranks = len(flags), flags.long().cumsum(0)
    places = torch.where(flags, ranks - 1, size)
    return ranks.new_zeros(size + 1).scatter(0, places, positions(size))[:size], ranks[-1]


def true_entries(mask: Padded) -> Padded:
    """The positions of a mask's True entries among its flattened slots."""

    def make() -> Padded:
        slots, whole = mask.slots.numel(), mask.numel()
        facts = Facts((0, slots - 1), 1)
        if (mask.facts.span == (1, 1) and mask.ndim == 1) or not slots:
            return Padded(positions(whole), [whole], facts)
        places, total = compacted(filled(mask).reshape(-1))
        is_whole = mask.facts.span == (1, 1)
        count = whole if is_whole else new_leaf(total, (0, capacity(whole)), is_learned=mask.is_learned, at_most=whole)
        if not is_whole and len(mask.padded_axes) > 1 and slots >= _MANY_PAIRS and lowering().learned is not None:
            fewer = learned_capacity(count, 2 * hint(count) + _MANY_PAIRS // 64, slots / 2)
            count = count if fewer is None else apply("min", count, fewer)
        return Padded(resized(places, 0, capacity(count)), [count], facts, zeroed=True)

    return lowering().memo(("true entries", mask.token), make)


def static(size: Size, what: str) -> int:
    """Return ``size`` if it is fixed, and otherwise refuse ``what``, which has no rule along a padded dimension."""
    if isinstance(size, Number):
        remedy = f"Apply it along a dimension of fixed size, or {ADD_A_RULE}"
        refuse(f"{what} has no rule along a dimension of size {size}", remedy)
    return size
