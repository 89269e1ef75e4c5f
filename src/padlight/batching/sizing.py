"""Choosing a budget from the data, and checking a given one against it."""

import math
from typing import Dict, Mapping, Optional, Sequence

import numpy as np

from padlight.batching.budget import Budget, overflow_error, positive_int
from padlight.batching.plan import tight_packing
from padlight.batching.sources import Source
from padlight.batching.table import Table


def choose_budget(
    sources: Sequence[Source],
    batch_size: int,
    positions: Optional[np.ndarray] = None,
    fixed: Optional[Mapping[str, int]] = None,
) -> Budget:
    """A budget that shuffled steps of the first source (at ``positions``) fill, and that holds any one graph.

    The sizes in ``fixed`` are taken as they are.
    """
    batch_size = positive_int("batch_size", batch_size)
    main = sources[0]
    tight, _ = tight_packing(main.size_matrix(positions), batch_size)
    room = dict(zip(main.axes(), tight.tolist()))
    for source in sources:
        for axis, counts in source.counts.items():
            typical = 0 if axis in main.counts else math.ceil(counts.mean() * batch_size)
            room[axis] = max(room.get(axis, 0), int(counts.max()), typical)
    # Sizes that all differ let a row count name its axis.
    sizes: Dict[str, int] = dict(fixed or {})
    for axis, rows in room.items():
        if axis not in sizes:
            sizes[axis] = next(size for size in range(rows + 1, rows + len(room) + 2) if size not in sizes.values())
    return Budget.from_sizes(sizes)


def check_every_graph_fits(table: Table, counts: Mapping[str, np.ndarray], sizes: Mapping[str, int]) -> None:
    for axis, rows in counts.items():
        largest = int(rows.argmax())
        if rows[largest] >= sizes[axis]:
            advice = ", or take the graph out of the dataset"
            raise overflow_error(table.graph(largest), axis, int(rows[largest]), sizes[axis], advice)
