"""One graph for all branches of a step. An IPU compiles once, so it computes each, and an input says which counts."""

import functools
import operator
from collections import Counter
from typing import Dict, Hashable, Iterable, List, NamedTuple, Optional, Sequence, Set, Tuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from padlight import compat
from padlight.passes.editing import insert
from padlight.passes.patterns import following_weights
from padlight.runtimes.ipu.weights import Weight
from padlight.tracing.fx_queries import inputs_of, outputs_of, targets_of
from padlight.tracing.prune import prune


class Part(NamedTuple):
    """A branch's forward graph, the weights that it takes first, and the positions of the outputs to keep."""

    forward: GraphModule
    weights: List[Weight]
    wanted: List[int]


class Merged(NamedTuple):
    """A graph that changes none of its inputs.

    Attributes:
        weights: The input for each weight that any branch uses.
        fields: The inputs for the batch's tensors, and for the vector of the host's numbers.
        batch_weights: The input for the vector of that name.
        branch: The input for the number of the branch that counts.
        nodes: What to compute, in the order of the pipeline's stages.
        branches: For each node that only some branches compute, their numbers. In the others its value means nothing.
        results: Those of each branch in turn.
        writes: The next value of each input that the step changes.
    """

    module: GraphModule
    weights: Dict[Weight, Node]
    fields: List[Node]
    batch_weights: Node
    branch: Node
    nodes: List[Node]
    branches: Dict[Node, Set[int]]
    results: List[Node]
    objective: Optional[Node]
    writes: Dict[Node, Node]


def stage_of(node: Node) -> int:
    return node.meta.get("stage", 0)


def merge(parts: Sequence[Part], has_objective: bool) -> Merged:
    """Join forward graphs that take the same batch. What several of them compute alike is computed once."""
    builder = _Builder(parts)
    results, objectives, writes = [], [], []
    for number, part in enumerate(parts):
        outputs, written = builder.add(number, part)
        results += [outputs[place] for place in part.wanted]
        objectives += outputs[-1:] if has_objective else []
        writes.append(written)
    graph, end = builder.graph, builder.graph.output(())
    if len(objectives) > 1:
        builder.confine_gradients(objectives)
    objective = builder.chosen(end, objectives) if objectives else None
    changed = [node for node in builder.weights.values() if any(node in each for each in writes)]
    values = {node: builder.chosen(end, [each.get(node, node) for each in writes]) for node in changed}
    end.args = ([*results, *values.values(), objective],)
    prune(graph)
    nodes = sorted((node for node in graph.nodes if node.op not in ("placeholder", "output")), key=stage_of)
    module, (*fields, batch_weights) = GraphModule(builder.constants, graph), builder.arguments
    branches = {node: numbers for node, numbers in builder.branches.items() if len(numbers) < len(parts)}
    inputs = builder.weights, fields, batch_weights, builder.branch
    return Merged(module, *inputs, nodes, branches, results, objective, values)


class _Builder:
    def __init__(self, parts: Sequence[Part]) -> None:
        self.graph = Graph()
        weights = {weight: node for part in parts for weight, node in zip(part.weights, inputs_of(part.forward))}
        self.weights = {weight: self._input(node.meta) for weight, node in weights.items()}
        self.arguments = [self._input(node.meta) for node in inputs_of(parts[0].forward)[len(parts[0].weights) :]]
        self.branch = self._input({"val": torch.zeros(())})
        self.constants: Dict[str, Tensor] = {}
        self.known: Dict[Hashable, Node] = {}
        self.branches: Dict[Node, Set[int]] = {}  # Those that compute a node.

    def _input(self, meta: Dict[str, object]) -> Node:
        node = self.graph.placeholder(f"input_{len(self.graph.nodes)}")
        node.meta.update(meta)
        return node

    def add(self, number: int, part: Part) -> Tuple[List[Node], Dict[Node, Node]]:
        """Return the branch's outputs, and the next value of each input that it changes."""
        branch, writes = part.forward, {}
        copies = dict(zip(inputs_of(branch), [*map(self.weights.__getitem__, part.weights), *self.arguments]))
        repeats: Dict[Hashable, int] = Counter()  # Two draws of one branch stay two.
        for node in (node for node in branch.graph.nodes if node.op not in ("placeholder", "output")):
            if any(target.op == "placeholder" for target in targets_of(node)):
                writes[copies[node.all_input_nodes[0]]] = copies[node.all_input_nodes[-1]]
                continue
            constant = getattr(branch, node.target) if isinstance(node.target, str) else None
            key = _key(node, copies) if constant is None else repr((constant.dtype, constant.shape, constant.tolist()))
            repeats[key] += 1
            if (key, repeats[key]) not in self.known:
                made = self.known[key, repeats[key]] = self.graph.node_copy(node, copies.__getitem__)
                if constant is not None:
                    made.target = f"constant_{len(self.constants)}"
                    self.constants[made.target] = constant
            copies[node] = self.known[key, repeats[key]]
            self.branches.setdefault(copies[node], set()).add(number)
        return [copies[node] for node in outputs_of(branch)], writes

    def confine_gradients(self, objectives: List[Node]) -> None:
        """What is no part of the objective that counts gets a gradient of zero, which may turn into NaN there.

        None must leave it, whether or not that branch computes it too, as for a log.
        """
        has_gradient = following_weights(self.graph, differentiably=True)
        nodes = [node for node in self.graph.nodes if node.op == "call_function" and node in has_gradient]
        serves: Dict[Node, Set[int]] = {node: set() for node in nodes}  # The branches whose objectives it is part of.
        for node in reversed(nodes):
            serves[node].update(number for number, objective in enumerate(objectives) if objective is node)
            serves[node].update(*(serves.get(user, ()) for user in node.users))
        for node in (node for node in nodes if node.target is operator.getitem):
            serves[node] = serves[node.all_input_nodes[0]]
        for node in (node for node in nodes if serves[node]):
            for source in node.all_input_nodes:
                if len(serves.get(source, objectives)) > len(serves[node]) and source in has_gradient:
                    node.replace_input_with(source, insert(node, _gated, source, self.branch, sorted(serves[node])))

    def chosen(self, end: Node, options: List[Node]) -> Node:
        """The one of ``options`` that belongs to the branch that counts."""
        end.meta["stage"] = max(map(stage_of, options))
        return options[0] if len(set(options)) == 1 else insert(end, _chosen, options, self.branch)


def _key(node: Node, copies: Dict[Node, Node]) -> str:
    draws = [(user.target, user.args[1:]) for user in node.users if compat.writes_in_place(user.target)]
    return repr((node.target, map_arg((node.args, node.kwargs), copies.__getitem__), stage_of(node), draws))


def is_among(branch: Tensor, numbers: Iterable[int]) -> Tensor:
    return functools.reduce(operator.or_, (branch == number for number in sorted(numbers)))


def _gated(x: Tensor, branch: Tensor, numbers: List[int]) -> Tensor:
    return torch.where(is_among(branch, numbers), x, x.detach())


def _chosen(options: List[Tensor], branch: Tensor) -> Tensor:
    result = options[0]
    for number, option in enumerate(options[1:], 1):
        result = torch.where(branch == number, option, result)
    return result
