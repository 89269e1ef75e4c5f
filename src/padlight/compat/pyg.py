"""The private interfaces of PyG that padlight uses."""

import copy
from operator import attrgetter
from typing import Dict, Iterable, List, Optional, Sequence, Tuple

from torch import Tensor
from torch_geometric.data import Batch, Data, Dataset, InMemoryDataset
from torch_geometric.data.data import BaseData
from torch_geometric.data.storage import BaseStorage


def become(batch: BaseData, other: BaseData) -> None:
    """Give ``batch`` the class and the stores of ``other``, which is not used again."""
    object.__setattr__(batch, "__class__", type(other))
    vars(batch).clear()
    vars(batch).update(vars(other))
    for store in batch.stores:
        store._parent = batch


def as_single_graph(batch: Batch) -> BaseData:
    """Return a shallow copy of ``batch`` that has the class of its graphs."""
    graph = copy.copy(batch)
    object.__setattr__(graph, "__class__", type(batch).__bases__[-1])
    return graph


def empty_batch(data_class: type) -> Batch:
    """Return a batch without fields, for graphs of ``data_class``."""
    return Batch(_base_cls=data_class)


def set_graph_boundaries(
    batch: Batch, slices: Optional[Dict[str, Tensor]], offsets: Optional[Dict[str, Optional[Tensor]]]
) -> None:
    """Leave the notes that ``Batch.get_example`` reads to cut a graph out again. None erases them."""
    batch._slice_dict, batch._inc_dict = slices, offsets


def set_num_graphs(batch: Batch, count: int) -> None:
    """Set what ``batch.num_graphs`` returns. A heterogeneous batch has no ``ptr`` of its own to tell it from."""
    batch._num_graphs = count


def copy_graph_boundaries(source: Batch, target: Batch) -> None:
    """Give ``target`` the number of graphs of ``source``, and the notes on where each graph lies."""
    if isinstance(source, Batch):
        set_graph_boundaries(target, getattr(source, "_slice_dict", None), getattr(source, "_inc_dict", None))
    if hasattr(source, "_num_graphs"):
        set_num_graphs(target, source._num_graphs)


def stored_num_graphs(value: object) -> object:
    """Return what ``set_num_graphs`` has stored on ``value``, or None if there is nothing."""
    return getattr(value, "_num_graphs", None)


def fields_dicts_of(stores: Iterable[BaseStorage]) -> List[dict]:
    """Return the dict in which each store of a graph keeps its fields, and not a copy of it."""
    return list(map(attrgetter("_mapping"), stores))


def stores_of(graphs: Sequence[BaseData]) -> List[BaseStorage]:
    """Return the stores of all ``graphs``, which are of one class, without a call of Python for each ``Data``."""
    if type(graphs[0]) is Data:
        return list(map(attrgetter("_store"), graphs))
    return [store for graph in graphs for store in graph.stores]


def view_settings_of(dataset: Dataset) -> List[object]:
    """Return the objects that decide which stored graphs a dataset yields, and how: its transform and indices."""
    return [vars(dataset).get(name) for name in ("transform", "_indices")]


def collated_storage_of(dataset: InMemoryDataset) -> Tuple[Optional[BaseData], Optional[dict]]:
    """Return the objects in which a dataset stores its graphs: one large graph, and its slices."""
    return dataset._data, dataset.slices


def stores_with_slices(whole: BaseData, slices: dict) -> List[Tuple[BaseStorage, dict]]:
    """Return each store of a collated graph, with the slices of its fields."""
    return [(store, slices if store._key is None else slices[store._key]) for store in whole.stores]


def collated_node_counts(store: BaseStorage) -> Optional[List[int]]:
    """Return the ``num_nodes`` of each graph in a collated store, if they stated it."""
    return vars(store).get("_num_nodes")


def cached_graphs_of(dataset: InMemoryDataset) -> Optional[List[Optional[BaseData]]]:
    """Return the list in which a dataset keeps the graphs that it has handed out, if it has one."""
    return dataset._data_list


def with_own_cache(dataset: InMemoryDataset) -> InMemoryDataset:
    """Return a copy of a dataset to read from, so that the original does not cache the graphs."""
    reader = copy.copy(dataset)
    reader._data_list = copy.copy(dataset._data_list)
    return reader
