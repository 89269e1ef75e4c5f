"""Telling whether a graph, or an argument, has been edited since it was read."""

from typing import Any, Dict, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from torch_geometric import EdgeIndex, Index
from torch_geometric.data import Data, FeatureStore, GraphStore, HeteroData

from padlight.batching.schema.digest import digest_of
from padlight.sampling.stores import Stored, whole

_WIDTH = 1021  # A prime, so that the rows of a field do not line up with it.
_PLAIN = (bool, int, float, str)
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class GraphStamp:
    """Of ``sources``. The entries of the arrays in ``uncopied`` do not count, as nothing has been made from them."""

    def __init__(self, sources: Sequence[Any], uncopied: Sequence[Any]) -> None:
        self.sources, self.uncopied = sources, uncopied
        self.marks = self._mark(sources, {})

    def is_current(self) -> bool:
        return bool(self._mark(self.sources, {}) == self.marks)

    def _mark(self, value: Any, seen: Dict[int, Any]) -> Any:
        if id(value) not in seen:
            seen[id(value)] = value, None  # Holding the value keeps its id from being used again.
            seen[id(value)] = value, self._new_mark(value, seen)
        return seen[id(value)][1]

    def _new_mark(self, value: Any, seen: Dict[int, Any]) -> Any:
        if isinstance(value, (Tensor, np.ndarray, Stored)):
            is_uncopied = any(value is each for each in self.uncopied)
            return tuple(value.shape), _Same(value) if is_uncopied else _checksum(value)
        if isinstance(value, (Data, HeteroData)):
            return self._mark([(store._key, dict(store.items())) for store in value.stores], seen)
        if isinstance(value, (FeatureStore, GraphStore)):
            fields = value.get_all_tensor_attrs() if isinstance(value, FeatureStore) else []
            edges = value.get_all_edge_attrs() if isinstance(value, GraphStore) else []
            sizes = [(each.group_name, each.attr_name, Stored(value, each).shape) for each in fields]
            return sizes, self._mark([value.get_edge_index(each) for each in edges], seen)
        if isinstance(value, (dict, Dataset)):
            held = value if isinstance(value, dict) else vars(value)
            return list(held), self._mark(list(held.values()), seen)
        if isinstance(value, (list, tuple)):
            return [each if type(each) in _PLAIN and each == each else self._mark(each, seen) for each in value]
        return _Same(value)


class _Same:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, _Same) and self.value is other.value


def _checksum(values: Any) -> Any:
    """Sums of the bits by row and by column. A hash is too slow for every epoch, and torch's count of a tensor's
    changes misses those through NumPy or ``.data``."""
    if isinstance(values, np.ndarray):
        if values.dtype.kind not in "biufc":
            return _Same(values)
        values = torch.from_numpy(np.array(values, order="C").reshape(-1).view(np.uint8))
    values = values.as_tensor() if isinstance(values, (Index, EdgeIndex)) else whole(values)
    if values.layout != torch.strided or not values.numel():
        return values.dtype
    words = values.detach().contiguous().view(-1).view(_WORDS[min(values.element_size(), 8)])
    end = len(words) // _WIDTH * _WIDTH
    grid, dtype = words[:end].view(-1, _WIDTH), torch.int64 if words.dtype == torch.int64 else torch.int32
    return values.dtype, values.device, digest_of([grid.sum(0, dtype=dtype), grid.sum(1, dtype=dtype), words[end:]])
