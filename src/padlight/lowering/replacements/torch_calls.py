"""Calls into torch that do not reach a function mode."""

import functools
import types
from importlib import import_module
from typing import Any, List

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.overrides import handle_torch_function

from padlight import compat
from padlight.lowering.counts import Number, product
from padlight.lowering.replacements.registry import REPLACEMENTS, Stock, replacing
from padlight.lowering.rules.autograd import apply_function, checkpoint
from padlight.lowering.state import LOWERING
from padlight.lowering.tensor import Padded, map_arguments


def _apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
    if LOWERING.get() is None or not any(isinstance(value, Padded) for value in args):
        return compat.stock_apply(kind, *args, **kwargs)
    return apply_function(kind, *args, *kwargs.values())


REPLACEMENTS.append((compat.FUNCTION_BASE, "apply", classmethod(_apply)))


@replacing(torch.utils.checkpoint, "checkpoint")
def _checkpoint(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(*args, **kwargs)


# It multiplies a shape out, to free and restore memory, which a graph's tensors do by themselves.
REPLACEMENTS.append((import_module("torch_geometric.nn.models.rev_gnn"), "np", types.SimpleNamespace(prod=product)))


def _past_the_parser(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    given: List[Any] = []
    map_arguments(given.append, (args, kwargs))
    if any(isinstance(value, Number) for value in given):
        # Each mode on the way calls what it is given.
        again = functools.wraps(stock)(functools.partial(_past_the_parser, stock))
        return handle_torch_function(again, (), *args, **kwargs)
    return stock(*args, **kwargs)


if compat.HAS_EARLY_SYMBOLS:
    for _name in ("randint", "randperm", "eye", "linspace", "triu_indices", "tril_indices", "topk", "bincount", "roll"):
        replacing(torch, _name)(_past_the_parser)
    for _name in (
        "topk",
        "kthvalue",
        "bincount",
        "roll",
        "multinomial",
        "repeat_interleave",
        "__setitem__",
    ):
        replacing(Tensor, _name)(_past_the_parser)
    for _owner, _name in (
        (torch.nn.functional, "one_hot"),
        (torch, "_convert_indices_from_coo_to_csr"),
        (torch, "multinomial"),
        (torch, "repeat_interleave"),
    ):
        replacing(_owner, _name)(_past_the_parser)
