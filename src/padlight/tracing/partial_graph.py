"""The part of a traced step that can be computed ahead of it, as it depends on neither weights nor chance."""

from typing import Any, Collection, Dict, List, Sequence, Set

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from padlight import compat
from padlight.lowering.state import Guard
from padlight.tracing.fx_queries import (
    inputs_of,
    is_random,
    name_of,
    outputs_of,
    reads_shape_only,
    written_by,
    written_in,
)
from padlight.tracing.trace import Trace, Values


class PartialGraph:
    """Computes those of the graph's ``wanted`` outputs that it can. They are its ``outputs``, by position.

    Attributes:
        suits_host: Whether it needs only the batch, the host's numbers and operators that a CPU has too.
        reports_all: Whether a wanted report covers all requirements. Those that it cannot compute count as met.
    """

    def __init__(self, trace: Trace, wanted: Collection[int]) -> None:
        self.graph = trace.graph
        nodes = list(trace.graph.graph.nodes)
        inputs, changed, returned = inputs_of(trace.graph), written_in(trace.graph), outputs_of(trace.graph)
        unknowable = {node for node, tensor in zip(inputs, trace.state()) if tensor.requires_grad or node in changed}
        report = len(trace.record.outputs) - 1
        table = _table_of(returned[report]) if trace.record.requirements and report in wanted else set()
        for node in (node for node in nodes if node not in table):
            if is_random(node.target, node.args, node.kwargs) or unknowable.intersection(_values_read(node)):
                unknowable.update([node, *written_by(node)])
        self.reports_all = all(unknowable.isdisjoint(node.all_input_nodes) for node in table)
        self.outputs = {index: returned[index] for index in wanted if returned[index] not in unknowable}
        needed = set(self.outputs.values())
        for node in reversed(nodes):
            if node in needed or (node not in unknowable and needed.intersection(written_by(node))):
                needed.update(
                    [node, *(each for each in _values_read(node) if node not in table or each not in unknowable)]
                )
        self.program = [node for node in nodes if node in needed and node.op != "placeholder"]
        self.inputs = [(index, node) for index, node in enumerate(inputs) if node in needed]
        self.suits_host = not any(index < len(trace.slots) for index, _ in self.inputs) and not any(
            compat.foreign_name(node.target) or "attention" in name_of(node.target) for node in self.program
        )
        literals = [node for node in self.program if node.op == "get_attr" and self.suits_host]
        self.host_literals = {node: getattr(self.graph, str(node.target)).cpu() for node in literals}

    def __call__(self, given: Sequence[Tensor], on_host: bool = False) -> Dict[int, Tensor]:
        """``given`` are the graph's inputs, on any device. It computes where it was traced, unless ``on_host``."""

        def placed(device: object) -> Any:
            return torch.device("cpu") if on_host and isinstance(device, torch.device) else device

        values = {n: given[i].to(placed(n.meta.get("val", given[i]).device), copy=True) for i, n in self.inputs}

        def value_of(argument: object) -> Any:
            if not isinstance(argument, Node):
                return placed(argument)
            if argument in values:
                return values[argument]
            example: Any = argument.meta.get("val")
            make = torch.empty if example.dim() else torch.ones  # Only a report reads a value here.
            return make(example.shape, dtype=example.dtype, device=placed(example.device))

        for node in self.program:
            call: Any = node.target
            if node.op == "get_attr":
                values[node] = self.host_literals[node] if on_host else getattr(self.graph, call)
            else:
                values[node] = call(*map_aggregate(node.args, value_of), **map_aggregate(node.kwargs, value_of))
        return {index: values[node] for index, node in self.outputs.items()}

    def read(self, trace: Trace, outputs: Dict[int, Tensor], values: Values) -> List[Guard]:
        """Add the computed numbers to ``values``. Returns the trace's checks that they settle."""
        values.update({name: outputs[index].item() for name, index in trace.record.leaves.items() if index in outputs})
        return [guard for guard in trace.checks if all(leaf.name in values for leaf in guard.number.expression.leaves)]


def _table_of(report: Node) -> Set[Node]:
    """The nodes that put a report together from its single entries."""
    parts = (source for source in report.all_input_nodes if source.meta["val"].dim())
    return {report}.union(*map(_table_of, parts))


def _values_read(node: Node) -> List[Node]:
    return [] if reads_shape_only(name_of(node.target)) else node.all_input_nodes
