"""Iterating over a source in padded batches."""

import itertools
import warnings
from dataclasses import dataclass
from typing import Any, Callable, Dict, Iterator, List, Mapping, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset
from torch_geometric.data import Batch

from padlight.batching.budget import Budget
from padlight.batching.loading.planned_loader import PlannedLoader
from padlight.batching.pad import axis_sizes
from padlight.batching.padding.gather import Gatherer
from padlight.batching.padding.metadata import known_padding
from padlight.batching.padding.spare_rows import SpareRows, reserve_spare_rows
from padlight.batching.padding.trimming import trim
from padlight.batching.planning.epoch_plan import ShuffledPlan, pack_in_order
from padlight.batching.planning.oversized import Oversized, exceeding, trimmed_sizes
from padlight.batching.planning.sizing import check_batches_fit, check_every_graph_fits
from padlight.batching.planning.sources import Source
from padlight.batching.schema.bounds import Bounds
from padlight.batching.schema.digest import digest_of
from padlight.batching.schema.table import Table
from padlight.utils.randomness import seeded

_MOST_NAMED = 10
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


class Serving(NamedTuple):
    """The graphs of a source, or those at ``ids``, and how they are batched."""

    source: Source
    ids: Optional[np.ndarray]
    budget: Budget
    batch_size: Optional[int]
    chosen: bool  # Whether the budget was chosen from the data, and so with room for padding.


class PaddedLoader(PlannedLoader):
    """Serves a dataset as it is at the start of each pass.

    Attributes:
        empty_graphs: The sorted dataset indices of the served graphs that have no nodes. A stream's come as they pass.
        has_new_length: Whether a change of the data has ever changed the number of steps.
    """

    is_reused = False  # Whether one loader may serve several calls of a Trainer, which asks for its length first.

    def __init__(
        self,
        serve: Callable[[Optional[Budget]], Serving],
        shuffle: bool = False,
        seed: Optional[int] = 0,
        oversized: Optional[Oversized] = None,
        is_scored: bool = False,
        **options: Any,
    ) -> None:
        """``serve`` reads the data, at first and after each change. It gets the budget so far.

        ``oversized`` is None in a loader that is known not to train. One that ``is_scored`` refuses empty graphs.
        """
        super().__init__(seed)
        self.serve, self.shuffle, self.is_scored = serve, shuffle, is_scored
        self.oversized, self.may_train = oversized or Oversized(), oversized is not None
        self.pin_memory = options.pop("pin_memory", False) and torch.cuda.is_available()
        self.options, self.has_new_length, self._is_passing = options, False, False
        self._steps: Optional[int] = None
        self._plan()

    def _follow(self, quickly: bool) -> None:
        stamp, steps = self.source.stamp, self._steps
        if not self._is_planned or not (stamp.same_outline() if quickly else stamp.holds()):
            self._plan()
            self.has_new_length |= steps != self._steps

    def _plan(self) -> None:
        self._is_planned = False  # Until the end, so that a refusal is repeated.
        source, ids, self.budget, batch_size, chosen = self.serve(self.budget)
        self.source, self.batch_size, options = source, batch_size, dict(self.options)
        self.sizes = axis_sizes(self.budget, source.layout)
        check_batches_fit(source, self.sizes)
        self.limits = trimmed_sizes(source.needs(), self.sizes, chosen) if self.oversized.mode == "trim" else None
        self.ids = source.table.ids if ids is None else ids
        # The whole source counts: to drop a test graph after the fit would change the split.
        self._report_empty(source.empty)
        self.empty_graphs: List[int] = np.intersect1d(self.ids, source.empty).astype(int).tolist()
        table, counts, degrees = self._admit()
        is_whole = ids is None and len(self.ids) == len(table)
        self.dataset = source.dataset if is_whole else Subset(source.dataset, self.ids.tolist())
        self.bounds = Bounds.of_graphs(counts, degrees) if source.sizes_known else Bounds.of_sizes(self.sizes)
        served = {axis: rows[self.ids] for axis, rows in counts.items()}
        self.spare_rows, loads, capacity = reserve_spare_rows(source.needs(), served, source.axes(), self.sizes, chosen)
        self.shuffled = ShuffledPlan(loads, capacity, batch_size) if self.shuffle else None
        self.ordered = [] if self.shuffle else pack_in_order(loads, capacity, batch_size)
        self.gather = Gatherer(table, source.layout) if source.stamp.in_memory else None
        self.runs_transforms = self.gather is None
        self.orders: List[_Order] = []  # What the workers are to read in this pass.
        self.workers: Any = None
        if isinstance(source.dataset, IterableDataset):
            self.workers = DataLoader(source.dataset, batch_size=None, collate_fn=_unchanged, **options)
        elif self.gather is None:
            reader: Any = _Reader(source, self.sizes, self.bounds, self.spare_rows, self.limits)
            # Without a generator of its own, it would draw from torch's, and so move the model's dropout.
            options["generator"] = torch.Generator()
            self.workers = DataLoader(reader, batch_size=None, sampler=self.orders, collate_fn=_unchanged, **options)
        self._steps, self._is_planned = len(self.shuffled or self.ordered) if source.sizes_known else None, True

    def __len__(self) -> int:
        self._follow(quickly=self._is_passing or not self.is_reused)
        return super().__len__()

    def __iter__(self) -> Iterator[Batch]:
        self._follow(quickly=False)
        self._is_passing = True
        try:
            yield from super().__iter__()
        finally:
            self._is_passing = False

    def set_scored(self, is_scored: bool) -> None:
        """For a loader that was made without knowing its stage."""
        if is_scored:
            self._report_empty(self.empty_graphs if self.source.is_stream else self.source.empty, refuse=True)
        self.is_scored = is_scored

    def _report_empty(self, ids: Sequence[int], refuse: Optional[bool] = None) -> None:
        if not ids:
            return
        named = ", ".join(map(str, ids[:_MOST_NAMED])) + (f", ... ({len(ids):,} in all)" * (len(ids) > _MOST_NAMED))
        found = f"Graph {named} of {self.source.table.name} has no nodes, as when PyG cannot read a SMILES."
        if self.is_scored if refuse is None else refuse:
            raise ValueError(
                f"{found} Training, validation and testing need a node in every graph. Mend the data, or filter it: "
                "[graph for graph in dataset if graph.num_nodes]."
            )
        warnings.warn(f"{found} A prediction for it means nothing. The loader's empty_graphs lists all.", stacklevel=2)

    def _noting_empty(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """For graphs that are read anew, and so may differ from those at set-up."""
        source = self.source
        if source.is_stream:
            self.empty_graphs = []
        for batch in batches:
            padding: Any = known_padding(batch)
            found, known = set(padding.ids[source.lacks_nodes(padding.counts)].tolist()), set(self.empty_graphs)
            if found or known:
                self.empty_graphs = sorted(known.difference(padding.ids.tolist()) | found)
            # An augmentation may empty a graph now and then, as it may in PyG.
            if source.sizes_known or source.is_stream or not self.is_scored:
                self._report_empty(sorted(found if self.is_scored else found.difference(known, source.empty)))
            yield batch

    @property
    def num_oversized(self) -> int:
        """The graphs that an epoch skips or trims. Where sizes are not known ahead, those of the latest so far."""
        return self.oversized.count

    def _admit(self) -> Tuple[Table, Dict[str, np.ndarray], np.ndarray]:
        """Refuse, skip or trim what is oversized. Returns the table to serve, and bounds on its rows and degrees."""
        source, table = self.source, self.source.table
        if not self.oversized.allowed:
            check_every_graph_fits(table, source.counts, self.sizes, self.ids, self.may_train)
        over = exceeding(source.counts, self.sizes)
        own = self.ids[over[self.ids]]
        if source.sizes_known:
            self.oversized.reset()
            self.oversized.add(self.ids, over[self.ids])
            if self.limits is None:
                self.ids = self.ids[~over[self.ids]]
            elif source.stamp.in_memory:
                table = trim(table, source.layout, own, self.limits) if len(own) else table
            else:
                for index in own.tolist():  # So that a refusal comes before the first update.
                    with seeded(index):
                        trim(
                            source.tabulate([source.dataset[index]], [index]), source.layout, np.arange(1), self.limits
                        )
            if not len(self.ids):
                raise ValueError(f"Every graph of {table.name} exceeds the padded sizes {self.sizes}. Raise them.")
            self.oversized.report(table.name, self.sizes)
        # A transform may rewire a graph, so the plan does not rely on what trimming leaves of it.
        limits = self.limits or dict.fromkeys(self.sizes, 0)
        counts = {axis: np.where(over, np.minimum(rows, limits[axis]), rows) for axis, rows in source.counts.items()}
        counts["graph"] = source.counts["graph"]
        most = Bounds.of_sizes(self.sizes).max_degree if self.limits else 0
        return table, counts, np.where(over, np.minimum(table.degrees, most), table.degrees)

    def num_steps(self) -> int:
        name = self.source.table.name
        if not self.source.sizes_known and self.sharing().size > 1:
            raise NotImplementedError(
                f"The graph sizes of {name} are not known ahead, as it is a stream or its transform draws them, so "
                f"{self.sharing().size} processes cannot be given equal numbers of steps. Use one process, or a "
                "dataset with an index whose graphs keep their sizes."
            )
        if not self.source.sizes_known:
            raise TypeError(f"The graph sizes of {name} are not known ahead, so neither is len().")
        return len(self.shuffled or self.ordered)

    def digest(self) -> str:
        # A stream, or a transform that draws sizes, shows other graphs at each set-up.
        graphs = self.source.digest if self.source.sizes_known else None
        trimmed = [self.limits] if self.limits and self.source.sizes_known and self.num_oversized else []
        return digest_of([graphs, None if isinstance(self.source.dataset, IterableDataset) else self.ids, *trimmed])

    def contents(self) -> Dict[str, str]:
        return self.source.contents()

    def batches(self, epoch: int, first: int, stride: int, entropy: int) -> Iterator[Batch]:
        plan = self.shuffled(self.plan_seed(), epoch) if self.shuffled else self.ordered
        picked = range(first, len(plan), stride) if self.source.sizes_known else range(len(plan))
        if self.gather is not None:
            steps = [self.ids[plan[step]] for step in picked]
            yield from self.gather.in_turn(steps, self.sizes, self.bounds, self.spare_rows)
            return
        self.orders[:] = [_Order(self.ids[plan[step]], (entropy, step)) for step in picked]
        yield from self._noting_empty(
            self.workers if self.source.sizes_known else self._pack_on_arrival(first, entropy)
        )

    def _pack_on_arrival(self, skipped: int, entropy: int) -> Iterator[Batch]:
        with seeded(entropy):
            streamed = isinstance(self.source.dataset, IterableDataset)
            arrivals = enumerate(self.workers) if streamed else itertools.chain.from_iterable(self.workers)
        waiting: List[Tuple[int, Any]] = []
        self.oversized.reset()
        for turn in itertools.count(1):
            with seeded(entropy, turn):
                fresh = list(itertools.islice(arrivals, 4 * (self.sizes["graph"] - 1)))
            waiting += fresh
            if not waiting and turn == 1:
                raise ValueError(
                    f"{self.source.table.name} had graphs at set-up, but yields none now. Let its __iter__ start from "
                    "the first graph each time."
                )
            if not waiting:
                self.oversized.report(self.source.table.name, self.sizes)
                return
            ids, graphs = zip(*waiting)
            table = self.source.tabulate(graphs, ids)
            if turn == 1:
                self.opening = table.digest()
            gather, served = self._admit_arrivals(table, len(fresh))
            counts = {axis: rows[served] for axis, rows in gather.counts.items()}
            _, loads, capacity = reserve_spare_rows(
                gather.needs, counts, self.source.axes(), self.sizes, self.spare_rows is SpareRows.EVERY_GRAPH
            )
            steps = [served[step] for step in pack_in_order(loads, capacity)]
            # The last step may have room for graphs that are still to come.
            waiting = [waiting[position] for position in steps.pop()] if fresh and steps else []
            for step in steps[skipped:]:
                yield gather(step, self.sizes, self.bounds, self.spare_rows)
            skipped = max(skipped - len(steps), 0)

    def _admit_arrivals(self, table: Table, fresh: int) -> Tuple[Gatherer, np.ndarray]:
        """A gatherer, and the positions to serve. All but the last ``fresh`` graphs have been counted before."""
        gather = Gatherer(table, self.source.layout)
        if not self.oversized.allowed:
            check_every_graph_fits(table, gather.counts, self.sizes, None, self.may_train)
        over, new, before = exceeding(gather.counts, self.sizes), slice(len(table) - fresh, None), self.num_oversized
        self.oversized.add(table.ids[new], over[new])
        if self.limits and over.any():
            gather = Gatherer(trim(table, gather.layout, np.flatnonzero(over), self.limits), self.source.layout)
        if not before:  # A stream may never end.
            self.oversized.report(table.name, self.sizes, so_far=True)
        return gather, np.arange(len(table)) if self.limits else np.flatnonzero(~over)


class _Order(NamedTuple):
    step: np.ndarray  # Dataset indices.
    seeds: Tuple[int, ...]  # For the transforms, whose draws then do not depend on which worker reads, or when.


@dataclass
class _Reader:
    """Loads one planned step in a worker: padded if the plan holds, else as numbered graphs to be packed anew."""

    source: Source
    sizes: Dict[str, int]
    bounds: Bounds
    spare_rows: SpareRows
    limits: Optional[Dict[str, int]]  # What oversized graphs are trimmed to, if they are.

    def __getitem__(self, order: _Order) -> Any:
        step, ids = order.step, order.step.tolist()
        with seeded(*order.seeds):
            graphs = [self.source.dataset[index] for index in ids]
        if not self.source.sizes_known:
            return list(zip(ids, graphs))
        table = self.source.tabulate(graphs, ids)
        # Only those that were counted: one that has grown since is an error below.
        counted = np.flatnonzero(exceeding(self.source.counts_at(step), self.sizes))
        if self.limits and len(counted):
            table = trim(table, self.source.layout, counted, self.limits)
        gather = Gatherer(table, self.source.layout)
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
        return gather(positions, self.sizes, self.bounds.covering(gather.bounds(positions)), self.spare_rows)


def _unchanged(item: Any) -> Any:
    return item
