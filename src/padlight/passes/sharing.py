"""A pass that computes equal results once, so that later ones can tell by its node that an index is the same."""

from typing import Any, Dict

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from padlight import compat
from padlight.passes.editing import aten, insert
from padlight.passes.patterns import following_weights, is_float, is_reshape, shape_of, vector_of
from padlight.tracing.fx_queries import is_random, name_of, written_in
from padlight.tracing.prune import prune


def share_results(module: GraphModule) -> None:
    for node in list(module.graph.nodes):
        _make_full(node)
        _compute_on_vectors(node)
        _add_instead_of_stacking(node)
    first: Dict[str, Node] = {}
    written, has_gradient = written_in(module), following_weights(module.graph, differentiably=True)
    for node in list(module.graph.nodes):
        if not _is_pure(node) or node in written:
            continue
        if is_reshape(node) and is_reshape(node.all_input_nodes[0]):
            node.args = node.all_input_nodes[0].args[:1]
        if is_reshape(node):
            node.target, node.args = aten.reshape.default, (node.args[0], list(shape_of(node)))
        same = first.setdefault(repr((node.target, node.args, node.kwargs)), node)
        is_view = is_reshape(node) or node.target in (aten.alias.default, aten.expand.default)
        is_view = is_view or (node.target is aten.detach.default and node.args[0] not in has_gradient)
        if is_view and shape_of(node.args[0]) == shape_of(node):
            same = node.all_input_nodes[0]
        if same is not node:
            node.replace_all_uses_with(same)
            module.graph.erase_node(node)
    prune(module.graph)


def _is_pure(node: Node) -> bool:
    if getattr(node.target, "namespace", None) != "aten" or is_random(node.target, node.args, node.kwargs):
        return False
    return not compat.writes_in_place(node.target) and "empty" not in name_of(node.target) and "val" in node.meta


def _make_full(node: Node) -> None:
    """A constant that takes its shape from a tensor would keep that alive."""
    kind = name_of(node.target).replace("new_", "").replace("_like", "")
    if kind in ("zeros", "ones", "full") and isinstance(node.meta.get("val"), Tensor):
        value, entry = node.meta["val"], node.args[-1] if kind == "full" else int(kind == "ones")
        node.target, node.args = aten.full.default, (list(value.shape), entry)
        node.kwargs = {"dtype": value.dtype, "device": value.device}


def _add_instead_of_stacking(node: Any) -> None:
    """In ``torch.stack(parts).sum(0)``, the rows would be along the second dimension."""
    if node.target in (aten.sum.dim_IntList, aten.mean.dim) and node.args[1:] == ([0],) and not node.kwargs:
        joined = node.args[0]
        is_stack = joined.target in (aten.stack.default, aten.cat.default) and joined.args[1:] in ((), (0,))
        parts = joined.args[0] if is_stack and is_float(joined) and joined.meta["val"].element_size() > 2 else []
        form = shape_of(node).numel(), node.meta["val"].dtype
        if parts and all((shape_of(part).numel(), part.meta["val"].dtype) == form for part in parts):
            first, *others = (insert(node, Tensor.view, part, shape_of(node)) for part in parts)
            divisor = len(parts) if node.target is aten.mean.dim else None
            result = insert(node, lambda first, *others: sum(others, first), first, *others)
            node.replace_all_uses_with(insert(node, torch.div, result, divisor) if divisor else result)


def _compute_on_vectors(node: Any) -> None:
    """An index is masked and checked in whichever shape it has, so that the same one would pass for several."""
    shape = shape_of(node)
    is_column = len(shape) > 1 and shape.numel() == shape[0] and not is_float(node)
    if is_column and torch.Tag.pointwise in getattr(node.target, "tags", ()) and _is_pure(node):
        columns = {each: vector_of(each) for each in node.all_input_nodes if shape_of(each)}
        if all(vector is not None and shape_of(each) == shape for each, vector in columns.items()):
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda each: columns.get(each, each))
            node.replace_all_uses_with(insert(node, Tensor.view, insert(node, node.target, *args, **kwargs), shape))
            node.graph.erase_node(node)
