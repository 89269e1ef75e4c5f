"""Cutting one trace of both passes into a forward and a backward graph."""

import functools
from typing import Any, Dict, List, NamedTuple, Sequence, Tuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from padlight.tracing.fx_queries import inputs_of, is_view, name_of, written_in
from padlight.tracing.prune import memory_owners, prune, reshaped_in_place


class Backward(NamedTuple):
    graph: GraphModule
    inputs: List[Node]  # Of the joint graph: the kept tensors, then the seeds.


def cut_backward(
    joint: GraphModule, boundary: Node, seeds: Sequence[Node], gradients: Sequence[Node], keep_seeds: bool
) -> Backward:
    """The nodes after ``boundary`` that ``gradients`` need, as a function of earlier ones and of ``seeds``."""
    graph, copies = Graph(), {}
    forward, backward = _halves(joint, boundary)
    owner, reshaped = memory_owners(joint.graph), reshaped_in_place(joint.graph)
    # A view is free to make again, and its base is then kept once, under the name that the caller knows.
    views = [n for n in forward if is_view(n) and owner[n] not in reshaped and name_of(n.target) != "as_strided"]
    remade = {*views, *(node for node in forward if node.op == "get_attr")}
    offered = [*(node for node in forward if node not in remade), *seeds]
    for node in offered:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta.update(node.meta)
    for node in (*forward, *backward):
        if node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in gradients))
    prune(graph)
    unused = {node for node in offered if not copies[node].users} - set(seeds if keep_seeds else ())
    for node in unused:
        graph.erase_node(copies[node])
    return Backward(GraphModule(joint, graph), [node for node in offered if node not in unused])


def cut_forward(joint: GraphModule, boundary: Node, results: Sequence[Node], kept: Sequence[Node]) -> GraphModule:
    """The nodes before ``boundary``, with the inputs of ``joint``. It returns ``results``, then ``kept``."""
    graph = Graph()
    copies: Dict[Node, Node] = {}
    for node in _halves(joint, boundary)[0]:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    owner, written = memory_owners(joint.graph), written_in(joint) & set(inputs_of(joint))
    # A second forward pass would change a buffer again, before the first one's backward pass has read it.
    clone = torch.ops.aten.clone.default
    own = [graph.call_function(clone, (copies[node],)) if owner[node] in written else copies[node] for node in kept]
    graph.output((*(copies[node] for node in results), *own))
    prune(graph)
    return GraphModule(joint, graph)


def guard_inputs(module: GraphModule, names: Sequence[str]) -> None:
    """Have each call check its inputs, as a graph with sizes baked in can give wrong numbers on other shapes."""
    written = written_in(module)
    specs = [_InputSpec(name, node.meta["val"], node in written) for name, node in zip(names, inputs_of(module))]
    module.register_forward_pre_hook(functools.partial(_conformed, specs))


class _InputSpec:
    def __init__(self, name: str, example: Tensor, is_written: bool) -> None:
        self.name = name
        self.is_written = is_written
        self.shape = example.shape
        self.dtype = example.dtype
        self.is_contiguous = example.is_contiguous()

    def conformed(self, given: object) -> Tensor:
        if not isinstance(given, Tensor) or (given.shape, given.dtype) != (self.shape, self.dtype):
            shown = f"{list(given.shape)} {given.dtype}" if isinstance(given, Tensor) else repr(given)
            raise ValueError(
                f"The graph was traced for {self.name} as {list(self.shape)} {self.dtype}, but got {shown}. Pass a "
                "tensor of that form, or call backward_graph again."
            )
        if self.is_contiguous and self.is_written and not given.is_contiguous():
            raise ValueError(f"The graph changes {self.name} in place, but it is not contiguous. Pass a copy that is.")
        return given.detach().contiguous() if self.is_contiguous else given.detach()


def _conformed(specs: Sequence[_InputSpec], module: GraphModule, given: Tuple[Any, ...]) -> Tuple[Tensor, ...]:
    if len(given) != len(specs):
        raise TypeError(f"The graph got {len(given)} inputs, but takes {[spec.name for spec in specs]}.")
    return tuple(spec.conformed(tensor) for spec, tensor in zip(specs, given))


def _halves(joint: GraphModule, boundary: Node) -> Tuple[List[Node], List[Node]]:
    nodes = [node for node in joint.graph.nodes if node.op != "output"]
    return nodes[: nodes.index(boundary)], nodes[nodes.index(boundary) :]
