"""The batch that an export is traced on, and the other batches on which the file must equal the module."""

import copy
import itertools
from typing import Any, Dict, Iterator, List, Mapping, Optional, Sequence, Tuple, Union

import numpy as np
from torch_geometric.data import Batch, Data, HeteroData

from padlight.batching.pad import unpad
from padlight.batching.padding.gather import CheckedTable
from padlight.batching.padding.metadata import padding_of
from padlight.batching.padding.real_rows import real_rows
from padlight.batching.padding.steps import batches_of, gathered, padded_batch
from padlight.batching.planning.snapshot import peek
from padlight.batching.schema.field_names import Store, base_name, fields_of, own_axis
from padlight.batching.schema.layout import Layout
from padlight.batching.schema.levels import settle_layout
from padlight.batching.schema.missing_types import EmptyStores
from padlight.batching.schema.tabulate import tabulate
from padlight.checking import Graphs

Graph = Union[Data, HeteroData]
_GRAPHS = 64  # How many graphs are read.
_NAME = "the graphs to export with"


class Examples:
    """The user's graphs, and the odd ones that are made from them. A batch is a list of their positions.

    Attributes:
        given: The positions of the user's graphs.
        odd: By its description, the position of each graph that was made from them.
        traced: The batch to trace on.
        sample: The first graph as its loader gave it, if it is a sample of a large graph.
    """

    def __init__(
        self,
        graphs: Graphs,
        levels: Mapping[Any, str],
        follow_batch: Sequence[Any],
        exclude_keys: Sequence[Any],
        empty_stores: EmptyStores,
    ) -> None:
        first, given = peek(_NAME, graphs, lambda: _first_of(_items(graphs)))
        padding = padding_of(first[0]) if first else None
        if padding is not None:  # Its loader has seen the whole dataset.
            levels, follow_batch = {**padding.layout.levels, **levels}, follow_batch or padding.layout.follow_batch
            exclude_keys = [*exclude_keys, *padding.layout.carried]
        self.sample = real_rows(first[0]) if first and _has_seeds(first[0]) else None
        table = tabulate(given, _NAME, exclude_keys=exclude_keys, empty_stores=empty_stores)
        self.layout = settle_layout([table], levels, follow_batch)
        self.given = list(range(len(given)))
        self.odd: Dict[str, int] = {}
        counts = CheckedTable(table, self.layout).counts
        # Between them, these have rows on each axis.
        self.fullest = sorted({int(rows.argmax()) for rows in counts.values()})
        model = given[int(np.sum(list(counts.values()), 0).argmax())]
        for about, graph in _odd_graphs(model, self.layout):
            try:
                CheckedTable(tabulate([model, graph], _NAME, None, exclude_keys, None, table.empty_stores), self.layout)
            except ValueError:
                continue  # Another field points at the rows that are gone, so there is no such graph.
            self.odd[about] = len(given)
            given.append(graph)
        self.checked = CheckedTable(tabulate(given, _NAME, None, exclude_keys, None, table.empty_stores), self.layout)
        # Torch takes a size of 0 or 1 for a constant.
        self.traced = self.fullest * 2

    def batch(self, positions: Sequence[int], sizes: Optional[Mapping[str, int]] = None) -> Batch:
        """The graphs at ``positions``, padded if there are ``sizes``."""
        if sizes is not None:
            return padded_batch(self.checked, np.asarray(positions), sizes)
        sizes = {axis: int(rows[list(positions)].sum()) + 1 for axis, rows in self.checked.counts.items()}
        return gathered(real_rows(next(batches_of(self.checked, [np.asarray(positions)], sizes))))

    def trials(self) -> Iterator[Tuple[str, List[int], bool]]:
        """Each batch to compare on, with its description, and whether it has only graphs of the user's."""
        yield "a batch of several graphs", self.given[:3] + self.fullest, True
        yield "one graph", self.given[-1:], True
        yield "a larger batch", self.given[::-1] + self.traced + self.given[:1], True
        for about, position in self.odd.items():
            yield about, [position], False
            yield f"a batch that starts and ends with {about}", [position, self.given[0], position], False

    def fitting(self, positions: Sequence[int], sizes: Mapping[str, int]) -> List[int]:
        """As many of ``positions`` as fit into one padded batch."""
        kept: List[int] = []
        for position in positions:
            if all(rows[[*kept, position]].sum() < sizes[axis] for axis, rows in self.checked.counts.items()):
                kept.append(position)
        return kept


def _items(graphs: Graphs) -> Iterator[Graph]:
    is_one = isinstance(graphs, (Data, HeteroData))
    if not (is_one or hasattr(graphs, "__iter__") or hasattr(graphs, "__getitem__")) or isinstance(graphs, str):
        raise TypeError(f"export got a {type(graphs).__name__} as the graphs. Pass a dataset, a list or a loader.")
    return iter([graphs] if is_one else graphs)


def _first_of(items: Iterator[object]) -> Tuple[list, list]:
    """The first item, if there is one, and the first graphs."""
    first = list(itertools.islice(items, 1))
    graphs = (graph for item in itertools.chain(first, items) for graph in _graphs_of(item))
    return first, list(itertools.islice(graphs, _GRAPHS))


def _graphs_of(item: Graph) -> List[Graph]:
    if padding_of(item) is not None:
        return unpad(item)
    return item.to_data_list() if isinstance(item, Batch) else [item]


def _has_seeds(item: Graph) -> bool:
    is_stock_sample = isinstance(item, (Data, HeteroData)) and not isinstance(item, Batch) and "batch_size" in item
    return is_stock_sample or getattr(padding_of(item), "seed_axis", None) is not None


def _odd_graphs(graph: Graph, layout: Layout) -> Iterator[Tuple[str, Graph]]:
    """The graphs on which a trace most often takes another way than the module."""
    yield "a graph without edges", _shrunk(graph, layout, dict.fromkeys(layout.axes_of("edge"), 0))
    for store in layout.stores:
        gone = [own_axis(each) for each in layout.stores if each == store or store in _ends(each)]
        yield f"a graph without rows of the type {store!r}", _shrunk(graph, layout, dict.fromkeys(gone, 0))
    rows = {axis: int(base_name(axis) == "node") for axis in layout.masked_axes if axis != "graph"}
    yield "a graph of one node", _shrunk(graph, layout, rows)
    loop = _shrunk(graph, layout, {**rows, **dict.fromkeys(layout.axes_of("edge"), 1)})
    fields = fields_of(loop)
    for key, value in list(fields.items()):
        if base_name(key) == "edge_index":
            fields[key] = value * 0
    yield "a graph of one node with a self-loop", loop


def _ends(store: Store) -> Tuple[str, ...]:
    return () if isinstance(store, str) else store[::2]


def _shrunk(graph: Graph, layout: Layout, rows: Mapping[str, int]) -> Graph:
    """A copy of ``graph`` that has at most so many ``rows`` on those axes."""
    graph = copy.copy(graph)
    fields = fields_of(graph)
    for key, extent in layout.extents.items():
        if key in fields and extent.axis in rows:
            value, most = fields[key], rows[extent.axis]
            if extent.dim is None:
                fields[key] = min(value, most)
            elif hasattr(value, "narrow") and value.dim():
                fields[key] = value.narrow(extent.dim, 0, min(most, value.size(extent.dim)))
    return graph
