"""Predictions without their padding."""

from typing import Any, Dict, NamedTuple, Optional, Sequence

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.data.data import BaseData

from padlight.batching.gather import padding_of
from padlight.batching.names import fields_of, store_of, suffixed
from padlight.batching.padding import axis_of_rows, unpad, without_padding_rows
from padlight.masking.running import Rows, current
from padlight.tracing.effects import on_host
from padlight.tracing.trees import map_leaves


class Predictions(NamedTuple):
    """Real rows only. ``index`` mirrors ``output``, and holds the dataset index of the graph behind each row."""

    output: Any
    index: Any  # type: ignore[assignment]


def collect(batches: Sequence[Any]) -> Predictions:
    """Join what ``trainer.predict`` returned for one loader, in input order.

    ``index`` is None after a hand-written ``predict_step``, and for a loader that is not padlight's.
    """
    if not batches:
        raise ValueError(f"collect got {batches!r}. Pass the list that trainer.predict returns.")
    if isinstance(batches[0], list) and batches[0] and isinstance(batches[0][0], Predictions):
        raise ValueError("collect got the predictions of several loaders. Call it on each loader's list.")
    if not isinstance(batches[0], Predictions):
        return Predictions(_concatenate(batches), None)
    return _in_input_order(*_concatenate(batches))


def without_padding(output: Any, batch: Any, levels: Dict[Any, str], with_index: bool) -> Any:
    """A predict step's ``output`` cut to its real rows. ``levels`` gives those known, by dict key or under None."""
    padding = padding_of(batch)
    if padding is None:
        return Predictions(output, None) if with_index else output

    def mark(part: Any, key: Any, level: Optional[str]) -> Any:
        if isinstance(part, dict) and part and all(inner in padding.layout.stores for inner in part):
            return {
                inner: mark(item, inner, level if store_of(level) == inner else None) for inner, item in part.items()
            }

        def rows(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor) or leaf.dim() == 0 or not padding.present:
                return leaf
            axis = level
            if axis is None or padding.sizes.get(axis) != len(leaf):
                what = "A prediction" if key is None else f"The prediction {key!r}"
                axis = axis_of_rows(padding, leaf, what, key if key in padding.layout.stores else None)
            return Rows(leaf, fields_of(batch)[suffixed(axis, "mask")], axis)

        return map_leaves(rows, part, lambda item: isinstance(item, BaseData))

    if isinstance(output, dict):
        return on_host(_cut, {key: mark(part, key, levels.get(key)) for key, part in output.items()}, with_index)
    return on_host(_cut, mark(output, None, levels.get(None)), with_index)


def _cut(marked: Any, with_index: bool) -> Any:
    state = current()
    assert state is not None and state.padding is not None and state.padding.ids is not None
    padding, ids = state.padding, state.padding.ids

    def is_leaf(item: Any) -> bool:
        """Counts a list with one host value for each graph slot, such as ``batch.smiles``."""
        if isinstance(item, list):
            return len(item) == padding.sizes["graph"] and not any(isinstance(part, Rows) for part in item)
        return isinstance(item, (Rows, BaseData))

    def real(leaf: Any) -> Any:
        if isinstance(leaf, Rows):
            return leaf.values[: padding.real(leaf.level)]
        if padding_of(leaf) is not None:
            return without_padding_rows(leaf)
        return leaf[: len(ids)] if isinstance(leaf, list) else leaf

    def index(leaf: Any) -> Optional[Tensor]:
        if isinstance(leaf, Rows):
            return torch.from_numpy(np.repeat(ids, padding.rows_per_graph(leaf.level)))
        return torch.tensor(ids) if isinstance(leaf, list) else None

    output = map_leaves(real, marked, is_leaf)
    return Predictions(output, map_leaves(index, marked, is_leaf)) if with_index else output


def _concatenate(parts: Sequence[Any]) -> Any:
    first = parts[0]
    if isinstance(first, Tensor):
        return torch.cat([torch.atleast_1d(part) for part in parts])
    if isinstance(first, dict):
        return {key: _concatenate([part[key] for part in parts]) for key in first}
    if isinstance(first, Batch):
        return [graph for part in parts for graph in (unpad(part) if padding_of(part) else part.to_data_list())]
    if isinstance(first, tuple) or (isinstance(first, list) and first and isinstance(first[0], Tensor)):
        return tuple(_concatenate(column) for column in zip(*parts))
    if isinstance(first, list):
        return [item for part in parts for item in part]
    return None if first is None else list(parts)


def _in_input_order(output: Any, index: Any) -> Predictions:
    if isinstance(index, dict):
        parts = {key: _in_input_order(output[key], index[key]) for key in index}
        return Predictions({k: part.output for k, part in parts.items()}, {k: part.index for k, part in parts.items()})
    if isinstance(index, tuple):
        return Predictions(*zip(*map(_in_input_order, output, index)))
    if index is None:
        return Predictions(output, None)
    index, order = index.sort(stable=True)
    return Predictions(output[order] if isinstance(output, Tensor) else [output[i] for i in order.tolist()], index)
