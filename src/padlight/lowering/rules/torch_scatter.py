"""The compiled operators of ``torch_scatter``, by name, as it need not be installed. Its Python is traced as it is."""

from typing import Optional

import torch
from torch import Tensor

from padlight.lowering.counts import Size, apply
from padlight.lowering.indices import in_range, is_sorted, own_indices
from padlight.lowering.requirements import require
from padlight.lowering.rules.autograd import differentiable_once
from padlight.lowering.rules.registry import MAKES_SIZES, RULES, Results, axis_of, composite, no_rule, rule
from padlight.lowering.tensor import Stock, wrapped

_SCATTERS = [f"torch_scatter::scatter_{kind}" for kind in ("mul", "min", "max")]
_COO, _CSR = (
    [f"torch_scatter::segment_{kind}_{layout}" for kind in ("sum", "mean", "min", "max")] for layout in ("coo", "csr")
)
_GATHERS = ["torch_scatter::gather_coo", "torch_scatter::gather_csr"]
# They cannot run on tensors without values, so even plain tensors need the rule.
MAKES_SIZES.update(dict.fromkeys([*_SCATTERS, *_COO, *_CSR, *_GATHERS], lambda *_: True))


def _spread(index: Tensor, src: Tensor, axis: int) -> Tensor:
    if index.dtype != torch.long:
        raise RuntimeError(f"torch_scatter needs an index of dtype int64, not {index.dtype}.")
    index = index[(None,) * axis] if index.ndim == 1 else index
    return index[(..., *[None] * (src.ndim - index.ndim))].expand(src.shape)


def _extreme(is_max: bool, src: Tensor, index: Tensor, axis: int, out: Tensor, counts_out: bool) -> Results:
    """Only the first of the best entries gets a gradient. It must beat the start, so NaN never wins."""
    limits, rows, values = (
        (torch.finfo if src.is_floating_point() else torch.iinfo)(src.dtype),
        src.size(axis),
        src.detach(),
    )
    start = out if counts_out else torch.full_like(out, limits.min if is_max else limits.max)
    bar = start.gather(axis, index)
    beats = values > bar if is_max else values < bar
    best = start.scatter_reduce(axis, index, torch.where(beats, values, bar), "amax" if is_max else "amin")
    places = _spread(torch.arange(rows, device=src.device), src, axis)
    places = torch.where(beats & (values == best.gather(axis, index)), places, rows)
    first = torch.full_like(out, rows, dtype=torch.long).scatter_reduce(axis, index, places, "amin")
    with own_indices():
        found = torch.cat([src, src.new_zeros(*src.shape[:axis], 1, *src.shape[axis + 1 :])], axis).gather(axis, first)
    return torch.where(first < rows, found, out), first


@rule(*_SCATTERS)
@composite
def _scatter(
    func: Stock, src: Tensor, index: Tensor, dim: int, out: Optional[Tensor], dim_size: Optional[Size]
) -> Results:
    kind, axis = func.__name__.split("_")[1].partition(".")[0], axis_of(dim, src.ndim)
    if out is not None and (out.requires_grad or not out.is_contiguous() or kind not in ("min", "max")):
        no_rule(f"{func.__name__} with this out, which torch_scatter does not update or differentiate in full,")
    if out is None:
        size = RULES["max"](torch.max, wrapped(index), empty=-1).item() + 1 if dim_size is None else dim_size
        start = src.new_zeros([*src.shape[:axis], size, *src.shape[axis + 1 :]])
    else:
        start = out.clone()
    index = _spread(index, src, axis)
    if kind in ("min", "max"):
        values, first = _extreme(kind == "max", src, index, axis, start, out is not None)
        return values if out is None else out.copy_(values), first
    if kind == "mul":  # Its gradient is the product over the factor, with zero for NaN.
        start = start + apply("min", src.numel(), 1)  # Without any factor, the kernel gives zeros.
        values = start.scatter_reduce(axis, index, torch.where(src == 0, src.detach(), src), "prod")
        require(values.isfinite(), NotImplementedError, "A traced scatter_mul cannot make the product {value}", values)
        return differentiable_once(func, values)
    values = differentiable_once(func, start.scatter_add(axis, index, src))
    if kind == "mean":
        return values / torch.zeros_like(start).scatter_add(axis, index, torch.ones_like(src)).clamp(min=1)
    return values


def _require_plain(func: Stock, src: Tensor, index: Tensor, out: Optional[Tensor]) -> None:
    is_rounded = "mean" in func.__name__ and not src.is_floating_point()
    if out is not None or index.ndim != 1 or is_rounded or not is_sorted(wrapped(index)):
        no_rule(f"{func.__name__} with out, of integers, or with an index that is no sorted vector")


@rule(*_COO)
@composite
def _segment_coo(func: Stock, src: Tensor, index: Tensor, out: Optional[Tensor], dim_size: Optional[Size]) -> Results:
    _require_plain(func, src, index, out)
    return _segments(func, src, index, dim_size)


@rule(*_CSR)
@composite
def _segment_csr(func: Stock, src: Tensor, ptr: Tensor, out: Optional[Tensor]) -> Results:
    """The rows before the first pointer and after the last go to two groups that are dropped."""
    _require_plain(func, src, ptr, out)
    ptr, rows = in_range(wrapped(ptr), src.size(0) + 1), src.size(0)
    index = torch.repeat_interleave(torch.cat([ptr[:1], ptr.diff(), rows - ptr[-1:]]), output_size=rows)
    results = _segments(func, src, index, ptr.size(0) + 1)
    return results[1:-1].clone() if isinstance(results, Tensor) else tuple(x[1:-1].clone() for x in results)


def _segments(func: Stock, src: Tensor, index: Tensor, size: Optional[Size]) -> Results:
    results = _scatter(func, src, index, 0, None, size)
    if not isinstance(results, Tensor):  # For such a segment, the kernel names the winner of an earlier one.
        require(results[1][index] < src.size(0), NotImplementedError, "A segment has only NaN or infinities")
    return results


@rule(*_GATHERS)
@composite
def _gather(func: Stock, src: Tensor, index: Tensor, out: Optional[Tensor]) -> Tensor:
    _require_plain(func, src, index, out)
    if "csr" in func.__name__:
        require(index[:1] == 0, NotImplementedError, "gather_csr leaves the rows before its first pointer unwritten")
        index = torch.repeat_interleave(index.diff())
    return differentiable_once(func, src.index_select(0, index))
