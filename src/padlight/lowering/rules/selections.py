"""Results whose size depends on values. Each gets a count of its own, and the capacity of what it selects from."""

from typing import Any, List, Optional, Sequence

import torch
from torch import Tensor

from padlight.lowering.counts import Size, apply, assume, capacity, identical
from padlight.lowering.indices import own_indices
from padlight.lowering.masks import agreed, along, filled, positions, true_entries
from padlight.lowering.requirements import require
from padlight.lowering.rules.factories import arange
from padlight.lowering.rules.joins import stack
from padlight.lowering.rules.registry import Results, axis_of, composite, no_rule, rule, scalar
from padlight.lowering.state import lowering
from padlight.lowering.tensor import Facts, Operand, Padded, SizeLike, Stock, capacities, like, with_strides, wrapped


def coordinates(places: Padded, dims: Sequence[Size]) -> List[Padded]:
    """For positions among flattened slots, the index along each dimension. It is looked up, as an IPU cannot divide."""
    if len(dims) == 1:
        return [like(places, places.slots, places.zeroed, places.facts)]
    grids = (along(positions(size), axis, len(dims)).expand(capacities(dims)) for axis, size in enumerate(dims))
    found = (grid.reshape(-1).index_select(0, filled(places)) for grid in grids)
    return [like(places, index, True, Facts((0, capacity(size) - 1))) for index, size in zip(found, dims)]


@rule("nonzero argwhere")
def _nonzero(func: Stock, input: Padded, as_tuple: bool = False) -> Results:
    mask = input
    if input.dtype != torch.bool:
        mask = lowering().memo(("nonzero", input.token), lambda: like(input, input.slots != 0))
        mask.is_learned = input.is_learned
    indices = coordinates(true_entries(mask), mask.dims)
    return tuple(indices) if as_tuple else with_strides(stack(func, indices, 1), (1, indices[0].dims[0]))


@rule("masked_select")
@composite
def _masked_select(func: Stock, input: Padded, mask: Padded) -> Tensor:
    x, chosen = torch.broadcast_tensors(input, mask)
    return x[chosen]


@rule("masked_scatter")
@composite
def _masked_scatter(func: Stock, input: Padded, mask: Padded, source: Padded) -> Tensor:
    x, chosen = torch.broadcast_tensors(input, mask)
    message = "masked_scatter has {value} entries to set, and a source of only {size}"
    require(chosen.sum() <= source.numel(), RuntimeError, message, chosen.sum(), source.numel())
    ranks = (chosen.reshape(-1).cumsum(0) - 1).clamp(0, source.numel()).view(x.shape)
    with own_indices():
        return torch.where(chosen, torch.cat([source.reshape(-1), source.new_zeros(1)])[ranks], x)


@composite
def _distinct(x: Any, consecutive: bool, return_inverse: bool, return_counts: bool, dim: Optional[int]) -> Results:
    rows = x.reshape(-1, 1) if dim is None else x.movedim(dim, 0).unsqueeze(-1).flatten(1)
    if dim is not None and not assume("lt", 0, rows.dims[1]):
        no_rule("unique over rows without entries")
    order = arange(torch.arange, rows.dims[0])
    for column in () if consecutive else reversed(rows.unbind(1)):
        order = order[column[order].sort(stable=True)[1]]
    ranked = rows[order]
    is_first = (ranked != ranked.roll(1, 0)).any(1) | (arange(torch.arange, rows.dims[0]) == 0)
    firsts = order[is_first]
    results = [x.reshape(-1)[firsts] if dim is None else x.index_select(dim, firsts)]
    groups = is_first.cumsum(0) - 1
    inverse: Any = torch.zeros_like(groups).scatter(0, order, groups).view(x.shape if dim is None else -1)
    last = firsts.dims[0] - 1
    results += [like(inverse, inverse.slots, facts=Facts((0, capacity(last + 1) - 1), largest=last))] * return_inverse
    results += [torch.zeros_like(firsts).scatter_add(0, groups, torch.ones_like(groups))] * return_counts
    return tuple(results) if len(results) > 1 else results[0]


@rule("unique", torch.unique)
def _unique(
    func: Stock,
    input: Padded,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: Optional[int] = None,
) -> Results:
    return _distinct(input, False, return_inverse, return_counts, dim)


@rule("unique_consecutive", torch.unique_consecutive)
def _unique_consecutive(
    func: Stock, input: Padded, return_inverse: bool = False, return_counts: bool = False, dim: Optional[int] = None
) -> Results:
    return _distinct(input, True, return_inverse, return_counts, dim)


@rule("repeat_interleave")
@composite
def _repeat_interleave(
    func: Stock,
    input: Padded,
    repeats: Optional[SizeLike] = None,
    dim: Optional[int] = None,
    output_size: Optional[SizeLike] = None,
) -> Tensor:
    if repeats is None:
        return group_of_each(input, output_size)
    x, axis = (input.reshape(-1), 0) if dim is None else (input, axis_of(dim, input.ndim))
    if isinstance(repeats, Padded) and repeats.ndim and not identical(repeats.dims[0], 1):
        return x.index_select(axis, group_of_each(repeats.expand(x.size(axis)), output_size))
    if not assume("le", 0, scalar(repeats)):
        raise RuntimeError("repeats can not be negative")
    if output_size is not None:
        agreed(scalar(output_size), x.size(axis) * scalar(repeats))
    sizes = [-1] * (x.ndim + 1)
    sizes[axis + 1] = scalar(repeats)
    return x.unsqueeze(axis + 1).expand(sizes).flatten(axis, axis + 1).clone()


def group_of_each(lengths: Any, total: Any) -> Padded:
    """For groups of these ``lengths``, the group of each entry."""
    lengths = wrapped(lengths)
    if lengths.facts.span[0] < 0:
        require(
            lengths >= 0, RuntimeError, "repeat_interleave got {value} repeats, but they can not be negative", lengths
        )
    if total is not None:
        total, found = scalar(total), lengths.sum()
        if type(total) is int and total and not assume("lt", 0, lengths.dims[0]):  # Torch would ignore it.
            no_rule("An output_size for no repeats")
        require(found == total, RuntimeError, "repeat_interleave makes {value} entries, not {size}", found, total)
    total = lengths.sum().item() if total is None else total
    ends = lengths.long().cumsum(0).clamp(0, total)
    with own_indices():
        marks = ends.new_zeros(total + 1).scatter_add(0, ends, torch.ones_like(ends))
    owners = wrapped(marks.cumsum(0)[:total].clamp(max=apply("max", lengths.dims[0] - 1, 0)).to(lengths.dtype))
    return like(owners, owners.slots, facts=Facts((0, capacity(lengths.dims[0]) - 1), lengths.facts.span[1]))


@rule("isin")
@composite
def _isin(
    func: Stock, elements: Operand, test_elements: Padded, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    found = (torch.as_tensor(elements).unsqueeze(-1) == torch.as_tensor(test_elements).reshape(-1)).any(-1)
    return ~found if invert else found


@rule("_convert_indices_from_coo_to_csr")
@composite
def _index_to_pointers(func: Stock, input: Padded, size: Size, out_int32: bool = False) -> Tensor:
    counts = input.new_zeros(size + 1)
    if not identical(size, 0):  # A trace for no rows may be replayed on some, before its guards are checked.
        counts = counts.scatter_add(0, input + 1, torch.ones_like(input))
    ptr: Any = counts.cumsum(0).to(torch.int32 if out_int32 else torch.long)
    lowering().memos["index of", ptr.token] = like(input, input.slots, input.zeroed, input.facts)  # For searches.
    return ptr
