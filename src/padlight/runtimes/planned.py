"""Replaying a trace on steps whose batches were never built, from a dataset that stays on the device."""

from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule
from torch_geometric.data.data import BaseData

from padlight.batching.padding.deferred import PlannedStep, StepChunk
from padlight.batching.padding.resident import ResidentTable
from padlight.batching.schema.field_names import fields_of
from padlight.tracing.fx_queries import inputs_of
from padlight.tracing.inputs import Inputs
from padlight.tracing.recording import number_slots, plain_number
from padlight.tracing.trace import Trace, Values, broken


class GatheredSteps:
    """What a trace takes from each step of a chunk.

    Attributes:
        stacked: The tensors that the graph reads, then its vector of counts. Each is ``[steps, *]``.
        counts: For each step, its real rows by axis.
        packed: The same tensors as one buffer, if a runtime has made that.
    """

    def __init__(self, owner: "PlannedInputs", stacked: List[Tensor], counts: List[Dict[str, int]]) -> None:
        self.owner = owner
        self.stacked = stacked
        self.counts = counts
        self.packed: Optional[Tensor] = None


class PlannedInputs:
    """Makes the inputs of one trace straight from an epoch's plan. It is modelled on a batch that was built.

    ``graph`` is the form of the trace's graph that runs.

    Attributes:
        places: The positions among the trace's arguments of the tensors that its graph reads.
        has_other_numbers: Whether the graph takes numbers of Python's besides the counts, such as ``batch_idx``.
        is_repeatable: Whether the step leaves Python's state alone, so that one look at the guards serves a call.
    """

    def __init__(
        self,
        trace: Trace,
        graph: GraphModule,
        inputs: Inputs,
        example: StepChunk,
        table: ResidentTable,
        upload: Callable[[Tensor], Tensor],
    ) -> None:
        self.trace = trace
        self.example = example
        self.table = table
        self.upload = upload
        keys = [key for key, value in fields_of(inputs.batch).items() if isinstance(value, Tensor)]
        nodes = inputs_of(graph)[len(trace.slots) :]
        self.places = [place for place in range(len(keys)) if nodes[place].users]
        self.keys = [keys[place] for place in self.places]
        self.unread = list(inputs.tensors)
        self.axes = {f.indices.end: f.extents[0].axis for f in inputs.fields.values() if f.indices and f.indices.end}
        self.number_slots = number_slots(inputs)
        self.has_other_numbers = not set(trace.record.numbers) <= set(inputs.counts)
        self.is_repeatable = not (trace.record.writes or trace.record.leaves)

    @staticmethod
    def suits(trace: Trace, inputs: Inputs) -> bool:
        """Whether a replay of ``trace`` needs nothing of a batch but its tensors and counts."""
        is_flat = all(name in inputs.fields for name in inputs.names) and isinstance(inputs.batch, BaseData)
        is_flat = is_flat and not any(name.endswith("]") for name in inputs.names)  # Entries of a dict or a matrix.
        return is_flat and not (trace.delays_update or trace.needs_batch)

    def agrees(self, step: PlannedStep, inputs: Inputs) -> bool:
        """Whether it gives the real rows and counts of the batch that was built for ``step``."""
        gathered = self.gathered(step.chunk)
        if gathered is None or gathered.counts[step.number] != inputs.counts:
            return False
        for place, stacked in zip(self.places, gathered.stacked):
            (extent,) = inputs.fields[inputs.names[place]].extents
            pair = stacked[step.number], inputs.tensors[place]
            found, built = (each.narrow(extent.dim or 0, 0, extent.rows(inputs.counts)) for each in pair)
            if (pair[0].shape, found.dtype) != (pair[1].shape, built.dtype) or (
                (found != built) & (built == built)
            ).any():
                return False
        return True

    def gathered(self, chunk: StepChunk) -> Optional[GatheredSteps]:
        """None if the chunk is of other data or sizes."""
        if chunk.gathered is not None and chunk.gathered.owner is self:
            return chunk.gathered
        is_same_data = chunk.gatherer.table is self.table.table and chunk.gatherer.layout == self.table.layout
        if not is_same_data or (chunk.sizes, chunk.bounds) != (self.example.sizes, self.example.bounds):
            return None
        positions = np.full((len(chunk.steps), chunk.sizes["graph"]), -1)
        for row, step in zip(positions, chunk.steps):
            row[: len(step)] = step
        lengths = {axis: rows[positions] * (positions >= 0) for axis, rows in chunk.gatherer.counts.items()}
        totals = {axis: rows.sum(1) for axis, rows in lengths.items()}
        for name, axis in self.axes.items():  # The graphs up to the last one that has rows.
            totals[name] = ((lengths[axis] > 0) * np.arange(1, positions.shape[1] + 1)).max(1)
        numbers = np.zeros((len(positions), self.number_slots))
        for place, name in enumerate(self.trace.record.numbers):
            numbers[:, place] = totals.get(name, 0)
        on_host = self.table.device.type == "cpu"
        with torch.inference_mode(False):
            given = torch.from_numpy(positions)
            fields = self.table.gather(given if on_host else self.upload(given), chunk.sizes, self.keys)
            stacked = [self.upload(each) if on_host else each for each in fields.values()]
            stacked.append(self.upload(torch.from_numpy(numbers).to(self.trace.settings.dtype)))
        counts = [dict(zip(totals, row)) for row in np.stack(list(totals.values()), 1).tolist()]
        chunk.gathered = GatheredSteps(self, stacked, counts)
        return chunk.gathered

    def fit(
        self, steps: Sequence[PlannedStep], arguments: Dict[str, Any]
    ) -> Optional[Tuple[GatheredSteps, List[Values]]]:
        """The tensors of consecutive ``steps`` and the host's numbers for each, if the trace holds for all."""
        trace, (chunk, first, _) = self.trace, steps[0]
        is_one_run = steps[-1].chunk is chunk and [step.number for step in steps] == [*range(first, first + len(steps))]
        gathered = self.gathered(chunk) if is_one_run and (self.is_repeatable or len(steps) == 1) else None
        if gathered is None or not trace.guards.hold():
            return None
        lifted = {name: plain_number(slot.get()) for name, slot in trace.record.lifted.items()}
        values = [{**counts, **arguments, **lifted} for counts in gathered.counts[first : first + len(steps)]]
        if trace.conditions and any(broken(trace.conditions, each) for each in values):
            return None
        return gathered, values

    def numbers(self, values: Sequence[Values]) -> Tensor:
        """``[steps, number_slots]``, for a graph that ``has_other_numbers``."""
        names = self.trace.record.numbers
        rows = [[each[name] for name in names] + [0] * (self.number_slots - len(names)) for each in values]
        return self.upload(torch.tensor(rows, dtype=self.trace.settings.dtype, device="cpu"))

    def arguments(self, tensors: Sequence[Tensor]) -> List[Tensor]:
        """The trace's arguments, from one step's part of what is stacked."""
        arguments = [*self.unread, tensors[-1]]
        for place, tensor in zip(self.places, tensors):
            arguments[place] = tensor
        return arguments
