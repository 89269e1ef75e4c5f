"""Choosing a budget from the data, and checking a given one against it."""

import itertools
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

    Each step has room left for proper padding graphs. The sizes in ``fixed`` are taken as they are.
    """
    batch_size = positive_int("batch_size", batch_size)
    main = sources[0]
    for axis in fixed or ():
        if axis not in main.counts:
            raise ValueError(
                f"Got a size for {axis!r}, but the axes of {main.table.name} are {list(main.counts)}. Pass integers "
                "for Data, and dicts by type for HeteroData."
            )
    tight, _ = tight_packing(main.needs().loads(main.counts_at(positions), main.axes()), batch_size)
    # Sizes that all differ let a row count name its axis.
    sizes: Dict[str, int] = dict(fixed or {})

    def settle(axis: str, least: int) -> None:
        sizes.setdefault(axis, next(size for size in itertools.count(least) if size not in sizes.values()))

    settle("graph", int(tight[0]) + 1)
    wanted: Dict[str, int] = {}
    for source in sources:
        needs, axes = source.needs(), source.axes()
        for column, (axis, loads) in enumerate(zip(axes, needs.loads(source.counts, axes).T)):
            typical = 0 if axis in main.counts else math.ceil(loads.mean() * batch_size)
            load = max(int(loads.max()), int(tight[column]) if source is main else typical)
            wanted[axis] = max(wanted.get(axis, 0), load + needs.reserved(axis, sizes["graph"]))
    for axis, least in wanted.items():
        settle(axis, least)
    return Budget.from_sizes(sizes, main.table.blanks)


def check_every_graph_fits(table: Table, counts: Mapping[str, np.ndarray], sizes: Mapping[str, int]) -> None:
    for axis, rows in counts.items():
        largest = int(rows.argmax())
        if rows[largest] >= sizes[axis]:
            advice = ", or take the graph out of the dataset"
            raise overflow_error(table.graph(largest), axis, int(rows[largest]), sizes[axis], advice)
