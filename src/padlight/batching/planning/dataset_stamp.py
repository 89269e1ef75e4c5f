"""Noticing that a dataset has been changed, at a small part of the cost of reading it."""

import itertools
import operator
import random
import zlib
from typing import Any, Dict, Iterable, Iterator, List, Optional, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset
from torch_geometric.data import Dataset, InMemoryDataset
from torch_geometric.data.data import BaseData
from torch_geometric.data.storage import BaseStorage

from padlight.batching.schema.digest import bytes_of

_SAMPLED_TENSORS, _SAMPLED_ENTRIES, _NAMED_STORES, _TENSORS_AT_ONCE = 32, 1024, 256, 1024
_flat, _version = itertools.chain.from_iterable, operator.attrgetter("_version")


class DatasetStamp:
    """What a dataset is made of at one time. Graphs are looked at only ``in_memory``, as others are read anew anyway.

    It holds the objects themselves, since the ``id`` of one that is freed can return.
    """

    def __init__(self, dataset: Any, in_memory: bool) -> None:
        self.dataset, self.in_memory = dataset, in_memory
        self.length, self.outline = _length(dataset), list(_outline(dataset, in_memory))
        self.caches = [(part, part._data_list) for part in self.outline if isinstance(part, InMemoryDataset)]
        self.lists: List[Any] = []
        self.dicts: List[Dict[Any, Any]] = []
        self.tensors: List[Tensor] = []
        for part in self.outline:
            self._watch(part)
        self.items = list(self._items())
        self.counting = [tensor for tensor in self.tensors if not tensor.is_inference()]
        self.uncounted = [tensor for tensor in self.tensors if tensor.is_inference()]
        self.sampled = random.Random(0).sample(self.counting, min(len(self.counting), _SAMPLED_TENSORS))
        self.marks, self.checksum = self._marks(), _checksum(self.tensors)

    def _watch(self, item: Any) -> None:
        inside: Iterable[Any] = ()
        if isinstance(item, Tensor):
            if item.layout == torch.strided and not item.is_nested:  # Others can only be excluded fields.
                self.tensors.append(item)
        elif isinstance(item, BaseData):
            inside = vars(item).values()
        elif isinstance(item, BaseStorage):
            inside = [item._mapping]
        elif isinstance(item, dict):
            self.dicts.append(item)
            inside = item.values()
        elif isinstance(item, (list, tuple)):
            self.lists.append(item)
            inside = item if item and isinstance(item[0], BaseData) else ()
        for each in inside:
            self._watch(each)

    def _items(self) -> Iterator[Any]:
        """The last is the stamp's own, so that a comparison in pairs notices another length."""
        return itertools.chain(_flat(self.lists), _flat(map(dict.values, self.dicts)), [self.dicts])

    def _marks(self) -> List[Any]:
        # A write through NumPy or `.data` leaves the version as it is, but seldom spares most graphs.
        entries = [tensor.reshape(-1)[:: tensor.numel() // _SAMPLED_ENTRIES + 1] for tensor in self.sampled]
        indices = [part.tobytes() for part in self.outline if isinstance(part, np.ndarray)]
        names = list(_flat(self.dicts[:_NAMED_STORES]))  # All graphs have the fields of the first.
        return [sum(map(_version, self.counting)), _checksum([*entries, *self.uncounted]), indices, names]

    def same_outline(self) -> bool:
        """Whether it has the same length, parts and transforms. This takes no time."""
        return (
            self.length == _length(self.dataset)
            and _identical(list(_outline(self.dataset, self.in_memory)), self.outline)
            # Graphs that PyG has cached hide the store's own, until it drops them.
            and all(cache is None or cache is part._data_list for part, cache in self.caches if self.in_memory)
        )

    def holds(self, thorough: bool = False) -> bool:
        """Whether it has the same graphs, fields and tensor versions, and if ``thorough`` the same bytes."""
        return (
            self.same_outline()
            and all(map(operator.is_, self._items(), self.items))
            and self._marks() == self.marks
            and (not thorough or _checksum(self.tensors) == self.checksum)
        )


def _length(dataset: Any) -> Optional[int]:
    return None if isinstance(dataset, IterableDataset) else len(dataset)


def _outline(dataset: Any, in_memory: bool) -> Iterator[Any]:
    if in_memory:
        yield dataset
    if isinstance(dataset, Subset):
        yield dataset.indices
        yield from _outline(dataset.dataset, in_memory)
    elif isinstance(dataset, ConcatDataset):
        yield from _flat(_outline(part, in_memory) for part in dataset.datasets)
    elif isinstance(dataset, Dataset):
        names = ["transform", "_indices", *(["_data", "slices"] if in_memory else [])]
        yield from map(vars(dataset).get, names)


def _identical(found: Sequence[Any], held: Sequence[Any]) -> bool:
    return len(found) == len(held) and all(map(operator.is_, found, held))


@torch.no_grad()
def _checksum(tensors: Iterable[Tensor]) -> int:
    """Many are joined at a time, as a call costs more than a small tensor."""
    alike: Dict[Any, List[Tensor]] = {}
    for tensor in tensors:
        alike.setdefault((tensor.dtype, tensor.device), []).append(tensor)
    found = 0
    for group in alike.values():
        for first in range(0, len(group), _TENSORS_AT_ONCE):
            joined = torch.cat([tensor.reshape(-1) for tensor in group[first : first + _TENSORS_AT_ONCE]])
            found = zlib.crc32(bytes_of(joined), found)
    return found
