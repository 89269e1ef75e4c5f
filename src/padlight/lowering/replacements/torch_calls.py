"""Calls into torch that do not reach a function mode."""

import functools
import inspect
import sys
import types
from importlib import import_module
from typing import Callable, Type

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.overrides import handle_torch_function

from padlight import compat
from padlight.compat import patches
from padlight.lowering.counts import Number, product
from padlight.lowering.custom_rules import CUSTOM_RULES, has_padding
from padlight.lowering.replacements.registry import REPLACEMENTS, replacing
from padlight.lowering.rules.autograd import apply_function, checkpoint
from padlight.lowering.scripts import run_script
from padlight.lowering.state import LOWERING, refuse
from padlight.lowering.tensor import Padded, Stock, flat_arguments


def _apply(kind: Type[torch.autograd.Function], *args: object, **kwargs: object) -> object:
    if LOWERING.get() is None or not any(isinstance(value, Padded) for value in (*args, *kwargs.values())):
        return compat.stock_apply(kind, *args, **kwargs)
    if kind in CUSTOM_RULES and has_padding(args, kwargs):
        return CUSTOM_RULES[kind].through_modes(*args, **kwargs)
    context = () if compat.has_setup_context(kind) else (None,)
    bound = inspect.signature(kind.forward).bind(*context, *args, **kwargs)
    if kwargs or not context:
        bound.apply_defaults()
    return apply_function(kind, *bound.args[len(context) :], *bound.kwargs.values())


REPLACEMENTS.append((patches.CUSTOM_FUNCTIONS, compat.OWNER_OF_APPLY, "apply", lambda stock: classmethod(_apply)))


def _start_context(context: object) -> None:
    if LOWERING.get() is not None and sys._getframe(1).f_code is not compat.stock_apply.__code__:
        name = getattr(compat.custom_function_of(context), "__name__", "")
        refuse(f"calls {name}.apply by another name, which this torch hides from a trace", f"Write {name}.apply(x)")


if not compat.APPLIES_IN_PYTHON:
    _CONTEXT = torch.autograd.function.BackwardCFunction
    REPLACEMENTS.append((patches.EARLY_APPLY, _CONTEXT, "__init__", lambda stock: _start_context))


for _kind in compat.SCRIPTS:
    replacing(patches.SCRIPTS, _kind, "__call__")(lambda stock, /, *args, **kwargs: run_script(*args, **kwargs))


@replacing(patches.CHECKPOINT, torch.utils.checkpoint, "checkpoint")
def _checkpoint(stock: Stock, function: Callable[..., object], *args: object, **kwargs: object) -> object:
    return checkpoint(function, *args, **kwargs)


def _numpy_for_shapes(numpy: types.ModuleType) -> types.SimpleNamespace:
    """Make a stand-in for NumPy whose ``prod`` keeps the sizes of a shape symbolic."""
    return types.SimpleNamespace(prod=lambda sizes: numpy.prod(sizes) if LOWERING.get() is None else product(sizes))


REPLACEMENTS.append((patches.REVERSIBLE, import_module("torch_geometric.nn.models.rev_gnn"), "np", _numpy_for_shapes))


def _straight_to_modes(stock: Stock, *args: object, **kwargs: object) -> object:
    if any(isinstance(value, Number) for value in flat_arguments((args, kwargs))):
        # Each mode on the way calls what it is given.
        again = functools.wraps(stock)(functools.partial(_straight_to_modes, stock))
        return handle_torch_function(again, (), *args, **kwargs)
    return stock(*args, **kwargs)


_REJECTING_SYMBOLS = (
    (torch, "randint randperm eye linspace triu_indices tril_indices topk bincount roll"),
    (torch, "multinomial repeat_interleave _convert_indices_from_coo_to_csr"),
    (Tensor, "topk kthvalue bincount roll multinomial repeat_interleave __setitem__"),
    (torch.nn.functional, "one_hot"),
)
for _owner, _names in _REJECTING_SYMBOLS if compat.HAS_EARLY_SYMBOLS else ():
    for _name in _names.split():
        replacing(patches.EARLY_SYMBOLS, _owner, _name)(_straight_to_modes)
