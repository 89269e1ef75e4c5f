"""The one test of whether data has changed in this process. ``digest.py`` has the texts that checkpoints store."""

import hashlib
import marshal
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Callable, Collection, Iterable, Iterator, List, Mapping, Optional, Sequence, Set, Union, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch_geometric.data.data import BaseData, Data
from torch_geometric.data.storage import BaseStorage

from padlight import compat
from padlight.batching.schema.digest import Array, bytes_of, pieces_of

try:
    from xxhash import xxh3_128 as _hash
except ImportError:  # PyG installs it from 2.7 on.
    _hash = hashlib.sha1  # type: ignore[assignment, misc]

_PLAIN = (type(None), bool, int, float, str, bytes)
# What is copied into one buffer, to spare a call for each tensor. Torch joins more in threads, at a call for each.
_JOINED_BYTES = 3 << 15
_THREADED_ENTRIES = 1 << 21
_USUAL_DEPTH = 16  # Containers that lie deeper may hold themselves.


class Fingerprint:
    """A hash of every name, size and byte in nested graphs, containers, tensors and arrays. Compare two with ``==``.

    It reads all the bytes, since torch's version counter misses a write through NumPy or ``.data``. Any other object
    counts by its identity, because batches hold that object itself.

    Args:
        root: The data.
        unread: Objects in it of which only the identity, shape and dtype count.
        excluded: Names of fields that do not count.
        by_place: The kinds of arrays of which an equal copy differs, as it must for whoever keeps the original.
        look_into: Returns what to read in place of an object of another kind, or that object.
    """

    def __init__(
        self,
        root: object,
        unread: Iterable[object] = (),
        excluded: Collection[object] = (),
        by_place: Collection[type] = (Tensor, np.ndarray),
        look_into: Optional[Callable[[object], object]] = None,
    ) -> None:
        reader = _Reader(set(map(id, unread)), excluded, by_place, look_into)
        with torch.no_grad():
            reader.read([root], 0)
        self.value = reader.hash.digest()
        self._identified = reader.identified  # The id of an object that is freed can return.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self.value == other.value


class _Reader:
    """Reads many objects of one kind at a time, such as one field of all graphs, so that the loops run in C."""

    def __init__(
        self,
        unread: Set[int],
        excluded: Collection[object],
        by_place: Collection[type],
        look_into: Optional[Callable[[object], object]],
    ) -> None:
        self.unread = unread
        self.excluded = excluded
        self.by_place = by_place
        self.look_into = look_into
        self.hash = _hash()
        self.identified: List[object] = []
        self.seen: Set[int] = set()

    def read(self, items: Sequence[object], depth: int) -> None:
        kinds = list(map(type, items))
        if not kinds:
            return
        kind = kinds[0]
        if kinds.count(kind) < len(kinds):
            self._numbers(map(id, kinds))
            for each in dict.fromkeys(kinds):
                self.read([item for item in items if type(item) is each], depth)
            return
        self._plain([id(kind), len(items)])
        if kind in _PLAIN:
            self._plain(list(items))
            return
        if depth > _USUAL_DEPTH:
            items = [item for item in items if id(item) not in self.seen]
            self.seen.update(map(id, items))
        if self.unread and not self.unread.isdisjoint(map(id, items)):
            self._plain([id(item) in self.unread for item in items])
            for item in (item for item in items if id(item) in self.unread):
                self._identify([item])
                self._plain(repr([getattr(item, name, None) for name in ("shape", "dtype")]))
            items = [item for item in items if id(item) not in self.unread]
        if items:
            self._read_kind(kind, items, depth + 1)

    def _read_kind(self, kind: type, items: Sequence[object], depth: int) -> None:
        if issubclass(kind, Tensor):
            self._tensors(cast(Sequence[Tensor], items))
        elif kind is Data:  # It keeps nothing beside its store.
            self._dicts(compat.fields_dicts_of(compat.stores_of(cast(Sequence[Data], items))), depth, self.excluded)
        elif issubclass(kind, BaseData):
            self._dicts(list(map(vars, items)), depth)
        elif issubclass(kind, BaseStorage):
            self._dicts(compat.fields_dicts_of(items), depth, self.excluded)
        elif issubclass(kind, Mapping):
            mappings = cast(Sequence[dict], items)
            self._dicts(mappings if kind is dict else list(map(dict, mappings)), depth)
        elif issubclass(kind, (list, tuple)):
            lists = cast(Sequence[Sequence[object]], items)
            lengths = list(map(len, lists))
            self._plain(lengths)
            self._columns(list(chain.from_iterable(lists)), lengths[0] if len(set(lengths)) == 1 else 1, depth)
        elif issubclass(kind, np.ndarray):
            self._arrays(cast(Sequence[np.ndarray], items), depth)
        elif issubclass(kind, np.generic):
            self._arrays(list(map(np.asarray, items)), depth, are_copies=True)
        elif issubclass(kind, (*_PLAIN, complex, range)):
            self._plain(list(map(repr, items)))
        else:
            insides = items if self.look_into is None else list(map(self.look_into, items))
            self._identify(items)
            self.read([inside for inside, item in zip(insides, items) if inside is not item], depth)

    def _dicts(self, dicts: Sequence[dict], depth: int, excluded: Collection[object] = ()) -> None:
        names, keys = list(dicts[0]), list(chain.from_iterable(dicts))
        if keys == names * len(dicts) and len(set(map(len, dicts))) == 1:
            self.read(names, depth)
            values = list(chain.from_iterable(map(dict.values, dicts)))
            for place, name in enumerate(names):
                if name not in excluded:
                    self.read(values[place :: len(names)], depth)
            return
        self._plain(list(map(len, dicts)))
        self.read(keys, depth)
        by_name: dict = {key: [] for key in keys}
        for name, value in chain.from_iterable(map(dict.items, dicts)):
            by_name[name].append(value)
        for name, values in by_name.items():
            if name not in excluded:
                self.read(values, depth)

    def _columns(self, entries: List[object], width: int, depth: int) -> None:
        """Read the ``entries`` of lists of one ``width``: place by place if they are many and short."""
        width = width if width * width < len(entries) else 1
        for place in range(width):
            self.read(entries[place::width], depth)

    def _tensors(self, tensors: Sequence[Tensor]) -> None:
        if type(tensors[0]) is not Tensor:
            tensors = list(map(compat.plain_tensor, tensors))
        try:
            sizes = np.fromiter(map(compat.bytes_in, tensors), np.int64, len(tensors))
            self._plain([sizes.tobytes(), list(map(Tensor.data_ptr, tensors)) if Tensor in self.by_place else None])
            widths = tensors[int(sizes.argmax())].shape[1:], tensors[int(sizes.argmin())].shape[1:]
        except (RuntimeError, ValueError):  # One is not dense, or has no shape yet.
            for tensor in tensors:
                self._tensor(tensor)
            return
        # Torch joins fastest along the first dimension. If another one varies, only tensors of one size are joined.
        ends = np.flatnonzero(np.diff(sizes.cumsum() // _JOINED_BYTES))
        if widths[0] != widths[1]:
            order = sizes.argsort(kind="stable")
            tensors, sizes = list(map(tensors.__getitem__, order.tolist())), sizes[order]
            ends = np.flatnonzero(np.diff(sizes.cumsum() // _JOINED_BYTES) | np.diff(sizes))
        starts = [0, *(ends + 1).tolist()]
        groups = [list(tensors[start:end]) for start, end in zip(starts, [*starts[1:], None])]
        with torch.inference_mode():
            forms = list(map(self._joined, groups, np.add.reduceat(sizes, starts).tolist()))
        self._plain(forms)
        for tensor in chain.from_iterable(group for group, form in zip(groups, forms) if form is None):
            self._tensor(tensor)

    def _joined(self, group: List[Tensor], size: int) -> Optional[tuple]:
        """Read dense tensors of ``size`` bytes that differ in their rows only. Returns None if these are not such.

        With the bytes of each, the result stands for their shapes, which are slow to read.
        """
        if len(group) == 1 or size > 2 * _JOINED_BYTES:
            return None
        try:
            first = tuple(group[0].shape)
            joined = torch.cat(group) if first else torch.stack(group)
            entries = bytes_of(joined)
        except (RuntimeError, IndexError):  # They differ in more, or are sparse.
            return None
        if len(entries) != size:  # Joining has widened a dtype.
            return None
        self.hash.update(entries)
        return str(joined.dtype), tuple(joined.shape), first

    def _tensor(self, tensor: Tensor) -> None:
        if is_lazy(tensor) or tensor.is_nested or tensor.is_meta or tensor.is_quantized:  # No batch has such a field.
            self._identify([tensor])
        elif tensor.layout != torch.strided:
            entries = (tensor if tensor.is_sparse else tensor.to_sparse_coo()).coalesce()
            parts = Fingerprint([entries.indices(), entries.values()], by_place=())
            self._plain([str(tensor.layout), list(tensor.shape), parts.value])
        else:
            place = tensor.data_ptr() if Tensor in self.by_place else None
            self._plain([str(tensor.dtype), list(tensor.shape), place])
            self._entries(tensor, tensor.numel())

    def _arrays(self, arrays: Sequence[np.ndarray], depth: int, are_copies: bool = False) -> None:
        if np.ndarray in self.by_place and not are_copies:
            self._numbers(map(id, arrays))
        self._plain([(array.dtype.str, array.shape) for array in arrays])
        for array in arrays:
            if array.dtype.hasobject:
                self.read(array.ravel().tolist(), depth)
            elif array.nbytes < _JOINED_BYTES:
                self.hash.update(array.tobytes())
            else:
                self._entries(array, array.size)

    def _entries(self, values: Array, count: int) -> None:
        def hashed(piece: Array) -> bytes:
            return _hash(bytes_of(piece)).digest()

        pieces: Iterator[Array] = pieces_of(values)
        if count < _THREADED_ENTRIES or torch.get_num_threads() == 1:
            self._plain(list(map(hashed, pieces)))
            return
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            self._plain(list(threads.map(hashed, pieces)))

    def _identify(self, items: Sequence[object]) -> None:
        self.identified += items
        self._numbers(map(id, items))

    def _numbers(self, numbers: Iterable[int]) -> None:
        self.hash.update(np.fromiter(numbers, np.uint64).data)

    def _plain(self, value: Union[str, list]) -> None:
        self.hash.update(marshal.dumps(value, 2))  # Later versions write an object otherwise if it is shared.
