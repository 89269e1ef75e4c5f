"""Torch calls that PopTorch 3.4 gets wrong or refuses, spelled out in operators that mean the same to both."""

import functools
import math
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple, Union

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from padlight.lowering.dispatch import changes_first_argument, name_of_function

Operand = Union[Tensor, float]

# Each is given the operator's name and arguments, and returns None where PopTorch's own handler is right.
_SPELLINGS: Dict[str, Callable[..., Any]] = {}
_SYNONYMS = {"floordiv": "floor_divide", "mod": "remainder", "truediv": "div", "divide": "div", "fix": "trunc"}
_SYNONYMS.update({"true_divide": "div", "linalg_cross": "cross"})
_OPERATORS = ("floordiv", "mod", "truediv", "div")
# PopTorch keeps the type of their input, where torch makes floats of integers.
_FRACTIONAL = "div reciprocal sqrt rsqrt exp expm1 log log2 log10 log1p sigmoid erf erfc sin cos tan asin acos atan "
_FRACTIONAL += "atan2 sinh cosh tanh asinh acosh atanh"
# It ignores their `dtype`.
_ACCUMULATING = ("sum", "prod", "mean", "cumsum", "cumprod", "softmax", "log_softmax")
# It has these for integers only and rounds the length down, or has no handler.
_RANGES = ("arange", "linspace", "logspace", "eye")
# It takes their `dim`, at this position, for an unsigned number.
_UNSIGNED_DIM = {"cross": 2, "index_fill": 1, "take_along_dim": 2}


class Spelled(TorchFunctionMode):
    """Spells out the calls of a block that runs under PopTorch without having been traced."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Optional[Dict[str, Any]] = None
    ) -> object:
        result = spelled(func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {})) if result is NotImplemented else result


def _operator_of(name: str) -> Tuple[str, bool]:
    """The one name of all an operator's forms, and whether this form swaps its operands."""
    name, is_special = name.strip("_"), name.startswith("__")
    is_prefixed = is_special and name[1:] in _OPERATORS
    plain = name[1:] if is_prefixed else name
    return _SYNONYMS.get(plain, plain), is_prefixed and name[0] == "r"


def spelled(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> object:
    """What a torch function or an ATen operator gives in torch, or ``NotImplemented`` if PopTorch gives the same."""
    called = name_of_function(func).partition(".")[0]
    name, is_reflected = _operator_of(called)
    if name in _RANGES and kwargs.get("device") is not None:
        return func(*args, **{**kwargs, "device": "cpu"}).to(kwargs["device"])
    if not args and "input" in kwargs:
        args = (kwargs.pop("input"),)
    options = {key: value for key, value in kwargs.items() if key != "out"}
    if name in _SPELLINGS:
        result = _SPELLINGS[name](name, *(args[::-1] if is_reflected else args), **options)
        target = args[0] if changes_first_argument(called) else kwargs.get("out")
        if result is not None:
            return result if target is None else target.copy_(result)
    if name in _FRACTIONAL.split() and not any(_is_float(value) for value in (*args, *options.values())):
        return func(*(x.to(torch.get_default_dtype()) if isinstance(x, Tensor) else x for x in args), **kwargs)
    if name in _ACCUMULATING and kwargs.get("dtype") is not None:
        return func(args[0].to(kwargs["dtype"]), *args[1:], **kwargs)
    if name in _UNSIGNED_DIM:
        at = _UNSIGNED_DIM[name]
        dim = args[at] if len(args) > at else kwargs.get("dim", -1 if called == "linalg_cross" else None)
        if dim is not None and dim < 0:
            dim += args[0].dim()
            return (
                func(*args[:at], dim, *args[at + 1 :], **kwargs) if args[at:] else func(*args, **{**kwargs, "dim": dim})
            )
    if name in ("getitem", "setitem") or (name == "index_put" and len(args) > 1):
        index = _from_the_front(args[0], tuple(args[1]) if name == "index_put" else args[1])
        return func(args[0], index, *args[2:], **kwargs)
    if name == "index":  # To ATen, None is a whole dimension.
        return func(args[0], [i if i is None else torch.where(i < 0, i + n, i) for i, n in zip(args[1], args[0].shape)])
    return NotImplemented


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _from_the_front(x: Tensor, index: object) -> object:
    """PopTorch adds indices up to one offset, which a negative one would move into the row before."""

    def width(part: object) -> int:
        if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8):
            return part.dim()
        return int(part is not None and part is not ... and not isinstance(part, bool))

    parts, axis = list(index) if isinstance(index, tuple) else [index], 0
    for place, part in enumerate(parts):
        if isinstance(part, Tensor) and part.dtype in (torch.int32, torch.int64) and part.device == x.device:
            parts[place] = torch.where(part < 0, part + x.size(axis), part)
        elif isinstance(part, list) and all(type(item) is int for item in part):
            parts[place] = [item + x.size(axis) * (item < 0) for item in part]
        axis += x.dim() - sum(map(width, parts)) if part is ... else width(part)
    return tuple(parts) if isinstance(index, tuple) else parts[0]


def _spelling(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _SPELLINGS.update(dict.fromkeys(names.split(), function))
        return function

    return register


@_spelling("div floor_divide remainder")
def _division(name: str, input: Operand, other: Operand, rounding_mode: Optional[str] = None) -> Optional[Tensor]:
    """Its division ignores the mode, and takes integers towards zero. Only `fmod` is relied on here."""
    dtype = torch.result_type(input, other)
    if (name == "div" and rounding_mode is None) or (name == "remainder" and dtype.is_floating_point):
        return None
    device = next(x.device for x in (input, other) if isinstance(x, Tensor))
    a, b = (
        x.detach().to(dtype).to(device) if isinstance(x, Tensor) else torch.full((), x, dtype=dtype, device=device)
        for x in (input, other)
    )
    divide = functools.partial(torch.div, rounding_mode=None if dtype.is_floating_point else "trunc")
    if rounding_mode == "trunc":
        return _whole("trunc", a / b) if dtype.is_floating_point else divide(a - a.fmod(b), b)
    rest = a.fmod(b)
    is_over = ((rest != 0) & ((rest < 0) != (b < 0))).to(dtype)
    if name == "remainder":
        return rest + is_over * b
    quotient = divide(a - rest, b) - is_over
    return torch.where(b == 0, a / b, quotient.round()) if dtype.is_floating_point else quotient


@_spelling("trunc frac")
def _whole(name: str, input: Tensor) -> Optional[Tensor]:
    """It goes through int32."""
    if not input.is_floating_point():
        return None
    whole = torch.where(input < 0, input.ceil(), input.floor())
    return whole if name == "trunc" else input - whole


@_spelling("round")
def _round(name: str, input: Tensor, decimals: int = 0) -> Optional[Tensor]:
    """It ignores the decimals."""
    return (input * 10.0**decimals).round() / 10.0**decimals if decimals else None


@_spelling("triu tril")
def _triangle(name: str, input: Tensor, diagonal: int = 0) -> Tensor:
    """It has these for constants only."""
    rows, columns = (torch.arange(size, device="cpu").to(input.device) for size in input.shape[-2:])
    offsets = columns - rows.unsqueeze(1)
    return torch.where(offsets >= diagonal if name == "triu" else offsets <= diagonal, input, torch.zeros_like(input))


@_spelling("gelu")
def _gelu(name: str, input: Tensor, approximate: str = "none") -> Optional[Tensor]:
    """It always approximates."""
    return input * 0.5 * (1 + (input * math.sqrt(0.5)).erf()) if approximate == "none" else None


def log_sigmoid(input: Tensor) -> Tensor:
    """It takes the logarithm of a sigmoid that may have become zero."""
    return torch.where(input < 0, input, 0) - torch.where(input < 0, input, -input).exp().log1p()


_SPELLINGS["log_sigmoid"] = lambda name, input: log_sigmoid(input)


@_spelling("rsub")
def _rsub(name: str, input: Tensor, other: Operand, alpha: float = 1) -> Optional[Tensor]:
    """It ignores alpha."""
    return None if alpha == 1 else other - alpha * input


@_spelling("argsort")
def _argsort(name: str, input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    """It reverses ties, and mistakes `stable` for the dimension."""
    return input.sort(dim=dim, descending=descending, stable=True)[1]


@_spelling("var std var_mean std_mean")
def _spread(
    name: str,
    input: Tensor,
    dim: Union[int, List[int], None] = None,
    unbiased: Optional[bool] = None,
    keepdim: bool = False,
    correction: Optional[float] = None,
) -> Union[Tensor, Tuple[Tensor, Tensor]]:
    """It reads the correction as a flag, and never keeps the dimensions of the mean."""
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    dim = list(range(input.dim())) if dim is None else dim
    mean = input.mean(dim, keepdim)
    count = input.numel() // max(mean.numel(), 1)
    free = count - (int(unbiased is not False) if correction is None else correction)
    spread = input.var(dim, False, keepdim) * (count / free if free > 0 else math.inf)
    if name.startswith("std"):  # Torch gives equal entries no gradient, where that of the root is infinite.
        spread = torch.where(spread == 0, 0, torch.where(spread == 0, 1, spread).sqrt())
    return (spread, mean) if name.endswith("mean") else spread


# The ATen operators that `spelled` may change, other than the ranges.
SPELLED = frozenset([*_SPELLINGS, *_FRACTIONAL.split(), *_ACCUMULATING, *_UNSIGNED_DIM, "linalg_cross", "index"])
