"""Undoing what a transform, or a dataset's own code, writes to the stored graphs while padlight reads ahead."""

import copy
import functools
import itertools
import logging
import operator
import sysconfig
from contextlib import contextmanager, suppress
from types import FunctionType, MethodType, ModuleType
from typing import Callable, Dict, Iterable, Iterator, List, Mapping, Set, Sized, Tuple, TypeVar, Union

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, Sampler
from torch_geometric.data import InMemoryDataset
from torch_geometric.data.data import BaseData

from padlight import compat
from padlight.batching.planning.memory import machine_memory
from padlight.batching.schema.digest import Array, bytes_of
from padlight.batching.schema.fingerprint import Fingerprint
from padlight.batching.schema.stored_graphs import departing_graphs, is_in_memory
from padlight.utils.randomness import rewinding

_SHARE_OF_MEMORY = 1 / 8
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PASSED_OVER = (type(None), int, float, str, bytes, type, ModuleType, logging.Logger)
_DATA = (BaseData, Tensor, np.ndarray)
_Read = TypeVar("_Read")


def in_place_error(name: str, problem: str = "set-up cannot undo its own reads. Load the dataset again") -> ValueError:
    return ValueError(
        f"Reading {name} changes the graphs that it stores, as a transform does that works in place, and {problem}. "
        "Let the transform or __getitem__ start with `data = data.clone()`, or make the change once, before training."
    )


class Snapshot:
    """The graphs, tensors and arrays that can be reached from ``roots``, and the containers around them.

    Tensors and arrays are copied if ``copies``, up to a share of the machine's memory.

    Attributes:
        has_iterators: Whether an iterator or an open file is among them, which cannot be put back.
    """

    def __init__(self, roots: Iterable[object], copies: bool = True) -> None:
        self.has_iterators = False
        self._rewinds: List[Callable[[], object]] = []
        self._data: List[object] = []
        self._containers: List[Tuple[Union[list, dict, set], Union[list, dict, set]]] = []
        self._copies: List[Tuple[Array, Array, Array]] = []  # The original, a view of it as it was, and a copy.
        self._uncopied: List[Array] = []
        self._room = machine_memory() * _SHARE_OF_MEMORY
        self._makes_copies = copies
        waiting = list(roots)
        sized = [root for root in waiting if isinstance(root, Sized) and not isinstance(root, IterableDataset)]
        self._length = min(map(len, sized), default=np.inf)
        self._seen: Dict[int, object] = {}
        self._fields: Set[int] = set()  # Those that are in `_data` with their graphs, which is faster to read.
        while waiting:
            item = waiting.pop()
            if not isinstance(item, _PASSED_OVER) and id(item) not in self._seen:
                self._seen[id(item)] = item
                waiting += self._keep(item)
        self._before = self._fingerprint()
        self._uncopied_before = Fingerprint(self._uncopied if copies else ())

    def is_altered(self) -> bool:
        """Whether stored values have changed. A cache that has grown is no change."""
        return self._fingerprint() != self._before

    def is_beyond_repair(self) -> bool:
        """Whether values have changed that there was no room to copy."""
        return Fingerprint(self._uncopied) != self._uncopied_before

    def restore(self) -> None:
        """Put back the containers too, since one may record which graphs have been transformed."""
        for rewind in self._rewinds:
            rewind()
        for container, items in self._containers:
            if isinstance(container, list):
                container[:] = items
            elif len(container) != len(items) or not all(map(operator.is_, _entries(container), _entries(items))):
                container.clear()
                container.update(items)
        for original, view, values in self._copies:
            if isinstance(original, Tensor) and isinstance(view, Tensor) and not original.is_set_to(view):
                original.data = view
            if not np.array_equal(bytes_of(view), bytes_of(values)):
                with torch.inference_mode():
                    view[...] = values  # type: ignore[assignment]

    def _fingerprint(self) -> Fingerprint:
        return Fingerprint(self._data, self._uncopied, by_place=[Tensor, np.ndarray] * self._makes_copies)

    def _keep(self, item: object) -> Iterable[object]:
        """Note ``item``, and return what it holds."""
        if isinstance(item, (Tensor, np.ndarray)):
            self._keep_entries(item)
            return item.flat if isinstance(item, np.ndarray) and item.dtype == object else ()
        if isinstance(item, (list, dict, set)):
            inside = list(_entries(item))
            if type(item) in (list, dict, set) or (isinstance(item, dict) and type(item).__module__ == "collections"):
                self._containers.append((item, dict(item) if isinstance(item, dict) else inside))
            # One that has an entry for every graph is the dataset's storage. A shorter one may be a cache.
            if len(inside) >= self._length and all(isinstance(each, _DATA) for each in inside):
                self._data.append(item)
            return inside
        if isinstance(item, tuple):
            return item
        if isinstance(item, (FunctionType, MethodType, functools.partial)):
            return _named_by(item)
        if isinstance(item, BaseData):
            self._data.append(item)
            self._fields.update(id(value) for own in compat.fields_dicts_of(item.stores) for value in own.values())
        self._rewinds += filter(None, [rewinding(item)])
        self.has_iterators |= hasattr(type(item), "__next__")
        try:
            inside = [object.__getattribute__(item, "__dict__")]
        except AttributeError:
            return ()
        if isinstance(item, InMemoryDataset) and compat.cached_graphs_of(item):  # Mostly views of what it stores.
            self._seen[id(compat.cached_graphs_of(item))] = compat.cached_graphs_of(item)
            inside += departing_graphs(item, np.arange(item.len()))
        if isinstance(item, (Dataset, Sampler)) or hasattr(type(item), "__getitem__") or callable(item):
            kind: type = type(item)
            inside += _methods_of(kind)
        return inside

    def _keep_entries(self, values: Array) -> None:
        if isinstance(values, np.ndarray):
            size = values.nbytes * (values.flags.writeable and not values.dtype.hasobject)
        elif values.layout != torch.strided or values.is_nested or values.is_meta or torch.nn.parameter.is_lazy(values):
            size = 0
        else:
            size = values.numel() * values.element_size()
        if size > self._room:
            self._uncopied.append(values)
        elif size:
            self._room -= size
            self._data += [values] * (id(values) not in self._fields)
            if self._makes_copies:
                view = values.detach() if isinstance(values, Tensor) else values
                self._copies.append((values, view, view.clone() if isinstance(view, Tensor) else np.array(view)))


def _entries(container: Union[list, dict, set]) -> Iterable[object]:
    return container.values() if isinstance(container, dict) else container


@functools.lru_cache(maxsize=64)  # Every graph has the same class.
def _methods_of(kind: type) -> List[object]:
    members = itertools.chain.from_iterable(vars(base).values() for base in kind.__mro__)
    return [each for each in members if isinstance(each, FunctionType) and _is_users(each)]


def _is_users(function: FunctionType) -> bool:
    return not function.__code__.co_filename.startswith(_LIBRARIES)


def _named_by(function: Union[FunctionType, MethodType, functools.partial]) -> Iterator[object]:
    """What a function can reach beside its arguments. A library's globals hold no dataset."""
    if isinstance(function, functools.partial):
        yield from (function.func, function.args, function.keywords)
    elif isinstance(function, MethodType):
        yield from (function.__self__, function.__func__)
    else:
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # It is still empty.
                yield cell.cell_contents
        if _is_users(function):
            yield from map(function.__globals__.get, function.__code__.co_names)


@contextmanager
def undoing_writes(datasets: Mapping[str, object], empties_caches: bool = False) -> Iterator[Snapshot]:
    """Leave the named ``datasets`` as they were, after reads that stock PyG would not make.

    A cache that has grown stays, unless stored values have changed too or ``empties_caches``.
    """
    lazy = {name: dataset for name, dataset in datasets.items() if not is_in_memory(dataset)}
    snapshot = Snapshot(lazy.values())
    try:
        yield snapshot
    except BaseException:
        snapshot.restore()  # A graph that has been cached since may have been written to.
        raise
    else:
        if empties_caches or snapshot.is_altered():
            snapshot.restore()
    finally:
        if snapshot.is_beyond_repair():
            raise in_place_error(" or ".join(lazy))


def peek(name: str, graphs: object, read: Callable[[], _Read]) -> _Read:
    """Return what ``read`` takes from ``graphs``. If those are a dataset, it is left as it was."""
    is_dataset = hasattr(graphs, "__getitem__") and not isinstance(graphs, BaseData)
    with undoing_writes({name: graphs} if is_dataset else {}) as snapshot:
        found = read()
        return copy.deepcopy(found) if snapshot.is_altered() else found
