"""Giving every heterogeneous graph every type.

A layer skips a relation that is absent, but applies its root weight and bias to one that is empty. So results would
depend on which graphs share a batch, unless all types are always there.
"""

import copy
from typing import Any, Dict, Iterable, Mapping, Optional

from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.data.storage import BaseStorage
from torch_geometric.utils import is_sparse

from padlight.batching.schema.field_names import Store, stores_of

# For each type, the fields of a store without rows. None where a type is known by name only.
EmptyStores = Mapping[Store, Optional[Dict[str, Any]]]


def find_empty_stores(graphs: Iterable[HeteroData]) -> EmptyStores:
    """Each type that any of ``graphs`` has. PyG makes a store without fields on a mere look, so those do not count."""
    empty_stores: Dict[Store, Optional[Dict[str, Any]]] = {}
    for graph in graphs:
        for kind, store in stores_of(graph).items():
            if kind is not None and kind not in empty_stores and len(store):
                empty_stores[kind] = _without_rows(graph, store)
    return empty_stores


def _without_rows(graph: HeteroData, store: BaseStorage) -> Dict[str, Any]:
    fields: Dict[str, Any] = {"num_nodes": 0} if "num_nodes" in store else {}
    for key, value in store.items():
        if isinstance(value, Tensor) and value.dim() and not is_sparse(value):
            dim = graph.__cat_dim__(key, value, store)
            if dim is not None:
                shape = list(value.shape)
                shape[dim] = 0
                fields[key] = value.new_empty(shape, device="cpu")
    return fields


def with_all_types(graph: HeteroData, empty_stores: EmptyStores) -> HeteroData:
    stores = stores_of(graph)
    absent = [kind for kind in empty_stores if not stores.get(kind)]
    if absent:
        graph = copy.copy(graph)
        for kind in absent:
            graph[kind].update(empty_stores[kind] or {})
    return graph
