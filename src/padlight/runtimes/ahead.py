"""The numbers of a step that follow from its batch alone, computed on the host for many steps at once."""

from dataclasses import replace
from typing import Collection, Dict, List, MutableMapping, Optional
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from padlight import compat
from padlight.batching.padding.steps import Steps
from padlight.batching.schema.table import Table
from padlight.runtimes.step_inputs import StepInputs
from padlight.tracing.fx_queries import is_view
from padlight.tracing.partial_graph import PartialGraph
from padlight.tracing.trace import Trace

_COPIES: MutableMapping[int, Tensor] = WeakValueDictionary()  # The columns that `_detach` has made, by their ids.


class Ahead(PartialGraph):
    """A ``PartialGraph`` that takes its inputs straight from steps.

    Attributes:
        is_whole: Whether the host can compute all of the ``wanted`` outputs.
        rounds: Whether it computes floats, which a device may round otherwise.
    """

    def __init__(self, trace: Trace, wanted: Collection[int]) -> None:
        super().__init__(trace, wanted)
        self.is_whole = self.suits_host and set(wanted) <= set(self.outputs)
        made = (node.meta.get("val") for node in self.program if not is_view(node))
        self.rounds = any(isinstance(value, Tensor) and value.is_floating_point() for value in made)

    def of_steps(self, trace: Trace, inputs: StepInputs, steps: Steps) -> Optional[List[Dict[int, Tensor]]]:
        """The outputs for each step. None if they depend on more than its fields and counts, or cannot be batched."""
        key = self, inputs, *trace.record.numbers
        if key not in steps.gathered:
            steps.gathered[key] = self._computed(trace, inputs, steps)
        return steps.gathered[key]  # type: ignore[return-value]

    def _computed(self, trace: Trace, inputs: StepInputs, steps: Steps) -> Optional[List[Dict[int, Tensor]]]:
        places = [index - len(trace.slots) for index, _ in self.inputs]
        fields = [place for place in places if place < len(inputs.keys)]
        if steps.kept_table is None or not self.is_whole or not self._reads_counts_only(trace, inputs):
            return None
        _detach(steps.kept_table, [inputs.keys[place] for place in fields])
        tensors = inputs.gather(steps, fields, None) if fields else []
        if tensors is None or not all(each.is_cpu for each in tensors):
            return None
        keys = [len(trace.slots) + place for place in (*fields, len(inputs.keys))]
        tensors.append(inputs.numbers(trace, inputs.counts(steps)))

        def compute(*given: Tensor) -> List[Tensor]:
            return list(self(dict(zip(keys, given)), on_host=True).values())  # type: ignore[arg-type]

        try:
            with compat.batching_quietly(), torch.no_grad():
                outputs = torch.vmap(compute)(*tensors) if self.outputs else []
        except (RuntimeError, IndexError):
            return None
        rows = [each.unbind() for each in outputs]
        return [dict(zip(self.outputs, (each[n] for each in rows))) for n in range(len(steps.paddings))]

    def _reads_counts_only(self, trace: Trace, inputs: StepInputs) -> bool:
        """Of the inputs that follow the batch's tensors, which begin with the vector of the host's numbers."""
        first, program = len(trace.slots) + len(inputs.keys), set(self.program)
        counts = [(0, place) for place, name in enumerate(trace.record.numbers) if name in inputs.inputs.counts]
        return all(
            index == first and user.target is torch.ops.aten.select.int and user.args[1:] in counts
            for index, node in self.inputs
            for user in program.intersection(node.users)
            if index >= first
        )


def _detach(table: Table, keys: List[str]) -> None:
    """A column may be the dataset's own memory, where an edit during the pass would outdate what was computed."""
    for key, column in table.columns.items():
        if key in keys and isinstance(column.values, Tensor) and id(column.values) not in _COPIES:
            with torch.inference_mode(False):
                values = column.values.clone()
            table.columns[key], _COPIES[id(values)] = replace(column, values=values), values
