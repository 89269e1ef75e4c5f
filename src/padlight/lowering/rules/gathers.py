"""Reading by index. Padding reads entry 0, and hands it no gradient."""

import inspect
import math
from typing import Any, Mapping, Optional, Sequence

import torch
from torch import Tensor

from padlight import compat
from padlight.lowering.counts import Number, Size, apply, assume, identical, product, tensor_of
from padlight.lowering.indices import in_range
from padlight.lowering.masks import broadcast_dims, expanded, filled, fitted, resized, sealed
from padlight.lowering.rules.registry import axis_of, composite, no_rule, rule
from padlight.lowering.rules.slices import with_size
from padlight.lowering.rules.views import reshaped
from padlight.lowering.tensor import Facts, Padded, Stock, capacities, like, map_arguments, slots_of


def size_along(x: Padded, axis: int) -> Size:
    """Return the real size of ``axis``. A tensor without dimensions is indexed as if it had one entry."""
    return x.dims[axis] if x.ndim else 1


def rows_at(x: Padded, axis: int, index: torch.Tensor, dims: Sequence[Size], repeats: float = math.inf) -> Padded:
    """Select along ``axis`` by an ``index`` that is in range. The result has ``dims`` in place of that axis."""
    dims = with_size(x, axis, *dims)
    shape = capacities(dims)
    facts = x.facts.of_entries(x.facts.repeats * repeats if axis == x.ndim - 1 else math.inf)
    slots = x.slots if x.slots.size(axis) else resized(x.slots, axis, 1)
    return sealed(slots.index_select(axis, index.reshape(-1)).view(shape), dims, facts)


@rule("index_select")
def index_select(func: Stock, input: Padded, dim: int, index: Padded) -> Padded:
    axis = axis_of(dim, input.ndim)
    places = in_range(index, size_along(input, axis))
    return rows_at(input, axis, places.slots, index.dims or [1], index.facts.repeats)


def flat_index(indices: Sequence[Padded], sizes: Sequence[Size]) -> Padded:
    """Combine valid indices into several dimensions of these ``sizes`` into one index into their flattened slots."""
    if len(indices) == 1:
        return indices[0]
    steps = [product(capacities(sizes[number + 1 :])) for number in range(len(sizes))]
    first, *others = (index.slots.long() * step for index, step in zip(indices, steps))
    return like(indices[0], sum(others, first), all(index.zeroed for index in indices))


def within(x: Padded, index: Padded, axis: int) -> Padded:
    """``x`` with enough slots for ``index`` in the other dimensions, where that may be the shorter."""
    for other, (mine, size) in enumerate(zip(x.dims, index.dims)):
        if other != axis and not identical(mine, size) and not assume("le", size, mine):
            raise RuntimeError(f"Size does not match at dimension {other}: the index has {size}, the tensor {mine}.")
    cut = fitted(x, [mine if other == axis else size for other, (mine, size) in enumerate(zip(x.dims, index.dims))])
    return x if cut is x else like(cut, cut.slots, facts=cut.facts)  # Real entries may have become padding.


@rule("gather")
def gather(func: Stock, input: Padded, dim: int, index: Padded, sparse_grad: bool = False) -> Padded:
    axis = axis_of(dim, input.ndim)
    slots = within(input, index, axis).slots.gather(axis, in_range(index, size_along(input, axis)).slots)
    repeats = input.facts.repeats * index.facts.repeats if input.ndim == 1 else math.inf
    return sealed(slots, index.dims, Facts(input.facts.span, repeats))


@rule("take_along_dim")
def _take_along_dim(func: Stock, input: Padded, indices: Padded, dim: Optional[int] = None) -> Padded:
    if dim is None:
        return gather(func, reshaped(input, [input.numel()]), 0, reshaped(indices, [indices.numel()]))
    axis = axis_of(dim, input.ndim)
    dims = broadcast_dims(with_size(input, axis, 1), with_size(indices, axis, 1))
    size = input.dims[axis]
    if compat.WRAPS_ANY_INDEX_ALONG_DIM:
        indices = like(indices, indices.slots % tensor_of(apply("max", size, 1)))
    elif compat.COUNTS_BACK_ALONG_DIM:
        indices = in_range(indices, size, counts_back=True)
    x, index = (expanded(each, (*dims[:axis], each.dims[axis], *dims[axis + 1 :])) for each in (input, indices))
    return gather(func, x, axis, index)


@rule("take")
@composite
def _take(func: Stock, input: Padded, index: Padded) -> Tensor:
    return input.reshape(-1)[index]


@rule(torch.nn.functional.embedding)
def _embedding(func: Stock, input: Padded, weight: Padded, *args: object, **options: object) -> Padded:
    settings = {**dict(zip(("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq"), args)), **options}
    _refuse_effects_of_padding(input, weight, settings)
    places = in_range(input, weight.dims[0])
    return sealed(func(places.slots, weight.slots, *args, **options), (*input.dims, weight.dims[1]))


@rule(torch.nn.functional.embedding_bag)
def _embedding_bag(func: Stock, *args: object, **kwargs: object) -> Padded:
    named = inspect.signature(func).bind(*args, **kwargs).arguments
    index, weight, offsets = named["input"], named["weight"], named.get("offsets")
    _refuse_effects_of_padding(index, weight, named)
    if index.ndim - 1 in index.padded_axes or (offsets is not None and offsets.padded_axes):
        no_rule("An embedding_bag whose bags change in size")
    given = {**map_arguments(slots_of, dict(named)), "input": in_range(index, weight.dims[0]).slots}
    if named.get("per_sample_weights") is not None:
        given["per_sample_weights"] = filled(expanded(named["per_sample_weights"], index.dims))
    bags = func(**given)
    return sealed(bags, (index.dims[0] if offsets is None else len(bags), weight.dims[1]))


def _refuse_effects_of_padding(index: Padded, weight: Padded, settings: Mapping[str, object]) -> None:
    """Refuse the settings of an embedding that would renormalise or count entry 0, which padding looks up."""
    ignored = settings.get("padding_idx")
    if isinstance(ignored, int) and 0 in weight.padded_axes and ignored < 0:
        no_rule("An embedding with a negative padding_idx, in a table whose rows change,")
    has_effects = settings.get("max_norm") is not None or settings.get("scale_grad_by_freq")
    if has_effects and (index.padded_axes or weight.origin is None):
        no_rule("An embedding with max_norm or scale_grad_by_freq")


@rule("one_hot")
@composite
def _one_hot(func: Stock, input: Any = None, num_classes: Size = -1, tensor: Any = None) -> Tensor:
    labels = tensor if input is None else input
    count = num_classes if isinstance(num_classes, Number) or num_classes >= 0 else labels.max().item() + 1
    classes = torch.arange(count, device=labels.device)
    # Looking a label up leaves it as it is, but raises if it is no class.
    return (torch.nn.functional.embedding(labels, classes.unsqueeze(1)) == classes).long()
