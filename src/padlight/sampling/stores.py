"""PyG's ``FeatureStore`` and ``GraphStore`` as a graph whose features stay in the store."""

import copy
from typing import Any, Sequence, Tuple, Union

import torch
from torch import Tensor
from torch.utils.data import Dataset
from torch_geometric.data import Data, FeatureStore, GraphStore, HeteroData, TensorAttr
from torch_geometric.sampler import NegativeSampling

from padlight.batching.schema.digest import pieces_of
from padlight.batching.schema.fingerprint import Fingerprint
from padlight.batching.schema.frames import frame_tensors, is_frame


class Stored:
    """A tensor in a feature store. Indexing it reads those rows only."""

    def __init__(self, store: FeatureStore, attribute: TensorAttr) -> None:
        self.store = store
        self.attribute = attribute
        self.shape: Tuple[int, ...] = tuple(store.get_tensor_size(copy.copy(attribute)))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, ids: Tensor) -> Tensor:
        attribute = copy.copy(self.attribute)
        attribute.index = ids
        return torch.as_tensor(self.store.get_tensor(attribute))


def whole(values: Any) -> Any:
    """Read all rows of a tensor in a feature store. Anything else is returned as it is."""
    return values[torch.arange(len(values))] if isinstance(values, Stored) else values


def fingerprint_of_graph(roots: Sequence[object], unread: Sequence[object]) -> Fingerprint:
    """A fingerprint that also looks into datasets and stores. ``unread`` is as in ``Fingerprint``."""
    return Fingerprint(roots, unread, look_into=_inside)


def _inside(item: object) -> object:
    """A store may return new tensors each time that it is asked, so only their values count."""
    if isinstance(item, Stored):
        return [Fingerprint(piece, by_place=()).value for piece in pieces_of(item)]
    if isinstance(item, (FeatureStore, GraphStore)):
        features = item.get_all_tensor_attrs() if isinstance(item, FeatureStore) else []
        edges = item.get_all_edge_attrs() if isinstance(item, GraphStore) else []
        shapes = [(each.group_name, each.attr_name, Stored(item, each).shape) for each in features]
        return shapes, Fingerprint([item.get_edge_index(each) for each in edges], by_place=()).value
    if is_frame(item):
        return frame_tensors(item)
    return vars(item) if isinstance(item, (Dataset, NegativeSampling)) else item


def is_pair_of_stores(data: Any) -> bool:
    is_pair = isinstance(data, tuple) and len(data) == 2
    return is_pair and isinstance(data[0], FeatureStore) and isinstance(data[1], GraphStore)


def from_stores(features: FeatureStore, structure: GraphStore) -> Union[Data, HeteroData]:
    """Make a graph whose edges are read into memory, and whose features stay in the store."""
    if features is structure and isinstance(features, (Data, HeteroData)):
        return features  # As stores, these would hide the fields of their edges.
    rows, columns, orders = structure.coo()
    is_hetero = isinstance(rows, dict)
    data = HeteroData() if is_hetero else Data()
    for attribute in structure.get_all_edge_attrs():
        kind = attribute.edge_type
        row, column, order = (part[kind] if is_hetero else part for part in (rows, columns, orders))
        edges = torch.stack([row, column])
        (data[kind] if is_hetero else data).edge_index = edges if order is None else edges[:, order.argsort()]
        for end, count in enumerate(attribute.size or ()):
            (data[kind[2 * end]] if is_hetero else data).num_nodes = count
    for attribute in features.get_all_tensor_attrs():
        store = data[attribute.group_name] if is_hetero else data
        store[attribute.attr_name] = values = Stored(features, attribute)
        if attribute.attr_name == "x":
            store.num_nodes = len(values)
    return data
