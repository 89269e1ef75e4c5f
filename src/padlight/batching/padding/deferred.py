"""Batches that are only planned. One is built when Python first looks into it, which a replay does not need."""

import functools
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence

import numpy as np
import torch
from torch_geometric.data import Batch

from padlight import compat
from padlight.batching.padding.gather import Gatherer
from padlight.batching.padding.metadata import Padding, padding_of
from padlight.batching.padding.spare_rows import SpareRows
from padlight.batching.schema.bounds import Bounds

_MOST_STEPS, _MOST_ENTRIES = 64, 1 << 21


class StepChunk:
    """Consecutive steps of an epoch, whose tensors a runtime gathers at once.

    Attributes:
        steps: The positions in the table of each step's graphs.
        paddings: What each step's batch knows of itself on the host.
        gathered: Whatever the runtime keeps for these steps.
    """

    def __init__(
        self, gatherer: Gatherer, steps: Sequence[np.ndarray], sizes: Dict[str, int], bounds: Bounds, spare: SpareRows
    ) -> None:
        self.gatherer = gatherer
        self.steps = steps
        self.sizes = sizes
        self.bounds = bounds
        self.spare_rows = spare
        self.gathered: Any = None
        self.paddings = []
        for step in steps:
            counts = {axis: rows[step] for axis, rows in gatherer.counts.items()}
            self.paddings.append(Padding(gatherer.layout, sizes, bounds, gatherer.table.ids[step], counts, True, spare))
        self._following: Iterator[Batch] = iter(())
        self._next: Optional[int] = None

    def build(self, number: int) -> Batch:
        """A hook that looks into one batch looks into the next too, and building several at once is cheaper."""
        if number != self._next:
            self._following = self.gatherer.in_turn(self.steps[number:], self.sizes, self.bounds, self.spare_rows)
        self._next = number + 1
        return next(self._following)

    def build_one(self, number: int) -> Batch:
        """For a reader that is out of step with the hooks."""
        with torch.inference_mode(False):
            return self.gatherer(self.steps[number], self.sizes, self.bounds, self.spare_rows)


class PlannedStep(NamedTuple):
    """Step ``number`` of a ``chunk``. ``arrivals`` are what has been done to its batch so far, such as a transfer."""

    chunk: StepChunk
    number: int
    arrivals: List[Callable[[Batch], Batch]]


def deferred_batches(
    gatherer: Gatherer,
    steps: Sequence[np.ndarray],
    sizes: Dict[str, int],
    bounds: Bounds,
    spare: SpareRows,
    per_call: int,
) -> Iterator[Batch]:
    """The batch of each step, not yet built. Each ``per_call`` of them are in one chunk."""
    entries = gatherer.layout.num_entries(sizes)
    count = per_call * max(min(_MOST_ENTRIES // max(entries, 1), _MOST_STEPS) // per_call, 1)
    batch_class: Any = type(gatherer.blank)
    kind = _deferred_class(batch_class)
    for first in range(0, len(steps), count):
        chunk = StepChunk(gatherer, steps[first : first + count], sizes, bounds, spare)
        for number in range(len(chunk.steps)):
            batch: Any = object.__new__(kind)
            object.__setattr__(batch, "_planned_step", PlannedStep(chunk, number, []))
            yield batch


def planned_step(batch: Any) -> Optional[PlannedStep]:
    """None unless ``batch`` has not been built yet."""
    return object.__getattribute__(batch, "_planned_step") if "_is_deferred" in vars(type(batch)) else None


def planned_padding(batch: Any) -> Optional[Padding]:
    """As ``padding_of``, but it builds no batch. Use it for counts and ids, which no cut or transfer changes."""
    step = planned_step(batch)
    return padding_of(batch) if step is None else step.chunk.paddings[step.number]


@functools.lru_cache(maxsize=None)
def _deferred_class(batch_class: type) -> type:
    def look_up(batch: Any, name: str) -> Any:
        if name == "__class__":
            return batch_class
        chunk, number, arrivals = object.__getattribute__(batch, "_planned_step")
        with torch.inference_mode(False):  # Its tensors have to count their changes, for a trace to follow them.
            built = functools.reduce(lambda each, arrive: arrive(each), arrivals, chunk.build(number))
        compat.become(batch, built)
        return getattr(batch, name)

    def set_to(self: Any, name: str, value: Any) -> None:
        look_up(self, "stores")
        setattr(self, name, value)

    members = {"__getattribute__": look_up, "__setattr__": set_to, "_is_deferred": True}
    return type(batch_class)(batch_class.__name__, (batch_class,), members)
