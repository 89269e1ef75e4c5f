"""Telling Inductor what to store, where its own choice makes slow loops."""

from typing import Dict, Iterable, Tuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from padlight import compat
from padlight.runtimes.rewrites.segments import viewed
from padlight.tracing.fx_queries import written_in

aten = torch.ops.aten
_LARGE, _REPEATS = 4096, 8


def store(module: GraphModule, nodes: Iterable[Node]) -> None:
    """Inductor would compute these again in each loop that uses them. It has to store what gets explicit strides."""
    may_be_cut = any(isinstance(node.meta.get("val"), int) for node in module.graph.nodes)  # See `spare_slots`.
    for node in dict.fromkeys(nodes):
        value = node.meta.get("val")
        is_computed = node.op == "call_function" and isinstance(value, Tensor)
        if is_computed and value.is_contiguous():  # type: ignore[union-attr]
            with module.graph.inserting_after(node):
                stored = module.graph.call_function(aten.as_strided.default, (node, [*value.shape], [*value.stride()]))  # type: ignore[union-attr]
            stored.meta["val"] = value
            node.replace_all_uses_with(stored, lambda user, stored=stored: user is not stored)  # type: ignore[misc]
            if may_be_cut and value.dim():  # type: ignore[union-attr]
                with module.graph.inserting_before(stored):
                    stored.update_arg(1, [module.graph.call_function(aten.sym_size.int, (node, 0)), *value.shape[1:]])  # type: ignore[union-attr]


def store_broadcast_operands(module: GraphModule) -> None:
    """Such as a norm's scale, whose divisions would be repeated for each row."""
    operands = [
        operand
        for node in module.graph.nodes
        if _is_pointwise(node) and node.meta["val"].numel() >= _LARGE
        for operand in map(_source, node.all_input_nodes)
        if _is_pointwise(operand) and operand.meta["val"].numel() * _REPEATS <= node.meta["val"].numel()
    ]
    store(module, operands)


def _source(node: Node) -> Node:
    """What it is a view of, or the head of, as in ``spare_slots``."""
    base = viewed(node)
    return _source(base.all_input_nodes[0]) if base.meta.get("is_head") else base


def multiply_by_casts(module: GraphModule) -> None:
    """Flags with several users are stored, which is slow. A maximum's gradient casts them, and multiplies by them."""
    casts: Dict[Tuple[Node, torch.dtype], Node] = {}
    changed = written_in(module)
    for node in module.graph.nodes:
        if (
            node.target is aten._to_copy.default
            and node.args[0].meta["val"].dtype == torch.bool
            and node not in changed
        ):
            casts[node.args[0], node.meta["val"].dtype] = node
        elif node.target is aten.mul.Tensor:
            for flags in set(node.all_input_nodes) - changed:
                node.replace_input_with(flags, casts.get((flags, node.meta["val"].dtype), flags))


def _is_pointwise(node: Node) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target is aten._to_copy.default
    return is_tagged and isinstance(node.meta.get("val"), Tensor) and not compat.writes_in_place(node.target)
