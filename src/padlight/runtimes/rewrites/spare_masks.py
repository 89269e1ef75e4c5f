"""Dropping each masking of rows that a later one repeats. Rules mask without knowing what comes after them."""

from typing import Any, Dict, Optional

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from padlight import compat
from padlight.tracing.fx_queries import name_of, reads_shape_only, written_in

aten = torch.ops.aten

_RESHAPES = ("view", "_unsafe_view", "reshape", "unsqueeze", "squeeze", "alias", "detach", "clone", "_to_copy")
_UNTAGGED = ("expand", "leaky_relu", "leaky_relu_backward", "elu", "elu_backward", "softplus", "softplus_backward")
_ROWS_OF_A_PRODUCT = {aten.mm.default: 0, aten.addmm.default: 1}


def drop_spare_masks(module: GraphModule) -> None:
    changed = written_in(module)
    matter: Dict[Node, Optional[Node]] = {}  # A vector of flags, if only the rows that it marks reach a result.
    for node in reversed(list(module.graph.nodes)):
        flags = {
            _rows_that_matter(node, user, matter) for user in node.users if not reads_shape_only(name_of(user.target))
        }
        matter[node] = flags.pop() if len(flags) == 1 and node not in changed else None
        if matter[node] is not None and matter[node] is mask_of(node) and matter[node] not in changed:
            source: Any = node.args[1]
            if _form(source) == _form(node) and source not in changed:
                matter.pop(node)
                node.replace_all_uses_with(source)
                module.graph.erase_node(node)


def _form(node: Any) -> Any:
    value = node.meta.get("val") if isinstance(node, Node) else None
    return (value.shape, value.stride(), value.dtype) if isinstance(value, Tensor) and value.dim() else None


def mask_of(node: Node) -> Optional[Node]:
    """Of a ``where`` that picks whole rows."""
    mask: Any = node.args[0] if node.target is aten.where.self else None
    shape = _form(mask) and _form(mask)[0]
    if not shape or len(shape) != len(_form(node)[0]) or shape.numel() != shape[0] or shape[0] != _form(node)[0][0]:
        return None
    while name_of(mask.target) in _RESHAPES[:3]:
        mask = mask.args[0]
    return mask


def _rows_that_matter(node: Node, user: Node, matter: Dict[Node, Optional[Node]]) -> Optional[Node]:
    if user.op != "call_function" or not _form(node) or not _form(user) or compat.writes_in_place(user.target):
        return None
    (given, _, dtype), (made, _, _) = _form(node), _form(user)
    places = [place for place, argument in enumerate(user.args) if argument is node]
    if not dtype.is_floating_point or given[0] != made[0] or given[0] == 1 or node in user.kwargs.values():
        return None
    if places == [1] and len(given) == len(made) and mask_of(user) is not None:
        return mask_of(user)
    if user.target is aten.sum.dim_IntList:
        is_rowwise = bool(user.args[1]) and all(dim % len(given) for dim in user.args[1])  # type: ignore[operator,union-attr]
    elif user.target in _ROWS_OF_A_PRODUCT:
        is_rowwise = places == [_ROWS_OF_A_PRODUCT[user.target]]
    elif name_of(user.target) in _UNTAGGED or torch.Tag.pointwise in getattr(user.target, "tags", ()):
        is_rowwise = len(given) == len(made)
    else:
        is_rowwise = name_of(user.target) in _RESHAPES
    return matter[user] if is_rowwise else None
