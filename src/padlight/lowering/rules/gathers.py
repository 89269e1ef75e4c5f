"""Reading by index. Padding reads entry 0, and hands it no gradient."""

import math
from typing import Any, Sequence

import torch

from padlight.lowering.counts import Number, Size, assume, capacity, identical, product, tensor_of
from padlight.lowering.masks import broadcast_dims, expanded, filled, fitted, resized, sealed
from padlight.lowering.rules.registry import axis_of, composite, no_rule, rule
from padlight.lowering.rules.slices import with_size
from padlight.lowering.tensor import Facts, Padded, capacities, like


def rows_at(x: Padded, axis: int, index: torch.Tensor, dims: Sequence[Size], repeats: float = math.inf) -> Padded:
    """``x`` with the dimensions of a clean ``index`` in place of ``axis``."""
    dims = with_size(x, axis, *dims)
    shape = capacities(dims)
    facts = Facts(x.facts.span, x.facts.repeats * repeats if axis == x.ndim - 1 else math.inf)
    slots = x.slots if x.slots.size(axis) else resized(x.slots, axis, 1)
    return sealed(slots.index_select(axis, index.reshape(-1)).view(shape), dims, facts)


@rule("index_select")
def index_select(func: Any, input: Padded, dim: int, index: Padded) -> Padded:
    return rows_at(input, axis_of(dim, input.ndim), filled(index), index.dims or [1], index.facts.repeats)


def from_the_end(index: Padded, size: Size) -> Padded:
    """With negative entries counted from the last real row, not from the last slot."""
    if index.facts.span[0] >= 0:
        return index
    slots = torch.where(index.slots < 0, index.slots + tensor_of(size), index.slots)
    return Padded(slots, index.dims, Facts((0, capacity(size) - 1)), index.zeroed)


def flat_index(indices: Sequence[Padded], sizes: Sequence[Size]) -> Padded:
    """Indices into several dimensions as one into their flattened slots."""
    dims = broadcast_dims(*(index.dims for index in indices))
    parts = [expanded(from_the_end(index, size), dims) for index, size in zip(indices, sizes)]
    if len(parts) == 1:
        return parts[0]
    steps = [product(capacities(sizes[number + 1 :])) for number in range(len(sizes))]
    return Padded(sum(index.slots.long() * step for index, step in zip(parts, steps)), dims)


def within(x: Padded, index: Padded, axis: int) -> Padded:
    """``x`` with enough slots for ``index`` in the other dimensions, where that may be the shorter."""
    for other, (mine, size) in enumerate(zip(x.dims, index.dims)):
        if other != axis and not identical(mine, size) and not assume("le", size, mine):
            raise RuntimeError(f"Size does not match at dimension {other}: the index has {size}, the tensor {mine}.")
    cut = fitted(x, [mine if other == axis else size for other, (mine, size) in enumerate(zip(x.dims, index.dims))])
    return x if cut is x else like(cut, cut.slots, facts=cut.facts)  # Real entries may have become padding.


@rule("gather")
def gather(func: Any, input: Padded, dim: int, index: Padded, sparse_grad: bool = False) -> Padded:
    axis = axis_of(dim, input.ndim)
    slots = within(input, index, axis).slots.gather(axis, filled(index))
    repeats = input.facts.repeats * index.facts.repeats if input.ndim == 1 else math.inf
    return sealed(slots, index.dims, Facts(input.facts.span, repeats))


@rule("take_along_dim")
def _take_along_dim(func: Any, input: Padded, indices: Padded, dim: int) -> Padded:
    axis = axis_of(dim, input.ndim)
    dims = broadcast_dims(with_size(input, axis, 1), with_size(indices, axis, 1))
    x, index = (expanded(each, (*dims[:axis], each.dims[axis], *dims[axis + 1 :])) for each in (input, indices))
    return gather(func, x, axis, index)


@rule("take")
@composite
def _take(func: Any, input: Padded, index: Padded) -> Any:
    return input.reshape(-1)[index]


@rule(torch.nn.functional.embedding)
def _embedding(func: Any, input: Padded, weight: Padded, *args: Any, **options: Any) -> Padded:
    settings = {**dict(zip(("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq"), args)), **options}
    if settings.get("max_norm") is not None or settings.get("scale_grad_by_freq"):
        no_rule("An embedding with max_norm or scale_grad_by_freq")
    return sealed(func(filled(input), weight.slots, *args, **options), (*input.dims, weight.dims[1]))


@rule("one_hot")
@composite
def _one_hot(func: Any, input: Any = None, num_classes: Any = -1, tensor: Any = None) -> Any:
    labels = tensor if input is None else input
    count = num_classes if isinstance(num_classes, Number) or num_classes >= 0 else labels.max().item() + 1
    classes = torch.arange(count, device=labels.device)
    # Looking a label up leaves it as it is, but raises if it is no class.
    return (torch.nn.functional.embedding(labels, classes.unsqueeze(1)) == classes).long()
