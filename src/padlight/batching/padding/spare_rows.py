"""How many spare rows padding needs to look like data, and how to leave them free."""

import enum
from collections import Counter
from typing import Dict, List, Mapping, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from padlight.batching.schema.field_names import base_name
from padlight.batching.schema.layout import Layout

# Four distinct rows make a dihedral. A wider row, such as a list of neighbours, may repeat itself.
_MOST_DISTINCT = 4


class SpareRows(enum.IntEnum):
    """Which padding graphs can be given the rows of a proper graph."""

    NONE = 0  # Edges may be loops, and faces and triplets degenerate.
    LAST_GRAPH = 1  # The others may be empty, or lone nodes.
    EVERY_GRAPH = 2


class Entry(NamedTuple):
    """One index in a row of a field: the ``place``-th of ``among`` that should pick different rows of ``target``."""

    target: Optional[str]
    place: int
    among: int


class PaddingNeeds:
    """What a layout asks of a padding graph.

    Attributes:
        entries: For each field of indices, those of one row.
        links: The axes whose rows join rows of others, as edges and faces do, each with those others.
        bare: The rows on each axis without which some link is degenerate.
        least: The rows on each axis of a proper graph. A lone node would have no extent and no variance.
    """

    def __init__(self, layout: Layout, has_nodes: bool) -> None:
        self.entries = _entries(layout)
        levels = {field.level for field in layout.fields.values()}
        levels.update(axis for field in layout.fields.values() for axis in field.points if axis is not None)
        self.links: Dict[str, List[str]] = {}
        self.bare = dict.fromkeys([axis for axis in (*layout.basic_axes, *sorted(levels)) if axis != "graph"], 1)
        pointers = [
            (layout.fields[key].level, entry)
            for key, entries in self.entries.items()
            for entry in entries
            if entry.target in self.bare
        ]
        for level, entry in pointers:
            if base_name(level) not in ("node", "graph") and level != entry.target:
                self.links.setdefault(level, []).append(str(entry.target))
        for level, (target, _, among) in pointers:
            # The links of a triplet share no node, so they span an angle whichever ends a model takes.
            wanted = 2 if level == target else min(among, _MOST_DISTINCT) * (2 if target in self.links else 1)
            for axis in (str(target), *self.links.get(str(target), ())):
                self.bare[axis] = max(self.bare[axis], wanted)
        used = {*levels, *(entry.target for _, entry in pointers), *(layout.axes_of("node") if has_nodes else [])}
        self.least = {
            axis: max(rows, 1 if axis in self.links and base_name(axis) != "edge" else 2)
            if axis in used and axis in layout.masked_axes
            else 0
            for axis, rows in self.bare.items()
        }

    def reserved(self, axis: str, slots: int, spare_rows: SpareRows = SpareRows.EVERY_GRAPH) -> int:
        """The rows of ``axis`` that are set aside in a batch of ``slots`` graphs."""
        if spare_rows is SpareRows.EVERY_GRAPH:
            return max(self.least.get(axis, 0) * slots, 1)
        return self.bare.get(axis, 1) if spare_rows is SpareRows.LAST_GRAPH else 1

    def loads(
        self, counts: Mapping[str, np.ndarray], axes: Sequence[str], spare_rows: SpareRows = SpareRows.EVERY_GRAPH
    ) -> np.ndarray:
        """``[graphs, axes]``: the rows that each graph takes, beyond those set aside for its slot."""
        own = self.least if spare_rows is SpareRows.EVERY_GRAPH else {}
        return np.stack([np.maximum(counts[axis] - own.get(axis, 0), 0) for axis in axes], 1)


def reserve_spare_rows(
    needs: PaddingNeeds, counts: Mapping[str, np.ndarray], axes: Sequence[str], sizes: Mapping[str, int], insist: bool
) -> Tuple[SpareRows, np.ndarray, np.ndarray]:
    """Set aside as many rows for padding graphs as every step can spare.

    Unless told to ``insist``, it does without spare rows that would make the epoch more than half as long again.

    Returns:
        What has been set aside, each graph's load of shape ``[graphs, axes]``, and a step's capacity of shape
        ``[axes]``. The last two are the input of a plan.
    """

    def packing(spare_rows: SpareRows) -> Tuple[SpareRows, np.ndarray, np.ndarray]:
        capacity = np.array([sizes[axis] - needs.reserved(axis, sizes["graph"], spare_rows) for axis in axes])
        return spare_rows, needs.loads(counts, axes, spare_rows), capacity

    def steps(loads: np.ndarray, capacity: np.ndarray) -> float:
        return float(max((loads.sum(0) / np.maximum(capacity, 1)).max(), 1))

    tight = packing(SpareRows.NONE)
    for spare_rows, loads, capacity in map(packing, (SpareRows.EVERY_GRAPH, SpareRows.LAST_GRAPH)):
        if (loads <= capacity).all() and (insist or steps(loads, capacity) <= 1.5 * steps(*tight[1:])):
            return spare_rows, loads, capacity
    return tight


def _entries(layout: Layout) -> Dict[str, List[Entry]]:
    # Vectors along one axis, such as `idx_kj` and `idx_ji`, are the columns of one index.
    members: List[Tuple[str, Tuple[str, bool], Optional[str]]] = []
    for key, field in layout.fields.items():
        width = int(np.prod(field.spec.shape))
        group = (field.level, True) if width == 1 else (key, False)
        targets = field.points * width if len(field.points) == 1 else field.points
        members += [(key, group, target) for target in targets]
    totals = Counter(member[1:] for member in members)
    seen: Counter = Counter()
    entries: Dict[str, List[Entry]] = {}
    for key, group, target in members:
        entries.setdefault(key, []).append(Entry(target, seen[group, target], totals[group, target]))
        seen[group, target] += 1
    return entries
