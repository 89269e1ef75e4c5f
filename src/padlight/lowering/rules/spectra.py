"""Complex numbers, and Fourier transforms along dimensions of fixed size."""

from typing import Optional, Sequence, Union

import torch
from torch import Tensor

from padlight.lowering.counts import assume
from padlight.lowering.masks import static
from padlight.lowering.rules.registry import axes_of, composite, rule
from padlight.lowering.rules.rowwise import over_last
from padlight.lowering.tensor import Padded, Stock, like, with_strides
from padlight.lowering.writes import viewing

Lengths = Union[int, Sequence[int], None]
_TRANSFORMS = [f"fft_{kind}fft{rank}" for kind in ("", "i", "r", "ir", "h", "ih") for rank in ("", "2", "n")]


@rule("real imag conj")
@viewing
def _part(func: Stock, input: Padded) -> Padded:
    slots = func(input.slots)
    step = input.slots.element_size() // slots.element_size()
    return with_strides(like(input, slots), [stride * step for stride in input.strides])


@rule("view_as_real")
@viewing
def _as_real(func: Stock, input: Padded) -> Padded:
    return Padded(func(input.slots), (*input.dims, 2))


@rule("view_as_complex")
@viewing
def _as_complex(func: Stock, input: Padded) -> Padded:
    static(input.dims[-1], func.__name__)
    return Padded(func(input.slots.contiguous()), input.dims[:-1])


@rule(*_TRANSFORMS)
def _transform(
    func: Stock, input: Padded, n: Lengths = None, dim: Lengths = None, norm: Optional[str] = None, s: Lengths = None
) -> Padded:
    lengths, rank = s if n is None else n, func.__name__[-1]
    if dim is None:
        count = {"t": 1, "2": 2}.get(rank) or (len(lengths) if isinstance(lengths, Sequence) else input.ndim)
        dim = -1 if rank == "t" else tuple(range(-count, 0))
    if torch.backends.mkl.is_available() and input.is_cpu and not assume("lt", 0, input.numel()):
        raise RuntimeError(f"{func.__name__} needs at least one entry.")
    return over_last(input.ndim - min(axes_of(dim, input.ndim), default=0), func, input, lengths, dim, norm)


@rule("fft_fftshift fft_ifftshift")
@composite
def _shift(func: Stock, input: Padded, dim: Lengths = None) -> Tensor:
    axes = axes_of(dim, input.ndim)
    return input.roll([(input.dims[axis] + ("ifft" in func.__name__)) // 2 for axis in axes], axes)
