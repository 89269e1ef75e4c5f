"""Arithmetic on numbers that differ from batch to batch, with bounds on each result.

Integers are kept as polynomials, so that ``(edges + nodes) - edges`` is ``nodes`` itself and needs no guard.
"""

import math
import operator
from typing import Any, Callable, Dict, FrozenSet, Mapping, Optional, Sequence, Tuple

Span = Tuple[float, float]
ANY: Span = (-math.inf, math.inf)

OPERATORS: Dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")},
    **{name: getattr(operator, name) for name in ("eq", "lt", "le")},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt", "exp", "log", "log2", "log10")},
    **{name: getattr(math, name) for name in ("sin", "cos", "tanh")},
    **{function.__name__: function for function in (max, min, abs, float, round)},
}
_RISING = ("floor", "ceil", "trunc", "round", "float", "tanh")


class Atom:
    """A named number, or an operator on expressions that no polynomial describes.

    Attributes:
        on_host: Whether the host knows it before the step.
        is_learned: Whether it depends on weights or chance.
        at_most: An expression that it never exceeds.
    """

    def __init__(self, serial: int, name: Any, span: Span, operands: Sequence["Expression"] = ()) -> None:
        self.serial = serial
        self.name = name
        self.span = span
        self.operands = tuple(operands)
        self.leaves: FrozenSet[Atom] = frozenset().union(*(o.leaves for o in operands)) or frozenset([self])
        self.on_host = False
        self.is_learned = False
        self.is_integer = True
        self.at_most: Optional[Expression] = None

    def value(self, values: Mapping[Any, Any]) -> Any:
        if not self.operands:
            return values[self.name]
        return OPERATORS[self.name](*(operand.value(values) for operand in self.operands))

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(repr, self.operands))})" if self.operands else f"<{self.name}>"


class Expression:
    """A sum of products of atoms. A float is a constant or one atom, as reordering it would change its rounding."""

    def __init__(self, terms: Mapping[Tuple[Atom, ...], Any]) -> None:
        self.terms = {atoms: factor for atoms, factor in terms.items() if factor or isinstance(factor, float)}
        self.key = frozenset((atoms, factor, type(factor)) for atoms, factor in self.terms.items())
        self.leaves: FrozenSet[Atom] = frozenset().union(*(a.leaves for atoms in self.terms for a in atoms))

    @property
    def is_integer(self) -> bool:
        return all(isinstance(f, int) and all(a.is_integer for a in atoms) for atoms, f in self.terms.items())

    @property
    def on_host(self) -> bool:
        return all(leaf.on_host for leaf in self.leaves)

    def value(self, values: Mapping[Any, Any]) -> Any:
        total: Any = 0
        for atoms, product in self.terms.items():
            for atom in atoms:
                product = product * atom.value(values)
            total = total + product
        return total

    @property
    def span(self) -> Span:
        low, high = self._plain_span()
        for atoms, factor in self.terms.items():
            if len(atoms) == 1 and atoms[0].at_most is not None:
                bound = self.plus(Expression({atoms: -factor})).plus(atoms[0].at_most.times(Expression({(): factor})))
                low, high = (max(low, bound.span[0]), high) if factor < 0 else (low, min(high, bound.span[1]))
        return low, high

    def plus(self, other: "Expression", sign: int = 1) -> "Expression":
        atoms = dict.fromkeys([*self.terms, *other.terms])
        return Expression({a: self.terms.get(a, 0) + sign * other.terms.get(a, 0) for a in atoms})

    def times(self, other: "Expression") -> "Expression":
        terms: Dict[Tuple[Atom, ...], Any] = {}
        for atoms, factor in self.terms.items():
            for others, second in other.terms.items():
                joined = tuple(sorted(atoms + others, key=operator.attrgetter("serial")))
                terms[joined] = terms.get(joined, 0) + factor * second
        return Expression(terms)

    def over(self, other: "Expression") -> Optional["Expression"]:
        """The exact quotient by a single term, if there is one."""
        if len(other.terms) != 1:
            return Expression({(): 1}) if other.terms and self.key == other.key else None
        ((divisors, divisor),) = other.terms.items()
        terms = {}
        for atoms, factor in self.terms.items():
            if factor % divisor or any(atoms.count(atom) < divisors.count(atom) for atom in divisors):
                return None
            rest = list(atoms)
            for atom in divisors:
                rest.remove(atom)
            terms[tuple(rest)] = factor // divisor
        return Expression(terms)

    def _plain_span(self) -> Span:
        total: Span = (0, 0)
        for atoms, factor in self.terms.items():
            product: Span = (factor, factor)
            for atom in atoms:
                product = span_of("mul", product, atom.span)
            total = span_of("add", total, product)
        return total

    def __repr__(self) -> str:
        products = ([*([repr(f)] * (f != 1 or not atoms)), *map(repr, atoms)] for atoms, f in self.terms.items())
        return " + ".join(map("*".join, products)) or "0"


def span_of(name: str, first: Span, second: Span = ANY) -> Span:
    """Return bounds on the result of the operator ``name``, given those on its operands."""
    (a, b), (c, d) = first, second
    if name in ("add", "sub"):
        return (a + c, b + d) if name == "add" else (a - d, b - c)
    if name == "mul":
        corners = [x * y if x and y else 0 for x in first for y in second]
        return min(corners), max(corners)
    if name in ("max", "min"):
        return OPERATORS[name](a, c), OPERATORS[name](b, d)
    if name in ("truediv", "floordiv") and c > 0 and all(map(math.isfinite, (a, b, d))):
        corners = [OPERATORS[name](x, y) for x in first for y in second]
        return min(corners), max(corners)
    if name == "floordiv" and a >= 0 and c >= 0:
        return 0, b
    if name == "mod" and c >= 0:
        return 0, d
    if name in _RISING or (name == "sqrt" and a >= 0):
        low, high = (OPERATORS[name](x) if math.isfinite(x) else x for x in first)
        return low, high
    return (max(a, -b, 0), max(-a, b)) if name == "abs" else ANY
