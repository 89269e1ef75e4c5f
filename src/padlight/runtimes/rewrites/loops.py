"""Telling Inductor what to store and in which order to add, where its own choice makes slow loops."""

from typing import Dict, Iterable, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from padlight import compat
from padlight.runtimes.rewrites.segments import viewed
from padlight.tracing.fx_queries import written_in

aten = torch.ops.aten
_BLOCK = 32  # Rows that stay in the cache while each of their columns is summed.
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


def sum_columns_in_blocks(module: GraphModule) -> None:
    """Inductor would walk down all rows once for each few columns."""
    for node in module.graph.nodes:
        if node.target is aten.sum.dim_IntList and list(node.args[1] or ()) == [0] and not node.kwargs:
            value = node.args[0].meta.get("val")
            is_long = isinstance(value, Tensor) and value.dim() > 1 and len(value) > _REPEATS * _BLOCK
            if is_long and value.dtype == torch.float32 and value.is_contiguous() and value.numel() >= _LARGE:
                node.target, node.args = _sum_in_blocks, (node.args[0], *node.args[2:])


def _sum_in_blocks(rows: Tensor, keepdim: bool = False) -> Tensor:
    whole = F.pad(rows, (0, 0) * (rows.dim() - 1) + (0, -rows.size(0) % _BLOCK))
    return whole.reshape(-1, _BLOCK, *rows.shape[1:]).sum(1).sum(0, keepdim)


def _is_pointwise(node: Node) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target is aten._to_copy.default
    return is_tagged and isinstance(node.meta.get("val"), Tensor) and not compat.writes_in_place(node.target)
