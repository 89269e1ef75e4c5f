"""Noticing that a large graph, or an argument of its datamodule, has been edited since it was read."""

import itertools
from typing import Any, Iterator, List, Sequence, Set, Union

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from torch_geometric.data import FeatureStore, GraphStore
from torch_geometric.data.data import BaseData

from padlight.batching.stamp import Stamp, checksums
from padlight.sampling.stores import Stored, whole


class GraphStamp(Stamp):
    """A stamp that also looks into datasets, NumPy arrays, and PyG's feature and graph stores.

    Args:
        roots: The graph, and the arguments that were read with it.
        uncopied: Tensors and arrays whose entries do not count, since each step reads its rows from them anew.
    """

    def __init__(self, roots: Sequence[object], uncopied: Sequence[Any]) -> None:
        self._uncopied = uncopied
        self._arrays: List[Union[np.ndarray, Stored]] = []
        self._stores: List[Union[FeatureStore, GraphStore]] = []
        self._owners: List[object] = []  # Objects whose attributes count.
        self._visited: Set[int] = {id(each) for each in uncopied if isinstance(each, (Tensor, np.ndarray, Stored))}
        super().__init__(roots)

    def is_current(self) -> bool:
        return self.has_same_objects() and self.has_same_values()

    def _watch(self, item: object) -> None:
        if id(item) in self._visited:
            return
        self._visited.add(id(item))
        if isinstance(item, Stored) or (isinstance(item, np.ndarray) and item.dtype.kind in "biufc"):
            self._arrays.append(item)
        elif isinstance(item, BaseData):  # It is a FeatureStore too.
            self._watch_attributes(item)
        elif isinstance(item, (FeatureStore, GraphStore)):
            self._stores.append(item)
        elif isinstance(item, Dataset):
            self._watch_attributes(item)
        else:
            super()._watch(item)

    def _watch_attributes(self, owner: object) -> None:
        # The dict of attributes itself cannot be held, as a pickled copy of the owner gets another one.
        self._owners.append(owner)
        for value in vars(owner).values():
            self._watch(value)

    def _items(self) -> Iterator[object]:
        return itertools.chain(*(vars(owner).values() for owner in self._owners), super()._items())

    def _values(self) -> List[object]:
        shapes = [getattr(values, "shape", None) for values in (*self._uncopied, *self._arrays)]
        return [*super()._values(), shapes, checksums(map(_as_tensor, self._arrays)), *map(_read_store, self._stores)]


def _as_tensor(values: Union[np.ndarray, Stored, Tensor]) -> Tensor:
    if isinstance(values, np.ndarray):
        return torch.from_numpy(np.array(values, order="C").reshape(-1).view(np.uint8))
    return whole(values)


def _read_store(store: Union[FeatureStore, GraphStore]) -> object:
    """Summarise the shapes of a store's features, and its edges. It may return new tensors each time it is asked."""
    features = store.get_all_tensor_attrs() if isinstance(store, FeatureStore) else []
    edges = store.get_all_edge_attrs() if isinstance(store, GraphStore) else []
    shapes = [(each.group_name, each.attr_name, Stored(store, each).shape) for each in features]
    return shapes, [checksums(map(_as_tensor, store.get_edge_index(each))) for each in edges]
