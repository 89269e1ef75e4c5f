"""The table of rules. A rule takes the stock function, then its arguments with each tensor as ``Padded``."""

import functools
import math
from contextvars import ContextVar
from typing import Any, Callable, Dict, List, NoReturn, Optional, Sequence, Tuple, TypeVar, Union

import torch
from torch import Tensor

from padlight.lowering.counts import Number, Size, pin, span
from padlight.lowering.state import lowering, refuse
from padlight.lowering.tensor import Padded, SizeLike, Stock
from padlight.lowering.writes import Rule
from padlight.utils.patching import assigned

N = TypeVar("N", bound=float)
Dtype = Optional[torch.dtype]
Tensors = Tuple[Tensor, ...]
Results = Union[Tensor, Tensors]
Axes = Union[int, Sequence[int], None]
Sizes = Union[SizeLike, Sequence[SizeLike]]  # As in `view(2, 3)` or `view((2, 3))`.

_IS_COMPOSING = ContextVar("padlight_is_composing", default=False)
RULES: Dict[Any, Rule] = {}  # By a builtin's name, or by one of torch's Python functions.

# Functions whose result has a size or value that depends on their input's values, even if that has no padding. Each
# test gets the arguments after the first, flattened, and the keywords.
MAKES_SIZES: Dict[str, Callable[[List[Any], Dict[str, Any]], bool]] = {
    **dict.fromkeys(
        ["nonzero", "argwhere", "masked_select", "masked_scatter", "masked_scatter_", "item"], lambda *_: True
    ),
    **dict.fromkeys(["unique", "unique_consecutive", "bincount", "tolist", "numpy"], lambda *_: True),
    **dict.fromkeys(("__getitem__", "__setitem__"), lambda rest, _: any(is_mask(value) for value in rest)),
    **dict.fromkeys(["__bool__", "is_nonzero", "equal", "allclose"], lambda *_: lowering().guards_values),
    "_is_all_true": lambda *_: True,
    "where": lambda rest, _: not rest,
    "repeat_interleave": lambda rest, _: not rest or isinstance(rest[0], Tensor),
}

# These get their rule even if all tensors are plain, so that their indices are checked as all others are.
_TAKE_INDICES = {
    *("__getitem__", "__setitem__", "take", "take_along_dim", "put", "gather", "embedding", "embedding_bag", "one_hot"),
    *("index_select", "index_add", "index_copy", "index_fill", "index_reduce", "index_put"),
    *("scatter", "scatter_add", "scatter_reduce", "cross_entropy", "nll_loss"),
    *("multi_margin_loss", "multilabel_margin_loss"),
}


def takes_indices(name: str, given: Sequence[object]) -> bool:
    """Whether a call with these flat arguments has a tensor of indices or labels, and only dense tensors."""
    if name not in _TAKE_INDICES and name[:-1] not in _TAKE_INDICES:
        return False
    tensors = [value for value in given if isinstance(value, Tensor)]
    indices = tensors[1:] if name.startswith("__") else tensors
    has_indices = any(x.dim() and x.dtype in (torch.int64, torch.int32) for x in indices)
    return has_indices and all(x.layout == torch.strided for x in tensors)


def is_mask(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.bool


def reads_shape_only(name: str) -> bool:
    return name.endswith("_like") or (name.startswith("new_") and name not in ("new_tensor", "new_full"))


def rule(*keys: Union[str, Stock]) -> Callable[[Rule], Rule]:
    """Register the decorated function as the rule for each key: a torch function, or names with spaces between them."""

    def register(ours: Rule) -> Rule:
        for key in keys:
            RULES.update(dict.fromkeys(key.split() if isinstance(key, str) else [key], ours))
        return ours

    return register


def composite(ours: Rule) -> Rule:
    """Decorate a rule that is written with torch calls on padded tensors, which are lowered in turn."""

    @functools.wraps(ours)
    def lowered(*args: object, **kwargs: object) -> object:
        with lowering().mode, assigned(_IS_COMPOSING, True):
            return ours(*args, **kwargs)

    return lowered


def is_composing() -> bool:
    """Whether the call that is being lowered comes from a rule, not from the step."""
    return _IS_COMPOSING.get()


def axis_of(dim: int, ndim: int) -> int:
    if not -max(ndim, 1) <= dim < max(ndim, 1):
        raise IndexError(f"Dimension out of range (expected to be in range of [{-ndim}, {ndim - 1}], but got {dim})")
    return dim % max(ndim, 1)


def axes_of(dim: Axes, ndim: int) -> List[int]:
    """Return ``dim`` as a list of non-negative axes. None or an empty list means all of them."""
    dims = [dim] if isinstance(dim, int) else dim
    return [axis_of(each, ndim) for each in dims] if dims and ndim else list(range(ndim))


def scalar(value: Union[Padded, N]) -> N:
    """Return ``value`` as a number, which may be symbolic, even if it came as a tensor of one element."""
    return RULES["item"](None, value) if isinstance(value, Padded) else value


def bounded(size: SizeLike) -> Size:
    """Return a size that has a capacity. A Python number that has no bound is fixed at its present value."""
    size = scalar(size)
    return pin(size) if isinstance(size, Number) and size.expression.on_host and span(size)[1] == math.inf else size


def sizes_in(given: Sequence[Any], options: Any = None) -> List[Size]:
    """Sizes that were passed one by one, as a sequence, or by the keyword ``size`` or ``shape`` among ``options``."""
    given = given or [next(options.pop(key) for key in ("size", "shape", "dims", "repeats") if key in options)]
    sizes = list(map(bounded, given[0] if isinstance(given[0], (list, tuple)) else given))
    return [size if isinstance(size, Number) else int(size) for size in sizes]


def constant(value: Any) -> Any:
    """Return the plain value of an argument that cannot be symbolic, with a guard that it stays."""
    return pin(scalar(value))


def no_rule(what: str) -> NoReturn:
    refuse(f"{what} has no rule for padded tensors", "Write it with other operators")
