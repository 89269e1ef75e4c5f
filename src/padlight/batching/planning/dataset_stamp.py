"""Noticing that a dataset has been changed, at a small part of the cost of reading it."""

import itertools
import operator
import random
from typing import Any, Iterable, Iterator, List, Optional, Sequence

import numpy as np
from torch.utils.data import ConcatDataset, IterableDataset, Subset
from torch_geometric.data import Dataset, InMemoryDataset

from padlight import compat
from padlight.batching.schema.nesting import graphs_in
from padlight.batching.stamp import Stamp, checksums

_SAMPLED_TENSORS = 32
_SAMPLED_ENTRIES = 1024
_NAMED_STORES = 256
_MOST_PARTS = 16  # A tuple shows a graph among so many entries.


class DatasetStamp(Stamp):
    """A stamp of a dataset, with checks that are cheap enough for every pass over it.

    The graphs are watched only if they are ``in_memory``, as those of other datasets are read anew in each pass.
    """

    def __init__(self, dataset: Any, in_memory: bool) -> None:
        self.dataset = dataset
        self.in_memory = in_memory
        self._length = _length(dataset)
        self._outline = list(_outline(dataset, in_memory))
        super().__init__(self._outline)
        stored = [part for part in self._outline if isinstance(part, InMemoryDataset)]
        self._caches = [(part, compat.cached_graphs_of(part)) for part in stored]
        self._versioned = [tensor for tensor in self.tensors if not tensor.is_inference()]
        self._unversioned = [tensor for tensor in self.tensors if tensor.is_inference()]
        self._sampled = random.Random(0).sample(self._versioned, min(len(self._versioned), _SAMPLED_TENSORS))
        self._held_spot_checks = self._spot_checks()

    def has_same_outline(self) -> bool:
        """Return whether the dataset has the same length, parts and transforms. This looks at no graph."""
        outline = list(_outline(self.dataset, self.in_memory))
        return (
            self._length == _length(self.dataset)
            and len(outline) == len(self._outline)
            and all(map(operator.is_, outline, self._outline))
            # Graphs that PyG has cached hide the store's own, until it drops them.
            and all(cache is None or cache is compat.cached_graphs_of(part) for part, cache in self._caches)
        )

    def is_current(self, thorough: bool = False) -> bool:
        """Return whether it has the same graphs, fields and tensor versions, and if ``thorough`` the same entries."""
        return (
            self.has_same_outline()
            and self.has_same_objects()
            and self._spot_checks() == self._held_spot_checks
            and (not thorough or self.has_same_values())
        )

    def _items_to_watch(self, items: Sequence[object]) -> Iterable[object]:
        # Any other list holds indices or Python objects, which batches do not copy.
        return items if graphs_in(list(items[:_MOST_PARTS])) else ()

    def _spot_checks(self) -> List[object]:
        # A write through NumPy or `.data` leaves the version as it is, but seldom spares most graphs.
        entries = [tensor.reshape(-1)[:: tensor.numel() // _SAMPLED_ENTRIES + 1] for tensor in self._sampled]
        indices = [part.tobytes() for part in self._outline if isinstance(part, np.ndarray)]
        names = list(itertools.chain(*self.dicts[:_NAMED_STORES]))  # All graphs have the fields of the first.
        return [compat.total_version(self._versioned), checksums([*entries, *self._unversioned]), indices, names]


def _length(dataset: Any) -> Optional[int]:
    return None if isinstance(dataset, IterableDataset) else len(dataset)


def _outline(dataset: Any, in_memory: bool) -> Iterator[object]:
    """Yield the few objects that make up a dataset, looking through ``Subset`` and ``ConcatDataset``."""
    if in_memory:
        yield dataset
    if isinstance(dataset, Subset):
        yield dataset.indices
        yield from _outline(dataset.dataset, in_memory)
    elif isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            yield from _outline(part, in_memory)
    elif isinstance(dataset, Dataset):
        yield from compat.view_settings_of(dataset)
        if in_memory:
            yield from compat.collated_storage_of(dataset)
