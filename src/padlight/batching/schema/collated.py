"""A table over the tensors that an ``InMemoryDataset`` has concatenated already, instead of a copy of each graph."""

import copy
from dataclasses import replace
from typing import Any, Collection, Optional

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, InMemoryDataset

from padlight import compat
from padlight.batching.schema.table import OBJECT, TENSOR, Column, Table
from padlight.batching.schema.tabulate import degrees_of, ranges_of, tabulate

_SAMPLE = 16


def collated_table(dataset: Any, name: str, exclude_keys: Collection[Any]) -> Optional[Table]:
    """What ``tabulate`` gives for all graphs of a dataset in memory. None unless they are plain ``Data``."""
    if not isinstance(dataset, InMemoryDataset) or len(dataset) <= _SAMPLE:
        return None
    storage: Any = compat.collated_storage_of(dataset)
    store, slices = storage
    if type(store) is not Data or not isinstance(slices, dict) or _has_stale_graphs(dataset, store):
        return None
    picked, reader = np.linspace(0, len(dataset) - 1, _SAMPLE).astype(int), copy.copy(dataset)
    sample = tabulate([reader[index] for index in picked.tolist()], name, picked.tolist(), exclude_keys)
    if any(key not in store for key in sample.columns):  # Entries of a dict, a list or a sparse matrix.
        return None
    indices = np.asarray(dataset.indices()) % dataset.len()
    columns = {key: _column(store[key], slices[key], indices, like) for key, like in sample.columns.items()}
    counted = next((key for key in ("x", "pos") if key in columns), None)
    if counted is None or "num_nodes" in store or None in columns.values() or any("batch" in key for key in columns):
        return None
    num_nodes, whole = columns[counted].rows, {}  # type: ignore[union-attr]
    for key, column in columns.items():
        assert column is not None
        is_shifted = column.spec.kind == TENSOR and store.__inc__(key, store[key]) != 0
        whole[key] = replace(column, steps=num_nodes[:, None] * int(is_shifted))
    edges = whole.get("edge_index")
    degrees = degrees_of(edges) if edges and edges.spec.shape == (2,) and len(edges.values) else 0 * num_nodes
    table = replace(sample, ids=np.arange(len(indices)), num_nodes=num_nodes.copy(), columns=whole, degrees=degrees)
    pairs = [(num_nodes, sample.num_nodes), (degrees, sample.degrees)]
    for key, like in sample.columns.items():
        pairs += [(whole[key].rows, like.rows), (whole[key].steps, like.steps)]
    return table if all(np.array_equal(found[picked], expected) for found, expected in pairs) else None


def _column(values: Any, slices: Any, indices: np.ndarray, like: Column) -> Optional[Column]:
    zeros = np.zeros((len(indices), 1), np.int64)
    if like.spec.kind == OBJECT and isinstance(values, list) and all(type(value) is str for value in values):
        return Column(like.spec, zeros[:, 0] + 1, zeros, zeros, zeros, [values[index] for index in indices.tolist()])
    if (
        like.spec.kind != TENSOR
        or like.spec.dim is None
        or type(values) is not Tensor
        or not isinstance(slices, Tensor)
    ):
        return None
    bounds, joined = slices.cpu().numpy(), values.detach().cpu().movedim(like.spec.dim, 0)
    rows = np.diff(bounds)[indices]
    if (np.diff(indices) == 1).all():
        joined = joined[bounds[indices[0]] : bounds[indices[-1] + 1]]
    else:
        joined = joined[torch.from_numpy((bounds[indices] - rows.cumsum() + rows).repeat(rows) + np.arange(rows.sum()))]
    # Indices are copied, as an edit during a pass could break the bounds that a traced step relies on.
    joined = joined.clone(memory_format=torch.contiguous_format) if like.steps.any() else joined.contiguous()
    return Column(like.spec, rows, zeros, *ranges_of(joined, rows, 1), joined)


def _has_stale_graphs(dataset: InMemoryDataset, store: Data) -> bool:
    """PyG goes on serving a graph that it has cached, even after a field of the store has been replaced."""
    places = {key: _place(value) for key, value in store.items()}
    cached = (graph for graph in compat.cached_graphs_of(dataset) or () if graph is not None)
    return any({key: _place(value) for key, value in graph.items()} != places for graph in cached)


def _place(value: Any) -> Optional[int]:
    return value.untyped_storage().data_ptr() if isinstance(value, Tensor) and value.layout == torch.strided else None
