"""Functions that treat each row by itself, perhaps with weights. Their own dimensions must be of fixed size."""

import functools
import itertools
from typing import Any, Optional, Sequence, Union

import torch
from torch.nn import functional as F

from padlight.lowering.counts import apply, assume, capacity, identical, product
from padlight.lowering.masks import agreed, broadcast_dims, expanded, filled, fitted, positions, resized, sealed, static
from padlight.lowering.rules.registry import Results, axis_of, rule
from padlight.lowering.rules.slices import with_size
from padlight.lowering.rules.views import reshaped
from padlight.lowering.strides import in_this_batch
from padlight.lowering.tensor import Padded, Stock, flat_arguments, map_arguments, slots_of, with_strides

_OWN_DIMENSIONS = {
    0: "frexp",
    1: "max_pool1d avg_pool1d adaptive_avg_pool1d linalg_vander",
    2: "conv_transpose1d max_pool2d avg_pool2d adaptive_avg_pool2d",
    3: "conv_transpose2d max_pool3d avg_pool3d adaptive_avg_pool3d pixel_unshuffle",
    4: "conv_transpose3d",
}
# The own dimensions of each tensor argument, where all have rows. With -1, they are all but the first.
_OWN_DIMENSIONS_OF_EACH = {
    (2,): "det linalg_det logdet slogdet linalg_slogdet inverse linalg_inv linalg_pinv pinverse linalg_cholesky "
    "cholesky linalg_eigh linalg_eigvalsh linalg_svd linalg_svdvals svd linalg_qr matrix_exp linalg_matrix_exp "
    "matrix_power linalg_matrix_power linalg_cholesky_ex linalg_inv_ex linalg_lu linalg_lu_factor_ex qr geqrf "
    "cholesky_inverse linalg_ldl_factor linalg_ldl_factor_ex linalg_lu_factor _lu_with_info",
    (2, 2): "linalg_solve_triangular cholesky_solve triangular_solve max_unpool2d",
    (2, 1, 2): "linalg_lu_solve",
    (2, 2, 1): "lu_solve",
    (3, 2): "fractional_max_pool2d",
    (3, 3): "max_unpool3d",
    (4, 2): "fractional_max_pool3d",
    (-1, -1): "grid_sampler grid_sampler_2d grid_sampler_3d",
}


def over_last(count: int, func: Stock, input: Padded, *args: object, **kwargs: object) -> Any:
    """``func`` on rows that span the last ``count`` dimensions. Any other padded tensor has the same rows."""
    lead = input.dims[: max(input.ndim - count, 0)]

    def agree(x: object) -> None:
        nonlocal lead
        if isinstance(x, Padded) and x.padded_axes:
            for size in x.dims[len(lead) :]:
                static(size, func.__name__)
            lead = tuple(map(agreed, lead, x.dims))

    def rows(x: Any) -> object:
        is_rows = isinstance(x, Padded) and (x.padded_axes or x is input)
        return filled(fitted(x, (*lead, *x.dims[len(lead) :]))) if is_rows else slots_of(x)

    map_arguments(agree, (input, args, kwargs))
    inputs, options = map_arguments(rows, ((input, *args), kwargs))
    return map_arguments(lambda slots: sealed(slots, (*lead, *slots.shape[len(lead) :])), func(*inputs, **options))


def require_fixed(what: str, weights: object) -> None:
    for x in flat_arguments(weights):
        for size in x.dims if isinstance(x, Padded) else ():
            static(size, f"A weight of {what}")


def with_weights(count: int, func: Stock, input: Padded, *args: object, **kwargs: object) -> Any:
    """As ``over_last``, where all other tensors are weights."""
    require_fixed(func.__name__, (args, kwargs))
    return over_last(count, func, input, *args, **kwargs)


for _count, _names in _OWN_DIMENSIONS.items():
    rule(_names)(functools.partial(with_weights, _count))
rule(F.max_pool1d, F.adaptive_max_pool1d)(functools.partial(over_last, 1))
rule(F.max_pool2d, F.adaptive_max_pool2d, F.adaptive_avg_pool2d)(functools.partial(over_last, 2))
rule(F.max_pool3d, F.adaptive_max_pool3d)(functools.partial(over_last, 3))


@rule("bilinear lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def _of_two_rows(
    func: Stock,
    input: Padded,
    other: Union[Padded, Sequence[Padded]],
    *weights: Optional[Padded],
    **named: Optional[Padded],
) -> Results:
    require_fixed(func.__name__, (weights, named))
    lead = input.dims[:-1]
    for x in flat_arguments(other):
        lead = tuple(map(agreed, lead, x.dims))
    input, other = map_arguments(lambda x: fitted(x, (*lead, x.dims[-1])), (input, other))
    return over_last(1, func, input, other, *weights, **named)


@rule("channel_shuffle", F.group_norm, F.interpolate, F.unfold, F.local_response_norm)
def _over_all_but_first(func: Stock, input: Padded, *args: object, **kwargs: object) -> Padded:
    return with_weights(input.ndim - 1, func, input, *args, **kwargs)


@rule("native_layer_norm")
def _over_shape(
    func: Stock, input: Padded, normalized_shape: Sequence[int], *args: object, **kwargs: object
) -> Results:
    return with_weights(len(normalized_shape), func, input, normalized_shape, *args, **kwargs)


@rule("conv1d conv2d conv3d")
def _convolution(
    func: Stock,
    input: Padded,
    weight: Padded,
    bias: Optional[Padded] = None,
    stride: Union[int, Sequence[int]] = 1,
    padding: Any = 0,
    dilation: Union[int, Sequence[int]] = 1,
    groups: int = 1,
) -> Padded:
    """Convolve the slots with zeros as padding, which is what torch pads the real entries with."""
    require_fixed(func.__name__, (weight, bias))
    count = weight.ndim - 2
    x = fitted(
        input,
        with_size(input, input.ndim - count - 1, agreed(input.dims[-count - 1], product([weight.dims[1], groups]))),
    )
    slots = func(filled(x), weight.slots, slots_of(bias), stride, padding, dilation, groups)
    settings = (each if isinstance(each, (list, tuple)) else [each] for each in (stride, padding, dilation))
    dims = [*x.dims[: -count - 1], weight.dims[0]]
    for size, kernel, step, border, gap in zip(x.dims[-count:], weight.dims[2:], *map(itertools.cycle, settings)):
        reach = 0 if border == "same" else gap * (kernel - 1) - 2 * (0 if border == "valid" else border)
        if not assume("lt", reach, size):
            raise RuntimeError(f"The kernel reaches over {reach + 1} entries, but the input has {size}.")
        dims.append(apply("max", size - reach + step - 1, 0) // step)
        slots = resized(slots, len(dims) - 1, capacity(dims[-1]))
    return sealed(slots, dims)


@rule("prelu")
def _prelu(func: Stock, input: Padded, weight: Padded) -> Padded:
    require_fixed("prelu", weight)
    if not identical(weight.numel(), 1) and input.ndim > 1:
        input = fitted(input, with_size(input, 1, agreed(input.dims[1], weight.numel())))
    return sealed(func(filled(input), weight.slots), input.dims)


@rule("glu mode nanmedian")
def _along(func: Stock, input: Padded, dim: Optional[int] = None, *args: object, **kwargs: object) -> Results:
    if dim is None and func.__name__ == "nanmedian":
        return over_last(input.ndim, func, input)
    dim = -1 if dim is None else dim
    return over_last(input.ndim - axis_of(dim, input.ndim), func, input, dim, *args, **kwargs)


@rule("unfold")
def _unfold(func: Stock, input: Padded, dimension: int, size: int, step: int) -> Padded:
    axis = axis_of(dimension, input.ndim)
    strides = [apply("mul", stride, step) if other == axis else stride for other, stride in enumerate(input.strides)]
    windows = over_last(input.ndim - axis, func, input, dimension, size, step)
    return with_strides(windows, [*strides, input.strides[axis] if input.ndim else 1])


@rule("cross linalg_cross")
def _cross(func: Stock, input: Padded, other: Padded, dim: Optional[int] = None) -> Padded:
    dims = broadcast_dims(input.dims, other.dims)
    if dim is None:
        dim = -1 if func.__name__ == "linalg_cross" else next(axis for axis, size in enumerate(dims) if size == 3)
    for x in (input, other):
        static(x.dims[dim], "cross")
    return Padded(torch.linalg.cross(expanded(input, dims).slots, expanded(other, dims).slots, dim=dim), dims)


def _with_invertible_padding(x: Padded, what: str) -> Padded:
    shape = [static(size, what) for size in x.dims[-2:]]
    # Distinct eigenvalues keep the gradient finite.
    blank = torch.eye(*shape, dtype=x.dtype, device=x.device) * (positions(shape[1]) + 1)
    return Padded(filled(x, blank), x.dims, zeroed=True)


def _of_several_rows(counts: Sequence[int], func: Stock, input: Padded, *args: object, **kwargs: object) -> Results:
    """Padding becomes what no kernel fails on: invertible matrices, and pivots of one."""
    tensors = [x for x in (input, *args) if isinstance(x, Padded) and x.ndim]
    if len(tensors) != len(counts) or any(isinstance(x, Padded) and x.ndim for x in kwargs.values()):
        return with_weights(input.ndim, func, input, *args, **kwargs)
    splits = [max(x.ndim - count, 0) if count > 0 else 1 for x, count in zip(tensors, counts)]
    lead, waiting = broadcast_dims(*(x.dims[:split] for x, split in zip(tensors, splits))), iter(splits)

    def rows(x: object) -> object:
        if not isinstance(x, Padded) or not x.ndim:
            return slots_of(x)
        x = expanded(x, (*lead, *(static(size, func.__name__) for size in x.dims[next(waiting) :])))
        is_matrix = x.ndim - len(lead) == 2 and (x.dtype.is_floating_point or x.dtype.is_complex)
        return _with_invertible_padding(x, func.__name__).slots if is_matrix else filled(x, int(x.dtype == torch.int32))

    inputs, options = map_arguments(rows, ((input, *args), kwargs))
    return map_arguments(lambda slots: sealed(slots, (*lead, *slots.shape[len(lead) :])), func(*inputs, **options))


for _counts, _names in _OWN_DIMENSIONS_OF_EACH.items():
    rule(_names)(functools.partial(_of_several_rows, _counts))


@rule("linalg_solve")
def _solve(func: Stock, A: Padded, B: Padded, left: bool = True) -> Padded:
    """Solve with ``B`` as matrices. Torch takes it for vectors if its shape allows that, as the slots might."""
    is_vector = B.ndim == 1 or (B.ndim == A.ndim - 1 and all(map(in_this_batch, A.dims[::-1][1:], B.dims[::-1])))
    columns = reshaped(B, [*B.dims, 1]) if is_vector else B
    lead = broadcast_dims(A.dims[:-2], columns.dims[:-2])
    shape = list(columns.dims[-2:])
    shape[not left] = agreed(shape[not left], static(A.dims[-1], func.__name__))
    given = filled(expanded(columns, (*lead, *shape)))
    solved = sealed(
        func(_with_invertible_padding(expanded(A, (*lead, *A.dims[-2:])), func.__name__).slots, given, left=left),
        (*lead, *shape),
    )
    return reshaped(solved, solved.dims[:-1]) if is_vector else solved
