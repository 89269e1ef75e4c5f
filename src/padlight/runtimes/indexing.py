"""Rewriting a graph's gathers and scatters into forms that Inductor makes faster code of."""

from typing import Any, Dict, Hashable, List, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from padlight.tracing.graphs import is_random, is_view, name_of, written_in

aten = torch.ops.aten
_INDEXED = (aten.index_select.default, aten.gather.default, aten.scatter_add.default, aten.scatter_reduce.two)


def rewrite_indexing(module: GraphModule) -> None:
    _share_indices(module)
    _scatter_instead_of_index_add(module)
    _sum_by_segments(module)
    _store_indices(module)
    module.recompile()


def _share_indices(module: GraphModule) -> None:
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
                    spread = graph.call_function(aten.expand.default, (column, list(rows.shape)))
                column.meta["val"] = indices.view(column.args[1])
                spread.meta["val"] = column.meta["val"].expand(rows.shape)
                node.target, node.args = aten.scatter_add.default, (base, 0, spread, source)


def _sum_by_segments(module: GraphModule) -> None:
    """On the CPU, each scatter sorts its index anew. One sort serves all sums by the same index."""
    graph, changed = module.graph, written_in(module)
    sums: Dict[Hashable, List[Node]] = {}
    for node in graph.nodes:
        if node.target is aten.scatter_add.default and node.args[1] == 0:
            base, index, source = (node.args[place].meta["val"] for place in (0, 2, 3))
            is_by_row = all(size == 1 or not stride for size, stride in zip(index.shape[1:], index.stride()[1:]))
            fits = index.shape == source.shape and base.shape[1:] == source.shape[1:] and source.numel() > 0
            root = _viewed(node.args[2])
            if source.is_cpu and source.dtype == torch.float32 and is_by_row and fits and root not in changed:
                key = root, index.storage_offset(), index.stride()[:1], index.shape[:1], base.shape[:1]
                sums.setdefault(key, []).append(node)
    for nodes in sums.values():
        if len(nodes) < 2 or not nodes[0].meta["val"].dim():
            continue
        with graph.inserting_before(nodes[0]):
            segments = graph.call_function(_segments, (nodes[0].args[2], len(nodes[0].meta["val"])))
        for node in nodes:
            node.target, node.args = _add_segments, (node.args[0], segments, node.args[3])


def _segments(index: Tensor, rows: int) -> Tuple[Tensor, Tensor]:
    """The entries in the order of their rows, and where each row starts. Counting raises on a row out of range."""
    index = index.reshape(len(index), -1)[:, 0]
    counts = index.new_zeros(rows).scatter_add(0, index, torch.ones_like(index))
    return index.sort(stable=True)[1], counts.cumsum(0) - counts


def _add_segments(base: Tensor, segments: Tuple[Tensor, Tensor], source: Tensor) -> Tensor:
    order, starts = segments
    return base + F.embedding_bag(order, source.reshape(len(source), -1), starts, mode="sum").view(base.shape)


def _viewed(node: Any) -> Node:
    return _viewed(node.all_input_nodes[0]) if is_view(node) else node


def _store_indices(module: GraphModule) -> None:
    """Inductor would compute an index again in each loop that uses it. It has to store what gets explicit strides."""
    graph, stored = module.graph, set()
    for node in list(graph.nodes):
        if node.target not in _INDEXED or not node.meta["val"].is_floating_point():
            continue
        index = _viewed(node.args[2])
        value = index.meta.get("val")
        if index.op == "call_function" and index not in stored and isinstance(value, Tensor) and value.is_contiguous():
            with graph.inserting_after(index):
                copy = graph.call_function(aten.as_strided.default, (index, list(value.shape), list(value.stride())))
            index.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)  # type: ignore[misc]
            stored.add(index)
