"""Functions that are short for a few others. The call with stock torch checks their arguments, and finds the views."""

import functools
from typing import Callable, Dict, Optional, Sequence, Union

import torch
from torch import Tensor
from torch.nn import functional as F

from padlight.lowering.rules.registry import Results, composite, constant, no_rule, rule
from padlight.lowering.tensor import Stock, map_arguments

_COPIED = "expand diagonal narrow permute split split_with_sizes squeeze t transpose unbind unfold unsqueeze"


@rule("atleast_2d atleast_3d")
@composite
def _at_least(func: Stock, input: Union[Tensor, Sequence[Tensor]]) -> Results:
    def widened(x: Tensor) -> Tensor:
        x = x[(None,) * (2 - x.ndim)] if x.ndim < 2 else x
        return x.unsqueeze(-1) if x.ndim == 2 and "3" in func.__name__ else x

    return widened(input) if isinstance(input, Tensor) else tuple(map(widened, input))


@rule("hsplit vsplit dsplit")
@composite
def _split_evenly(func: Stock, input: Tensor, sections: Union[int, Sequence[int]]) -> Results:
    axis = {"v": 0, "h": int(input.ndim > 1), "d": 2}[func.__name__[0]]
    if isinstance(sections, int) and input.size(axis) % sections:
        raise RuntimeError(f"{func.__name__} cannot split the size {input.size(axis)} into {sections} equal parts.")
    return input.tensor_split(sections, axis)


@rule("rot90")
@composite
def _rot90(func: Stock, input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    k = constant(k)
    turned = input.flip([[], dims[1:], dims, dims[:1]][k % 4])
    return turned.transpose(*dims) if k % 2 else turned


@rule("kron")
@composite
def _kron(func: Stock, input: Tensor, other: Tensor) -> Tensor:
    ndim = max(input.ndim, other.ndim)
    first, second = (x[(None,) * (ndim - x.ndim)] for x in (input, other))
    pairs = first[(slice(None), None) * ndim] * second[(None, slice(None)) * ndim]
    return pairs.reshape([mine * own for mine, own in zip(first.shape, second.shape)])


@rule("inner")
@composite
def _inner(func: Stock, input: Tensor, other: Tensor) -> Tensor:
    return torch.tensordot(input, other, ([-1], [-1])) if input.ndim and other.ndim else input * other


@rule("trapz trapezoid cumulative_trapezoid")
@composite
def _trapezoids(func: Stock, y: Tensor, x: Optional[Tensor] = None, *, dx: float = 1, dim: int = -1) -> Tensor:
    values = y.movedim(dim, -1)
    points = x if x is None or x.ndim == 1 else x.movedim(dim, -1)
    if not values.size(-1) or (points is not None and points.shape not in (values.shape, values.shape[-1:])):
        no_rule("A trapezoid of no values, or with points of another shape,")
    if points is None and "cumulative" not in func.__name__:  # Torch's order, which matters for infinities.
        return (values.sum(-1) - (values[..., 0] + values[..., -1]) / 2) * dx
    areas = (values[..., 1:] + values[..., :-1]) * (dx if points is None else points.diff())
    return (areas.cumsum(-1).movedim(-1, dim) if "cumulative" in func.__name__ else areas.sum(-1)) / 2


@rule("renorm")
@composite
def _renorm(func: Stock, input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    axes = [axis for axis in range(input.ndim) if axis != dim % input.ndim]
    is_over = torch.linalg.vector_norm(input.detach(), p, axes, True) > maxnorm
    norms = torch.linalg.vector_norm(torch.where(is_over, input, 1), p, axes, True)
    return input * torch.where(is_over, maxnorm / (norms + 1e-7), 1)


@rule("block_diag")
@composite
def _block_diag(func: Stock, tensors: Sequence[Tensor]) -> Tensor:
    blocks = [torch.atleast_2d(x) for x in tensors]
    widths = [x.size(1) for x in blocks]
    return torch.cat([F.pad(x, (sum(widths[:n]), sum(widths[n + 1 :]))) for n, x in enumerate(blocks)])


@rule("addr")
@composite
def _addr(func: Stock, input: Tensor, vec1: Tensor, vec2: Tensor, **factors: float) -> Tensor:
    if not vec1.is_floating_point():
        no_rule("addr of integers or flags")
    return input.addmm(vec1[:, None], vec2[None], **factors)


@rule("select_scatter diagonal_scatter")
@composite
def _scattered(func: Stock, input: Tensor, src: Tensor, *args: object, **kwargs: object) -> Tensor:
    result = input.clone()
    place = getattr(result, func.__name__.partition("_")[0])(*args, **kwargs)
    if place.shape != src.shape:
        raise RuntimeError(f"The source has the shape {list(src.shape)}, and its place {list(place.shape)}.")
    place.copy_(src)
    return result


@rule(*(f"{view}_copy" for view in _COPIED.split()))
@composite
def _copied(func: Stock, input: Tensor, *args: object, **kwargs: object) -> Results:
    return map_arguments(torch.clone, getattr(input, func.__name__.rpartition("_")[0])(*args, **kwargs))


_SHORTHANDS: Dict[str, Callable[..., Results]] = {
    "alias_copy": lambda func, input: input.clone(),
    "view_copy": lambda func, input, size: input.contiguous().view(size).clone(),
    "linalg_diagonal": lambda func, A, offset=0, dim1=-2, dim2=-1: A.diagonal(offset, dim1, dim2),
    "diagflat": lambda func, input, offset=0: input.flatten().diag_embed(offset),
    "H mH adjoint": lambda func, input: input.mT.conj() if input.ndim else input.conj(),
    "fliplr": lambda func, input: input.flip(1),
    "flipud": lambda func, input: input.flip(0),
    "dstack": lambda func, tensors: torch.cat(torch.atleast_3d(tensors), 2),
    "msort": lambda func, input: input.sort(0)[0],
    "vdot": lambda func, input, other: input.conj().dot(other),
    "linalg_multi_dot": lambda func, tensors: functools.reduce(torch.matmul, tensors),
}
for _names, _shorthand in _SHORTHANDS.items():
    rule(_names)(composite(_shorthand))
