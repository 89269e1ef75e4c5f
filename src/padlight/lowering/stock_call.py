"""Making a call with stock torch on small blank tensors, to learn what a rule would otherwise have to imitate.

That is whether torch takes the arguments, whether it also takes no rows or a single one, how the results lie in
memory, and whether they are views.
"""

import functools
import math
import warnings
from typing import Callable, Dict, Hashable, List, Mapping, NamedTuple, Optional, Sequence, Tuple, Union

import numpy as np
import torch
from torch import Tensor

from padlight import compat
from padlight.lowering.counts import Count, Number, Size, decide, hint, identical, number_of, tensor_of
from padlight.lowering.expressions import Atom, Expression
from padlight.lowering.requirements import require
from padlight.lowering.rules.registry import MAKES_SIZES, is_composing, no_rule, takes_indices
from padlight.lowering.state import lowering
from padlight.lowering.strides import Dims, dense_strides
from padlight.lowering.tensor import Padded, flat_arguments, like, map_arguments
from padlight.lowering.writes import as_view

_ROWS = 6  # It can be split in two or three, and still leaves several rows.
_PLACEMENT = ("device", "generator", "pin_memory", "requires_grad")
_PLAIN = (Padded, int, float, str, torch.dtype, torch.memory_format)
_INTEGERS = (torch.int64, torch.int32)
_NARROW_FLOATS = (torch.float16, torch.bfloat16)  # A CPU lacks some of their kernels, and a GPU's autocast.
# These concern devices or autograd, call the user's code, or trust their values not to point outside the memory.
_NEVER = "to type type_as float double half bfloat16 long int short char byte bool cuda cpu tensor as_tensor asarray "
_NEVER += "grad data requires_grad_ register_hook detach_ set_ apply_ map_ map2_ tolist numpy "
_NEVER += "segment_reduce _segment_reduce"
# These may fail on blank values only. So may a call that makes a size from values, or divides integers.
_BY_VALUES = ("multinomial", "cov", "corrcoef", "tensor_split", "one_hot", "embedding_bag")
_INVERSIONS = "inverse inv solve cholesky cholesky_inverse matrix_power lu_factor ldl_factor lu_solve"
_DIVISIONS = ("div", "mod", "remainder")

Values = Mapping[Hashable, float]


class _TensorSpec(NamedTuple):
    """What is needed to make a blank tensor like an argument, as that was before the rule ran."""

    dims: Dims
    strides: Dims
    dtype: torch.dtype
    requires_grad: bool  # Some functions choose their kernel by this.


class _Result(NamedTuple):
    """One result of stock torch. ``base`` is the position of the tensor argument whose memory it shares."""

    shape: Tuple[int, ...]
    strides: Tuple[int, ...]
    dtype: torch.dtype
    base: Optional[int]


Outcome = Union[Exception, List[_Result]]


def _value(size: Union[Number, int], values: Values) -> int:
    return size.expression.value(values) if isinstance(size, Number) else size


class StockCall:
    """One call of the step, repeated on blank tensors. Make it before the rule runs, which may change arguments."""

    def __init__(self, name: str, func: Callable[..., object], args: Sequence[object], kwargs: Dict[str, object]):
        self.name, self.func, self.draws = name, func, lowering().draws
        self.arguments = tuple(args), {key: value for key, value in kwargs.items() if key not in _PLACEMENT}
        given = flat_arguments(self.arguments)
        self.tensors = [x for x in given if isinstance(x, Padded)]
        self.specs = [_TensorSpec(x.dims, x.strides, x.dtype, x.requires_grad) for x in self.tensors]
        sizes = [*given, *(size for spec in self.specs for size in (*spec.dims, *spec.strides))]
        leaves = {leaf for size in sizes if isinstance(size, Number) for leaf in size.expression.leaves}
        self.leaves = sorted(leaves, key=lambda leaf: leaf.serial)
        self.counts = [leaf for leaf in self.leaves if leaf.is_integer and 0 <= leaf.span[0] <= leaf.span[1] < math.inf]
        self.numbers = [x for x in given if isinstance(x, Number)]
        is_plain = all(x is None or x is ... or isinstance(x, _PLAIN) for x in given)
        self.outline = repr(map_arguments(_outline, self.arguments)) if is_plain else None
        self.has_indices = takes_indices(name, given)
        is_division = any(part in name for part in _DIVISIONS) and not all(
            x.dtype.is_floating_point for x in self.tensors
        )
        self.needs_values = (
            name in _BY_VALUES
            or (name in MAKES_SIZES and MAKES_SIZES[name](given[1:], kwargs))
            or is_division
            or any(x.dtype in _INTEGERS and all(identical(n, 1) for n in x.dims) for x in self.specs)  # A size?
            or (name in ("view", "view_as") and lowering().device.type != "cpu")  # Its kernels lay results out anew.
        )

    @staticmethod
    def is_possible(name: str, func: Callable[..., object]) -> bool:
        """Whether a call is the step's own, to one of torch's functions, and can be made on stand-ins."""
        is_torchs = (getattr(func, "__module__", None) or "torch").partition(".")[0] == "torch" and "::" not in name
        return is_torchs and name not in _NEVER.split() and not is_composing()

    def check(self, result: object, has_rule: bool) -> Optional[List[_Result]]:
        """Raise what torch raises, or guard against the counts on which it would. Returns its results, if known."""
        parts = [x for x in flat_arguments(result) if isinstance(x, Tensor)]
        known = lowering().hints.values
        usual = {leaf.name: _ROWS if leaf in self.counts else known.get(leaf.name, 1) for leaf in self.leaves}
        outcome = self._outcome_at(usual)
        if self.needs_values or not has_rule or not lowering().is_guarded:
            return None if isinstance(outcome, Exception) else outcome
        if isinstance(outcome, Exception):
            outcome = self._on_this_batch(parts)
            for leaf in self.counts:
                if hint(_number(leaf)) < 2:  # That may be all that made it work.
                    decide("eq", _number(leaf), hint(_number(leaf)))
            return outcome
        # Indices have a check of their own, and BatchNorm is to take a single row.
        is_probed = self.counts and not self.has_indices and self.name != "batch_norm"
        meets = [self._guard_special_count(count, usual, outcome, parts) for count in (0, 1) if is_probed]
        return self._on_this_batch(parts) if any(meets) else outcome

    def _guard_special_count(self, count: int, usual: Values, expected: List[_Result], parts: List[Tensor]) -> bool:
        """Guard each size with which torch does something else at ``count``. Returns whether this batch has one."""
        leaves = [leaf for leaf in self.counts if leaf.span[0] <= count]
        values = {**usual, **{leaf.name: count for leaf in leaves}}
        if not leaves or _breaks_a_guard(values):
            return False

        def differs(outcome: Outcome, values: Values) -> bool:
            if isinstance(outcome, Exception) or not _has_shapes(parts, outcome, values):
                return True
            return any(
                own.dtype != other.dtype or (count and own.base != other.base and not _may_be_a_view(x))
                for x, own, other in zip(parts, outcome, expected)
            )

        outcome, is_met = self._outcome_at(values), False
        for leaf in leaves if differs(outcome, values) else ():
            alone = {**usual, leaf.name: count}
            if len(leaves) > 1 and not differs(self._outcome_at(alone), alone):
                continue
            if isinstance(outcome, Exception) and not leaf.on_host:
                message = f"{self.name} cannot take a size of {count}"
                require(tensor_of(_number(leaf)) != count, type(outcome), message)
            else:
                is_met |= decide("eq", _number(leaf), count)
        return is_met

    def _on_this_batch(self, parts: List[Tensor]) -> List[_Result]:
        values = {leaf.name: hint(_number(leaf)) for leaf in self.leaves}
        outcome = self._outcome_at(values)
        if isinstance(outcome, Exception):
            raise outcome
        has_other_dtype = any(_widened(x.dtype) != _widened(stock.dtype) for x, stock in zip(parts, outcome))
        if has_other_dtype or not _has_shapes(parts, outcome, values):
            no_rule(f"{self.name} at the sizes {[[_value(n, values) for n in each.dims] for each in self.specs]}")
        return outcome

    def _outcome_at(self, values: Values) -> Outcome:
        """Return torch's results or error at these sizes. They are cached, as a model's layers repeat their calls."""
        try:
            specs = [_sized(spec, values) for spec in self.specs]
            key = self.func, self.outline, *specs, *(repr(_value(number, values)) for number in self.numbers)
        except (ArithmeticError, ValueError) as error:
            return error.with_traceback(None)
        call = functools.partial(self._call, specs, values)
        return call() if self.outline is None else lowering().memo(key, call)

    def _call(self, sized: List[_TensorSpec], values: Values) -> Outcome:
        specs, made = iter(sized), []

        def stand_in(value: object) -> object:
            if isinstance(value, Padded):
                made.append(_blank_tensor(next(specs)))
                if self.name.replace("linalg_", "") in _INVERSIONS.split():
                    is_matrix = made[-1].dim() > 1 and made[-1].dtype != torch.int32  # Pivots count from one.
                    (made[-1].diagonal(0, -2, -1) if is_matrix else made[-1]).fill_(1)
                return made[-1]
            return _value(value, values) if isinstance(value, Number) else _widened(value)

        with compat.outside_of_traces(), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            generator = None if lowering().draws == self.draws else torch.get_rng_state()
            try:
                args, kwargs = map_arguments(stand_in, self.arguments)
                if self.name == "scaled_dot_product_attention" and len({x.size(-2) for x in made[1:3]}) > 1:
                    raise RuntimeError("Each key needs a value.")  # Torch's kernel would read beyond its memory.
                results = [x for x in flat_arguments(self.func(*args, **kwargs)) if isinstance(x, Tensor)]
                owners = {x.untyped_storage().data_ptr(): number for number, x in enumerate(made)}
                return [
                    _Result(tuple(x.shape), x.stride(), x.dtype, owners.get(x.untyped_storage().data_ptr()))
                    for x in results
                ]
            except Exception as error:
                return error.with_traceback(None)
            finally:
                if generator is not None:
                    torch.set_rng_state(generator)

    def with_stock_layout(
        self, result: object, stock: Optional[List[_Result]], again: Callable[[Padded, Padded], object]
    ) -> object:
        """Return ``result`` with the strides of the ``stock`` results, and as views exactly where those are.

        ``again(old, new)`` applies the rule with another tensor in the place of one of its arguments.
        """
        places = [number for number, x in enumerate(flat_arguments(result)) if isinstance(x, Tensor)]
        waiting = iter(zip(places, stock if stock and len(stock) == len(places) else [None] * len(places)))

        def adjusted(x: object) -> object:
            place, own = next(waiting) if isinstance(x, Tensor) else (0, None)
            if not isinstance(x, Padded) or own is None or len(own.shape) != x.ndim or _may_be_a_view(x):
                return x
            if 0 in own.shape:  # It shows neither an order nor any memory.
                return x
            is_shared = any(x.with_bases()[-1] is given.with_bases()[-1] for given in self.tensors)
            if own.base is None:
                x = like(x, x.slots.clone(), x.zeroed, x.facts) if is_shared else x
                x.strides = dense_strides(x.dims, own.strides)
            elif not is_shared:
                base = self.tensors[own.base]
                x = as_view(base, lambda new: flat_arguments(again(base, new))[place])
            return x

        return map_arguments(adjusted, result)


def _number(leaf: Atom) -> Count:
    return number_of(Expression({(leaf,): 1}))


def _widened(value: object) -> object:
    return torch.float32 if isinstance(value, torch.dtype) and value in _NARROW_FLOATS else value


def _may_be_a_view(x: Tensor) -> bool:
    return isinstance(x, Padded) and x.view_of is not None and x.view_of.is_shared is not None


def _outline(value: object) -> object:
    return type(value) if isinstance(value, (Padded, Number)) else value


def _sized(spec: _TensorSpec, values: Values) -> _TensorSpec:
    dims, strides = (tuple(_value(size, values) for size in each) for each in spec[:2])
    return spec._replace(dims=dims, strides=strides)


def _blank_tensor(spec: _TensorSpec) -> Tensor:
    """Make a tensor of zeros, or of True. NumPy's zeros take no memory until read, which suits a large table."""
    sizes, strides = ([int(size) for size in each] for each in spec[:2])
    extent = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides))
    if spec.dtype == torch.bool:
        return torch.ones(extent, dtype=torch.bool).as_strided(sizes, strides)
    dtype = torch.float32 if spec.dtype in _NARROW_FLOATS else spec.dtype
    memory = np.zeros(extent * torch.empty(0, dtype=dtype).element_size(), np.uint8)
    return torch.from_numpy(memory).view(dtype).as_strided(sizes, strides).requires_grad_(spec.requires_grad)


def _breaks_a_guard(values: Values) -> bool:
    guards = (guard for guard in lowering().guards.values() if _is_known(guard.number, values))
    try:
        return any(_value(guard.number, values) != guard.expected for guard in guards)
    except (ArithmeticError, ValueError):
        return True


def _is_known(size: Size, values: Values) -> bool:
    return not isinstance(size, Number) or all(leaf.name in values for leaf in size.expression.leaves)


def _has_shapes(parts: List[Tensor], stock: List[_Result], values: Values) -> bool:
    def has_shape(x: Tensor, shape: Tuple[int, ...]) -> bool:
        sizes = zip(x.shape, shape)
        return x.ndim == len(shape) and all(_value(own, values) == n for own, n in sizes if _is_known(own, values))

    try:
        return len(parts) == len(stock) and all(has_shape(x, each.shape) for x, each in zip(parts, stock))
    except ZeroDivisionError:
        return False
