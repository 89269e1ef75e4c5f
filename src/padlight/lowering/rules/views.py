"""The same entries in another shape."""

from typing import Any, List, Sequence

import torch

from padlight.lowering.counts import Number, Size, apply, capacity, decide, hint, identical, product, tensor_of
from padlight.lowering.masks import agreed, along, compacted, expanded, fitted, positions, real_entries, resized, sealed
from padlight.lowering.rules.registry import RULES, axes_of, axis_of, composite, rule, sizes_in
from padlight.lowering.tensor import Facts, Padded, capacities, like, same_dims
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
    is_row = x.ndim and dims and identical(x.dims[-1], x.numel()) and identical(dims[-1], x.numel())
    facts = (
        x.facts if is_row or not x.ndim else x.facts.of_entries()._replace(largest=x.facts.largest if dims else None)
    )
    if same_dims(_runs(x.dims), _runs(dims)) and x.slots.numel() == product(capacities(dims)):
        return Padded(x.slots.reshape(capacities(dims)), dims, facts, x.zeroed)
    agreed(x.numel(), product(dims))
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


def _inferred(x: Padded, sizes: List[Any]) -> List[Size]:
    """With the -1 worked out."""
    if not any(identical(size, -1) for size in sizes):
        return sizes
    own, others = list(x.dims), []
    for size in (size for size in sizes if not identical(size, -1)):
        twin = next((axis for axis, mine in enumerate(own) if isinstance(mine, Number) and identical(mine, size)), None)
        others.append(size) if twin is None else own.pop(twin)
    rest = apply("floordiv", product(own), product(others))
    if any(isinstance(size, Number) for size in others) and not identical(rest * product(others), product(own)):
        # As in `view(num_graphs, -1)`, which makes sense if each graph has as many rows. `reshaped` guards that.
        rest = hint(rest)
    return [rest if identical(size, -1) else size for size in sizes]


def _reshape_to(x: Padded, sizes: List[Any], may_copy: bool = True) -> Padded:
    dims = _inferred(x, sizes)
    if may_copy and not x.is_dense and not same_dims(*([s for s in d if not identical(s, 1)] for d in (x.dims, dims))):
        made = reshaped(x, dims)
        return like(made, made.slots, made.zeroed, made.facts)
    return as_view(x, lambda base: reshaped(base, dims))


@rule("view reshape")
def _reshape(func: Any, input: Padded, *sizes: Any, **options: Any) -> Padded:
    if sizes and isinstance(sizes[0], torch.dtype):
        return like(input, input.slots.view(sizes[0]))
    return _reshape_to(input, sizes_in(sizes, options), func.__name__ == "reshape")


@rule("view_as reshape_as")
def _reshape_as(func: Any, input: Padded, other: Padded) -> Padded:
    return _reshape_to(input, list(other.dims), func.__name__ == "reshape_as")


@rule("flatten ravel")
def flatten(func: Any, input: Padded, start_dim: int = 0, end_dim: int = -1) -> Padded:
    start, end = axis_of(start_dim, input.ndim), axis_of(end_dim, input.ndim) + 1
    return _reshape_to(input, [*input.dims[:start], product(input.dims[start:end]), *input.dims[end:]])


@rule("unflatten")
def _unflatten(func: Any, input: Padded, dim: int, sizes: Sequence[Any]) -> Padded:
    axis = axis_of(dim, input.ndim)
    return _reshape_to(input, [*input.dims[:axis], *sizes_in([sizes]), *input.dims[axis + 1 :]], may_copy=False)


@rule("unsqueeze")
@viewing
def unsqueeze(func: Any, input: Padded, dim: int) -> Padded:
    axis = axis_of(dim, input.ndim + 1)
    return reshaped(input, [*input.dims[:axis], 1, *input.dims[axis:]])


@rule("squeeze")
@viewing
def _squeeze(func: Any, input: Padded, dim: Any = None) -> Padded:
    gone = [axis for axis in axes_of(dim, input.ndim) if decide("eq", input.dims[axis], 1)]
    x = fitted(input, [1 if axis in gone else size for axis, size in enumerate(input.dims)])
    return reshaped(x, [size for axis, size in enumerate(x.dims) if axis not in gone])


@rule("atleast_1d")
def _at_least_1d(func: Any, input: Any) -> Any:
    if isinstance(input, (list, tuple)):
        return tuple(_at_least_1d(func, x) for x in input)
    return input if input.ndim else unsqueeze(func, input, 0)


def permuted(x: Padded, order: Sequence[int]) -> Padded:
    if list(order) == list(range(x.ndim)):
        return x
    result = Padded(x.slots.permute(*order), [x.dims[axis] for axis in order], x.facts.of_entries(), x.zeroed)
    wide = [axis for axis in order if not identical(x.dims[axis], 1)]
    result.is_dense = wide == sorted(wide)
    return result


@rule("permute")
@viewing
def _permute(func: Any, input: Padded, *dims: Any, **options: Any) -> Padded:
    return permuted(input, axes_of(sizes_in(dims, dict(options)), input.ndim))


@rule("transpose swapaxes swapdims mT")
@viewing
def _transpose(func: Any, input: Padded, dim0: int = -2, dim1: int = -1) -> Padded:
    first, second = axis_of(dim0, input.ndim), axis_of(dim1, input.ndim)
    return permuted(input, [{first: second, second: first}.get(axis, axis) for axis in range(input.ndim)])


@rule("t T")
@viewing
def _reverse(func: Any, input: Padded) -> Padded:
    return permuted(input, range(input.ndim)[::-1])


@rule("movedim moveaxis")
@viewing
def moved(func: Any, input: Padded, source: Any, destination: Any) -> Padded:
    places = dict(zip(axes_of(destination, input.ndim), axes_of(source, input.ndim)))
    rest = iter(axis for axis in range(input.ndim) if axis not in places.values())
    return permuted(input, [places[axis] if axis in places else next(rest) for axis in range(input.ndim)])


@rule("expand broadcast_to")
@viewing
def _expand(func: Any, input: Padded, *sizes: Any, **options: Any) -> Padded:
    dims = sizes_in(sizes, dict(options))
    own = (1,) * (len(dims) - input.ndim) + input.dims
    return expanded(input, [mine if identical(size, -1) else size for mine, size in zip(own, dims)])


@rule("expand_as")
def _expand_as(func: Any, input: Padded, other: Padded) -> Padded:
    return _expand(func, input, other.dims)


@rule("repeat tile")
@composite
def _repeat(func: Any, input: Padded, *sizes: Any, **options: Any) -> Any:
    times = sizes_in(sizes, options)
    times, own = [1] * (input.ndim - len(times)) + times, (1,) * (len(times) - input.ndim) + input.dims
    spread = input.reshape([size for mine in own for size in (1, mine)])
    spread = spread.expand([size for pair in zip(times, own) for size in pair])
    return spread.reshape([count * mine for count, mine in zip(times, own)]).clone()


@rule("diagonal")
@viewing
def _diagonal(func: Any, input: Padded, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Padded:
    first, second = axes_of([dim1, dim2], input.ndim)
    size = apply("max", apply("min", input.dims[first] + min(offset, 0), input.dims[second] - max(offset, 0)), 0)
    dims = [*(mine for axis, mine in enumerate(input.dims) if axis not in (first, second)), size]
    slots = resized(input.slots.diagonal(offset, first, second), len(dims) - 1, capacity(size))
    result = Padded(slots, dims, Facts(input.facts.span), input.zeroed)
    result.is_dense = False
    return result


@rule("diag_embed")
@composite
def _diag_embed(func: Any, input: Padded) -> Any:
    return torch.where(RULES["eye"](None, input.dims[-1], dtype=torch.bool), input.unsqueeze(-1), input.new_zeros(()))


@rule("diag")
def _diag(func: Any, input: Padded, diagonal: int = 0) -> Any:
    return (
        _diag_embed(func, input, *[diagonal] * bool(diagonal)) if input.ndim == 1 else _diagonal(func, input, diagonal)
    )


@rule("fill_diagonal_")
@composite
def _fill_diagonal(func: Any, input: Padded, fill_value: Any) -> Any:
    return input.masked_fill_(RULES["eye"](None, *input.dims, dtype=torch.bool), fill_value)


@rule("tril triu")
def _triangle(func: Any, input: Padded, diagonal: int = 0) -> Padded:
    return like(input, func(input.slots, diagonal), input.zeroed)


@rule("squeeze_ unsqueeze_ t_ transpose_")
def _reshape_in_place(func: Any, input: Padded, *args: Any, **kwargs: Any) -> Padded:
    """The tensor becomes a view of what it was."""
    before = like(input, input.slots, input.zeroed, input.facts)
    vars(before).update(vars(input))
    vars(input).update(vars(RULES[func.__name__[:-1]](func, before, *args, **kwargs)), origin=None)
    return input
