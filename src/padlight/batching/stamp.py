"""Noticing that data has been edited since it was read.

``Stamp`` is the mechanism. ``DatasetStamp`` applies it to a dataset of many graphs, and ``GraphStamp`` to one large
graph.
"""

import itertools
import operator
from typing import Any, Dict, Iterable, Iterator, List, Sequence, Tuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex, Index
from torch_geometric.data.data import BaseData
from torch_geometric.data.storage import BaseStorage

from padlight import compat
from padlight.batching.schema.digest import digest_of

PLAIN_TYPES = (bool, int, float, str)
_SMALL_TENSOR = 1 << 14  # Tensors with fewer entries are joined, as a call would cost more than the copy.
_TENSORS_AT_ONCE = 1024
_GRID_WIDTH = 1021  # A prime, so that the rows of a field do not line up with it.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Stamp:
    """A record of the lists, dicts and tensors that can be reached from ``roots``, to compare them with later.

    It holds the objects themselves, since the ``id`` of one that is freed can return.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self.lists: List[Sequence[object]] = []
        self.dicts: List[Dict[Any, object]] = []
        self.tensors: List[Tensor] = []
        for root in roots:
            self._watch(root)
        self._held_items = list(self._items())
        self._held_values = self._values()

    def has_same_objects(self) -> bool:
        """Return whether every list and dict still holds the same objects. This reads no tensor."""
        # The first test is only the faster one. An equal number or string may be another object, as after pickling.
        return all(map(operator.is_, self._items(), self._held_items)) or all(
            map(_is_same, self._items(), self._held_items)
        )

    def has_same_values(self) -> bool:
        """Return whether all names, shapes and entries are the same. This reads every tensor."""
        return self._values() == self._held_values

    def _watch(self, item: object) -> None:
        """Add ``item`` and what it holds to the record. An object of an unknown kind counts by its identity alone."""
        inside: Iterable[object] = ()
        if isinstance(item, Tensor):
            if item.layout == torch.strided and not item.is_nested:  # Others can only be excluded fields.
                self.tensors.append(item)
        elif isinstance(item, BaseData):
            inside = vars(item).values()
        elif isinstance(item, BaseStorage):
            inside = [compat.fields_dict_of(item)]
        elif isinstance(item, dict):
            self.dicts.append(item)
            inside = item.values()
        elif isinstance(item, (list, tuple)):
            self.lists.append(item)
            inside = self._items_to_watch(item)
        for each in inside:
            self._watch(each)

    def _items_to_watch(self, items: Sequence[object]) -> Iterable[object]:
        """Return those items of a list whose insides matter too."""
        return (item for item in items if type(item) not in PLAIN_TYPES)

    def _items(self) -> Iterator[object]:
        """The last item is the stamp's own, so that a comparison in pairs notices another length."""
        flatten = itertools.chain.from_iterable
        return itertools.chain(flatten(self.lists), flatten(map(dict.values, self.dicts)), [self.dicts])

    def _values(self) -> List[object]:
        """Summarise what ``has_same_values`` compares."""
        names = list(itertools.chain.from_iterable(self.dicts))
        shapes = [size for tensor in self.tensors for size in tensor.shape]
        return [names, list(map(len, self.lists)), shapes, checksums(self.tensors)]


def _is_same(found: object, held: object) -> bool:
    return found is held or (type(found) in PLAIN_TYPES and type(found) is type(held) and found == held)


@torch.no_grad()
def checksums(tensors: Iterable[Tensor]) -> List[object]:
    """Return a few values that change with the entries of dense ``tensors``.

    A hash would be too slow for every epoch, and torch's version counter misses writes through NumPy or ``.data``.
    """
    found: List[object] = []
    small: Dict[Tuple[torch.dtype, torch.device], List[Tensor]] = {}
    for tensor in tensors:
        entries = (tensor.as_tensor() if isinstance(tensor, (Index, EdgeIndex)) else tensor).reshape(-1)
        if entries.numel() < _SMALL_TENSOR:
            small.setdefault((entries.dtype, entries.device), []).append(entries)
        else:
            found.append(_checksum(entries))
    for group in small.values():
        for first in range(0, len(group), _TENSORS_AT_ONCE):
            found.append(_checksum(torch.cat(group[first : first + _TENSORS_AT_ONCE])))
    return found


def _checksum(entries: Tensor) -> object:
    """Lay the bits of a vector out in a grid, and digest the sums of its rows and columns, so that order counts."""
    if not entries.numel():
        return entries.dtype
    words = entries.detach().contiguous().view(_WORDS[min(entries.element_size(), 8)])
    end = len(words) // _GRID_WIDTH * _GRID_WIDTH
    grid = words[:end].view(-1, _GRID_WIDTH)
    dtype = torch.int64 if words.dtype == torch.int64 else torch.int32
    return entries.dtype, entries.device, digest_of([grid.sum(0, dtype=dtype), grid.sum(1, dtype=dtype), words[end:]])
