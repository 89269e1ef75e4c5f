"""Skipping or trimming the oversized graphs of a dataset, before the first batch is made."""

from typing import Dict, Mapping, NamedTuple, Optional

import numpy as np

from padlight.batching.padding.trimming import trim
from padlight.batching.planning.oversized import Oversized, exceeding
from padlight.batching.planning.sources import Source
from padlight.batching.schema.bounds import Bounds
from padlight.batching.schema.table import Table
from padlight.utils.randomness import seeded


class Admitted(NamedTuple):
    """What is left to serve. ``counts`` and ``degrees`` cover the whole table, and are upper bounds after trimming."""

    table: Table
    ids: np.ndarray
    counts: Dict[str, np.ndarray]
    degrees: np.ndarray


def admit(
    source: Source, ids: np.ndarray, sizes: Mapping[str, int], oversized: Oversized, limits: Optional[Dict[str, int]]
) -> Admitted:
    """Trim those graphs at ``ids`` that exceed ``sizes`` to ``limits``, or skip them if that is None.

    They are counted in ``oversized``. Where sizes are not known ahead, all this happens as graphs arrive instead.
    """
    table = source.table
    over = exceeding(source.counts, sizes)
    if source.sizes_known:
        oversized.reset()
        oversized.add(ids, over[ids])
        too_large = ids[over[ids]]
        if limits is None:
            ids = ids[~over[ids]]
        elif source.in_memory:
            table = trim(table, source.layout, too_large, limits) if len(too_large) else table
        elif len(too_large):
            with source.undoing_writes():
                for index in too_large.tolist():  # So that a refusal comes before the first update.
                    with seeded(index):
                        trim(source.tabulate([source.dataset[index]], [index]), source.layout, np.arange(1), limits)
        if not len(ids):
            raise ValueError(f"Every graph of {table.name} exceeds the padded sizes {sizes}. Raise them.")
        oversized.report(table.name, sizes)
    # A transform may rewire a graph, so the plan does not rely on what trimming leaves of it.
    most_rows = limits or dict.fromkeys(sizes, 0)
    counts = {axis: np.where(over, np.minimum(rows, most_rows[axis]), rows) for axis, rows in source.counts.items()}
    counts["graph"] = source.counts["graph"]
    max_degree = Bounds.of_sizes(sizes).max_degree if limits else 0
    return Admitted(table, ids, counts, np.where(over, np.minimum(table.degrees, max_degree), table.degrees))
