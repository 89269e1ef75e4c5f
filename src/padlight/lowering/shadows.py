"""Stand-ins for the builtins that can only return a plain number, such as ``len``, in the files that a step runs."""

import functools
import inspect
import math
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Dict, Iterator, Set

import numpy as np
import torch
from torch import Tensor

from padlight.compat import patches
from padlight.compat.registry import stock_globals
from padlight.lowering.counts import Number, Size, apply, is_number
from padlight.lowering.expressions import OPERATORS
from padlight.lowering.state import LOWERING
from padlight.lowering.tensor import Padded, Stock

# By the id of a function that a file may have imported by name, its stand-in.
IMPORTABLE: Dict[int, Any] = {}


def _len(value: Any) -> Size:
    if isinstance(value, Padded) and value.dims:
        return value.dims[0]
    own = getattr(type(value), "__len__", None)  # The builtin would make a plain number of what that returns.
    return own(value) if inspect.isfunction(own) and LOWERING.get() is not None else len(value)


def _extreme(stock: Stock) -> Callable[..., Any]:
    def shadow(*values: Any, **options: object) -> object:
        if LOWERING.get() is None:
            return stock(*values, **options)
        given = list(values[0]) if len(values) == 1 else values
        if not options and any(isinstance(v, Number) for v in given) and all(map(is_number, given)):
            return functools.reduce(functools.partial(apply, stock.__name__), given)
        return stock(given, **options)

    return shadow


def _sum(values: Any, /, start: Any = 0) -> object:
    if isinstance(values, Padded) and 0 in values.padded_axes:
        return start + values.sum(0, dtype=torch.long if values.dtype == torch.bool else values.dtype)
    return sum(values, start)


def _print(*values: Any, **options: Any) -> None:
    state = LOWERING.get()
    if state is None or state.defer is None:
        print(*values, **options)
    else:
        state.defer(print, *values, **options)


class Conversion(type):
    """Passes for ``int`` or ``float`` in ``isinstance`` and ``==``, and as a NumPy dtype."""

    def __call__(cls, *args: Any, **kwargs: object) -> object:
        stock, value = cls.__bases__[0], args[0] if len(args) == 1 and LOWERING.get() is not None else None
        if hasattr(type(value), "deferred"):
            return value.deferred(stock)  # type: ignore[union-attr]
        value = value.item() if isinstance(value, Tensor) else value
        return (
            apply("trunc" if stock is int else "float", value) if isinstance(value, Number) else stock(*args, **kwargs)
        )

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.__bases__[0])

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, cls.__bases__[0])

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__bases__[0]

    def __hash__(cls) -> int:
        return hash(cls.__bases__[0])


def _of_math(name: str) -> Callable[..., Any]:
    def shadow(*values: Any) -> object:
        is_symbolic = len(values) == 1 and isinstance(values[0], Number)
        return apply(name, *values) if is_symbolic else getattr(math, name)(*values)

    IMPORTABLE[id(getattr(math, name))] = shadow
    return shadow


_MATH = type(math)("math")
vars(_MATH).update(vars(math), **{name: _of_math(name) for name, f in OPERATORS.items() if f is getattr(math, name, 0)})
IMPORTABLE[id(math)] = _MATH

# Those of "len" change nothing for other values. `type(x) is int` tells the others apart, so they come on demand.
SHADOWS: Dict[str, Dict[str, Any]] = {
    "len": {"len": _len, "max": _extreme(max), "min": _extreme(min), "sum": _sum, "print": _print},
    "int": {"int": Conversion("int", (int,), {"dtype": np.dtype(int)})},
    "float": {"float": Conversion("float", (float,), {"dtype": np.dtype(float)})},
}


@contextmanager
def shadowed(scope: Dict[str, Any], builtins: Set[str]) -> Iterator[None]:
    """Put stand-ins into the globals of a file."""
    stock = stock_globals(scope)
    added = {name: shadow for each in builtins for name, shadow in SHADOWS[each].items() if name not in stock}
    added.update({name: IMPORTABLE[id(value)] for name, value in stock.items() if id(value) in IMPORTABLE})
    with ExitStack() as stack:
        for name, shadow in added.items():
            stack.enter_context(patches.SHADOWS.global_name(scope, name, shadow))
        yield
