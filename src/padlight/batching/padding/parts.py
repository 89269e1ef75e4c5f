"""Batches of items that are tuples or dicts of graphs. Each part is padded by itself, and all share their slots."""

from dataclasses import replace
from typing import Any, List, Mapping, Optional, Sequence

import numpy as np

from padlight.batching.padding.gather import Gatherer
from padlight.batching.padding.metadata import known_padding, set_padding
from padlight.batching.padding.spare_rows import PaddingNeeds, SpareRows
from padlight.batching.schema.bounds import Bounds
from padlight.batching.schema.field_names import BESIDE, of_part
from padlight.batching.schema.layout import Layout, count_rows
from padlight.batching.schema.nesting import entries_of, rebuilt
from padlight.batching.schema.table import Table


class PartsGatherer(Gatherer):
    """Gives the structure that PyG's loader does: lists for tuples, and a stacked tensor for what is no graph."""

    def __init__(self, table: Table, layout: Layout) -> None:
        self.table = table
        self.layout = layout
        self.counts = count_rows(table, layout)
        self.needs = PaddingNeeds(layout, table.has_nodes)
        self.parts = {path: Gatherer(part, layout.parts[path]) for path, part in table.parts.items()}

    def _batches(
        self,
        steps: Sequence[np.ndarray],
        sizes: Optional[Mapping[str, int]],
        bounds: Optional[Bounds],
        spare_rows: SpareRows,
    ) -> List[Any]:
        assert sizes is not None
        found = []
        for path, gather in self.parts.items():
            own = {"node": 1, "edge": 1, "graph": sizes["graph"]} if path == BESIDE else of_part(sizes, path)
            within = None if bounds is None else Bounds(of_part(bounds.widths, path), bounds.max_degree)
            found.append(gather._batches(steps, own, within, spare_rows))
        return [
            _filled(self.table.structure, dict(zip(self.parts, parts)), self.table.ids[step])
            for step, parts in zip(steps, zip(*found))
        ]


def gatherer_of(table: Table, layout: Layout) -> Gatherer:
    return (PartsGatherer if table.parts else Gatherer)(table, layout)


def _filled(structure: Any, parts: Mapping[str, Any], ids: np.ndarray, path: str = "", depth: int = 0) -> Any:
    entries = entries_of(structure)
    if entries is not None:
        items = [_filled(item, parts, ids, f"{path}[{key!r}]", depth + 1) for key, item in entries]
        return items if type(structure) is tuple else rebuilt(structure, items)
    if path not in parts:
        return parts[BESIDE][path]
    set_padding(parts[path], replace(known_padding(parts[path]), ids=ids, depth=depth))
    return parts[path]
