"""Compiling a traced graph with Inductor."""

import warnings
from typing import Callable, Dict, List, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from padlight import compat
from padlight.batching.progress import stopwatch
from padlight.runtimes.agreement import agrees
from padlight.tracing.graphs import is_random, is_view, name_of, written_in

aten = torch.ops.aten
_INDEXED = (aten.index_select.default, aten.gather.default, aten.scatter_add.default, aten.scatter_reduce.two)


def compile_graph(
    graph: GraphModule, inputs: List[Tensor], gradients: int, is_scaled: bool, progress: bool
) -> Callable[..., Sequence[Tensor]]:
    """``graph`` compiled, or as it is if that fails or changes its results. The arguments are as in ``agrees``."""
    with stopwatch("Compiling the step", progress), torch.inference_mode(False), torch.no_grad():
        try:
            _share_indices(graph)
            _scatter_instead_of_index_add(graph)
            _store_indices(graph)
            draws = any(is_random(node.target, node.args, node.kwargs) for node in graph.graph.nodes)
            compiled = compat.compile_with_inductor(graph, [torch.empty_like(tensor) for tensor in inputs], draws)
        except Exception as error:
            cause = next(iter(str(error).strip().splitlines()), "")
            advice = "Compiling needs a C++ compiler and Python's headers, and Triton on CUDA."
        else:
            if agrees(compiled, graph, inputs, gradients, is_scaled):
                return compiled
            cause, advice = "Inductor's code gives other numbers", "Another version of torch may compile it correctly."
    warnings.warn(
        f"padlight could not compile the step, so it runs the uncompiled trace, which is slower ({cause}). {advice} "
        "Pass compile=False to StaticStrategy or the loss closure to skip the attempt.",
        stacklevel=2,
    )
    return graph.forward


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
            same = first.setdefault(repr((node.target, node.args, node.kwargs)), node)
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
                    column = graph.call_function(aten.reshape.default, (index, [-1] + [1] * (rows.dim() - 1)))
                    spread = graph.call_function(aten.expand.default, (column, list(rows.shape)))
                node.target, node.args = aten.scatter_add.default, (base, 0, spread, source)
    module.recompile()


def _store_indices(module: GraphModule) -> None:
    """Inductor would compute an index again in each loop that uses it. It has to store what gets explicit strides."""
    graph, stored = module.graph, set()
    for node in list(graph.nodes):
        if node.target not in _INDEXED or not node.meta["val"].is_floating_point():
            continue
        index = node.args[2]
        while is_view(index):
            index = index.all_input_nodes[0]
        value = index.meta.get("val")
        if index.op == "call_function" and index not in stored and isinstance(value, Tensor) and value.is_contiguous():
            with graph.inserting_after(index):
                copy = graph.call_function(aten.as_strided.default, (index, list(value.shape), list(value.stride())))
            index.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)  # type: ignore[misc]
            stored.add(index)
    module.recompile()
