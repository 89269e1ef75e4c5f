"""Joining tensors. Along a padded dimension the gaps are closed, so that real entries come first again."""

import functools
from typing import Any, List, Optional, Sequence, Union

import torch
from torch import Tensor

from padlight.lowering.counts import Number, Scalar, Size, capacity, identical, tensor_of
from padlight.lowering.masks import agreed, fitted, positions, resized, sealed
from padlight.lowering.rules.registry import Tensors, axis_of, composite, constant, rule, scalar
from padlight.lowering.rules.rowwise import over_last
from padlight.lowering.rules.slices import with_size
from padlight.lowering.rules.views import unsqueeze
from padlight.lowering.strides import in_this_batch
from padlight.lowering.tensor import Facts, Padded, Stock, flat_arguments


@rule("cat concat concatenate")
def cat(func: Stock, tensors: Sequence[Padded], dim: int = 0) -> Padded:
    is_empty = in_this_batch if any(x.ndim > 1 for x in tensors) else identical  # Torch skips an empty vector.
    parts = [x for x in tensors if not (x.ndim == 1 and is_empty(x.dims[0], 0))] or list(tensors)
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
    axis, dims = axis_of(dim, parts[0].ndim), parts[0].dims
    for x in parts:
        if x.ndim != len(dims):
            raise RuntimeError(f"Tensors must have same number of dimensions: got {len(dims)} and {x.ndim}")
        dims = tuple(size if a == axis else agreed(size, x.dims[a]) for a, size in enumerate(dims))
    parts = [fitted(x, (*dims[:axis], x.dims[axis], *dims[axis + 1 :])) for x in parts]
    total = sum(x.dims[axis] for x in parts)
    dims, slots = with_size(parts[0], axis, total), torch.cat([x.slots for x in parts], axis).to(dtype)

    lows, highs = zip(*(x.facts.span for x in parts))
    repeats = (sum if axis == len(dims) - 1 else max)(x.facts.repeats for x in parts)  # type: ignore[operator]
    below = [end for end in parts[0].facts.below if all(any(identical(end, b) for b in x.facts.below) for x in parts)]
    facts = Facts((min(lows), max(highs)), repeats, below=tuple(below))
    if not any(isinstance(x.dims[axis], Number) for x in parts[:-1]):
        return Padded(resized(slots, axis, capacity(total)), dims, facts, all(x.zeroed for x in parts))
    index = positions(total)
    end: Any = 0
    for size in (x.dims[axis] for x in parts[:-1]):
        end += size
        if isinstance(size, Number):
            index = index + (positions(total) >= tensor_of(end)).long() * (capacity(size) - tensor_of(size))
    return sealed(slots.index_select(axis, index.clamp(max=slots.size(axis) - 1)), dims, facts)


@rule("stack")
def stack(func: Stock, tensors: Sequence[Padded], dim: int = 0) -> Padded:
    return cat(func, [unsqueeze(func, x, dim) for x in tensors], dim)


@rule("hstack column_stack vstack row_stack")
def _stack_as_matrices(func: Stock, tensors: Sequence[Padded]) -> Padded:
    if func.__name__ == "hstack":
        return cat(func, [x if x.ndim else unsqueeze(func, x, 0) for x in tensors], int(tensors[0].ndim > 1))
    axis = int(func.__name__ == "column_stack")
    vectors = [x if x.ndim else unsqueeze(func, x, 0) for x in tensors]
    return cat(func, [x if x.ndim > 1 else unsqueeze(func, x, axis) for x in vectors], axis)


@rule("pad constant_pad_nd")
def _pad(
    func: Stock, input: Padded, pad: Sequence[Size], mode: Any = "constant", value: Optional[Scalar] = None
) -> Tensor:
    if isinstance(mode, str) and mode != "constant":
        return over_last(len(pad) // 2, func, input, pad, mode, value)
    return _with_borders(input, list(map(scalar, pad)), mode if not isinstance(mode, str) else value or 0)


@composite
def _with_borders(x: Any, pad: List[Size], value: Scalar) -> Tensor:
    for number, (before, after) in enumerate(zip(pad[::2], pad[1::2])):
        axis = x.ndim - 1 - number
        cut = [-size if size < 0 else 0 for size in (before, after)]
        x = x.narrow(axis, cut[0], x.dims[axis] - sum(cut))
        borders = [x.new_full(with_size(x, axis, size + less), value) for size, less in zip((before, after), cut)]
        x = torch.cat(
            [each for each in (borders[0], x, borders[1]) if each is x or not identical(each.dims[axis], 0)], axis
        )
    return x


@rule("diff")
@composite
def _diff(
    func: Stock,
    input: Padded,
    n: int = 1,
    dim: int = -1,
    prepend: Optional[Padded] = None,
    append: Optional[Padded] = None,
) -> Tensor:
    n = constant(n)
    parts: List[torch.Tensor] = [each for each in (prepend, input, append) if each is not None] if n else [input]
    x = torch.cat(parts, dim).movedim(dim, 0)
    for _ in range(n):
        x = x[1:] ^ x[:-1] if x.dtype == torch.bool else x[1:] - x[:-1]
    return x.movedim(0, dim)


@rule("meshgrid", torch.meshgrid)
@composite
def _meshgrid(func: Stock, *given: Union[Padded, Sequence[Padded]], indexing: Optional[str] = "ij") -> Tensors:
    tensors = flat_arguments(given)
    grids = torch.broadcast_tensors(*(x.view(-1, *[1] * (len(tensors) - 1 - a)) for a, x in enumerate(tensors)))
    return tuple(grid.transpose(0, 1) for grid in grids) if indexing == "xy" and len(grids) > 1 else grids


@rule("cartesian_prod")
@composite
def _cartesian_prod(func: Stock, tensors: Sequence[Padded]) -> Tensor:
    return torch.stack(_meshgrid(func, tensors), -1).flatten(0, -2) if len(tensors) > 1 else tensors[0]
