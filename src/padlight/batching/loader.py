"""Iterating over a source in padded batches."""

import itertools
from dataclasses import dataclass
from typing import Any, Dict, Iterator, List, Mapping, Optional, Tuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset
from torch_geometric.data import Batch

from padlight.batching.bounds import Bounds
from padlight.batching.budget import Budget
from padlight.batching.gather import Gatherer
from padlight.batching.padding import axis_sizes
from padlight.batching.plan import ShuffledPlan, pack_in_order
from padlight.batching.room import Room, leave_room
from padlight.batching.sizing import check_every_graph_fits
from padlight.batching.sources import Source, is_in_memory

LOADER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "persistent_workers",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
)


def check_loader_options(options: Mapping[str, Any]) -> Dict[str, Any]:
    for name, value in options.items():
        if name not in LOADER_OPTIONS and not (name == "drop_last" and not value):
            raise TypeError(
                f"{name}={value!r} is not an option of a padded loader, which plans its own batches and yields every "
                f"graph once. The loader options are {', '.join(LOADER_OPTIONS)}."
            )
    return {name: value for name, value in options.items() if name in LOADER_OPTIONS}


class EpochSampler:
    """The epoch's steps, as arrays of dataset indices. Each pass moves on one epoch, unless ``set_epoch`` is called."""

    def __init__(
        self,
        ids: np.ndarray,
        loads: np.ndarray,
        capacity: np.ndarray,
        batch_size: Optional[int],
        shuffle: bool,
        seed: int,
    ) -> None:
        self.ids, self.seed, self.epoch = ids, seed, 0
        self.shuffled = ShuffledPlan(loads, capacity, batch_size) if shuffle else None
        self.ordered = [] if shuffle else pack_in_order(loads, capacity, batch_size)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.shuffled or self.ordered)

    def __iter__(self) -> Iterator[np.ndarray]:
        # A generator reads the epoch at the first batch. Lightning makes the iterator before it sets the epoch.
        steps = self.shuffled(self.seed, self.epoch) if self.shuffled else self.ordered
        self.epoch += 1
        for step in steps:
            yield self.ids[step]


class PaddedLoader:
    """Yields every graph once per pass, in batches of one shape.

    It is not a ``DataLoader``, since Lightning rebuilds those around a sampler of its own.
    """

    batch_sampler = None
    masker: Any = None

    def __init__(
        self,
        source: Source,
        budget: Budget,
        batch_size: Optional[int] = None,
        shuffle: bool = False,
        seed: int = 0,
        ids: Optional[np.ndarray] = None,
        chosen: bool = False,
        **options: Any,
    ) -> None:
        """``chosen`` says that the budget was chosen from the data, and so with room for padding."""
        self.source, self.budget, self.batch_size = source, budget, batch_size
        self.dataset = source.dataset if ids is None else Subset(source.dataset, ids.tolist())
        self.sizes = axis_sizes(budget, source.layout)
        check_every_graph_fits(source.table, source.counts, self.sizes)
        self.bounds = Bounds.of_sizes(self.sizes)
        if source.sizes_known:
            self.bounds = Bounds.of_graphs(source.counts, source.table.degrees)
        ids = source.table.ids if ids is None else ids
        self.room, loads, capacity = leave_room(
            source.needs(), source.counts_at(ids), source.axes(), self.sizes, chosen
        )
        self.sampler = EpochSampler(ids, loads, capacity, batch_size, shuffle, seed)
        self.pin_memory = options.pop("pin_memory", False) and torch.cuda.is_available()
        self.gather = Gatherer(source.table, source.layout) if is_in_memory(source.dataset) else None
        self.workers: Any = None
        if isinstance(source.dataset, IterableDataset):
            self.workers = DataLoader(source.dataset, batch_size=None, collate_fn=_unchanged, **options)
        elif self.gather is None:
            reader: Any = _Reader(source, self.sizes, self.bounds, self.room)
            self.workers = DataLoader(reader, batch_size=None, sampler=self.sampler, collate_fn=_unchanged, **options)

    def __len__(self) -> int:
        if not self.source.sizes_known:
            raise TypeError(f"The graph sizes of {self.source.table.name} are not known ahead, so neither is len().")
        return len(self.sampler)

    def __iter__(self) -> Iterator[Batch]:
        batches: Iterator[Batch]
        if self.gather is not None:
            batches = (self.gather(ids, self.sizes, self.bounds, self.room) for ids in self.sampler)
        else:
            batches = self.workers if self.source.sizes_known else self._pack_on_arrival()
        for batch in batches:
            yield batch.pin_memory() if self.pin_memory else batch

    def _pack_on_arrival(self) -> Iterator[Batch]:
        streamed = isinstance(self.source.dataset, IterableDataset)
        arrivals = enumerate(self.workers) if streamed else itertools.chain.from_iterable(self.workers)
        waiting: List[Tuple[int, Any]] = []
        while True:
            fresh = list(itertools.islice(arrivals, 4 * (self.sizes["graph"] - 1)))
            waiting += fresh
            if not waiting:
                return
            ids, graphs = zip(*waiting)
            gather = Gatherer(self.source.tabulate(graphs, ids), self.source.layout)
            check_every_graph_fits(gather.table, gather.counts, self.sizes)
            _, loads, capacity = leave_room(
                gather.needs, gather.counts, self.source.axes(), self.sizes, self.room is Room.EVERY_GRAPH
            )
            steps = pack_in_order(loads, capacity)
            # The last step may have room for graphs that are still to come.
            waiting = waiting[steps.pop()[0] :] if fresh else []
            for step in steps:
                yield gather(step, self.sizes, self.bounds, self.room)


@dataclass
class _Reader:
    """Loads one planned step in a worker: padded if the plan holds, else as numbered graphs to be packed anew."""

    source: Source
    sizes: Dict[str, int]
    bounds: Bounds
    room: Room

    def __getitem__(self, step: np.ndarray) -> Any:
        ids = step.tolist()
        graphs = [self.source.dataset[index] for index in ids]
        if not self.source.sizes_known:
            return list(zip(ids, graphs))
        gather = Gatherer(self.source.tabulate(graphs, ids), self.source.layout)
        for axis, rows in gather.counts.items():
            if rows.sum() >= self.sizes[axis]:
                planned = self.source.counts[axis][step]
                grown = int((rows - planned).argmax())
                raise ValueError(
                    f"{gather.table.graph(grown)} now has {rows[grown]} {axis} rows, but had {planned[grown]} at "
                    "set-up, and its batch no longer fits. Keep the transform from changing sizes, or wrap the "
                    "dataset in an IterableDataset, whose graphs are packed as they arrive."
                )
        # A transform may rewire a graph, or enlarge one now and then. A trace that relies on the bounds will notice.
        positions = np.arange(len(ids))
        return gather(positions, self.sizes, self.bounds.covering(gather.bounds(positions)), self.room)


def _unchanged(item: Any) -> Any:
    return item
