"""A table over the tensors that an ``InMemoryDataset`` has concatenated already, instead of a copy of each graph."""

from dataclasses import replace
from typing import Any, Collection, Optional

import numpy as np
from torch import Tensor
from torch_geometric.data import Data, InMemoryDataset
from torch_geometric.data.storage import N_KEYS

from padlight import compat
from padlight.batching.schema.stored_graphs import departing_graphs, rows_at, selections_of
from padlight.batching.schema.table import OBJECT, TENSOR, Column, Table
from padlight.batching.schema.tabulate import degrees_of, ranges_of, tabulate


def collated_table(dataset: object, name: str, exclude_keys: Collection[Any]) -> Optional[Table]:
    """What ``tabulate`` gives for all graphs of a dataset in memory. None unless they are plain ``Data``."""
    (stored, indices), *others = selections_of(dataset)
    if others or not isinstance(stored, InMemoryDataset) or indices is None or not len(indices):
        return None
    store, slices = compat.collated_storage_of(stored)
    if store is None or type(store) is not Data or not slices or departing_graphs(stored, indices):
        return None
    # The rows of one tensor all have its dtype and width, so any graph shows them.
    first = tabulate([compat.with_own_cache(stored).get(int(indices[0]))], name, None, exclude_keys)
    if any(key not in store for key in first.columns):  # Entries of a dict, a list or a sparse matrix.
        return None
    columns = {key: _column(store[key], slices[key], indices, like) for key, like in first.columns.items()}
    counted = columns.get(next((key for key in slices if key in N_KEYS and key in store), ""))  # As PyG counts.
    if counted is None or counted.spec.kind != TENSOR or "num_nodes" in store:
        return None
    whole = {}
    for key, column in columns.items():
        if column is None or "batch" in key:
            return None
        is_shifted = column.spec.kind == TENSOR and store.__inc__(key, store[key]) != 0
        # Indices are copied, as an edit during a pass could break the bounds that a traced step relies on.
        values = column.values.clone() if is_shifted else column.values
        whole[key] = replace(column, steps=counted.rows[:, None] * int(is_shifted), values=values)
    edges = whole.get("edge_index")
    degrees = degrees_of(edges) if edges and edges.spec.shape == (2,) and len(edges.values) else 0 * counted.rows
    return replace(first, ids=np.arange(len(indices)), num_nodes=counted.rows.copy(), columns=whole, degrees=degrees)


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
    bounds = slices.cpu().numpy()
    rows = np.diff(bounds)[indices]
    joined = rows_at(values.detach().cpu().movedim(like.spec.dim, 0), 0, bounds, indices).contiguous()
    return Column(like.spec, rows, zeros, *ranges_of(joined, rows, 1), joined)
