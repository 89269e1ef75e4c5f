"""What the means in a loss divide by, noted where the step takes them."""

import traceback
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple, Union

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from padlight.lowering.counts import Number, Size, product
from padlight.lowering.dispatch import changes_first_argument, name_of_function
from padlight.lowering.frames import on_each_call
from padlight.lowering.rules.losses import LOSSES, arguments_of, terms_of
from padlight.lowering.rules.registry import axes_of, reads_shape_only
from padlight.lowering.state import LOWERING
from padlight.lowering.tensor import Padded, Stock, flat_arguments
from padlight.tracing.source_locations import user_location
from padlight.tracing.trees import TraceError

REMEDY = (
    "With several micro-batches in an update, the loss must be a weighted sum of self.masked_loss(...), of terms that "
    "do not depend on the batch, and of means over one count, such as F.mse_loss(out, y). Otherwise use one "
    "device, no accumulation and a larger batch_size, or set weigh_batches_by = 'graphs' on the module to weight each "
    "micro-batch's loss by its real graphs or seeds."
)

_COPIES = "clone detach to float double half type type_as view reshape flatten squeeze unsqueeze contiguous"
_ADDITIONS = ("add", "sub", "rsub", "radd", "iadd", "isub")
_OTHER_LINEAR = ("neg", "stack", "cat", "sum", "mean", "getitem")
_OTHER_REDUCTIONS = "max min amax amin std var logsumexp norm linalg_norm linalg_vector_norm prod median"
_DRAWS = ("rand", "dropout", "bernoulli", "normal", "uniform", "multinomial", "exponential", "gumbel", "poisson")
_EPSILON = 1e-5


class UnshareableError(TraceError):
    """The loss of an update cannot be put together from those of its micro-batches."""


class _Term(NamedTuple):
    """What a tensor is to the batch: it has ``rows``, is a ``sum`` over them, is a ``mean``, or is ``other``.

    Attributes:
        counts: What a linear combination of means divides by.
        exact: For a sum with a floor under it, the sum itself.
        why: For any other reduction, the function and its line.
    """

    kind: str
    counts: Tuple[Any, ...] = ()
    exact: Any = None
    why: Any = None


class Means(TorchFunctionMode):
    """Follows a step's tensors from the batch's ``fields`` on. It works on real rows and on padded tensors alike."""

    def __init__(self, fields: Sequence[Tensor]) -> None:
        super().__init__()
        self.terms: Dict[int, Tuple[Tensor, _Term]] = {id(x): (x, _Term("rows")) for x in fields}
        self.learned: Dict[int, Tensor] = {}  # What follows from weights or chance.

    def divide(self, total: Tensor, divisor: Tensor) -> Tensor:
        """Return a target's term in the loss, and note it as a mean whose divisor is dealt with apart."""
        if id(divisor) in self.learned:
            raise UnshareableError(f"The step picks its labels by learned or random values. {REMEDY}")
        result = total / divisor
        self.terms[id(result)] = result, _Term("mean")
        return result

    def counts(self, loss: Tensor) -> List[Any]:
        term = self._term(loss)
        if term is not None and term.kind != "mean":
            name, stack = term.why or (term.kind, None)
            place = f", at\n{user_location(stack)}\nwhich" if stack else ", which"
            raise UnshareableError(f"The loss ends in {name!r}{place} is no mean that can be shared out. {REMEDY}")
        return [] if term is None else list(term.counts)

    def __torch_function__(
        self, func: Stock, types: object, args: Sequence[Any] = (), kwargs: Optional[Dict[str, Any]] = None
    ) -> object:
        kwargs = kwargs or {}
        name = name_of_function(func)
        with on_each_call(None):
            result = func(*args, **kwargs)
            given = flat_arguments((args, kwargs))
            made = flat_arguments(args[0] if changes_first_argument(name) else result)
            made = [x for x in made if isinstance(x, Tensor)]
            sources = [] if reads_shape_only(name) else [x for x in given if isinstance(x, Tensor)]
            terms = [term for term in map(self._term, sources) if term is not None]
            if terms and made:
                term = self._result(func, name.strip("_"), args, kwargs, terms)
                self.terms.update({id(x): (x, term) for x in made})
            elif made and any(map(self._has_rows, [*given, *made])):
                self.terms.update({id(x): (x, _Term("rows")) for x in made if x.dim()})
            is_drawn = name.startswith(_DRAWS) and kwargs.get("training", True) and kwargs.get("p", 1)
            if is_drawn or any(x.requires_grad or id(x) in self.learned for x in sources):
                self.learned.update({id(x): x for x in made})
        return result

    def _term(self, value: object) -> Optional[_Term]:
        return self.terms.get(id(value), (None, None))[1]

    def _has_rows(self, value: object) -> bool:
        term = self._term(value)
        return bool(value.padded_axes) if isinstance(value, Padded) else term is not None and term.kind == "rows"

    def _result(self, func: Stock, name: str, args: Sequence[Any], kwargs: Dict[str, Any], terms: List[_Term]) -> _Term:
        if all(term.kind != "rows" for term in terms):
            return self._of_reductions(name, args, kwargs, terms)
        if func in LOSSES:
            named = arguments_of(func, *args, **kwargs)
            if named["reduction"] in ("mean", "batchmean"):
                with torch.no_grad():
                    return self._mean(name, self._divisor_of(func, named))
            return _Term("sum" if named["reduction"] == "sum" else "rows")
        x = args[0] if args else None
        dim = kwargs.get("dim", kwargs.get("axis", args[1] if len(args) > 1 and "norm" not in name else None))
        if name not in ("sum", "nansum", "count_nonzero", "dot", "mean", "nanmean", *_OTHER_REDUCTIONS.split()):
            return _Term("rows")
        axes = [0] if name == "dot" else [] if isinstance(dim, Tensor) else axes_of(dim, x.dim())  # type: ignore[union-attr]
        rows = x.padded_axes if isinstance(x, Padded) and x.padded_axes else (0,)
        if not set(rows) <= set(axes):
            return _Term("rows")
        if name in _OTHER_REDUCTIONS.split() or (name == "nanmean" and (dim is not None or id(x) in self.learned)):
            return _other(name)
        if name == "nanmean":
            return self._mean(name, (~x.isnan()).sum())  # type: ignore[union-attr]
        return self._mean(name, product([x.size(axis) for axis in axes])) if name == "mean" else _Term("sum")  # type: ignore[union-attr]

    def _divisor_of(self, func: Stock, named: Dict[str, Any]) -> Union[Tensor, Size]:
        divisor = terms_of(func, named)[1]
        if isinstance(divisor, Tensor) and any(id(named.get(key)) in self.learned for key in ("target", "weight")):
            self.learned[id(divisor)] = divisor
        return divisor

    def _mean(self, name: str, count: Any) -> _Term:
        is_single = not isinstance(count, Tensor) or (not getattr(count, "padded_axes", ()) and count.numel() == 1)
        return _Term("mean", (count,)) if is_single and id(count) not in self.learned else _other(name)

    def _of_reductions(self, name: str, args: Sequence[Any], kwargs: Dict[str, Any], terms: List[_Term]) -> _Term:
        other = next((term for term in terms if term.kind == "other"), None)
        first, second = (*args, kwargs.get("other"), None)[:2]
        if other is not None or name in _COPIES.split():
            return other or terms[0]
        if name in ("div", "truediv", "itruediv", "true_divide"):
            top, bottom = self._term(first), self._term(second)
            if bottom is None and not _varies(second):
                # On real rows a count is a plain integer.
                is_count = top.kind == "sum" and type(second) is int and LOWERING.get() is None  # type: ignore[union-attr]
                return _Term("mean", (second,), exact=int) if is_count else _scaled(terms[0], second)
            if top is not None and top.kind == "sum" and (bottom is None or bottom.kind == "sum"):
                count = second if bottom is None or bottom.exact is None else bottom.exact
                return _other(name) if id(second) in self.learned else self._mean(name, count)
        elif name in ("mul", "rmul", "imul") and len(terms) == 1 and not any(map(_varies, args)):
            return terms[0]._replace(exact=None) if terms[0].kind == "sum" else terms[0]
        elif name in ("clamp", "clamp_min") and terms[0].kind == "sum" and "max" not in kwargs and len(args) < 3:
            return _Term("sum", exact=first)  # A floor only keeps a micro-batch without labels from dividing by zero.
        elif name in (*_ADDITIONS, *_OTHER_LINEAR) and len({term.kind for term in terms}) == 1:
            # A constant in a sum would count once for each micro-batch. One that only guards a division is harmless.
            is_shifted = name in _ADDITIONS and any(_is_shift(x, self._term(x)) for x in (first, second))
            if not any(map(_varies, args)) and not (terms[0].kind == "sum" and is_shifted):
                return _Term(terms[0].kind, tuple(count for term in terms for count in term.counts))
        return _other(name)


def _scaled(term: _Term, divisor: object) -> _Term:
    """Return ``term`` after a division by a constant. In ``total / 2 / len(y)`` either integer may be the count."""
    if term.exact is int and type(divisor) is int:
        return term._replace(counts=(term.counts[0] * divisor,))
    return term._replace(exact=None) if term.kind == "sum" else term


def _is_shift(value: Any, term: Optional[_Term]) -> bool:
    return term is None and (isinstance(value, Tensor) or abs(value or 0) > _EPSILON)


def _varies(value: object) -> bool:
    """Whether ``value`` is a number that follows from the batch. One of Python's, such as a weight, has no bound."""
    leaves = value.expression.leaves if isinstance(value, Number) else ()
    return any(not leaf.on_host or leaf.span[0] >= 0 for leaf in leaves)


def _other(name: str) -> _Term:
    return _Term("other", why=(name, traceback.extract_stack()))
