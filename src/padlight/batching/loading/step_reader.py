"""Reading the graphs of one step from a lazy or transformed dataset, in a worker process."""

from dataclasses import dataclass
from typing import Dict, List, NamedTuple, Optional, Tuple, Union

import numpy as np
from torch_geometric.data.data import BaseData

from padlight.batching.padding.gather import CheckedTable
from padlight.batching.padding.trimming import trim
from padlight.batching.planning.oversized import exceeding
from padlight.batching.planning.sources import Source
from padlight.utils.randomness import seeded


class StepRequest(NamedTuple):
    """One step that a worker is asked to read."""

    step: np.ndarray  # Dataset indices.
    random_seeds: Tuple[int, ...]  # For the transforms, whose draws then do not depend on which worker reads, or when.


@dataclass
class StepReader:
    """Loads one planned step in a worker: as a table if the plan holds, else as numbered graphs to be packed anew."""

    source: Source
    sizes: Dict[str, int]
    limits: Optional[Dict[str, int]]  # What oversized graphs are trimmed to, if they are.

    def __getitem__(self, request: StepRequest) -> Union[CheckedTable, List[Tuple[int, BaseData]]]:
        step, ids = request.step, request.step.tolist()
        with seeded(*request.random_seeds):
            graphs = [self.source.dataset[index] for index in ids]
        if not self.source.sizes_known:
            return list(zip(ids, graphs))
        table = self.source.tabulate(graphs, ids)
        # Only those that were counted: one that has grown since is an error below.
        counted = np.flatnonzero(exceeding(self.source.counts_at(step), self.sizes))
        if self.limits and len(counted):
            table = trim(table, self.source.layout, counted, self.limits)
        checked = CheckedTable(table, self.source.layout)
        for axis, rows in checked.counts.items():
            if rows.sum() >= self.sizes[axis]:
                planned = self.source.counts[axis][step]
                grown = int((rows - planned).argmax())
                raise ValueError(
                    f"{table.graph(grown)} now has {rows[grown]} {axis} rows, but had {planned[grown]} at "
                    "set-up, and its batch no longer fits. Keep the transform from changing sizes, or wrap the "
                    "dataset in an IterableDataset, whose graphs are packed as they arrive."
                )
        return checked
