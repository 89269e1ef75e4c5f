"""Checking an index against the real size of its dimension. A kernel knows only the slots, and cannot name a line."""

from contextvars import ContextVar
from typing import ContextManager, Optional, Sequence

import torch
from torch import Tensor

from padlight.lowering.counts import Number, Size, apply, assume, capacity, key_of, span, tensor_of
from padlight.lowering.masks import masked
from padlight.lowering.requirements import require
from padlight.lowering.state import lowering
from padlight.lowering.tensor import Dims, Facts, Padded, like
from padlight.utils.patching import assigned

_BEYOND_ALL_SLOTS = 2**30
_ARE_OWN: ContextVar[bool] = ContextVar("padlight_own_indices", default=False)


class OutOfBoundsError(IndexError, RuntimeError, ValueError):
    """An index or a label is out of bounds. Torch and PyG raise any of these, by operator, shape and version."""


def own_indices() -> ContextManager[None]:
    """Make a block whose indices a rule has computed, and which are not checked.

    They must lie within the slots. They may read padding, such as entry 0 of no rows, if the rule drops the result.
    """
    return assigned(_ARE_OWN, True)


def in_range(index: Padded, size: Size, counts_back: bool = False, ignored: Optional[int] = None) -> Padded:
    """Require each real entry to be an index into ``size``. The result is safe for a kernel, with zeros as padding.

    With ``counts_back``, a negative one counts from the last real entry. An ``ignored`` label is left as it is.
    """
    index = index if index.slots.numel() or index.dtype == torch.int32 else like(index, index.slots.long())
    if index.dtype not in (torch.int64, torch.int32):
        raise IndexError(f"An index must be of dtype int64 or int32, not {index.dtype}.")
    counts_back = counts_back and index.facts.span[0] < 0
    is_checked = lowering().is_guarded and not _ARE_OWN.get() and index.slots.numel() and not _is_proven(index, size)

    def make() -> Padded:
        given = index.slots if index.narrow_slots is None else index.narrow_slots
        places = given if index.zeroed else masked(given, index.dims)
        if counts_back:
            places = torch.where(places < 0, places + tensor_of(size), places).to(index.dtype)
        if is_checked:
            places = _required(index, places, size, ignored)
        is_expanded = places.shape != index.slots.shape
        facts = Facts((0, capacity(size) - 1)) if counts_back else index.facts
        result = like(index, places.expand(index.slots.shape) if is_expanded else places, True, facts)
        result.narrow_slots = places if is_expanded else None
        result.is_learned = index.is_learned
        return result

    return lowering().memo(("in range", index.token, key_of(size), counts_back, ignored, bool(is_checked)), make)


def is_sorted(index: Padded) -> bool:
    """Return whether a vector ascends. Unless that is known, it is assumed, and checked after each replay."""
    return index.facts.is_sorted or assume("eq", (index[1:] < index[:-1]).sum().item(), 0)


def note_rows(x: Padded, sizes: Sequence[Optional[Size]]) -> None:
    """Note that each row of ``x`` holds indices into a size of its own, as those of a bipartite graph do."""
    for row, size in enumerate(sizes):
        lowering().memos["row below", x.token, row] = () if size is None else (size,)


def bounds_of_row(x: Padded, row: Size) -> Dims:
    """The ``Facts.below`` of ``x[row]``."""
    return lowering().memos.get(("row below", x.token, key_of(row)), x.facts.below)


def _is_proven(index: Padded, size: Size) -> bool:
    """Whether the bounds show it for every batch. A graph without a report may get batches that no loader made."""
    (low, high), largest = index.facts.span, index.facts.largest
    ends = [
        *([] if largest is None else [largest + 1]),
        *(() if lowering().requirements is None else index.facts.below),
    ]
    return low >= 0 and (high < span(size)[0] or any(span(apply("sub", size, end))[0] >= 0 for end in ends))


def _required(index: Padded, places: Tensor, size: Size, ignored: Optional[int]) -> Tensor:
    safe = places.clamp(0, max(capacity(size) - 1, 0))
    safe = safe if ignored is None else torch.where(places == ignored, places, safe)
    holds = safe == places
    if isinstance(size, Number) or not size:
        is_real = places < tensor_of(size)
        holds = masked(holds & (is_real if ignored is None else is_real | (places == ignored)), index.dims, True)
    if lowering().requirements is None:  # Nobody reads a report, so the kernel has to raise.
        return torch.where(holds, places, _BEYOND_ALL_SLOTS)
    message = "Index {value} is out of bounds for a dimension of size {size}"
    message = message if ignored is None else "Label {value} is out of bounds for {size} classes"
    require(holds, OutOfBoundsError, message, index if index.narrow_slots is None else index.narrow_slots, size)
    return safe
