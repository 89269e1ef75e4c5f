"""Several micro-batches for each call to a device."""

import copy
import dataclasses
import functools
import itertools
import warnings
from operator import itemgetter
from typing import Any, Deque, Iterable, Iterator, List, NamedTuple, Optional

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torch_geometric.data import Batch

from padlight import compat
from padlight.batching.loading.planned_loader import PlannedLoader, all_padding
from padlight.batching.pad import regather
from padlight.batching.padding.metadata import Padding, known_padding, padding_of, set_padding
from padlight.batching.padding.steps import padded_batch
from padlight.batching.schema.bounds import Bounds
from padlight.batching.schema.field_names import fields_of
from padlight.batching.schema.nesting import assign, flat_fields


class CallShape(NamedTuple):
    """One call makes ``iterations`` updates, each from ``accumulation`` micro-batches on each of the ``replicas``."""

    iterations: int = 1
    accumulation: int = 1
    replicas: int = 1

    @classmethod
    def of_options(cls, options: Any) -> "CallShape":
        """Read the three numbers from a ``poptorch.Options``."""
        if not hasattr(options, "device_iterations"):
            raise TypeError(f"The options are {options!r}. Pass a poptorch.Options, or None.")
        if options.input_group_size != 1 or options.Distributed.numProcesses != 1:
            raise NotImplementedError(
                "The options use inputReplicaGrouping or several processes (PopRun), under which padlight would count "
                "graphs twice. Use one process, and a micro-batch for each replica."
            )
        return cls(options.device_iterations, options.Training.gradient_accumulation, options.replication_factor)

    @property
    def per_update(self) -> int:
        return self.accumulation * self.replicas

    @property
    def per_call(self) -> int:
        return self.iterations * self.per_update

    def updates(self, count: int) -> List[range]:
        """Which of a call's ``count`` micro-batches each update gets. The rest of its slots have to be filled."""
        ends = [-(-count * number // self.iterations) for number in range(self.iterations + 1)]
        return [range(start, end) for start, end in zip(ends, ends[1:])]


class MicroBatches(List[Any]):
    """The real micro-batches of one call, in order."""

    def padding(self) -> Optional[Padding]:
        """Return padding metadata that counts the real rows of all micro-batches, or None if they are not padded."""
        parts: List[Any] = [padding_of(batch) for batch in self]
        if parts[0] is None:
            return None
        all_counts = [part.counts for part in parts]
        counts = {axis: np.concatenate([*map(itemgetter(axis), all_counts)]) for axis in parts[0].counts}
        ids = np.concatenate([part.ids for part in parts])
        seeds = parts[0].seeds and parts[0].seeds._replace(count=sum(part.samples for part in parts))
        return dataclasses.replace(parts[0], bounds=_shared_bounds(self), ids=ids, counts=counts, seeds=seeds)


def _shared_bounds(batches: List[Batch]) -> Bounds:
    distinct = {id(padding.bounds): padding.bounds for padding in map(padding_of, batches) if padding}
    return functools.reduce(Bounds.covering, distinct.values())


def real_graphs(batch: object) -> int:
    """Count the real graphs of a batch. One that is not padded counts as one, as it cannot be divided."""
    padding = padding_of(batch)
    return 1 if padding is None else padding.real("graph")


def real_samples(batch: object) -> int:
    """Count a batch's real graphs, or its seeds if it comes from one large graph. Any other batch counts as one."""
    padding = padding_of(batch)
    return 1 if padding is None else padding.samples


def chunks(batches: Iterable[Any], size: int) -> Iterator[MicroBatches]:
    """Group ``batches`` into lists of ``size``. The last may be shorter."""
    remaining = iter(batches)
    return iter(lambda: MicroBatches(itertools.islice(remaining, size)), [])


def training_calls(batches: Iterable[Any], call_shape: CallShape, strict: bool = True) -> Iterator[MicroBatches]:
    """Like ``chunks``, but every update gets real graphs, as momentum and decay would move weights without any.

    If the last call has too few micro-batches, it shares with the one before, and the largest of them are halved.
    """
    held: List[Any] = []
    for call in chunks(batches, call_shape.per_call):
        if len(call) < call_shape.iterations:
            rest = _halve_until(held + call, call_shape.iterations * (2 if held else 1), strict)
            cut = max(len(rest) // 2, call_shape.iterations) if held else 0
            held, call = rest[:cut], MicroBatches(rest[cut:])
        if held:
            yield MicroBatches(held)
        held = call
    if held:
        yield MicroBatches(held)


def _halve_until(batches: List[Any], wanted: int, strict: bool) -> List[Any]:
    while len(batches) < wanted:
        graphs, largest = max((real_graphs(batch), position) for position, batch in enumerate(batches))
        if graphs < 2:
            problem = (
                f"The end of the epoch needs {wanted} updates to fill its calls, but cannot be divided into more than "
                f"{len(batches)} batches"
            )
            if strict:
                raise ValueError(
                    f"{problem}. Lower device_iterations, best to a divisor of the epoch's length, or use padded "
                    "batches of several graphs."
                )
            warnings.warn(f"{problem}. The rest is all padding, which suits inference but not training.", stacklevel=2)
            break
        checked, sizes, bounds = regather(batches[largest])
        halves = np.array_split(np.arange(graphs), 2)
        batches[largest : largest + 1] = [padded_batch(checked, half, sizes, bounds) for half in halves]
    return batches


def combine(call: MicroBatches, call_shape: CallShape) -> Batch:
    """One batch that PopTorch cuts into the call's micro-batches, along dimension 0. Indices stay local."""
    if not isinstance(call[0], Batch):
        raise NotImplementedError("options= combines batches of one graph each, not tuples or dicts. Use a Trainer.")
    padding, blank = known_padding(call[0]), all_padding(call[0])
    slots = [
        call[update[place]] if place < len(update) else blank
        for update in call_shape.updates(len(call))
        for place in range(call_shape.per_update)
    ]
    combined = copy.copy(blank)
    fields, parts = fields_of(combined), list(map(flat_fields, slots))
    for key, value in flat_fields(blank).items():
        if isinstance(value, Tensor):
            assign(fields, key, torch.cat([part[key] for part in parts]))
        elif isinstance(value, list):
            assign(fields, key, [item for part in parts for item in part[key]])
    compat.set_graph_boundaries(combined, None, None)
    set_padding(combined, dataclasses.replace(padding, bounds=_shared_bounds(call), ids=None, counts=None))
    return combined


class CallLoader:
    """Yields what another loader does, in calls. All else, such as the sampler and the masker, is that loader's."""

    def __init__(self, loader: Any, call_shape: CallShape) -> None:
        self.loader = loader
        self.call_shape = call_shape
        self.resumed_in: Optional[int] = None
        if isinstance(loader, PlannedLoader):
            loader.require_free_reads("for calls of several batches")
            loader.per_call = call_shape.per_call

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "loader"), name)

    def __len__(self) -> int:
        return -(-len(self.loader) // self.call_shape.per_call)

    def resume(self, epoch: int, first: int, entropy: int) -> None:
        # One call earlier, as the last two may share their micro-batches.
        self.loader.resume(epoch, max(first - 1, 0) * self.call_shape.per_call, entropy)
        self.resumed_in = epoch if first else None

    def __iter__(self) -> Iterator[Any]:
        # A `DataLoader` draws its seed here, even for an iterator that Lightning never uses.
        return self._pass(iter(self.loader) if isinstance(self.loader, DataLoader) else self.loader)

    def _pass(self, batches: Iterable[object]) -> Iterator[object]:
        repeated = self.resumed_in is not None and self.resumed_in == self.loader.sampler.epoch
        self.resumed_in = None
        yield from itertools.islice(self._calls(batches), int(repeated), None)

    def _calls(self, batches: Iterable[object]) -> Iterator[MicroBatches]:
        return training_calls(batches, self.call_shape)


class ShortEndLoader(CallLoader):
    """Yields calls for a device whose last call of an epoch may make fewer updates."""

    def _calls(self, batches: Iterable[object]) -> Iterator[MicroBatches]:
        return chunks(batches, self.call_shape.per_call)


class LookAheadLoader(CallLoader):
    """Yields single batches, but reads a call's worth at a time, and shows those in ``waiting``."""

    def __init__(self, loader: Any, call_shape: CallShape, waiting: Deque[Any]) -> None:
        super().__init__(loader, call_shape)
        self.waiting = waiting

    def __len__(self) -> int:
        return len(self.loader)

    def _pass(self, batches: Iterable[object]) -> Iterator[object]:
        self.waiting.clear()
        for call in chunks(batches, self.call_shape.per_call):
            self.waiting.extend(call)
            yield from call


class CombinedLoader(CallLoader):
    """Yields each call as one batch, for users who call PopTorch themselves, whether to train or not."""

    def __iter__(self) -> Iterator[Batch]:
        return (combine(call, self.call_shape) for call in training_calls(self.loader, self.call_shape, strict=False))


def planned(loader: Any) -> Optional[PlannedLoader]:
    """The padded loader that ``loader`` is, or groups the batches of."""
    loader = loader.loader if isinstance(loader, CallLoader) else loader
    return loader if isinstance(loader, PlannedLoader) else None
