"""Computing once what depends only on inputs that stay the same, such as the normalisation of one full graph."""

from typing import Collection, Dict, List, Optional, Sequence, Set, Tuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from padlight import compat
from padlight.batching.schema.fingerprint import Fingerprint
from padlight.passes.patterns import shape_of
from padlight.tracing.fx_queries import inputs_of, is_random, is_view, outputs_of, written_in
from padlight.tracing.prune import memory_owners, prune

aten = torch.ops.aten
Source = Tuple[int, Optional[int]]  # The position of an input, and perhaps of one entry in it.


class Hoisted:
    """The part of a graph that follows from its ``sources``, and its latest results.

    Nothing rests on the sources staying the same: all their bytes are compared before each replay.

    Attributes:
        rest: The other part. It takes the results after the graph's own inputs.
    """

    def __init__(self, module: GraphModule, examples: List[Tensor], sources: Sequence[Source]) -> None:
        # A rewrite may be one node, in which the ordering of indices would not stand apart.
        self.rest = compat.trace_with_fake_tensors(lambda *inputs: list(module.forward(*inputs)), examples)
        graph, inputs = self.rest.graph, inputs_of(self.rest)
        graph.set_codegen(torch.fx.graph.CodeGen())
        prune(graph)
        known = {node: source for source in sources for node in _nodes_of(source, inputs)}
        fixed = _following(self.rest, set(known))
        kept = [n for n in graph.nodes if n in fixed and n not in known and any(u not in fixed for u in n.users)]
        self.first, used = _extracted(self.rest, known, kept)
        self.sources = [known[node] for node in used]
        for node in kept:
            with graph.inserting_after(inputs_of(self.rest)[-1]):
                given = graph.placeholder(f"hoisted_{node.name}")
            given.meta["val"] = node.meta["val"]
            node.replace_all_uses_with(given)
        prune(graph, dropped=fixed.difference(inputs))
        self.rest.recompile()
        self.fingerprint: Optional[Fingerprint] = None
        self.results: List[Tensor] = []

    def __call__(self, *inputs: Tensor) -> List[Tensor]:
        """The inputs of ``rest``."""
        given = [inputs[place] if entry is None else inputs[place][entry] for place, entry in self.sources]
        fingerprint = Fingerprint(given, by_place=())
        if fingerprint != self.fingerprint:
            self.fingerprint, self.results = None, []
            self.results = [each.contiguous() for each in self.first.forward(*given)]
            self.fingerprint = fingerprint
        return [*inputs, *self.results]


def _nodes_of(source: Source, inputs: List[Node]) -> List[Node]:
    node, entry = inputs[source[0]], source[1]
    return (
        [node] if entry is None else [u for u in node.users if (u.target, u.args[1:]) == (aten.select.int, (0, entry))]
    )


def _following(module: GraphModule, sources: Set[Node]) -> Set[Node]:
    """The nodes that follow from ``sources`` alone, but for the last ones where those are better made anew."""
    owner = memory_owners(module.graph)
    unshared = {owner[node] for node in (*written_in(module), *outputs_of(module))}
    fixed = {node for node in sources if owner[node] not in unshared}
    for node in module.graph.nodes:
        is_pure = not compat.writes_in_place(node.target) and not is_random(node.target, node.args, node.kwargs)
        is_known = getattr(node.target, "namespace", "aten") in ("aten", "prims", "padlight")
        if node.op == "call_function" and is_pure and is_known and owner[node] not in unshared:
            fixed.update([node] * fixed.issuperset(node.all_input_nodes))
    for node in reversed(module.graph.nodes):
        if node in fixed and node not in sources and not fixed.issuperset(node.users) and _is_better_made_anew(node):
            fixed.remove(node)
    return fixed


def _is_better_made_anew(node: Node) -> bool:
    """Such as a constant, or the features of each edge's source, which a fused loop need never store."""
    if is_view(node) or not isinstance(node.meta.get("val"), Tensor):
        return True
    is_wide = len(shape_of(node)) > 1 and shape_of(node)[1:].numel() > 4
    is_fused = torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target is aten.index_select.default
    is_large = is_wide and is_fused and any(map(_is_spread, [node, *node.all_input_nodes]))
    return is_large or not node.all_input_nodes


def _is_spread(node: Node) -> bool:
    return node.target is aten.index_select.default and shape_of(node).numel() > shape_of(node.args[0]).numel()


def _extracted(module: GraphModule, sources: Collection[Node], results: List[Node]) -> Tuple[GraphModule, List[Node]]:
    """A graph that computes ``results``, and those of the ``sources`` that it takes."""
    needed, graph = set(results), Graph()
    for node in reversed(module.graph.nodes):
        needed.update(node.all_input_nodes if node in needed and node not in sources else ())
    used = [node for node in sources if node in needed]
    copies: Dict[Node, Node] = {node: graph.placeholder(node.name) for node in used}
    for node in module.graph.nodes:
        if node in needed and node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in results])
    return GraphModule(module, graph), used
