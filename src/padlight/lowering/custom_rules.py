"""Rules that users register for operators of their own. They are written on tensors of fixed size, with masks."""

import functools
from typing import Any, Callable, Dict, NoReturn, Optional, Sequence, Tuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from padlight import compat
from padlight.lowering.counts import Size, capacity
from padlight.lowering.masks import agreed, filled, fitted, real_entries, sealed
from padlight.lowering.state import LOWERING, NoRuleError, lowering, refuse, resumed
from padlight.lowering.tensor import Padded, flat_arguments, map_arguments, wrapped

Operator = TypeVar("Operator", bound=Callable[..., Any])

# By an operator as a function mode gets it, or by the class of an autograd.Function.
CUSTOM_RULES: Dict[Any, "CustomRule"] = {}

_STAY_IN_TORCH = (
    "A rule runs on tensors that have no values. Write it in torch, or put the code that leaves torch into a "
    "torch.library operator that has a fake kernel"
)


def register_rowwise(op: Operator) -> Operator:
    """Declare that an operator of your own treats each row by itself, so that a traced step may call it.

    Row ``i`` of each result must depend only on row ``i`` of each padded argument, and on arguments without padding,
    such as weights. In a trace the operator gets all rows, real and padding, and padlight keeps the padding out of
    results and gradients. The declaration is checked as the rules of ``register_rule`` are.

    Args:
        op: A ``torch.library`` operator with a fake kernel, a subclass of ``torch.autograd.Function``, or a function.
            Its padded arguments and all its results have the shape ``[num_rows, *]``. It must not change an argument.

    Returns:
        What to call. That is ``op`` itself, except that a plain function is wrapped, so this works as a decorator.

    Examples:
        >>> import torch, padlight
        >>> from torch_geometric.data import Data
        >>> @padlight.register_rowwise
        ... def spectrum(x):
        ...     return torch.fft.rfft(x, dim=1).abs()
        >>> graphs = [Data(x=torch.randn(n, 4), edge_index=torch.tensor([[0], [1]])) for n in (2, 3)]
        >>> print(padlight.check(torch.nn.Linear(4, 4), graphs, lambda model, batch: spectrum(model(batch.x))))
        Exact under padding; static.
    """
    return _register(op, None, 0)


def register_rule(op: Operator, rule: Callable[..., Any], *, rows_like: Optional[int] = 0) -> Operator:
    """Say how a traced step computes an operator of your own that mixes rows. Eager steps still call ``op``.

    Each new trace is compared with the eager step, in float64 on the CPU. A rule that gives other values or gradients
    there raises ``InexactError``, and so does an operator that cannot run there. Test a new rule with ``check``, whose
    batch is mostly padding.

    Args:
        op: A ``torch.library`` operator, a subclass of ``torch.autograd.Function``, or a function. It must not change
            an argument or draw random numbers.
        rule: Is called as ``rule(mask_of, *args, **kwargs)`` in place of ``op``, which it may call in turn. Each padded
            argument has its full, fixed size, with the real entries first and zeros as padding. For an argument ``x``,
            ``mask_of(x, dim=0)`` is a bool tensor of shape ``[x.size(dim)]`` that is True for real entries. The rule
            may leave anything in the padding rows of its results.
        rows_like: The position of the argument whose rows the results have, along dimension 0. It may be a count, such
            as ``batch.num_graphs``, in whose place the rule gets the fixed size. None if no result has padded rows.

    Returns:
        What to call. That is ``op`` itself, except that a plain function is wrapped.

    Examples:
        >>> import torch, padlight
        >>> from torch_geometric.data import Data
        >>> def center(x):
        ...     return x - torch.from_numpy(x.numpy().mean(0))
        >>> center = padlight.register_rule(center, lambda mask_of, x: x - x.sum(0) / mask_of(x).sum())
        >>> graphs = [Data(x=torch.randn(n, 4), edge_index=torch.tensor([[0], [1]])) for n in (2, 3)]
        >>> print(padlight.check(torch.nn.Linear(4, 4), graphs, lambda model, batch: model(center(batch.x))))
        Exact under padding; static.
    """
    if not callable(rule):
        raise TypeError(f"register_rule got a {type(rule).__name__} as the rule. Pass a function (mask_of, *args).")
    if rows_like is not None and (type(rows_like) is not int or rows_like < 0):
        raise ValueError(f"rows_like is {rows_like!r}. Pass the position of one of the operator's arguments, or None.")
    return _register(op, rule, rows_like)


def _register(op: Any, rule: Optional[Callable[..., Any]], rows_like: Optional[int]) -> Any:
    kind = getattr(op, "__self__", op) if getattr(op, "__name__", None) == "apply" else op
    if isinstance(kind, type) and issubclass(kind, torch.autograd.Function):
        CUSTOM_RULES[kind] = CustomRule(kind.__name__, kind.apply, rule, rows_like)
        return op
    if not callable(op) or isinstance(op, (type, torch.nn.Module)):
        raise TypeError(
            f"A rule cannot be registered for {op!r}. Pass a torch.library operator, a subclass of "
            "torch.autograd.Function, or a function."
        )
    spellings = compat.spellings_of(op)
    if any(map(compat.writes_in_place, spellings)):
        raise ValueError(f"{spellings[0]} changes an argument in place. Register an operator that returns its result.")
    for spelling in spellings:
        CUSTOM_RULES[spelling] = CustomRule(str(spelling), spelling, rule, rows_like)
    if spellings:
        return op
    # One of torch's own functions reaches the function mode, and so finds its rule without the wrapper.
    custom = CUSTOM_RULES[op] = CustomRule(getattr(op, "__name__", repr(op)), op, rule, rows_like)

    @functools.wraps(op)
    def call(*args: object, **kwargs: object) -> object:
        is_lowered = LOWERING.get() is not None and has_padding(args, kwargs)
        return custom.through_modes(*args, **kwargs) if is_lowered else op(*args, **kwargs)

    return call


def has_padding(args: Sequence[Any], kwargs: Dict[str, Any]) -> bool:
    """Return whether any tensor among the arguments of a call has a padded dimension."""
    return any(map(_is_padded, flat_arguments((args, kwargs))))


def _is_padded(value: object) -> bool:
    return isinstance(value, Padded) and bool(value.padded_axes)


class CustomRule:
    """Lowers calls to one operator of the user's. Without a ``rule``, the operator is row-wise.

    The user's code runs as the rest of the step does, but on tensors whose sizes are the capacities. So the Python
    state that it reads is followed too.

    Attributes:
        through_modes: Makes the call in such a way that the function modes see it as one operator.
    """

    def __init__(
        self, name: str, op: Callable[..., Any], rule: Optional[Callable[..., Any]], rows_like: Optional[int]
    ) -> None:
        self.name = name
        self.op = op
        self.rule = rule
        self.rows_like = rows_like

        def custom_operator(*args: object, **kwargs: object) -> object:
            return handle_torch_function(custom_operator, (), *args, **kwargs)

        self.through_modes = custom_operator
        CUSTOM_RULES[custom_operator] = self

    def lower(self, args: Sequence[Any], kwargs: Dict[str, Any]) -> object:
        """Return the results of a call that has padded arguments."""
        state = lowering()
        state.hints.custom_rules.add(self.name)
        if state.watch_object is not None:
            state.watch_object(self.rule or self.op, f"the rule of {self.name}")
        rows, args = self._rows_of_results(args, kwargs)
        given: Dict[int, Tuple[Padded, Padded]] = {}  # By id, each tensor that the user's code gets, and its source.

        def at_capacity(x: Any) -> Any:
            if not _is_padded(x):
                return x
            slots = _repeating_first_row(x, rows) if self.rule is None and rows is not None else filled(x)
            fixed = _fixed(slots)
            given[id(fixed)] = fixed, x
            return fixed

        def mask_of(x: Tensor, dim: int = 0) -> Tensor:
            if not any(x is value for value in arguments):
                self._refuse("gives mask_of a tensor that is none of its arguments", "Pass the argument itself")
            size = given[id(x)][1].dims[dim] if id(x) in given else x.size(dim)
            mask = real_entries([size])
            return torch.ones(size, dtype=torch.bool, device=x.device) if mask is None else _fixed(mask)

        args, kwargs = map_arguments(at_capacity, (args, kwargs))
        arguments = flat_arguments((args, kwargs))
        try:
            with resumed(state):
                result = self.rule(mask_of, *args, **kwargs) if self.rule else self.op(*args, **kwargs)
        except NoRuleError:
            raise
        except Exception as error:
            self._refuse(f"raises {type(error).__name__} ({str(error).partition(chr(10))[0]})", _STAY_IN_TORCH)
        if any(fixed.writes for fixed, _ in given.values()):
            self._refuse("changes an argument in place", "Return a new tensor")
        return map_arguments(functools.partial(self._with_rows, rows), result)

    def _rows_of_results(self, args: Sequence[Any], kwargs: Dict[str, Any]) -> Tuple[Optional[Size], Tuple[Any, ...]]:
        """Return the results' real number of rows, and ``args`` with a capacity in place of a count that gave it."""
        if self.rule is None:
            padded = list(filter(_is_padded, flat_arguments((args, kwargs))))
            if any(x.padded_axes != (0,) for x in padded):
                self._refuse(
                    "is row-wise, but an argument is padded along another dimension than the first",
                    "Transpose that argument, or use padlight.register_rule",
                )
            return functools.reduce(agreed, (x.dims[0] for x in padded)), tuple(args)
        place = self.rows_like
        if place is None:
            return None, tuple(args)
        source = args[place] if place < len(args) else None
        if isinstance(source, int):  # A symbolic count passes for one.
            return source, (*args[:place], capacity(source), *args[place + 1 :])
        if not isinstance(source, Tensor) or not source.dim():
            self._refuse(
                f"has rows_like={place}, but the call has neither rows nor a count at that position",
                "Pass that argument by position, or change rows_like",
            )
        return source.size(0), tuple(args)

    def _with_rows(self, rows: Optional[Size], result: object) -> Optional[Padded]:
        """Give one result its real number of rows, and keep the gradient of its padding from flowing back."""
        if result is None:
            return None
        if not isinstance(result, Tensor) or _is_padded(result):
            self._refuse("returns something else than tensors of fixed size", _STAY_IN_TORCH)
        x = wrapped(result)
        if rows is not None and x.dims[:1] != (capacity(rows),):
            self._refuse(
                f"returns the shape {list(x.dims)}, where {capacity(rows)} rows are expected",
                "Say whose rows the results have, with rows_like of padlight.register_rule",
            )
        lowered = sealed(x.slots, x.dims if rows is None else (rows, *x.dims[1:]))
        lowered.is_learned = True  # It may depend on weights that are none of the arguments.
        return lowered

    def _refuse(self, problem: str, remedy: str) -> NoReturn:
        refuse(f"the rule of {self.name} {problem}", remedy)


def _fixed(slots: Tensor) -> Padded:
    """Present ``slots`` as a tensor without padding. A write to it binds new slots, and leaves these as they are."""
    return Padded(slots, slots.shape)


def _repeating_first_row(x: Padded, rows: Size) -> Tensor:
    """Fill the padding with a real row, since an operator may give NaN on zeros, which would reach its weights."""
    x = fitted(x, (rows, *x.dims[1:]))
    if not x.dtype.is_floating_point:
        return filled(x)
    return filled(x, filled(x, 1)[:1].detach())  # Ones, if there is no real row.
