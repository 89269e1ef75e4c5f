"""Packing graphs into batches as they arrive, for a stream or a transform whose sizes are not known ahead."""

import itertools
from dataclasses import dataclass
from typing import Callable, Dict, Iterator, List, Optional, Tuple

import numpy as np
from torch.utils.data import DataLoader
from torch_geometric.data import Batch
from torch_geometric.data.data import BaseData

from padlight.batching.padding.gather import CheckedTable
from padlight.batching.padding.spare_rows import SpareRows, reserve_spare_rows
from padlight.batching.padding.steps import batches_of
from padlight.batching.padding.trimming import trim
from padlight.batching.planning.epoch_plan import pack_in_order
from padlight.batching.planning.oversized import Oversized, exceeding
from padlight.batching.planning.sizing import check_every_graph_fits
from padlight.batching.planning.sources import Source
from padlight.batching.schema.bounds import Bounds
from padlight.batching.schema.table import Table
from padlight.utils.randomness import seeded


@dataclass
class ArrivalPacker:
    """Reads a few batches' worth of graphs at a time, and packs them in order.

    Attributes:
        limits: The rows that oversized graphs are trimmed to, if they are.
        may_train: Whether an error may suggest remedies that are for training only.
        least_last: The last batch is dropped if it has fewer graphs than this.
    """

    source: Source
    sizes: Dict[str, int]
    bounds: Bounds
    spare_rows: SpareRows
    oversized: Oversized
    limits: Optional[Dict[str, int]]
    may_train: bool
    least_last: int = 0

    def batches(
        self, workers: DataLoader, skipped: int, entropy: int, on_opening: Callable[[str], None]
    ) -> Iterator[Batch]:
        """Yield one pass over what ``workers`` read, without its first ``skipped`` batches.

        ``entropy`` seeds the dataset's draws, and ``on_opening`` is given the digest of the first graphs.
        """
        with seeded(entropy):
            arrivals = enumerate(workers) if self.source.is_stream else itertools.chain.from_iterable(workers)
        waiting: List[Tuple[int, BaseData]] = []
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
                on_opening(table.digest())
            checked, served = self._admit(table, len(fresh))
            counts = {axis: rows[served] for axis, rows in checked.counts.items()}
            _, loads, capacity = reserve_spare_rows(
                checked.needs, counts, self.source.axes(), self.sizes, self.spare_rows is SpareRows.EVERY_GRAPH
            )
            steps = [served[step] for step in pack_in_order(loads, capacity)]
            # The last step may have room for graphs that are still to come.
            waiting = [waiting[position] for position in steps.pop()] if fresh and steps else []
            if not fresh and steps and len(steps[-1]) < self.least_last:
                steps.pop()
            yield from batches_of(checked, steps[skipped:], self.sizes, self.bounds)
            skipped = max(skipped - len(steps), 0)

    def _admit(self, table: Table, fresh: int) -> Tuple[CheckedTable, np.ndarray]:
        """Return the graphs and the positions to serve. Only the last ``fresh`` graphs have not been counted yet."""
        checked = CheckedTable(table, self.source.layout)
        if not self.oversized.allowed:
            check_every_graph_fits(table, checked.counts, self.sizes, None, self.may_train)
        over = exceeding(checked.counts, self.sizes)
        new = slice(len(table) - fresh, None)
        before = self.oversized.count
        self.oversized.add(table.ids[new], over[new])
        if self.limits and over.any():
            checked = CheckedTable(trim(table, checked.layout, np.flatnonzero(over), self.limits), self.source.layout)
        if not before:  # A stream may never end.
            self.oversized.report(table.name, self.sizes, so_far=True)
        return checked, np.arange(len(table)) if self.limits else np.flatnonzero(~over)
