"""What Python gets for a size or an ``item()`` in a traced step: a number whose comparisons become guards."""

import functools
import math
import numbers
import sys
from types import FrameType
from typing import TYPE_CHECKING, Any, Callable, Dict, Hashable, List, NoReturn, Optional, Sequence, Union

import numpy as np
import torch
from torch import Tensor

from padlight.batching.padding.fixed_size import rounded_up
from padlight.lowering.expressions import ANY, OPERATORS, Atom, Expression, Span, span_of
from padlight.lowering.state import LOWERING, Frames, Restart, current_frames, lowering, refuse, refuse_or_pass
from padlight.lowering.texts import stand_in

_INTEGRAL = ("floor", "ceil", "trunc", "round", "eq", "lt", "le")
_FRACTIONAL = ("truediv", "float", "sqrt", "exp", "log", "log2", "log10", "sin", "cos", "tanh", "pow")
_UFUNCS = {"multiply": "mul", "subtract": "sub", "divide": "truediv", "true_divide": "truediv", "power": "pow"}
_UFUNCS.update({"maximum": "max", "minimum": "min", "floor_divide": "floordiv", "absolute": "abs"})
UNBOUNDED = "a size is read from values that have no known bound"
USE_WHERE = "Replace `if tensor` and the like with torch.where"


class Number:
    """A number that changes from batch to batch. It passes for an int or a float, and torch accepts it as a size."""

    def __init__(self, expression: Expression) -> None:
        self.expression = expression

    @property
    def key(self) -> Hashable:
        return self.expression.key

    @property
    def node(self) -> NoReturn:
        refuse("a size reaches torch on a path that has no rule", "Use a tensor function, such as torch.narrow")

    def __repr__(self) -> str:
        return stand_in(lambda: self, repr, repr(self.expression))

    __str__ = __repr__

    def __format__(self, spec: str) -> str:
        return stand_in(lambda: self, lambda value: format(value, spec), repr(self.expression))

    def __deepcopy__(self, memo: object) -> "Number":
        return self

    def __copy__(self) -> "Number":
        return self

    def __bool__(self) -> bool:
        return not decide("eq", self, 0)

    def __hash__(self) -> int:
        if _is_count(self) and not lowering().hints.may_pin:  # As for torch's symbols, so that caches step aside.
            raise TypeError(f"unhashable: {outline(self)} changes from batch to batch")
        return hash(pin(self))

    def __index__(self) -> int:
        return as_index(self)

    def __int__(self) -> int:
        return int(converted(self, "int"))

    def __float__(self) -> float:
        return float(converted(self, "float"))

    def __neg__(self) -> Any:
        return apply("mul", self, -1)

    def __pos__(self) -> Any:
        return self

    def __array__(self, *args: Any, **kwargs: object) -> np.ndarray:
        return np.asarray(pin(self), *args)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: object) -> object:
        name = _UFUNCS.get(ufunc.__name__, ufunc.__name__)
        if method != "__call__" or options or name not in OPERATORS or not all(map(is_number, inputs)):
            return getattr(ufunc, method)(*(pin(x) if isinstance(x, Number) else x for x in inputs), **options)
        result = apply(name, *inputs)
        return apply("float", result) if name in _INTEGRAL else result


if TYPE_CHECKING:  # They pass for plain numbers, in torch's calls and in arithmetic.
    from builtins import float as SymFloat
    from builtins import int as SymInt
else:
    from torch import SymFloat, SymInt


class Count(Number, SymInt):
    """A symbolic integer. ``isinstance`` takes it for an ``int``."""

    __class__ = property(lambda self: int)  # type: ignore[assignment]


class Real(Number, SymFloat):
    """A symbolic float. ``isinstance`` takes it for a ``float``."""

    __class__ = property(lambda self: float)  # type: ignore[assignment]


Size = Union[int, Count]
Scalar = Union[float, Count, Real]
Numeric = Union[float, Number]  # As `Scalar`, for code that does no arithmetic with Python's operators.


def is_number(value: object) -> bool:
    return isinstance(value, (Number, numbers.Real))


def expression_of(value: Numeric) -> Expression:
    if isinstance(value, Number):
        return value.expression
    return Expression({(): int(value) if isinstance(value, (numbers.Integral, np.bool_)) else float(value)})


def number_of(expression: Expression) -> Any:
    if not expression.leaves:
        return expression.value({})
    return (Count if expression.is_integer else Real)(expression)


def host_number(name: Hashable, span: Span, is_integer: bool, tensor: Callable[[], Tensor]) -> Any:
    """Make a symbol for a number that the host knows before the step.

    ``tensor`` is called only if the device needs it.
    """
    state = lowering()
    atom = Atom(next(state.serials), name, span)
    atom.on_host = True
    atom.is_integer = is_integer
    state.leaves[name] = tensor
    return number_of(Expression({(atom,): 1}))


def new_leaf(
    tensor: Tensor, span: Span, is_learned: bool = False, at_most: Optional[Size] = None, name: str = "computed"
) -> Any:
    """Make a symbol for the number that the step has computed in ``tensor``."""
    state = lowering()
    atom = Atom(next(state.serials), f"{name} {next(state.names)}", span)
    atom.is_learned = is_learned
    atom.is_integer = not tensor.is_floating_point()
    atom.at_most = None if at_most is None else expression_of(at_most)
    state.leaves[atom.name] = lambda: tensor
    if state.has_values:
        state.hints.values[atom.name] = tensor.item()
    return number_of(Expression({(atom,): 1}))


def note_positive(count: Size) -> None:
    """Record that a count which the step computes is at least 1, under the guards so far. That saves later ones."""
    for atom in expression_of(count).leaves:
        if not atom.on_host and identical(count, number_of(Expression({(atom,): 1}))):
            atom.span = max(atom.span[0], 1), atom.span[1]


def apply(name: str, *operands: Numeric) -> Any:
    """Apply an operator of ``OPERATORS`` to numbers that may be plain or symbolic."""
    if not any(isinstance(operand, Number) for operand in operands):
        return OPERATORS[name](*operands)
    parts = list(map(expression_of, operands))
    is_integer = all(part.is_integer for part in parts)
    exact = _simplified(name, *parts) if is_integer else None
    if exact is not None:
        return number_of(exact)

    def make() -> Expression:
        atom = Atom(next(lowering().serials), name, span_of(name, *(part.span for part in parts)), parts)
        atom.is_integer = (name in _INTEGRAL and (name != "round" or len(parts) == 1)) or (
            is_integer and name not in _FRACTIONAL
        )
        atom.at_most = parts[0] if name == "min" and is_integer else None
        return Expression({(atom,): 1})

    keys, is_symmetric = [part.key for part in parts], name == "eq" or (name in ("max", "min") and is_integer)
    return number_of(lowering().memo((name, frozenset(keys) if is_symmetric else tuple(keys)), make))


def _simplified(name: str, first: Expression, second: Optional[Expression] = None) -> Optional[Expression]:
    if second is None:
        return first if name in _INTEGRAL or (name == "abs" and first.span[0] >= 0) else None
    if name in ("add", "sub"):
        return first.plus(second, 1 if name == "add" else -1)
    if name == "mul":
        return first.times(second)
    if name in ("floordiv", "mod"):
        quotient = first.over(second)
        return quotient if name == "floordiv" or quotient is None else Expression({})
    if name == "pow" and not second.leaves and 0 <= second.value({}) <= 8:
        return functools.reduce(Expression.times, [first] * second.value({}), Expression({(): 1}))
    if name in ("max", "min"):
        low, high = first.plus(second, -1).span
        if low >= 0 or high <= 0:
            return first if (low >= 0) == (name == "max") else second
    return None


def span(value: Numeric) -> Span:
    """Return the lowest and the highest value that a number can have in any batch."""
    return value.expression.span if isinstance(value, Number) else (value, value)


def identical(first: Numeric, second: Numeric) -> bool:
    """Return whether two sizes are equal in every batch, as far as their expressions show. This adds no guard."""
    if isinstance(first, Number) or isinstance(second, Number):
        return expression_of(first).key == expression_of(second).key
    return bool(first == second)


def key_of(size: Numeric) -> Hashable:
    return size.key if isinstance(size, Number) else size


def capacity(size: Size) -> int:
    """Return the number of slots for a size. It follows from the size alone, so equal sizes have equal capacities."""
    if not isinstance(size, Number):
        return size
    high = lowering().memo(("capacity", size.key), lambda: span(size)[1])
    if not math.isfinite(high):
        refuse(UNBOUNDED, "Pass the size itself, such as num_classes, dim_size or num_nodes")
    return max(int(high), 1)


def hint(number: Numeric) -> Any:
    """Return the value that a number has in the batch that is being traced, without a guard."""
    if not isinstance(number, Number):
        return number
    state = lowering()
    if not all(leaf.name in state.hints.values for leaf in number.expression.leaves):
        if not state.is_guarded or state.has_values:
            refuse(f"Python needs the value of {number}", USE_WHERE)
        state.hints.needs_values = True
        raise Restart
    return number.expression.value(state.hints.values)


def _settled(name: str, first: Numeric, second: Numeric) -> Optional[bool]:
    """The outcome of a comparison, if it is the same in every batch."""
    if not (expression_of(first).is_integer and expression_of(second).is_integer):
        low, high = span_of("sub", span(first), span(second))
        if not (math.isfinite(low) and math.isfinite(high)):
            return None  # Either may be NaN.
    else:
        low, high = span(apply("sub", first, second))
    if name == "eq":
        return True if low == high == 0 else False if low > 0 or high < 0 else None
    is_strict = name == "lt"
    return True if high < 0 or (high == 0 and not is_strict) else False if low > 0 or (low == 0 and is_strict) else None


def _exceeds_on_host(first: Numeric, second: Numeric) -> bool:
    """Whether the host's numbers alone show that ``first`` is larger. A computed guard would wait for the device."""
    larger, smaller = expression_of(first), expression_of(second)
    if not (larger.is_integer and smaller.is_integer and lowering().is_guarded):
        return False
    difference = larger.plus(smaller, -1)
    known = Expression({atoms: n for atoms, n in difference.terms.items() if Expression({atoms: n}).on_host})
    rest = difference.plus(known, -1)
    if not rest.leaves or not known.leaves or rest.span[0] < 0:
        return False
    return hint(number_of(known)) > 0 and decide("lt", 0, number_of(known))


def decide(name: str, first: Numeric, second: Numeric) -> bool:
    """Return a comparison's outcome in this batch, with a guard if it may be another in another batch."""
    outcome = _settled(name, first, second)
    if outcome is not None:
        return outcome
    if _exceeds_on_host(first, second):
        return False
    if _exceeds_on_host(second, first):
        return name != "eq"
    condition = apply(name, first, second)
    if not isinstance(condition, Number):
        return bool(condition)
    state = lowering()
    if state.guards_values:
        state.branches += [(leaf.name, current_frames()) for leaf in _learned_leaves(condition)]
    else:
        _refuse_learned_values(condition)
    if condition.key not in state.guards:
        state.guard(condition, bool(hint(condition)))
    return bool(state.guards[condition.key].expected)


def assume(name: str, first: Numeric, second: Numeric) -> bool:
    """Compare as ``decide`` does, for a condition that torch insists on.

    If the step computes it, it is taken to hold, and checked after each replay.
    """
    outcome, state = _settled(name, first, second), lowering()
    condition = apply(name, first, second) if outcome is None else outcome
    if not isinstance(condition, Number):
        return bool(condition)
    if condition.key not in state.guards:
        is_known = all(leaf.name in state.hints.values for leaf in condition.expression.leaves)
        state.guard(condition, bool(hint(condition)) if is_known else True)
    return bool(state.guards[condition.key].expected)


def learned_capacity(count: Size, wanted: float, most: float) -> Optional[int]:
    """Slots for a computed ``count``, which are checked after each replay. A batch that has more gets a larger trace.

    They are as many as an earlier trace had if that is enough, and else as ``wanted``. None if that exceeds ``most``.
    """
    state = lowering()
    assert state.learned is not None
    name = f"{next(state.learned_names)} of {capacity(count)}"
    if state.learned.get(name, -1) < hint(count):
        state.learned[name] = rounded_up(wanted)
    slots = state.learned[name]
    if slots > most or not decide("le", count, slots):
        return None
    key = key_of(apply("le", count, slots))
    state.guards.update({key: state.guards[key]._replace(capacity=slots)} if key in state.guards else {})
    return slots


def _learned_leaves(number: Number) -> List[Atom]:
    return [leaf for leaf in number.expression.leaves if leaf.is_learned and leaf.span[1] == math.inf]


def _refuse_learned_values(number: Number, frames: Optional[Frames] = None) -> None:
    if _learned_leaves(number):
        refuse_or_pass("Python needs the value of a tensor that depends on the weights or on chance", USE_WHERE, frames)


def _is_count(number: Number) -> bool:
    return any(leaf.span != ANY or not leaf.on_host for leaf in number.expression.leaves)


def pin(number: Numeric, frames: Optional[Frames] = None) -> Any:
    """Return the plain value of a symbolic number, with a guard that it stays. A count that changes is refused."""
    if not isinstance(number, Number):
        return number
    _refuse_learned_values(number, frames)
    state = lowering()
    if _is_count(number) and not state.hints.may_pin:
        refuse_or_pass(
            f"Python needs the value of {outline(number)}, which changes from batch to batch",
            "Work on all rows at once, with tensor operations, instead of a loop, a list or NumPy",
            frames,
        )
    state.guard(number, hint(number), frames, is_pin=True)
    return hint(number)


def outline(number: Number) -> str:
    """Describe a symbolic number briefly, for a message."""
    names = sorted(f"<{leaf.name}>" for leaf in number.expression.leaves)
    return repr(number) if len(repr(number)) < 60 else f"a number that follows from {' and '.join(names)}"


def as_index(number: Number) -> int:
    """Answer ``__index__``, and leave the pin to ``settle``: torch 2.0 asks for a size only to test its type."""
    state, caller = lowering(), _caller()
    state.unsettled.append(((caller, caller.f_lasti), number, current_frames()))
    is_known = all(leaf.name in state.hints.values for leaf in number.expression.leaves)
    return int(hint(number)) if is_known else 1


def settle(by_torch: bool) -> None:
    """Pin what ``as_index`` gave out, unless that was to the call that torch is now handing over."""
    state, caller = lowering(), _caller()
    waiting = state.unsettled
    state.unsettled = []
    for place, number, frames in waiting:
        if not (by_torch and place == (caller, caller.f_lasti)):
            pin(number, frames)


def shadow_in_caller(builtin: str) -> None:
    """Start the step again with a stand-in for ``builtin``, which cannot return a symbol, in the caller's file."""
    state, scope = LOWERING.get(), _caller().f_globals
    if state is not None and state.is_guarded:
        names = state.hints.scopes.setdefault(id(scope), (scope, set()))[1]
        if builtin not in names:
            names.add(builtin)
            raise Restart


def converted(number: Numeric, builtin: str) -> Any:
    """Return the plain value that ``builtin`` asks for, once a stand-in for it has failed to take the call."""
    if isinstance(number, Number):
        shadow_in_caller(builtin)
    return pin(number)


def _caller() -> FrameType:
    """The innermost frame that is not on the way from a call to its rule."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name in ("__torch_function__", "handle_torch_function") or frame.f_globals.get(
        "__name__", ""
    ).startswith(("padlight.lowering.", "padlight.tracing.effects", "padlight.tracing.weighting.means")):
        frame = frame.f_back
    return frame


def tensor_of(number: Union[Numeric, torch.SymInt]) -> Any:
    """Return a symbolic number as an int64 or float64 tensor on the device. A plain number stays one."""
    if not isinstance(number, Number):
        return number
    return _computed(number.expression)


def _computed(expression: Expression) -> Any:
    def make() -> Any:
        products = []
        for atoms, factor in expression.terms.items():
            factors = [*map(_computed_atom, atoms), *[factor] * (factor != 1 or not atoms)]
            products.append(functools.reduce(OPERATORS["mul"], factors))
        return functools.reduce(OPERATORS["add"], products) if products else 0

    return lowering().memo(("tensor", expression.key), make)


def _computed_atom(atom: Atom) -> Tensor:
    def make() -> Tensor:
        state = lowering()
        if not atom.operands:
            return state.leaves[atom.name]()
        is_fractional = not (atom.is_integer and all(x.is_integer for x in atom.operands))
        dtype = torch.float64 if is_fractional else torch.long
        parts = [
            part.to(dtype) if isinstance(part, Tensor) else torch.full((), part, dtype=dtype, device=state.device)
            for part in map(_computed, atom.operands)
        ]
        if is_fractional and atom.name in ("max", "min"):  # Python keeps the first, where either is NaN.
            return torch.where(parts[1] > parts[0] if atom.name == "max" else parts[1] < parts[0], parts[1], parts[0])
        result = (_ON_DEVICE.get(atom.name) or getattr(torch, atom.name))(*parts)
        return result.long() if atom.is_integer else result

    return lowering().memo(("tensor", atom), make)


_ON_DEVICE: Dict[str, Callable[..., Tensor]] = {
    "truediv": torch.div,
    "floordiv": lambda a, b: a // (b + (b == 0)),  # A replay whose guards fail may get here with a zero.
    "mod": torch.remainder,
    "float": lambda a: a,
    "max": torch.maximum,
    "min": torch.minimum,
}


def product(sizes: Sequence[Size]) -> Size:
    return functools.reduce(OPERATORS["mul"], sizes, 1)


def _check_divisor(divisor: object, caller: FrameType) -> None:
    """Raise for a count of zero as Python does, where the device would go on. A rule allows for zero itself."""
    is_a_rule = caller.f_globals.get("__name__", "").startswith("padlight.lowering.")
    if isinstance(divisor, Count) and span(divisor)[0] == 0 and not is_a_rule and not assume("lt", 0, divisor):
        raise ZeroDivisionError("division by zero")


def _arithmetic(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Number, *others: Numeric) -> object:
        if not all(map(is_number, others)):
            return NotImplemented
        if name in ("truediv", "floordiv", "mod"):
            _check_divisor(self if reflected else others[0], sys._getframe(1))
        return apply(name, *others, self) if reflected else apply(name, self, *others)

    return method


def _comparison(name: str, reflected: bool = False, negated: bool = False) -> Callable[..., Any]:
    def method(self: Number, other: Numeric) -> object:
        if not is_number(other):
            return NotImplemented
        return (decide(name, other, self) if reflected else decide(name, self, other)) != negated

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Number, f"__{_name}__", _arithmetic(_name))
    setattr(Number, f"__r{_name}__", _arithmetic(_name, reflected=True))
for _name in ("floor", "ceil", "trunc", "round", "abs"):
    setattr(Number, f"__{_name}__", _arithmetic(_name))
for _name in ("eq", "lt", "le"):
    setattr(Number, f"__{_name}__", _comparison(_name))
Number.__ne__ = _comparison("eq", negated=True)  # type: ignore[method-assign]
Number.__gt__, Number.__ge__ = (_comparison(name, reflected=True) for name in ("lt", "le"))  # type: ignore[operator]
