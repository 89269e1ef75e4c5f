"""Functions of one entry at a time. Padding passes through, and only a broadcast over it needs care."""

import cmath
import functools
import math
from typing import Any, Dict, List, Optional, Sequence, Tuple

import torch
from torch import Tensor

from padlight.lowering.counts import Number, Scalar, Size, apply, is_number, product, span, tensor_of
from padlight.lowering.expressions import ANY, span_of
from padlight.lowering.masks import aligned, broadcast_dims, expanded, filled, masked, spreads_over_padding
from padlight.lowering.rules.registry import RULES, composite, constant, no_rule, rule
from padlight.lowering.strides import Dims
from padlight.lowering.tensor import Facts, Operand, Padded, Stock, capacities, like, map_arguments, wrapped
from padlight.lowering.writes import write

# These give zero for zero, with a finite derivative.
_KEEP_ZERO = "relu relu6 leaky_relu elu selu celu gelu silu mish tanh sin sinh tan asinh neg negative __neg__ abs "
_KEEP_ZERO += "absolute __abs__ square sign sgn expm1 log1p hardswish softshrink hardshrink erf atan arctan"
_ADDITIONS = "add sub subtract __add__ __radd__ __sub__ __rsub__ rsub"
_PRODUCTS = "mul multiply __mul__ __rmul__"
# An integer zero among their divisors is an error, and for the last one so is a probability out of range.
_STRICT = "div divide floor_divide remainder fmod __floordiv__ __rfloordiv__ __mod__ __rmod__ __truediv__ "
_STRICT += "binary_cross_entropy"
_OTHERS = (
    "acos acosh addcdiv addcmul angle arccos arccosh arcsin arcsinh arctan2 arctanh asin atan2 atanh bitwise_and "
    "bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil clamp clamp_max clamp_min clip "
    "complex copysign cos cosh deg2rad digamma eq erfc erfinv exp exp2 fix float_power floor fmax fmin frac gcd ge "
    "greater greater_equal gt hardsigmoid hardtanh heaviside hypot i0 igamma igammac isclose isfinite isinf isnan "
    "isneginf isposinf lcm ldexp le lerp less less_equal lgamma log log10 log2 log_sigmoid logaddexp logaddexp2 "
    "logical_and logical_not logical_or logical_xor logit lt maximum minimum nan_to_num ne nextafter not_equal "
    "polar polygamma pow rad2deg reciprocal round rsqrt sigmoid signbit sinc softplus sqrt threshold "
    "true_divide trunc xlogy __and__ __rand__ __or__ __ror__ __xor__ __rxor__ __invert__ __lshift__ __rshift__ "
    "__eq__ __ne__ __lt__ __le__ __gt__ __ge__ __pow__ __rpow__ __div__ __rdiv__ __rtruediv__ "
    "isreal mvlgamma"
)
# Of torch.special, only these mix entries.
_SPECIAL = [f"special_{name}" for name in torch.special.__all__ if "softmax" not in name and name != "logsumexp"]
# Where a number may be a tensor instead. Any other, such as a slope, has to be a constant.
_OPERANDS = ("input", "other", "min", "max", "exponent", "weight", "end")
_WITH_SETTINGS = ["leaky_relu", "elu", "celu", "softplus", "threshold", "hardtanh", "softshrink", "nan_to_num", "logit"]
_WITH_SETTINGS += ["polygamma", "hardshrink", "isclose", "special_logit", "special_polygamma", "mvlgamma"]
_ARITHMETIC = {"floor_divide": "floordiv", "remainder": "mod", "maximum": "max", "minimum": "min", "radd": "add"}
_ARITHMETIC.update({"clamp_min": "max", "clamp_max": "min", "rmul": "mul"})
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


@rule(_KEEP_ZERO, _ADDITIONS, _PRODUCTS, _STRICT, _OTHERS, *_SPECIAL)
def pointwise(func: Stock, *args: Any, **kwargs: Any) -> Padded:
    name = func.__name__
    if not args and "input" in kwargs and name in ("clamp", "clip"):
        args = (kwargs.pop("input"),)
    if isinstance(kwargs.get("alpha"), Number):
        return _with_scaled_operand(func, *args, **kwargs)
    args = tuple(constant(a) if isinstance(a, Number) and name in _WITH_SETTINGS else a for a in args)
    kwargs = {k: constant(v) if isinstance(v, Number) and k not in _OPERANDS else v for k, v in kwargs.items()}
    given = [*args, *kwargs.values()]
    tensors = [value for value in given if isinstance(value, Padded)]
    dims = broadcast_dims(*(x.dims for x in tensors)) if tensors else ()
    capacities(dims)
    floats = [x.dtype for x in sorted(tensors, key=lambda x: not x.ndim) if x.dtype.is_floating_point]
    is_strict = name == "binary_cross_entropy" or (name in _STRICT.split() and not floats)

    def operand(value: Operand) -> object:
        if isinstance(value, Number):
            return one_if_no_entries(value, _scalar_tensor(value, floats))
        if not isinstance(value, Padded):
            return value
        x = aligned(value, dims)
        if x.requires_grad and torch.is_grad_enabled() and spreads_over_padding(x, dims):
            # A tensor without dimensions yields to the dtype of one that has some.
            return masked(x.slots.to(floats[0]) if not x.ndim else x.slots, dims)
        return one_if_no_entries(x, filled(x, 1)) if is_strict else x.slots

    def one_if_no_entries(value: Operand, slots: Tensor) -> Tensor:
        """Replace a divisor by one in a batch without real entries, where a zero must not raise."""
        if not is_strict or (isinstance(value, Padded) and not spreads_over_padding(value, dims)):
            return slots
        entries, (low, high) = product(dims), facts_of(value).span
        is_at_risk = isinstance(entries, Number) and span(entries)[0] == 0 and low <= 0 <= high
        return torch.where(tensor_of(entries) > 0, slots, torch.ones_like(slots)) if is_at_risk else slots

    inputs, options = map_arguments(operand, (args, kwargs))
    if name in ("clamp", "clip") and any(isinstance(bound, Tensor) for bound in (*inputs[1:], *options.values())):
        inputs, options = _bounds_as_tensors(inputs, options)
    slots = func(*inputs, **options)
    if floats and slots.dtype.is_floating_point and any(isinstance(value, Number) for value in given):
        slots = slots.to(floats[0]) if len(set(floats)) == 1 else slots
    zeroed = _keeps_zeros(name, given, dims) and not kwargs.keys() - {"negative_slope", "alpha", "approximate"}
    return Padded(slots, dims, _facts(name, args, kwargs, slots.dtype), zeroed)


def _scalar_tensor(number: Number, floats: Sequence[torch.dtype]) -> Tensor:
    """Return ``number`` as a tensor that promotes as a Python number does. Half precision cannot hold a count."""
    if floats:
        return tensor_of(number).to(torch.promote_types(floats[0], torch.float32))
    return tensor_of(number) if isinstance(number, int) else tensor_of(number).to(torch.get_default_dtype())


def typed_full(shape: Sequence[int], value: float, beside: Optional[Tensor] = None, **options: Any) -> Tensor:
    """Call ``torch.full`` with a dtype, without which PopTorch makes floats of integers and flags.

    Unless ``options`` has one, it is the dtype of ``value`` itself, or of a result of it and the tensor ``beside``.
    """
    own = {bool: torch.bool, int: torch.int64}.get(type(value)) if beside is None else torch.result_type(beside, value)
    return torch.full(shape, value, **{**options, "dtype": options.get("dtype") or own})


def _bounds_as_tensors(inputs: Sequence[Any], options: Dict[str, Any]) -> Tuple[List[Any], Dict[str, Any]]:
    def bound(value: Any) -> object:
        return typed_full((), value, beside=inputs[0], device=inputs[0].device) if is_number(value) else value

    return [inputs[0], *map(bound, inputs[1:])], {key: bound(value) for key, value in options.items()}


@composite
def _with_scaled_operand(func: Stock, input: Operand, other: Operand, alpha: Scalar) -> Tensor:
    return func(input, other * alpha)


def _keeps_zeros(name: str, given: List[Any], dims: Dims) -> bool:
    def is_zero(value: object) -> bool:
        return isinstance(value, Padded) and value.zeroed and not spreads_over_padding(value, dims)

    if name in _KEEP_ZERO.split():
        return is_zero(given[0])
    if name in _PRODUCTS.split():
        finite = (v for v in given if not isinstance(v, (Number, Padded)) and cmath.isfinite(v))
        return any(map(is_zero, given)) and sum(map(is_zero, given)) + len(list(finite)) == len(given)
    return name in _ADDITIONS.split() and all(map(is_zero, given))


def facts_of(value: Operand) -> Facts:
    return value.facts if isinstance(value, Padded) else Facts(span(value), largest=value)


def _facts(name: str, args: Sequence[Any], kwargs: Dict[str, Any], dtype: torch.dtype) -> Facts:
    name = name.strip("_")
    name = _ARITHMETIC.get(name, name)
    operands = [facts_of(value) for value in args if isinstance(value, Padded) or is_number(value)]
    is_single = len(operands) == 2 and all(f.largest is not None for f in operands) and not kwargs
    is_single = is_single and not any(isinstance(value, Padded) and value.ndim for value in args)
    if dtype == torch.bool:
        if is_single and name in _COMPARISONS:
            return Facts((0, 1), largest=_compared(name, *(facts.largest for facts in operands)))
        return Facts((1, 1) if name == "and" and {facts.span for facts in operands} == {(1, 1)} else (0, 1))
    if name in ("clamp", "clip"):
        low, high = ({**dict(zip(("min", "max"), args[1:])), **kwargs}.get(key) for key in ("min", "max"))
        bounds = operands[0].span if low is None else span_of("max", operands[0].span, facts_of(low).span)
        bounds = bounds if high is None else span_of("min", bounds, facts_of(high).span)
        return Facts() if dtype.is_floating_point and bounds[0] == bounds[1] else Facts(bounds)  # NaN is no constant.
    if dtype.is_floating_point or dtype.is_complex or len(operands) != 2 or kwargs.keys() - {"rounding_mode"}:
        return Facts()
    name = "floordiv" if name == "div" and min(each.span[0] for each in operands) >= 0 else name
    if name not in ("add", "sub", "mul", "floordiv", "mod", "max", "min"):
        return Facts(span_of("sub", operands[1].span, operands[0].span) if name == "rsub" else ANY)
    largest = apply(name, *(facts.largest for facts in operands)) if is_single else None
    repeats = operands[0].repeats if name in ("add", "sub") and is_number(args[1]) else math.inf
    return Facts(span_of(name, operands[0].span, operands[1].span), repeats, largest)


def _compared(name: str, first: Scalar, second: Scalar) -> Size:
    if name in ("gt", "ge"):
        return apply("l" + name[1], second, first)
    return 1 - apply("eq", first, second) if name == "ne" else apply(name, first, second)


@rule("where")
def _where(func: Stock, *args: Any, **kwargs: Any) -> Any:
    if len(args) + len(kwargs) == 1:
        return RULES["nonzero"](None, *args, *kwargs.values(), as_tuple=True)
    if func is not torch.where:
        args, kwargs = (args[1], args[0], *args[2:]) if args[1:] else (kwargs.pop("condition"), args[0]), kwargs
    result = pointwise(torch.where, *args, **kwargs)
    lows, highs = zip(*(facts_of(value).span for value in (*args[1:], *kwargs.values())))
    return Padded(result.slots, result.dims, Facts((min(lows), max(highs))))


def as_tensor(value: Operand, x: Padded) -> Padded:
    """Return a number or a tensor as a ``Padded`` of the dtype of ``x``."""
    if isinstance(value, Padded):
        return Padded(value.slots.to(x.device, x.dtype), value.dims, value.facts, value.zeroed)
    if isinstance(value, Number):
        return Padded(tensor_of(value).to(x.dtype), (), Facts(span(value)))
    if is_number(value):
        return Padded(x.slots.new_full((), value), (), Facts(span(value)))
    return wrapped(torch.as_tensor(value, dtype=x.dtype, device=x.device))


@rule("positive __pos__")
def _positive(func: Stock, input: Padded) -> Padded:
    return input


@rule("masked_fill")
def masked_fill(func: Stock, input: Padded, mask: Padded, value: Operand) -> Padded:
    if isinstance(value, Padded) and value.dtype.is_complex and not input.dtype.is_complex:
        no_rule("Filling real entries with a complex value")
    return _where(torch.where, mask, as_tensor(value, input), input)


@rule("fill", "copy")
def _fill(
    func: Stock, input: Padded, value: Any = None, non_blocking: bool = False, src: Optional[Padded] = None
) -> Padded:
    return in_place_of(input, expanded(as_tensor(value if src is None else src, input), input.dims))


def in_place_of(old: Padded, new: Padded) -> Padded:
    """Return ``new``, through which ``old`` gets a gradient of zero. An optimizer tells that from no gradient."""
    if not (old.requires_grad and torch.is_grad_enabled()):
        return new
    always = old.slots.new_ones((), dtype=torch.bool)
    return like(new, torch.where(always, new.slots, old.slots.to(new.dtype)), new.zeroed, new.facts)


@rule("zero_")
def _zero(func: Stock, input: Padded) -> Padded:
    write(input, _fill(func, input, 0))
    return input


@rule("broadcast_tensors")
def _broadcast_tensors(func: Stock, tensors: Sequence[Padded]) -> Tuple[Padded, ...]:
    return tuple(map(functools.partial(expanded, dims=broadcast_dims(*(x.dims for x in tensors))), tensors))
