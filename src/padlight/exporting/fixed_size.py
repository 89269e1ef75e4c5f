"""A program for padded batches of one budget, from padlight's own trace."""

from typing import Any, Callable, Dict, List, Mapping, Optional, Sequence

import torch
from torch import Tensor
from torch_geometric.data import Batch

from padlight.batching.padding.real_rows import real_rows
from padlight.batching.schema.field_names import base_name, fields_of, suffixed
from padlight.exporting.examples import Examples
from padlight.exporting.signature import Flat, Tensors, brief, input_names, keep_plain_fields, without_objects
from padlight.lowering.state import Guard
from padlight.tracing.fx_queries import inputs_of
from padlight.tracing.inputs import inputs_from
from padlight.tracing.recording import StepSpec, number_slots
from padlight.tracing.source_locations import Finding, user_location
from padlight.tracing.trace import Trace, TraceSettings, trace_step
from padlight.tracing.trees import TraceError

_START = "The module cannot be exported for a fixed budget"
_OR = "or export it for any batch size."


class FixedSize:
    """Exports ``run`` over the padded fields that it reads, and their masks. Its attributes are as in ``AnySize``."""

    def __init__(
        self, module: torch.nn.Module, run: Callable[[Batch], Tensors], examples: Examples, sizes: Mapping[str, int]
    ) -> None:
        self.examples, self.sizes, self.extents = examples, sizes, examples.layout.extents
        positions = self.fitting(examples.traced + examples.given)
        # If not one graph fits, this says which size to raise.
        batch = examples.batch(positions or examples.given[:1], sizes)
        real = real_rows(batch)
        keys = list(keep_plain_fields(real))
        inputs = inputs_from(real)
        try:
            trace = trace_step(StepSpec(module, run), inputs, TraceSettings(stock_ties=False, reports=False))
        except TraceError as error:
            problem = str(error).replace("The step is not static", _START)
            raise TraceError(
                problem.replace("or leave the strategy unset, to run eagerly on a CPU or GPU.", _OR)
            ) from error
        except Exception as error:
            raise TraceError(without_objects(module, error)) from error
        _require_no_host(trace, inputs.capacities)
        trace.graph.graph.eliminate_dead_code()
        trace.graph.recompile()
        places = inputs_of(trace.graph)[len(trace.slots) :]
        counters = {name: self._counter(name) for name in trace.record.numbers}
        used = {key for key, place in zip(keys, places) if place.users}
        used.update(key for fields in counters.values() for key in fields)
        self.keys = input_names(key for key in keys if key in used)
        self.axes: Dict[str, Dict[int, str]] = {name: {} for name in self.keys}
        weights, spare = torch.nn.Module(), number_slots(inputs) - len(counters)
        weights.graph = trace.graph
        for number, tensor in enumerate(trace.state()):
            weights.register_buffer(f"weight_{number}", tensor.detach())

        def flat(tensors: Tensors) -> Tensors:
            fields = {self.keys[name]: tensor for name, tensor in tensors.items()}
            counts = [_counted(*(fields[key] for key in each)).double() for each in counters.values()]
            vector = torch.stack(counts + [torch.zeros((), dtype=torch.float64)] * bool(spare))
            state = [getattr(weights, f"weight_{number}") for number in range(len(trace.slots))]
            outputs = trace.graph(*state, *map(fields.get, keys), vector)
            return {name: outputs[output.index] for name, output in trace.record.result.items()}

        given = self.inputs(positions)
        try:
            self.program = torch.export.export(Flat(weights, flat, given), (), given, strict=False)
        except Exception as error:
            raise TraceError(f"{_START}: torch.export raises {brief(error)}. Use other layers, {_OR}") from error

    def inputs(self, positions: Sequence[int]) -> Tensors:
        """What the file takes for the graphs at ``positions``, padded with zeros as a caller without padlight would."""
        fields, real = fields_of(self.examples.batch(positions, self.sizes)), fields_of(self.examples.batch(positions))
        inputs = {name: torch.zeros_like(fields[key]) for name, key in self.keys.items()}
        for name, key in self.keys.items():
            self.real_part(inputs[name], real[key]).copy_(real[key])
        return inputs

    def fitting(self, positions: Sequence[int]) -> List[int]:
        return self.examples.fitting(positions, self.sizes)

    def real_part(self, found: Tensor, expected: Tensor) -> Tensor:
        return found[tuple(map(slice, expected.shape))] if found.dim() == expected.dim() else found

    def _counter(self, name: Any) -> List[str]:
        """The fields from which ``_counted`` finds the number that a replay gets from the host."""
        if name in self.sizes:
            return [suffixed(name, "mask")]
        for key, extent in self.extents.items():
            if base_name(key).endswith("batch") and name == f"graphs up to the last in {key}":
                return [suffixed(extent.axis, "mask"), key]
        raise TraceError(f"{_START}: it reads {name}, which changes from call to call. Keep that in a buffer, {_OR}")


def _counted(mask: Tensor, owners: Optional[Tensor] = None) -> Tensor:
    """The number of real rows, or of the graphs up to the last that owns one."""
    if owners is None:
        return mask.long().sum()
    return ((owners + 1).view(len(mask), -1) * mask[:, None]).max()


def _holds_unless_empty(guard: Guard, capacities: Mapping[str, int]) -> bool:
    """Whether ``guard`` fails only on an axis without rows. If that matters, the comparison on odd graphs shows it."""
    expression = guard.number.expression
    axis, *others = (leaf.name for leaf in expression.leaves)
    if others or axis not in capacities:
        return False
    return all(expression.value({axis: count}) == guard.expected for count in range(1, capacities[axis]))


def _require_no_host(trace: Trace, capacities: Mapping[str, int]) -> None:
    """Refuse a trace that needs a host to test its guards, or to tell how many rows of an output are real."""
    for guard in (*trace.conditions, *trace.checks):
        if _holds_unless_empty(guard, capacities):
            continue
        problem = f"{_START}: it takes a way that holds only if {guard.number.expression} is {guard.expected}"
        remedy = f"Write that without a branch on a size or a value, {_OR}"
        raise TraceError(Finding(problem, None, user_location(guard.stack), remedy))
    for name, output in trace.record.result.items():
        if not all(size.expression.on_host for _, size in output.sizes):
            raise TraceError(
                f"{_START}: the number of rows of its {name} depends on values, so that the masks do not tell which "
                f"are real. Return a row for each node, edge or graph, {_OR}"
            )
