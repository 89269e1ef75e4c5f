"""Gathers and scatters, whose translations accept a negative index, skip a NaN, or race.

onnxruntime shares ``ScatterND`` out to threads that overwrite each other's sums. It does so only now and then, and on
large batches. ``ScatterElements``, which ``scatter_add`` becomes, is safe.
"""

import math
from typing import Optional, Sequence

import torch
from torch import Tensor, where

from padlight.exporting.onnx.rewriting import Operand, Operator, cast, refuse, rewrite, wide

_OUT_OF_RANGE = 2**62


def _strict(index: Tensor) -> Tensor:
    """Turn a negative index, which ONNX would count from the end, into one that it refuses as torch does."""
    distinct = index
    for dim, stride in enumerate(index.stride()):
        if isinstance(stride, int) and stride == 0:  # PyG expands its index over the features.
            distinct = distinct.narrow(dim, 0, torch.sym_min(1, index.size(dim)))
    return where(distinct < 0, _OUT_OF_RANGE, distinct.long()).expand(index.shape)


@rewrite("index_select gather")
def _gather(operator: Operator, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    return operator(x, dim, _strict(index))


@rewrite("embedding")
def _embedding(operator: Operator, weight: Tensor, index: Tensor, *for_gradients: object) -> Tensor:
    return operator(weight, _strict(index))


def _counts(x: Tensor) -> Tensor:
    """``x``, by way of a gather that raises for a negative entry, as torch does."""
    return x + x.new_zeros(1).index_select(0, x.clamp(max=0))


@rewrite("bincount")
def _bincount(operator: Operator, x: Tensor, weights: Optional[Tensor] = None, minlength: int = 0) -> Tensor:
    return operator(_counts(x.long()), weights, minlength)


@rewrite("repeat_interleave.Tensor")
def _repeat_interleave(operator: Operator, repeats: Tensor, output_size: Optional[int] = None) -> Tensor:
    """Append a count of 0, since the exporter reads the last entry, and there may be none."""
    extended = torch.cat([_counts(repeats.long()), torch.zeros(1, dtype=torch.int64)])
    return cast(operator(extended, output_size=output_size), repeats.dtype)


@rewrite("nonzero")
def _nonzero(operator: Operator, x: Tensor) -> Tensor:
    return operator(cast(x, torch.bool))


@rewrite("diagonal")
def _diagonal(operator: Operator, x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    """Gather the diagonal. The exporter would sum over a mask, and let in a NaN or an infinity from beside it."""
    steps = torch.arange(operator(x, offset, first, second).size(-1))
    places = (steps + max(-offset, 0)) * x.size(second) + steps + max(offset, 0)
    return x.movedim((first, second), (-2, -1)).flatten(-2).index_select(-1, places)


def _shaped_as(index: Tensor, source: Operand, dtype: torch.dtype) -> Tensor:
    """Cut or expand a scatter's ``source`` to the shape of ``index``, as torch ignores the rest."""
    source = cast(source, dtype)
    for dim in range(source.dim()):
        source = source.narrow(dim, 0, index.size(dim))
    return source.expand(index.shape)


@rewrite("scatter.src scatter.value")
def _scatter(_: Operator, x: Tensor, dim: int, index: Tensor, source: Operand) -> Tensor:
    return x.scatter(dim, _strict(index), _shaped_as(index, source, x.dtype))


@rewrite("scatter_add")
def _scatter_add(_: Operator, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return cast(wide(x).scatter_add(dim, _strict(index), wide(_shaped_as(index, source, x.dtype))), x.dtype)


@rewrite("scatter_reduce.two")
def _scatter_reduce(
    _: Operator, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    start, source = wide(x), wide(_shaped_as(index, source, x.dtype))
    if not include_self:  # Each place that is named starts anew. Any of its own entries will do for an extreme.
        start = start.scatter(dim, index, source if reduce in ("amax", "amin") else int(reduce == "prod"))
    if reduce in ("sum", "mean"):
        found = start.scatter_add(dim, index, source)
    else:
        found = start.scatter_reduce(dim, _strict(index), source, reduce)
    if reduce == "mean":
        counts = torch.full_like(start, include_self).scatter_add(dim, index, torch.ones_like(source)).clamp(1)
        found = found / counts if x.is_floating_point() else cast(found, x.dtype) // counts
    elif reduce in ("amax", "amin") and x.is_floating_point():
        found = where(start.isnan().scatter_add(dim, index, source.isnan()), math.nan, found)
    return cast(found, x.dtype)


def _along(index: Tensor, dim: int, source: Tensor) -> Tensor:
    shape = [1] * source.dim()
    shape[dim] = index.numel()
    return index.long().view(shape).expand_as(source)


@rewrite("index_add")
def _index_add(_: Operator, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    return x.scatter_add(dim, _along(index, dim, source), source if alpha == 1 else alpha * source)


@rewrite("index_put")
def _index_put(
    operator: Operator, x: Tensor, indices: Sequence[Optional[Tensor]], values: Tensor, accumulate: bool = False
) -> Tensor:
    if not accumulate:
        return operator(x, indices, values)
    index = indices[0]
    if len(indices) > 1 or index is None or index.dim() != 1 or index.dtype == torch.bool:
        problem = (
            "it accumulates by several indices, as index_put can, and onnxruntime's threads lose parts of such sums"
        )
        refuse(problem, "Use scatter_add")
    return x.index_add(0, where(index < 0, index + x.size(0), index), values.expand(index.size(0), *x.shape[1:]))
