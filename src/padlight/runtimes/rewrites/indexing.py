"""Rewriting a graph's gathers and scatters into forms that Inductor makes faster code of."""

from typing import Any, Dict

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from padlight.runtimes.rewrites.segments import is_by_row, sum_by_segments
from padlight.tracing.fx_queries import is_random, is_view, name_of, written_in

aten = torch.ops.aten


def rewrite_indexing(module: GraphModule, is_serial: bool = False) -> None:
    share_indices(module)
    _scatter_instead_of_index_add(module)
    if not is_serial:
        sum_by_segments(module)
    _find_extremes_in_one_pass(module)
    module.recompile()


def share_indices(module: GraphModule) -> None:
    """Each layer may derive the same indices and masks, as by adding self-loops. Once is enough."""

    def is_returned(node: Node) -> bool:
        return any(user.op == "output" or (is_view(user) and is_returned(user)) for user in node.users)

    changed = written_in(module)
    first: Dict[str, Node] = {}
    for node in list(module.graph.nodes):
        if node.op == "call_function" and is_view(node) and node.all_input_nodes[0] in changed:
            changed.add(node)
        value = node.meta.get("val")
        if node.op != "call_function" or not isinstance(value, Tensor) or value.is_floating_point():
            continue
        is_pure = changed.isdisjoint([node, *node.all_input_nodes]) and "empty" not in name_of(node.target)
        if is_pure and not is_random(node.target, node.args, node.kwargs) and not is_returned(node):
            same: Any = first.setdefault(repr((node.target, node.args, node.kwargs)), node)
            if node.target is aten.view.default and node.all_input_nodes[0].meta["val"].shape == value.shape:
                same = node.args[0]
            if same is not node:
                node.replace_all_uses_with(same)
                module.graph.erase_node(node)


def _scatter_instead_of_index_add(module: GraphModule) -> None:
    """For the gradient of a gather, Inductor writes atomic adds on the CPU. Torch's own scatter sorts, and wins."""
    graph = module.graph
    for node in list(graph.nodes):
        if node.target is aten.index_add.default and len(node.args) == 4 and not node.kwargs:
            base, dim, index, source = node.args
            rows, indices = source.meta["val"], index.meta["val"]
            if rows.device.type == "cpu" and rows.dim() > 1 and dim % rows.dim() == 0 and indices.dtype == torch.int64:
                with graph.inserting_before(node):
                    column = graph.call_function(aten.view.default, (index, [-1] + [1] * (rows.dim() - 1)))
                    spread = graph.call_function(aten.expand.default, (column, [-1, *rows.shape[1:]]))
                column.meta["val"] = indices.view(column.args[1])
                spread.meta["val"] = column.meta["val"].expand(rows.shape)
                node.target, node.args = aten.scatter_add.default, (base, 0, spread, source)


def _find_extremes_in_one_pass(module: GraphModule) -> None:
    """To leave the base out of a maximum, torch first scatters infinities into it, which takes longer than the rest."""
    for node in module.graph.nodes:
        is_extreme = node.target is aten.scatter_reduce.two and node.args[4] in ("amax", "amin")
        if is_extreme and node.kwargs.get("include_self") is False and is_by_row(node):
            node.target, node.kwargs = _extremes, {}


def _extremes(base: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str) -> Tensor:
    rows = index.reshape(index.size(0), -1)[:, 0]
    is_hit = base.new_zeros(len(base), dtype=torch.bool).scatter(0, rows, True).view(-1, *[1] * (base.dim() - 1))
    start = torch.full_like(base, -torch.inf if reduce == "amax" else torch.inf)
    return torch.where(is_hit, start.scatter_reduce(dim, index, source, reduce), base)
