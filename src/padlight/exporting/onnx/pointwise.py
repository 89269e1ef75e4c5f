"""Operators on each element, whose translations overflow, cancel, or lose a NaN or the sign of a zero."""

import math
from typing import Callable, Optional, Sequence

import torch
from torch import Tensor, where

from padlight.exporting.onnx.rewriting import Operand, Operator, cast, rewrite, wide

INF, NAN = math.inf, math.nan


def _promoted(names: str) -> Callable[[Operator], Operator]:
    """Register a formula that gets its operands as tensors of one wide dtype."""

    def register(formula: Operator) -> Operator:
        @rewrite(names)
        def promoting(operator: Operator, *operands: Operand, **options: object) -> Tensor:
            common = dtype = operator(*operands, **options).dtype
            if dtype == torch.bool:
                common = torch.mul(operands[0], operands[-1]).dtype
            return cast(formula(*(x if x is None else wide(cast(x, common)) for x in operands), **options), dtype)

        return formula

    return register


def _both(*names: str) -> str:
    return " ".join(f"{name}.Tensor {name}.Scalar" for name in names)


# These only need operands of one dtype.
_ANGLES = "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
for _name in f"abs neg exp log sqrt reciprocal erf maximum minimum {_ANGLES}".split():
    _promoted(_name)(getattr(torch, _name))
for _name in ("mul", "div", "eq", "ne", "lt", "le", "gt", "ge"):
    _promoted(_both(_name))(getattr(torch, _name))


@_promoted(_both("add"))
def _add(x: Tensor, y: Tensor, alpha: Operand = 1) -> Tensor:
    return x + (y if alpha == 1 else alpha * y)


@_promoted(_both("sub"))
def _sub(x: Tensor, y: Tensor, alpha: Operand = 1) -> Tensor:
    return x - (y if alpha == 1 else alpha * y)


@rewrite(_both("bitwise_and", "bitwise_or", "bitwise_xor") + " bitwise_not")
def _bitwise(operator: Operator, *operands: Operand) -> Tensor:
    dtype = operator(*operands).dtype
    same = [cast(x, dtype) for x in operands]
    function = getattr(torch, operator.__name__.partition(".")[0])
    return function(*same) if dtype == torch.bool else cast(function(*map(wide, same)), dtype)


@rewrite("where.self")
def _where(operator: Operator, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    dtype = operator(condition, x, y).dtype
    x, y = wide(cast(x, dtype)), wide(cast(y, dtype))
    return cast(where(condition, x, y), dtype)


@rewrite("copy")
def _copy(_: Operator, x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return cast(source, x.dtype).expand(x.shape).clone()


@rewrite("full")
def _full(operator: Operator, shape: Sequence[int], value: float, **options: object) -> Tensor:
    return cast(value, operator(shape, value, **options).dtype).expand(shape).clone()


@rewrite("full_like empty_like")
def _full_like(
    _: Operator, x: Tensor, value: float = 0, dtype: Optional[torch.dtype] = None, **layout: object
) -> Tensor:
    return torch.full(x.shape, value, dtype=dtype or x.dtype)


@rewrite("arange.start_step")
def _arange(operator: Operator, start: float, end: float, step: float = 1, **options: object) -> Tensor:
    found = operator(start, end, step, **options)
    if not found.is_floating_point():
        return found
    return cast(torch.arange(found.size(0)).double() * step + start, found.dtype)


@_promoted("signbit")
def _signbit(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)


@_promoted(_both("copysign"))
def _copysign(x: Tensor, y: Tensor) -> Tensor:
    return x.abs() * where(y.signbit(), -1, 1)


@_promoted("sign")
def _sign(x: Tensor) -> Tensor:
    return cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


@_promoted("isnan")
def _isnan(x: Tensor) -> Tensor:
    return x.isnan() if x.is_floating_point() else x != x


@_promoted("isinf")
def _isinf(x: Tensor) -> Tensor:
    return x.abs() == INF


@rewrite("floor ceil round")
def _whole(operator: Operator, x: Tensor) -> Tensor:
    return cast(operator(wide(x)), x.dtype) if x.is_floating_point() else x.clone()


@_promoted("trunc")
def _trunc(x: Tensor) -> Tensor:
    return x.abs().floor().copysign(x) if x.is_floating_point() else x


@_promoted("round.decimals")
def _round_decimals(x: Tensor, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return (x * scale).round() / scale if decimals >= 0 else (x / scale).round() * scale


@_promoted(_both("fmod"))
def _fmod(x: Tensor, y: Tensor) -> Tensor:
    return x.fmod(y) if x.is_floating_point() else x - x.div(y, rounding_mode="trunc") * y


def _has_other_sign(rest: Tensor, divisor: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


@_promoted(_both("remainder") + " remainder.Scalar_Tensor")
def _remainder(x: Tensor, y: Tensor) -> Tensor:
    if not x.is_floating_point():
        return x.remainder(y)
    rest = x.fmod(y)
    return where(_has_other_sign(rest, y), rest + y, rest)


@_promoted("floor_divide floor_divide.Scalar div.Tensor_mode div.Scalar_mode")
def _divide(x: Tensor, y: Tensor, rounding_mode: Optional[str] = "floor") -> Tensor:
    if rounding_mode is None:
        return x / y
    if not x.is_floating_point():
        whole = x.div(y, rounding_mode="trunc")
        return whole if rounding_mode == "trunc" else whole - _has_other_sign(x - whole * y, y).long()
    if rounding_mode == "trunc":
        return (x / y).trunc()
    rest = x.fmod(y)
    quotient = (x - rest) / y - cast(_has_other_sign(rest, y), x.dtype)
    rounded = quotient.floor() + cast(quotient - quotient.floor() > 0.5, x.dtype)
    return where(y == 0, x / y, rounded.copysign(x / y))


@_promoted("clamp clamp.Tensor")
def _clamp(x: Tensor, least: Optional[Tensor] = None, most: Optional[Tensor] = None) -> Tensor:
    x = x if least is None else x.maximum(least)
    return x if most is None else x.minimum(most)


@rewrite("relu hardtanh")
def _bounded(operator: Operator, x: Tensor, least: float = -1, most: float = 1) -> Tensor:
    return x.clamp(0) if operator is torch.ops.aten.relu.default else cast(x.clamp(least, most), x.dtype)


@rewrite("leaky_relu")
def _leaky_relu(_: Operator, x: Tensor, slope: float = 0.01) -> Tensor:
    return where(x > 0, x, x * slope)


@rewrite("elu")
def _elu(_: Operator, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return where(x > 0, x * scale, (x * input_scale).expm1() * (alpha * scale))


@_promoted("gelu")
def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


@_promoted("sigmoid")
def _sigmoid(x: Tensor) -> Tensor:
    return (1 + (-x).exp()).reciprocal()


@_promoted("rsqrt")
def _rsqrt(x: Tensor) -> Tensor:
    return x.sqrt().reciprocal()


@_promoted("log1p")
def _log1p(x: Tensor) -> Tensor:
    """Compute ``log(1 + x)``, times a quotient that undoes the rounding of ``1 + x``."""
    rounded = 1 + x
    return where((rounded == 1) | (x == INF), x, rounded.log() * (x / (rounded - 1)))


@_promoted("expm1")
def _expm1(x: Tensor) -> Tensor:
    """Compute ``exp(x) - 1``, times a quotient that undoes the rounding of ``exp(x)``."""
    rounded = x.exp()
    return where(rounded == 1, x, (rounded - 1) * where(x.abs() < 1, x / rounded.log(), 1))


def _logarithm(x: Tensor, base: int) -> Tensor:
    """Compute a logarithm that is exactly whole for a power of the base, since it may be rounded down."""
    found = x.log() / math.log(base)
    return where(base ** found.round() == x, found.round(), found)


_promoted("log2")(lambda x: _logarithm(x, 2))
_promoted("log10")(lambda x: _logarithm(x, 10))
_promoted("exp2")(lambda x: 2**x)


@rewrite("pow.Tensor_Scalar")
def _power_of_tensor(operator: Operator, x: Tensor, exponent: float) -> Tensor:
    x = cast(x, operator(x, exponent).dtype)
    if exponent in (0.5, -0.5):
        return x.sqrt() if exponent > 0 else x.rsqrt()
    if not x.is_floating_point():  # onnxruntime would round it as a float.
        return math.prod([x] * int(exponent), start=torch.ones_like(x))
    return x ** cast(exponent, x.dtype)


@_promoted("pow.Tensor_Tensor pow.Scalar")
def _power(x: Tensor, y: Tensor) -> Tensor:
    if x.is_floating_point():
        return x**y
    squares = [x]  # onnxruntime would round it as a float.
    while len(squares) < 63:
        squares.append(squares[-1] * squares[-1])
    bits = y[..., None] & (2 ** torch.arange(63, dtype=torch.float64)).long()
    return where((y < 0) & (x.abs() != 1), 0, where(bits != 0, torch.stack(squares, -1), 1).prod(-1))


@_promoted("atan2")
def _atan2(y: Tensor, x: Tensor) -> Tensor:
    slope = where(y == 0, where(x.isnan(), x, 0), where(y.abs() == x.abs(), 1, (y / x).abs()))
    return where(x.signbit(), math.pi - slope.atan(), slope.atan()).copysign(y)


@_promoted("hypot")
def _hypot(x: Tensor, y: Tensor) -> Tensor:
    larger, smaller = x.abs().maximum(y.abs()), x.abs().minimum(y.abs())
    found = larger * (1 + where(larger == 0, 0, smaller / larger) ** 2).sqrt()
    return where(x.isinf() | y.isinf(), INF, found)
