"""Choosing a budget from the data, and checking a given one against it."""

import itertools
import math
import warnings
from typing import Any, Dict, List, Mapping, NamedTuple, Optional, Sequence

import numpy as np

from padlight.batching.padding.spare_rows import SpareRows, reserve_spare_rows
from padlight.batching.planning.drawing import Drawing, headroom
from padlight.batching.planning.epoch_plan import ShuffledPlan, tight_packing
from padlight.batching.planning.memory import check_memory, row_bytes
from padlight.batching.planning.oversized import exceeding
from padlight.batching.planning.sources import Source
from padlight.batching.schema.layout import overflow_error
from padlight.batching.schema.table import Table
from padlight.utils.arguments import positive_int

_TRAINING_CHOICE = ", or, for training only, pass oversized='skip' or 'trim'"
# Next to steps of fewer graphs, a merely large one would count as an outlier.
_LEAST_STEP = 4


class GraphSubset(NamedTuple):
    """The graphs of a source that one stage serves."""

    source: Source
    ids: np.ndarray
    trains: bool = True  # Or may do so, for all that is known.
    drawing: Drawing = Drawing()

    @property
    def counts(self) -> Dict[str, np.ndarray]:
        return self.source.counts_at(self.ids)


def choose_sizes(
    subsets: Sequence[GraphSubset],
    batch_size: int,
    fixed: Optional[Mapping[str, int]] = None,
    without_outliers: bool = False,
) -> Dict[str, int]:
    """Padded sizes by axis that shuffled steps of the first subset fill, and that hold any one graph.

    Each step has spare rows for proper padding graphs. The sizes in ``fixed`` are taken as they are.
    ``without_outliers`` leaves out the first subset's graphs that exceed those, or would leave most slots empty.
    """
    batch_size, fixed = positive_int("batch_size", batch_size), fixed or {}
    main, *others = subsets
    for axis in fixed:
        if axis not in main.source.counts:
            raise ValueError(
                f"Got a size for {axis!r}, but the axes of {main.source.table.name} are {list(main.source.counts)}. "
                "Pass integers for Data, and dicts by type for HeteroData."
            )
    step = _usual_step(main.counts, batch_size)
    trials = [main.ids[drawn] for drawn in main.drawing.trials(len(main.ids))] if main.drawing.picks else []
    if without_outliers:
        usual = (_excess(main.counts, step) <= 1) & ~exceeding(main.counts, fixed)
        main = main._replace(ids=main.ids[usual]) if usual.any() else main
    if fixed.keys() <= {"graph"}:
        _warn_of_outliers([main, *others], step, batch_size)
    if main.source.goes_on:
        # A stream is longer than what was read of it, so its steps are full.
        main = main._replace(ids=np.resize(main.ids, math.ceil(len(main.ids) / batch_size) * batch_size))
    loads = main.source.needs().loads(main.counts, main.source.axes())
    if trials and not main.source.is_stream:
        tight = _capacity_for_draws(main, trials, loads.max(0), batch_size)
    else:
        tight, _ = tight_packing(loads, batch_size)
    # Sizes that all differ let a row count name its axis.
    sizes: Dict[str, int] = dict(fixed)

    def settle(axis: str, least: int) -> None:
        sizes.setdefault(axis, next(size for size in itertools.count(least) if size not in sizes.values()))

    settle("graph", int(tight[0]) + 1)
    wanted: Dict[str, int] = {}
    for subset in (main, *others):
        needs, axes = subset.source.needs(), subset.source.axes()
        for column, (axis, loads) in enumerate(zip(axes, needs.loads(subset.counts, axes).T)):
            typical = 0 if axis in main.source.counts else math.ceil(loads.mean() * batch_size)
            load = max(int(loads.max()), int(tight[column]) if subset is main else typical)
            wanted[axis] = max(wanted.get(axis, 0), load + needs.reserved(axis, sizes["graph"]))
    for axis, least in wanted.items():
        settle(axis, least)
    return sizes


def _capacity_for_draws(main: GraphSubset, trials: List[np.ndarray], largest: np.ndarray, batch_size: int) -> Any:
    """A step's capacity for epochs like the ``trials``, whose graphs differ from one epoch to the next."""
    ids, count = np.concatenate(trials), len(trials[0])
    ids = ids[np.isin(ids, main.ids)]
    loads = main.source.needs().loads(main.source.counts_at(ids), main.source.axes())
    loads = np.resize(loads, (math.ceil(len(loads) / batch_size) * batch_size, loads.shape[1]))
    spare = headroom(loads, largest, count) / max(count // batch_size, 1)
    # Steps keep their number of graphs, so the largest graph has to fit beside others.
    roomy = np.maximum(tight_packing(loads, batch_size)[0] + spare, largest + loads.mean(0) * (batch_size - 1))
    return np.minimum(np.ceil(roomy), largest * min(batch_size, count)).astype(np.int64)


def serve_as_well(
    earlier: Mapping[str, int], fresh: Mapping[str, int], subsets: Sequence[GraphSubset], batch_size: int
) -> bool:
    """Whether the ``earlier`` sizes hold the data in as few steps as the ``fresh`` ones, with little more padding."""
    if earlier == fresh or earlier.keys() != fresh.keys():
        return earlier == fresh
    if subsets[0].drawing.picks and any(size < fresh[axis] for axis, size in earlier.items()):
        return False
    if any(size > 2 * fresh[axis] for axis, size in earlier.items()):
        return False
    for number, (source, ids, trains, _) in enumerate(subsets):
        counts = source.counts_at(ids[~exceeding(source.counts_at(ids), fresh)])
        spare_rows, loads, capacity = reserve_spare_rows(source.needs(), counts, source.axes(), earlier, True)
        if spare_rows is not SpareRows.EVERY_GRAPH or not len(loads):
            return False
        # More steps change what training does, but only slow an evaluation.
        most = math.ceil(len(loads) / batch_size) * (1 if trains else 1.5)
        if number == 0 and len(ShuffledPlan(loads, capacity, batch_size)) > most:
            return False
    return True


def _usual_step(counts: Mapping[str, np.ndarray], batch_size: int) -> Dict[str, float]:
    """The mean rows of a step without outliers. The largest of those would otherwise hide the next."""
    while True:
        step = {axis: float(rows.mean()) * max(batch_size, _LEAST_STEP) for axis, rows in counts.items()}
        usual = _excess(counts, step) <= 1
        if usual.all() or not usual.any():
            return step
        counts = {axis: rows[usual] for axis, rows in counts.items()}


def _excess(counts: Mapping[str, np.ndarray], step: Mapping[str, float]) -> np.ndarray:
    """The slots that each graph would add to a ``step``, as a multiple of it. Above 1, most would be empty."""
    added = [np.maximum(rows - step[axis], 0) for axis, rows in counts.items() if axis in step]
    return np.sum(added, 0) / sum(step.values())


def _warn_of_outliers(subsets: Sequence[GraphSubset], step: Mapping[str, float], batch_size: int) -> None:
    excess = [_excess(subset.counts, step) for subset in subsets]
    subset, added = max(zip(subsets, excess), key=lambda pair: pair[1].max())
    if added.max() <= 1:
        return
    position, scale = subset.ids[added.argmax()], batch_size / max(batch_size, _LEAST_STEP)
    rows = {axis: int(subset.source.counts[axis][position]) for axis in step if axis in subset.source.counts}
    axis = max(rows, key=lambda axis: rows[axis] - step[axis])
    others = int((added > 1).sum()) - 1
    warnings.warn(
        f"{subset.source.table.graph(position)} has {rows[axis]:,} {axis} rows, where a usual step of "
        f"batch_size={batch_size} has {step[axis] * scale:,.0f}. Every batch must be able to hold it, so a usual "
        f"one is about {1 - scale / (1 + added.max()):.0%} padding."
        + (f" {others:,} more of its graphs would leave most slots empty too." if others else "")
        + f" Raise batch_size to about {math.ceil(max(batch_size, _LEAST_STEP) * (1 + added.max())):,}, or take the "
        + f"graph out of the dataset{_TRAINING_CHOICE if subset.trains else ' and give it a datamodule of its own'}.",
        stacklevel=4,
    )


def check_batches_fit(source: Source, sizes: Mapping[str, int]) -> None:
    """Raise ``MemoryError`` if batches of these padded ``sizes`` cannot fit in memory."""
    check_memory(
        sizes,
        row_bytes(source.layout),
        "Lower batch_size or the budget, or leave wide fields out with exclude_keys. If a few large graphs set the "
        f"sizes, take them out of the dataset{_TRAINING_CHOICE}.",
    )


def check_every_graph_fits(
    table: Table, counts: Mapping[str, np.ndarray], sizes: Mapping[str, int], ids: Optional[np.ndarray], trains: bool
) -> None:
    """Raise ``ValueError`` if a graph exceeds ``sizes``. Only those at ``ids`` are checked, or all if that is None."""
    ids = np.arange(len(table)) if ids is None else ids
    for axis, rows in counts.items():
        largest = ids[rows[ids].argmax()]
        if rows[largest] >= sizes[axis]:
            advice = ", or take the graph out of the dataset"
            advice += _TRAINING_CHOICE if trains else ". Evaluation and prediction never skip or trim a graph"
            raise overflow_error(table.graph(largest), axis, int(rows[largest]), sizes[axis], advice)
