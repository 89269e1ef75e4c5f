"""The same entries in another shape."""

import functools
from typing import Any, List, Sequence, Union

import torch
from torch import Tensor
from torch.nn import functional as F

from padlight.lowering.counts import Number, Size, apply, capacity, decide, hint, identical, product, tensor_of
from padlight.lowering.masks import (
    agreed,
    along,
    compacted,
    expanded,
    fitted,
    positions,
    real_entries,
    resized,
    sealed,
    static,
)
from padlight.lowering.rules.registry import (
    RULES,
    Axes,
    Sizes,
    axes_of,
    axis_of,
    composite,
    constant,
    is_composing,
    no_rule,
    rule,
    sizes_in,
)
from padlight.lowering.state import lowering
from padlight.lowering.strides import dense_strides, in_this_batch, is_contiguous, strides_of_view
from padlight.lowering.tensor import (
    Facts,
    Operand,
    Padded,
    SizeLike,
    Stock,
    capacities,
    copied,
    like,
    same_dims,
    with_strides,
)
from padlight.lowering.writes import as_view, viewing


def _runs(dims: Sequence[Size]) -> List[Size]:
    """Each padded size times the fixed ones after it. Shapes with the same runs have real entries in the same slots."""
    runs: List[Size] = [1]
    for size in dims:
        runs[-1:] = [runs[-1], size] if isinstance(size, Number) else [product([runs[-1], size])]
    return runs


def reshaped(x: Padded, dims: Sequence[Size]) -> Padded:
    if same_dims(x.dims, dims):
        return x
    result, strides = _rearranged(x, dims), strides_of_view(x.dims, x.strides, dims, identical)
    return result if strides is None else with_strides(result, strides)


def _rearranged(x: Padded, dims: Sequence[Size]) -> Padded:
    is_row = x.ndim and dims and identical(x.dims[-1], x.numel()) and identical(dims[-1], x.numel())
    facts = (
        x.facts if is_row or not x.ndim else x.facts.of_entries()._replace(largest=x.facts.largest if dims else None)
    )
    if same_dims(_runs(x.dims), _runs(dims)) and x.slots.numel() == product(capacities(dims)):
        return Padded(x.slots.reshape(capacities(dims)), dims, facts, x.zeroed)
    agreed(x.numel(), product(dims))
    if not (x.slots.numel() and product(capacities(dims))):
        return Padded(resized(x.slots.reshape(-1)[:0], 0, product(capacities(dims))).view(capacities(dims)), dims)
    shared = 0
    while shared < min(x.ndim, len(dims)) and identical(x.dims[-1 - shared], dims[-1 - shared]):
        shared += 1
    source, target = x.dims[: x.ndim - shared], dims[: len(dims) - shared]
    tail = x.slots.shape[len(source) :]
    rows, index = x.slots.reshape(product(x.slots.shape[: len(source)]), *tail), None
    if not _is_prefix(source):
        index = compacted(real_entries(source).expand(capacities(source)).reshape(-1))[0]  # type: ignore[union-attr]
    if not _is_prefix(target):
        steps = [tensor_of(product(target[axis + 1 :])) for axis in range(len(target))]
        grid: Any = sum(along(positions(size), a, len(target)) * steps[a] for a, size in enumerate(target))
        grid = grid.reshape(-1).clamp(min=0, max=len(rows) - 1)
        index = grid if index is None else index.index_select(0, grid)
    slots = product(capacities(target))
    rows = resized(rows, 0, slots) if index is None else rows.index_select(0, resized(index, 0, slots))
    return sealed(rows.reshape(capacities(dims)), dims, facts)


def _is_prefix(dims: Sequence[Size]) -> bool:
    runs = _runs(dims)
    return len(runs) == 1 or (len(runs) == 2 and identical(runs[0], 1))


def _inferred(x: Padded, sizes: List[Size]) -> List[Size]:
    """Return the ``sizes`` of a reshape of ``x``, with a -1 among them worked out."""
    if not any(identical(size, -1) for size in sizes):
        return sizes
    own, others = list(x.dims), []
    for size in (size for size in sizes if not identical(size, -1)):
        same = next((axis for axis, mine in enumerate(own) if isinstance(mine, Number) and identical(mine, size)), None)
        if same is None:
            others.append(size)
        else:
            del own[same]
    rest = apply("floordiv", product(own), product(others))
    if any(isinstance(size, Number) for size in others) and not identical(rest * product(others), product(own)):
        # As in `view(num_graphs, -1)`, which makes sense if each graph has as many rows. `reshaped` guards that.
        rest = hint(rest)
    return [rest if identical(size, -1) else size for size in sizes]


def _reshape_to(x: Padded, sizes: List[Size], may_copy: bool = True) -> Padded:
    dims = _inferred(x, sizes)
    derive = functools.partial(reshaped, dims=dims)
    strides_here = functools.partial(strides_of_view, x.dims, x.strides, dims, in_this_batch)
    if strides_of_view(x.dims, x.strides, dims, identical) is not None:
        return as_view(x, derive)
    if may_copy:
        return as_view(x, derive, lambda: strides_here() is not None)
    # Another device lays some results out otherwise, and a rule does not care.
    is_checked = lowering().device.type == "cpu" and lowering().is_guarded and not is_composing()
    strides = strides_here() if is_checked else dense_strides(dims)
    if strides is None:
        raise RuntimeError(
            "view size is not compatible with input tensor's size and stride. Use .reshape(...) instead."
        )
    return with_strides(as_view(x, derive), strides)


@rule("is_contiguous")
def _is_contiguous(func: Stock, input: Padded, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
    x = input if memory_format == torch.contiguous_format else permuted(input, [0, *range(2, input.ndim), 1])
    return is_contiguous(x.dims, x.strides, in_this_batch)


@rule("contiguous")
def _contiguous(func: Stock, input: Padded, memory_format: torch.memory_format = torch.contiguous_format) -> Padded:
    if memory_format != torch.contiguous_format:
        return moved(func, _contiguous(func, moved(func, input, 1, -1)), -1, 1)
    if is_contiguous(input.dims, input.strides, identical):
        return input
    is_shared = functools.partial(is_contiguous, input.dims, input.strides, in_this_batch)
    return as_view(input, lambda base: copied(base, base.slots.contiguous()), is_shared)


@rule("view reshape")
def _reshape(func: Stock, input: Padded, *sizes: Sizes, **options: object) -> Padded:
    dtype = options.get("dtype", next(iter(sizes), None))
    if isinstance(dtype, torch.dtype):
        slots = input.slots.contiguous().view(dtype)
        if slots.shape == input.slots.shape:
            return like(input, slots)
        static(input.dims[-1], "A view as a dtype of another size")
        return Padded(slots, (*input.dims[:-1], slots.size(-1)))
    return _reshape_to(input, sizes_in(sizes, options), func.__name__ == "reshape")


@rule("view_as reshape_as")
def _reshape_as(func: Stock, input: Padded, other: Padded) -> Padded:
    return _reshape_to(input, list(other.dims), func.__name__ == "reshape_as")


@rule("ravel")
def _ravel(func: Stock, input: Padded) -> Padded:
    return flatten(func, _contiguous(func, input))


@rule("flatten")
def flatten(func: Stock, input: Padded, start_dim: int = 0, end_dim: int = -1) -> Padded:
    start, end = axis_of(start_dim, input.ndim), axis_of(end_dim, input.ndim) + 1
    return _reshape_to(input, [*input.dims[:start], product(input.dims[start:end]), *input.dims[end:]])


@rule("unflatten")
def _unflatten(func: Stock, input: Padded, dim: int, sizes: Sequence[SizeLike]) -> Padded:
    axis = axis_of(dim, input.ndim)
    return _reshape_to(input, [*input.dims[:axis], *sizes_in([sizes]), *input.dims[axis + 1 :]], may_copy=False)


@rule("unsqueeze")
@viewing
def unsqueeze(func: Stock, input: Padded, dim: int) -> Padded:
    axis = axis_of(dim, input.ndim + 1)
    result = reshaped(input, [*input.dims[:axis], 1, *input.dims[axis:]])
    if axis == input.ndim:  # By this stride, some kernels choose the order of their result.
        result.strides = (*input.strides, 1)
    return result


@rule("squeeze")
@viewing
def _squeeze(func: Stock, input: Padded, dim: Axes = None) -> Padded:
    gone = [axis for axis in axes_of(dim, input.ndim) if decide("eq", input.dims[axis], 1)]
    x = fitted(input, [1 if axis in gone else size for axis, size in enumerate(input.dims)])
    return reshaped(x, [size for axis, size in enumerate(x.dims) if axis not in gone])


@rule("atleast_1d")
def _at_least_1d(func: Stock, input: Union[Padded, List[Padded]]) -> object:
    if isinstance(input, (list, tuple)):
        return tuple(_at_least_1d(func, x) for x in input)
    return input if input.ndim else unsqueeze(func, input, 0)


def permuted(x: Padded, order: Sequence[int]) -> Padded:
    if list(order) == list(range(x.ndim)):
        return x
    result = Padded(x.slots.permute(*order), [x.dims[axis] for axis in order], x.facts.of_entries(), x.zeroed)
    return with_strides(result, [x.strides[axis] for axis in order])


@rule("permute")
@viewing
def _permute(func: Stock, input: Padded, *dims: Axes, **options: object) -> Padded:
    return permuted(input, axes_of(sizes_in(dims, dict(options)), input.ndim))


@rule("transpose swapaxes swapdims mT")
@viewing
def _transpose(func: Stock, input: Padded, dim0: int = -2, dim1: int = -1) -> Padded:
    first, second = axis_of(dim0, input.ndim), axis_of(dim1, input.ndim)
    return permuted(input, [{first: second, second: first}.get(axis, axis) for axis in range(input.ndim)])


@rule("t T")
@viewing
def _reverse(func: Stock, input: Padded) -> Padded:
    return permuted(input, range(input.ndim)[::-1])


@rule("movedim moveaxis")
@viewing
def moved(func: Stock, input: Padded, source: Axes, destination: Axes) -> Padded:
    places = dict(zip(axes_of(destination, input.ndim), axes_of(source, input.ndim)))
    rest = iter(axis for axis in range(input.ndim) if axis not in places.values())
    return permuted(input, [places[axis] if axis in places else next(rest) for axis in range(input.ndim)])


@rule("expand broadcast_to")
@viewing
def _expand(func: Stock, input: Padded, *sizes: Sizes, **options: object) -> Padded:
    dims = sizes_in(sizes, dict(options))
    own = (1,) * (len(dims) - input.ndim) + input.dims
    return expanded(input, [mine if identical(size, -1) else size for mine, size in zip(own, dims)])


@rule("expand_as")
def _expand_as(func: Stock, input: Padded, other: Padded) -> Padded:
    return _expand(func, input, other.dims)


@rule("repeat tile")
@composite
def _repeat(func: Stock, input: Padded, *sizes: Sizes, **options: object) -> Tensor:
    times = sizes_in(sizes, options)
    times, own = [1] * (input.ndim - len(times)) + times, (1,) * (len(times) - input.ndim) + input.dims
    dims = [count * mine for count, mine in zip(times, own)]
    if all(identical(count, 1) or identical(mine, 1) for count, mine in zip(times, own)):
        return input.reshape(own).expand(dims).clone()
    spread = input.reshape([size for mine in own for size in (1, mine)])
    spread = spread.expand([size for pair in zip(times, own) for size in pair])
    return spread.reshape(dims).clone()


@rule("diagonal")
@viewing
def _diagonal(func: Stock, input: Padded, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Padded:
    (first, second), offset = axes_of([dim1, dim2], input.ndim), constant(offset)
    size = apply("max", apply("min", input.dims[first] + min(offset, 0), input.dims[second] - max(offset, 0)), 0)
    dims = [*(mine for axis, mine in enumerate(input.dims) if axis not in (first, second)), size]
    slots = resized(input.slots.diagonal(offset, first, second), len(dims) - 1, capacity(size))
    strides = [stride for axis, stride in enumerate(input.strides) if axis not in (first, second)]
    result = Padded(slots, dims, Facts(input.facts.span), input.zeroed)
    return with_strides(result, [*strides, apply("add", input.strides[first], input.strides[second])])


@rule("diag_embed")
@composite
def _diag_embed(func: Stock, input: Padded, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    size = input.dims[-1]
    square = torch.where(RULES["eye"](torch.eye, size, dtype=torch.bool), input.unsqueeze(-1), input.new_zeros(()))
    above, below = max(offset, 0), max(-offset, 0)
    return (F.pad(square, (above, below, below, above)) if offset else square).movedim((-2, -1), (dim1, dim2))


@rule("diag")
def _diag(func: Stock, input: Padded, diagonal: int = 0) -> Tensor:
    return (_diag_embed if input.ndim == 1 else _diagonal)(func, input, diagonal)


@rule("fill_diagonal_")
@composite
def _fill_diagonal(func: Stock, input: Padded, fill_value: Operand) -> Tensor:
    if input.ndim != 2:
        no_rule("fill_diagonal_ on more than two dimensions")
    return input.masked_fill_(RULES["eye"](torch.eye, *input.dims, dtype=torch.bool), fill_value)


@rule("tril triu")
def _triangle(func: Stock, input: Padded, diagonal: int = 0) -> Padded:
    if isinstance(diagonal, Number):
        above = positions(input.dims[-1]) - positions(input.dims[-2])[:, None] - tensor_of(diagonal)
        is_kept = above >= 0 if func.__name__ == "triu" else above <= 0
        return like(input, torch.where(is_kept, input.slots, input.slots.new_zeros(())), input.zeroed)
    return like(input, func(input.slots, diagonal), input.zeroed)


@rule("squeeze_ unsqueeze_ t_ transpose_")
def _reshape_in_place(func: Stock, input: Padded, *args: object, **kwargs: object) -> Padded:
    """Lower ``squeeze_`` and the like: the tensor becomes a view of what it was before."""
    before = like(input, input.slots, input.zeroed, input.facts)
    vars(before).update(vars(input))
    view = RULES[func.__name__[:-1]](func, before, *args, **kwargs)
    vars(input).update(vars(view), origin=None, strides=view.strides, pending=())
    return input
