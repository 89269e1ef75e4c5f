"""A trace's inputs straight from steps, whose real rows are then never gathered."""

from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch

from padlight import compat
from padlight.batching.padding.fixed_size import ends_of, graphs_in_use
from padlight.batching.padding.gather import DeviceTable
from padlight.batching.padding.steps import Step, Steps
from padlight.runtimes.packing import from_byte_row
from padlight.tracing.inputs import Inputs
from padlight.tracing.recording import number_slots
from padlight.tracing.trace import Trace, Values


class Stacked(NamedTuple):
    """The tensors that a graph reads in consecutive steps, and then its numbers. Each is ``[steps, *]``.

    With ``layout``, which has their shapes and dtypes in one step, they are packed into a single tensor of bytes.
    """

    tensors: List[Tensor]
    layout: Optional[List[Tuple[torch.Size, torch.dtype]]] = None

    def part(self, first: int, count: int) -> "Stacked":
        return Stacked([each[first : first + count] for each in self.tensors], self.layout)

    def of_each_step(self) -> List[List[Tensor]]:
        if self.layout is None:
            return [list(tensors) for tensors in zip(*(each.unbind() for each in self.tensors))]
        return [from_byte_row(row, self.layout) for row in self.tensors[0]]


class StepInputs:
    """Stands for ``inputs_from`` on steps like ``example``, whose real rows gave these ``inputs``."""

    def __init__(self, example: Steps, inputs: Inputs, revisions: int) -> None:
        self.form = example.form
        self.revisions = revisions
        self.keys = [str(inputs.fields[name].key) for name in inputs.names]
        self.layout = [(each.shape, each.dtype) for each in inputs.tensors]
        self.ends = ends_of(inputs.fields)
        fields = {name: field._replace(value=None) for name, field in inputs.fields.items()}
        self.inputs = inputs._replace(batch=None, dense=None, leaves=[], tensors=[], fields=fields)

    @staticmethod
    def suits(inputs: Inputs) -> bool:
        """Whether each tensor is one that a step gives, on the same axis, and nothing lies beside the fields."""
        is_plain = not inputs.matrices and not compat.attributes_beside_fields(inputs.batch)
        return is_plain and all(name in inputs.fields and inputs.fields[name].key for name in inputs.names)

    def __call__(self, batch: Batch, step: Step) -> Inputs:
        """Without tensors, which ``gather`` gives for all steps at once."""
        return self.inputs._replace(batch=batch, counts=self.counts(step.steps)[step.number])

    def counts(self, steps: Steps) -> List[Dict[str, int]]:
        if self not in steps.gathered:
            steps.gathered[self] = [
                {**padding.real_counts(), **{name: graphs_in_use(padding, axis) for name, axis in self.ends.items()}}
                for padding in steps.paddings
            ]
        return steps.gathered[self]  # type: ignore[return-value]

    def gather(self, steps: Steps, places: Sequence[int], on_device: Optional[DeviceTable]) -> Optional[List[Tensor]]:
        """The tensors at these ``places`` among the inputs. None if a field has changed its dtype or its width."""
        with torch.inference_mode(False):
            tensors = steps.fixed_size([self.keys[place] for place in places], on_device)
        is_alike = [(each.shape[1:], each.dtype) for each in tensors] == [self.layout[place] for place in places]
        return tensors if is_alike else None

    def numbers(self, trace: Trace, values: Sequence[Values]) -> Tensor:
        """``[steps, number_slots]``, on the host. Those that ``values`` lack are zero."""
        numbers = np.zeros((len(values), number_slots(self.inputs)))
        for place, name in enumerate(trace.record.numbers):
            numbers[:, place] = [each.get(name, 0) for each in values]
        with torch.inference_mode(False):
            return torch.from_numpy(numbers).to(trace.settings.dtype)
