"""Iterating over a source in padded batches."""

import itertools
import time
import warnings
from typing import Any, Callable, Dict, Iterable, Iterator, List, Optional, Sequence, Tuple
from weakref import WeakSet

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset
from torch_geometric.data import Batch

from padlight.batching.budget import Budget
from padlight.batching.loading.arrival_packer import ArrivalPacker
from padlight.batching.loading.dataset_cache import ServedGraphs
from padlight.batching.loading.planned_loader import PlannedLoader
from padlight.batching.loading.step_reader import StepReader, StepRequest
from padlight.batching.pad import axis_sizes
from padlight.batching.padding.gather import CheckedTable
from padlight.batching.padding.metadata import known_padding
from padlight.batching.padding.spare_rows import reserve_spare_rows
from padlight.batching.padding.steps import batches_of
from padlight.batching.planning.admission import admit
from padlight.batching.planning.drawing import Drawing, DrawnPlan
from padlight.batching.planning.epoch_plan import ShuffledPlan, pack_in_order
from padlight.batching.planning.oversized import Oversized, trimmed_sizes
from padlight.batching.planning.sizing import check_batches_fit, check_every_graph_fits
from padlight.batching.planning.sources import Source
from padlight.batching.schema.bounds import Bounds
from padlight.batching.schema.digest import digest_of
from padlight.batching.schema.fingerprint import Fingerprint
from padlight.utils.watch import Watch

_MOST_NAMED = 10
_passing: "WeakSet[PaddedLoader]" = WeakSet()  # A loop may ask these for their length in every step.


def forget_passes() -> None:
    """Take each pass for abandoned until it goes on. An iterator that is kept does not tell which it is."""
    _passing.clear()


class PaddedLoader(PlannedLoader):
    """Serves a dataset as it is at the start of each pass.

    Args:
        serve: Reads the data, at first and after each change. It is given the budget so far, or None at first.
        shuffle: Whether the graphs are shuffled anew in each epoch.
        random_seed: Seeds the shuffle. See ``PlannedLoader``.
        oversized: What becomes of graphs that exceed the budget. None in a loader that is known not to train.
        is_scored: Whether graphs without nodes are refused. Otherwise they cause a warning.
        **options: Any of ``LOADER_OPTIONS``.

    Attributes:
        empty_graphs: The sorted dataset indices of the served graphs that have no nodes. A stream's come as they pass.
        has_new_length: Whether a change of the data has ever changed the number of steps.
        watch: While it holds, the data is known to be unchanged.
        was_checked_ahead: Whether it held until the latest pass began.
        check_seconds: How long the latest look at all the data took.
    """

    is_reused = False  # Whether one loader may serve several calls of a Trainer, which asks for its length first.

    def __init__(
        self,
        serve: Callable[[Optional[Budget]], ServedGraphs],
        shuffle: bool = False,
        random_seed: Optional[int] = 0,
        oversized: Optional[Oversized] = None,
        is_scored: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(random_seed)
        self.serve = serve
        self.shuffle = shuffle
        self.is_scored = is_scored
        self.oversized = oversized or Oversized()
        self.may_train = oversized is not None
        self.pin_memory = options.pop("pin_memory", False) and torch.cuda.is_available()
        self.options = options
        self.has_new_length = False
        self.watch = Watch()
        self.was_checked_ahead = False
        self.check_seconds = 0.0
        self._ahead: Dict[Tuple[int, ...], Iterator[Batch]] = {}  # A pass that has begun, by all that decides it.
        self._steps: Optional[int] = None
        self._plan()

    def _follow_edits(self, quickly: bool) -> None:
        """Plan again if the dataset has changed. ``quickly`` looks at its outline only, and at no graph."""
        steps = self._steps
        if not self._is_current(quickly):
            self._plan()
            self.has_new_length |= steps != self._steps

    def _is_current(self, quickly: bool) -> bool:
        is_same = self._is_planned and self.source.has_same_outline()
        if is_same and not quickly:
            start = time.perf_counter()
            is_same = self.source.fingerprint_at(self._own_ids) == self._fingerprint
            self.check_seconds = time.perf_counter() - start
        return is_same

    def plan_ahead(self) -> Optional[Batch]:
        """Begin the next pass, in case that its data, seed and epoch stay as they are now. Returns its first batch."""
        if self.checked is None or self.drawing.sampler is not None:  # Either would run the user's code too early.
            return None
        start = (0 if self.repeats else self.sampler.epoch, *self.sharing())
        batches = self.batches(*start, 0)
        first_call = list(itertools.islice(batches, self.per_call))
        self._ahead = {(*start, self.plan_seed(), self.per_call): itertools.chain(first_call, batches)}
        return next(iter(first_call), None)

    def check_ahead(self) -> None:
        """Look for edits now. The next pass need not, unless the user's code runs first. End with ``forget_ahead``."""
        self.watch.start()  # First, as a dataset's own methods may answer otherwise later.
        if self.watch.holds() and not self._is_current(quickly=False):
            self.watch.stop()

    def forget_ahead(self) -> None:
        self.watch.stop()
        self._ahead = {}

    def _plan(self) -> None:
        """Read the data as it is now, check it against the budget, and work out which graphs share a step."""
        self._is_planned = False  # Until the end, so that a refusal is repeated.
        self._ahead = {}
        source, ids, self.budget, self.batch_size, is_budget_chosen, drawing = self.serve(self.budget)
        self.source: Source = source
        if not source.sizes_known:
            source.require_free_reads("for packing graphs of unknown sizes")
        self._own_ids = ids  # A split need not look at the graphs of the others.
        self._fingerprint: Fingerprint = source.fingerprint if ids is None else source.fingerprint_at(ids)
        self.ids = source.table.ids if ids is None else ids
        self.sizes = axis_sizes(self.budget, source.layout)
        check_batches_fit(source, self.sizes)
        self.limits = (
            trimmed_sizes(source.needs(), self.sizes, is_budget_chosen) if self.oversized.mode == "trim" else None
        )

        # The whole source counts: to drop a test graph after the fit would change the split.
        self._report_empty(source.empty)
        self.empty_graphs: List[int] = np.intersect1d(self.ids, source.empty).astype(int).tolist()
        if not self.oversized.allowed:
            check_every_graph_fits(source.table, source.counts, self.sizes, self.ids, self.may_train)
        offered = self.ids
        table, self.ids, counts, degrees = admit(source, self.ids, self.sizes, self.oversized, self.limits)
        is_whole = ids is None and len(self.ids) == len(table)
        self.dataset = source.dataset if is_whole else Subset(source.dataset, self.ids.tolist())

        self.bounds = Bounds.of_graphs(counts, degrees) if source.sizes_known else Bounds.of_sizes(self.sizes)
        served = {axis: rows[self.ids] for axis, rows in counts.items()}
        self.spare_rows, loads, capacity = reserve_spare_rows(
            source.needs(), served, source.axes(), self.sizes, is_budget_chosen
        )
        self.drawing: Drawing = drawing
        self.drawn: Optional[DrawnPlan] = None
        if drawing.picks and not source.is_stream:
            places = np.full(len(table), -1)
            places[self.ids] = np.arange(len(self.ids))
            own = drawing if source.sizes_known else drawing._replace(drop_last=False)
            self.drawn = DrawnPlan(own, self.shuffle, places[offered], loads, capacity, self.batch_size)
        self.shuffled = self.drawn or (ShuffledPlan(loads, capacity, self.batch_size) if self.shuffle else None)
        self.ordered = [] if self.shuffled else pack_in_order(loads, capacity, self.batch_size)

        self.checked = CheckedTable(table, source.layout) if source.in_memory else None
        self.runs_transforms = self.checked is None
        self.requests: List[StepRequest] = []  # What the workers are to read in this pass.
        self.workers = self._make_workers() if self.checked is None else None
        self._steps = len(self.shuffled or self.ordered) if source.sizes_known else None
        self._is_planned = True

    def _make_workers(self) -> DataLoader:
        """Make the ``DataLoader`` that reads a dataset that is not in memory."""
        if self.source.is_stream:
            return DataLoader(self.source.dataset, batch_size=None, collate_fn=_unchanged, **self.options)
        reader: Any = StepReader(self.source, self.sizes, self.limits)
        # Without a generator of its own, it would draw from torch's, and so move the model's dropout.
        options = {**self.options, "generator": torch.Generator()}
        return DataLoader(reader, batch_size=None, sampler=self.requests, collate_fn=_unchanged, **options)

    def __len__(self) -> int:
        self._follow_edits(quickly=self in _passing or self.is_counted or not self.is_reused)
        return super().__len__()

    def __iter__(self) -> Iterator[Batch]:
        self.was_checked_ahead = self.watch.stop()
        self._follow_edits(quickly=self.was_checked_ahead)
        _passing.add(self)
        try:
            for batch in super().__iter__():
                yield batch
                _passing.add(self)  # It may have been taken for abandoned.
        finally:
            _passing.discard(self)

    def require_free_reads(self, reason: str) -> None:
        self.source.require_free_reads(reason)

    def set_scored(self, is_scored: bool) -> None:
        """Tell a loader that was made without knowing its stage whether it must refuse graphs without nodes."""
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

    def _noting_empty(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Keep ``empty_graphs`` up to date for graphs that are read anew, and so may differ from those at set-up."""
        source = self.source
        if source.is_stream:
            self.empty_graphs = []
        for batch in batches:
            padding = known_padding(batch)
            assert padding.ids is not None and padding.counts is not None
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
        drawn = [len(self.drawn.trial), self.drawing.drop_last] if self.drawn else []
        return digest_of([graphs, None if self.source.is_stream else self.ids, *trimmed, *drawn])

    def contents(self) -> Dict[str, str]:
        return self.source.contents()

    def batches(self, epoch: int, first: int, stride: int, entropy: int) -> Iterator[Batch]:
        ahead = self._ahead.pop((epoch, first, stride, self.plan_seed(), self.per_call), None)
        if ahead is not None:
            yield from ahead
            return
        plan = self.shuffled(self.plan_seed(), epoch) if self.shuffled else self.ordered
        if self.drawn and self.drawing.sampler is not None:
            self.opening = self.drawn.digest
        picked = range(first, len(plan), stride) if self.source.sizes_known else range(len(plan))
        if self.checked is not None:
            steps = [self.ids[plan[step]] for step in picked]
            yield from batches_of(self.checked, steps, self.sizes, self.bounds, self.per_call, is_kept=True)
            return
        assert self.workers is not None
        self.requests[:] = [StepRequest(self.ids[plan[step]], (entropy, step)) for step in picked]
        if self.source.sizes_known:
            batches: Iterable[Batch] = map(self._batch_of, self.workers)
        else:
            packer = ArrivalPacker(
                self.source, self.sizes, self.bounds, self.spare_rows, self.oversized, self.limits, self.may_train
            )
            packer.least_last = (self.batch_size or 0) * self.drawing.drop_last
            batches = packer.batches(self.workers, first, entropy, self._set_opening)
        yield from batches if self.source.table.parts else self._noting_empty(batches)

    def _batch_of(self, checked: CheckedTable) -> Batch:
        # A transform may rewire a graph, or enlarge one now and then. A trace that relies on the bounds will notice.
        positions = np.arange(len(checked.table))
        return next(batches_of(checked, [positions], self.sizes, self.bounds.covering(checked.bounds(positions))))

    def resume(self, epoch: int, first: int, entropy: int) -> None:
        super().resume(epoch, first, entropy)
        if self.drawn and self.drawing.sampler is not None:  # So that other draws are noticed before the first batch.
            self.drawn(self.plan_seed(), 0 if self.repeats else epoch)
            self.opening = self.drawn.digest

    def _set_opening(self, digest: str) -> None:
        self.opening = digest


def _unchanged(item: object) -> object:
    return item
