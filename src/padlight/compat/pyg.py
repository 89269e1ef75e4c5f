"""The private interfaces of PyG that padlight uses."""

import copy
import weakref
from collections import UserDict
from functools import cached_property
from operator import attrgetter
from typing import Dict, Iterable, List, Optional, Protocol, Sequence, Tuple

from torch import Tensor
from torch_geometric import EdgeIndex, Index
from torch_geometric.data import Batch, Data, Dataset, HeteroData, InMemoryDataset
from torch_geometric.data.data import BaseData
from torch_geometric.data.storage import BaseStorage
from torch_geometric.typing import TensorFrame
from torch_geometric.utils import _negative_sampling

_BOOKKEEPING = {*vars(Data()), *vars(HeteroData()), "_mapping", "_parent", "_key", "_cached_attr", "_edge_attrs"}
_BOOKKEEPING.update(["_slice_dict", "_inc_dict", "_num_graphs", "_num_nodes", "_padding"])

# They number the pairs of nodes that `negative_sampling` draws from, and turn such numbers into pairs again.
number_edges, numbered_edges = _negative_sampling.edge_index_to_vector, _negative_sampling.vector_to_edge_index


def become(batch: BaseData, other: BaseData) -> None:
    """Give ``batch`` the class and the stores of ``other``, which is not used again."""
    object.__setattr__(batch, "__class__", type(other))
    vars(batch).clear()
    vars(batch).update(vars(other))
    for store in batch.stores:
        store._parent = batch


class Source(Protocol):
    def gather(self) -> BaseData:
        """Return a batch, and the same one each time."""


class _Demand:
    """Hands each dict of a source's batch out once, so that a copy of the batch keeps neither that nor the source."""

    def __init__(self, source: Source, outline: List[object]) -> None:
        self.source: Optional[Source] = source
        self.outline = outline
        self.dicts: Dict[Tuple[int, str], dict] = {}

    def take(self, place: int, name: str) -> dict:
        if self.source is not None:
            stores, self.source = self.source.gather().stores, None
            self.dicts = {(n, key): vars(store)[key] for n, store in enumerate(stores) for key in _dicts_in(n)}
        return self.dicts.pop((place, name))


class _OnDemand(UserDict):
    """Stands for the dict ``name`` in store number ``place`` of a batch, and gives way to it when it is read."""

    def __init__(self, demand: _Demand, store: BaseStorage, place: int, name: str) -> None:
        self.demand = demand
        self.where = weakref.ref(store), place, name

    @cached_property
    def data(self) -> dict:  # type: ignore[override]
        reference, place, name = self.where
        found, store = self.demand.take(place, name), reference()
        if store is not None and vars(store).get(name) is self:
            vars(store)[name] = found
        return found

    def __copy__(self) -> dict:  # type: ignore[override]
        return dict(self.data)

    def __reduce__(self) -> tuple:
        return dict, (self.data,)


def filled_on_demand(blank: BaseData, source: Source) -> BaseData:
    """Have the empty stores of ``blank`` take their fields from ``source`` when one is first read or written."""
    demand = _Demand(source, [])
    for place, store in enumerate(blank.stores):
        vars(store).update({name: _OnDemand(demand, store, place, name) for name in _dicts_in(place)})
    demand.outline = _outline(blank)
    return blank


def source_of(batch: object) -> Optional[Source]:
    """The source of a batch that is ``filled_on_demand``, unless it has been read or has new stores or attributes."""
    fields = batch.stores[0]._mapping if isinstance(batch, BaseData) else None
    return fields.demand.source if type(fields) is _OnDemand and fields.demand.outline == _outline(batch) else None


def _dicts_in(place: int) -> Tuple[str, ...]:
    return ("_mapping",) if place else ("_mapping", "_slice_dict", "_inc_dict")


def _outline(batch: BaseData) -> List[object]:
    return [len(vars(batch)), *((store._key, len(vars(store))) for store in batch.stores)]


def attributes_beside_fields(batch: BaseData) -> List[Tuple[dict, str]]:
    """Each attribute that is no field, and neither PyG's nor padlight's own, as the dict that holds it and its name."""
    holders = [vars(each) for each in (batch, *batch.stores)]
    return [(holder, name) for holder in holders for name in holder if name not in _BOOKKEEPING]


def plain_tensor(tensor: Tensor) -> Tensor:
    """The entries of an ``EdgeIndex`` or an ``Index``. Any other tensor is returned as it is."""
    return tensor.as_tensor() if isinstance(tensor, (EdgeIndex, Index)) else tensor


def set_node_counts(store: BaseStorage, counts: List[int]) -> None:
    """Note the ``num_nodes`` that each graph of a batch has stated, which ``Batch.get_example`` gives back."""
    store._num_nodes = counts


def as_batch(graph: BaseData) -> Batch:
    """This undoes ``as_single_graph``."""
    batch = copy.copy(graph)
    object.__setattr__(batch, "__class__", type(empty_batch(type(graph))))
    return batch


def as_single_graph(batch: Batch) -> BaseData:
    """Return a shallow copy of ``batch`` that has the class of its graphs."""
    graph = copy.copy(batch)
    object.__setattr__(graph, "__class__", type(batch).__bases__[-1])
    return graph


def empty_batch(data_class: type) -> Batch:
    """Return a batch without fields, for graphs of ``data_class``."""
    return Batch(_base_cls=data_class)


class SampleBatch(Batch):
    """A padded sample of one large graph, whose ``batch_size`` counts its seeds and not its graphs."""

    @property
    def batch_size(self) -> int:
        return self.stores[0].batch_size


def empty_sample_batch() -> Batch:
    """Return a homogeneous ``SampleBatch`` without fields."""
    return SampleBatch(_base_cls=Data)


def frame_without_length(frame: TensorFrame) -> TensorFrame:
    """Return a shallow copy of a frame that tells its number of rows from its columns."""
    result = copy.copy(frame)
    result._num_rows = None
    return result


def set_graph_boundaries(
    batch: Batch, slices: Optional[Dict[str, Tensor]], offsets: Optional[Dict[str, Optional[Tensor]]]
) -> None:
    """Leave the notes that ``Batch.get_example`` reads to cut a graph out again. None erases them."""
    batch._slice_dict, batch._inc_dict = slices, offsets
    for store in batch.stores if slices is None else ():
        vars(store).pop("_num_nodes", None)


def set_num_graphs(batch: Batch, count: Optional[int]) -> None:
    """Set what ``batch.num_graphs`` returns. With None, a homogeneous batch tells it from its ``ptr``."""
    batch._num_graphs = count
    if count is None:
        del batch.stores[0]._num_graphs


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
