"""PyG's ``FeatureStore`` and ``GraphStore`` as a graph whose features stay in the store."""

import copy
from typing import Any, Tuple, Union

import torch
from torch import Tensor
from torch_geometric.data import Data, FeatureStore, GraphStore, HeteroData, TensorAttr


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
