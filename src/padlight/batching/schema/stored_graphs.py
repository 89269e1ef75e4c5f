"""Where a dataset keeps its graphs: behind a ``Subset`` or ``ConcatDataset``, and in an ``InMemoryDataset``."""

import operator
from itertools import chain
from typing import Collection, Iterator, List, NamedTuple, Optional, Sequence, Sized, Tuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset
from torch_geometric.data import Dataset, InMemoryDataset
from torch_geometric.data.data import BaseData
from torch_geometric.data.storage import BaseStorage

from padlight import compat
from padlight.batching.schema.fingerprint import Fingerprint

_SCATTERED = 8  # The rows of graphs that lie this far apart on average are quicker to pick out than to read through.


class Selection(NamedTuple):
    """Some graphs of a dataset. For one of PyG's, ``indices`` are those of its ``get``. None stands for all."""

    dataset: object
    indices: Optional[np.ndarray]


def selections_of(dataset: object, ids: Optional[np.ndarray] = None) -> Iterator[Selection]:
    """Find the graphs at ``ids`` in the datasets that ``dataset`` is a view of."""
    if type(dataset) is Subset:
        indices = np.asarray(dataset.indices, np.int64)
        yield from selections_of(dataset.dataset, indices if ids is None else indices[ids])
    elif type(dataset) is ConcatDataset:
        ids = None if ids is None else ids % len(dataset)
        for part, start, end in zip(dataset.datasets, [0, *dataset.cumulative_sizes], dataset.cumulative_sizes):
            yield from selections_of(part, None if ids is None else ids[(start <= ids) & (ids < end)] - start)
    elif isinstance(dataset, Dataset):
        view = dataset.indices()
        indices = np.arange(view.start, view.stop, view.step) if isinstance(view, range) else np.asarray(view, np.int64)
        yield Selection(dataset, (indices if ids is None else indices[ids]) % max(dataset.len(), 1))
    else:
        yield Selection(dataset, ids)


def is_in_memory(dataset: object) -> bool:
    """Whether every read returns the same stored graph, so that one copy can serve all epochs."""
    if type(dataset) is Subset:
        return is_in_memory(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return all(map(is_in_memory, dataset.datasets))
    if isinstance(dataset, InMemoryDataset):
        stock = type(dataset).get is InMemoryDataset.get and type(dataset).__getitem__ is Dataset.__getitem__
        return stock and dataset.transform is None
    return type(dataset) in (list, tuple)


def outline_of(dataset: object) -> Fingerprint:
    """A fingerprint of a dataset's length, parts and transforms. It looks at no graph."""
    parts = list(_parts(dataset))
    length = None if isinstance(dataset, IterableDataset) else len(cast(Sized, dataset))
    return Fingerprint([length, *parts], unread=parts)


def _parts(dataset: object) -> Iterator[object]:
    if isinstance(dataset, Subset):
        yield from (dataset.indices, dataset.dataset, *_parts(dataset.dataset))
    elif isinstance(dataset, ConcatDataset):
        yield from chain(dataset.datasets, *map(_parts, dataset.datasets))
    elif isinstance(dataset, Dataset):
        yield from compat.view_settings_of(dataset)


def fingerprint_of(dataset: object, ids: Optional[np.ndarray], excluded: Collection[object]) -> Fingerprint:
    """A fingerprint of the graphs at ``ids``. Of those that are read anew in each pass, only the indices count."""
    found: List[object] = []
    for part, indices in selections_of(dataset, ids):
        found.append(indices if indices is None else indices.tobytes())
        if isinstance(part, InMemoryDataset) and is_in_memory(part):
            found.append(_stored(part, cast(np.ndarray, indices), excluded))
        elif type(part) in (list, tuple):
            graphs = cast(Sequence[object], part)
            found.append(graphs if indices is None else list(map(graphs.__getitem__, indices.tolist())))
    # A table copies the tensors of a list, but holds its arrays.
    return Fingerprint(found, excluded=excluded, by_place=[np.ndarray])


def rows_at(values: Tensor, dim: int, bounds: np.ndarray, indices: np.ndarray) -> Tensor:
    """The rows of the graphs at ``indices``, of a collated field. They are a view if the graphs are consecutive."""
    if (np.diff(indices) == 1).all():
        return values.narrow(dim, bounds[indices[0]], bounds[indices[-1] + 1] - bounds[indices[0]])
    rows = bounds[indices + 1] - bounds[indices]
    picked = (bounds[indices] - rows.cumsum() + rows).repeat(rows) + np.arange(rows.sum())
    return values.index_select(dim, torch.from_numpy(picked).to(values.device))


def _stored(dataset: InMemoryDataset, indices: np.ndarray, excluded: Collection[object]) -> List[object]:
    """What ``get`` makes the graphs at ``indices`` from, so that a short slice costs little."""
    whole, slices = compat.collated_storage_of(dataset)
    if whole is None or slices is None or not len(indices):
        return [whole, compat.cached_graphs_of(dataset)]
    span = np.arange(indices.min(), indices.max() + 1)
    read = indices if len(span) > _SCATTERED * len(indices) else span
    found: List[object] = [type(whole), departing_graphs(dataset, indices)]
    for store, own in compat.stores_with_slices(whole, slices):
        found.append(list(map(str, own)))
        for key, values, bounds, dim in _fields(whole, store, own):
            if key in excluded:
                continue
            if dim is not None:
                tensor, ends = cast(Tensor, values), cast(Tensor, bounds).cpu().numpy()
                parts = [rows_at(tensor, dim, ends, read), ends[read], ends[read + 1]]
                found.append([key, tensor.data_ptr(), Fingerprint(parts, by_place=()).value])
            elif type(values) is list and not isinstance(bounds, list):
                picked = values[span[0] : span[-1] + 1] if read is span else [values[i] for i in read.tolist()]
                found.append([key, picked])
            else:
                found.append([key, values, bounds])
    return found


def _fields(whole: BaseData, store: BaseStorage, slices: dict) -> Iterator[Tuple[str, object, object, Optional[int]]]:
    """Each collated field, its slices and, if it is a dense tensor, the dimension along which it was joined."""
    for key in (key for key in slices if key in store):
        values, bounds = store[key], slices[key]
        is_dense = type(values) is Tensor and values.layout == torch.strided and isinstance(bounds, Tensor)
        yield key, values, bounds, (whole.__cat_dim__(key, values, store) or 0) if is_dense else None
    counts = compat.collated_node_counts(store)
    if counts is not None:
        yield "num_nodes", counts, None, None


def departing_graphs(dataset: InMemoryDataset, indices: np.ndarray) -> List[BaseData]:
    """The graphs at ``indices`` that PyG has cached, unless all of them are just views of the collated fields.

    PyG goes on serving a cached graph after it, or a field of the store, has been replaced.
    """
    cache = compat.cached_graphs_of(dataset)
    cached = [index for index in indices.tolist() if cache[index] is not None] if cache else []
    if not cache or not cached:
        return []
    graphs, at = list(map(cache.__getitem__, cached)), np.array(cached)
    whole, slices = compat.collated_storage_of(dataset)
    if whole is None or slices is None or set(map(type, graphs)) != {type(whole)}:
        return graphs
    collated = compat.stores_with_slices(whole, slices)
    stores = compat.stores_of(graphs)
    if len(stores) != len(graphs) * len(collated):
        return graphs
    for place, (store, own) in enumerate(collated):
        held, fields = compat.fields_dicts_of(stores[place :: len(collated)]), list(_fields(whole, store, own))
        if list(chain.from_iterable(held)) != [field[0] for field in fields] * len(held):
            return graphs
        for key, values, bounds, dim in fields:
            column = list(map(operator.itemgetter(key), held))
            if dim is not None:
                is_same = _are_views(column, cast(Tensor, values), dim, cast(Tensor, bounds).cpu().numpy(), at)
            else:
                is_same = type(values) is list and all(map(operator.is_, column, map(values.__getitem__, cached)))
            if not is_same:
                return graphs
    return []


def _are_views(column: List[Tensor], values: Tensor, dim: int, bounds: np.ndarray, at: np.ndarray) -> bool:
    """Whether each tensor is the slice of ``values`` that belongs to its graph."""
    if set(map(type, column)) != {Tensor} or set(map(operator.attrgetter("dtype"), column)) != {values.dtype}:
        return False
    # With the start and the strides, the number of entries stands for the shape, which is slow to read.
    counts = (bounds[at + 1] - bounds[at]) * (values.numel() // max(values.size(dim), 1))
    if list(map(Tensor.numel, column)) != counts.tolist():
        return False
    starts = values.data_ptr() + bounds[at] * values.stride(dim) * values.element_size()
    is_placed = (np.array(list(map(Tensor.data_ptr, column))) == starts) | (counts == 0)
    return bool(is_placed.all()) and set(map(Tensor.stride, column)) == {values.stride()}
