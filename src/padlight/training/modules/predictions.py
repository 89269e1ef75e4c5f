"""Predictions, with the graph or seed behind each row."""

from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple, Union

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.data.data import BaseData

from padlight.batching.pad import unpad
from padlight.batching.padding.metadata import SEED_ROWS, Padding, padding_of
from padlight.batching.schema.field_names import base_name, fields_of, in_part, store_of, typed_name
from padlight.batching.schema.trees import map_leaves, members_of
from padlight.lowering.counts import identical
from padlight.masking.running import current, expand_rows
from padlight.training.modules.node_pairs import holds_node_pairs, joined_node_pairs


class Predictions(NamedTuple):
    """Real rows only. ``index`` mirrors ``output``, and holds the dataset index of the graph behind each row."""

    output: Any
    index: Any  # type: ignore[assignment]


class SeedPredictions(NamedTuple):
    """Of one large graph. ``index`` holds node ids, or for links the ``places``: those of the rows in the input."""

    output: Any
    index: Any  # type: ignore[assignment]
    places: Any


def collect(batches: Sequence[Any]) -> Predictions:
    """Join what ``trainer.predict`` returned for one loader, in the order of the dataset.

    Args:
        batches: The list that ``trainer.predict`` returned.

    Returns:
        ``output``, of shape ``[num_rows, *]``, and ``index``, of shape ``[num_rows]``, which has the dataset index of
        the graph behind each row. Both are dicts if ``forward`` returns a dict. ``index`` is None after a
        hand-written ``predict_step``, and for a loader that is not padlight's. If such a step returns pairs of its
        batch's nodes, of shape ``[2, *]``, they are joined side by side, with the nodes numbered through all batches.

    Raises:
        ValueError: If an entry cannot be joined. The message names it.

    Examples:
        >>> import lightning as L, padlight, torch
        >>> from torch_geometric.data import Data
        >>> edges = torch.tensor([[0, 1], [1, 0]])
        >>> graphs = [Data(x=torch.ones(n, 3), edge_index=edges, y=torch.ones(1, 1)) for n in (2, 3, 4)]
        >>> from torch_geometric.nn import GCN
        >>> target = padlight.Target("y", "graph", torch.nn.MSELoss())
        >>> task = padlight.GraphTask(GCN(3, 8, 1, out_channels=1), target, pool="mean")
        >>> trainer = L.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
        >>> found = padlight.collect(trainer.predict(task, padlight.PaddedDataModule(pred_dataset=graphs)))
        >>> found.output.shape, found.index
        (torch.Size([3, 1]), tensor([0, 1, 2]))
    """
    if not batches:
        raise ValueError(f"collect got {batches!r}. Pass the list that trainer.predict returns.")
    if isinstance(batches[0], list) and batches[0] and isinstance(batches[0][0], (Predictions, SeedPredictions)):
        raise ValueError("collect got the predictions of several loaders. Call it on each loader's list.")
    if isinstance(batches[0], SeedPredictions):
        output, index, places = map(_concatenate, zip(*batches))
        return Predictions(_in_input_order(output, places).output, _in_input_order(index, places).output)
    if not isinstance(batches[0], Predictions):
        return Predictions(_concatenate(batches), None)
    return _in_input_order(*map(_concatenate, zip(*batches)))


class _Rows(NamedTuple):
    values: Tensor
    axes: List[str]  # Those that it may lie along.
    level: Optional[str]  # The one that a target suggests.
    what: str


class _Candidates:
    """The index of some rows under each axis that has as many. ``collect`` takes the axis that fits all batches."""

    def __init__(self, rows: _Rows, by_axis: Dict[str, Tensor]) -> None:
        self.what = rows.what
        self.level = rows.level
        self.by_axis = by_axis


def with_rows_known(output: Any, levels: Dict[Any, str], with_index: bool) -> Any:
    """A predict step's ``output`` with its index, and for one large graph cut to its seeds.

    ``levels`` gives those known, by dict key or under None.
    """
    batch = current().batch  # type: ignore[union-attr]
    padding = padding_of(batch)
    if padding is None:
        return Predictions(output, None) if with_index else output
    ids: Any = padding.ids
    rows = _rows_per_graph(batch, ids)

    def mark(part: Any, key: Any, level: Optional[str]) -> Any:
        if isinstance(part, dict) and part and all(inner in padding.layout.stores for inner in part):
            return {k: mark(item, k, level if store_of(level) == k else None) for k, item in part.items()}
        return map_leaves(lambda leaf: _marked(leaf, padding, rows, key, level), part, _is_whole)

    def index(leaf: Any) -> Any:
        if not isinstance(leaf, _Rows):
            return torch.tensor(ids) if isinstance(leaf, list) and len(leaf) == len(ids) else None
        found = {axis: torch.from_numpy(np.repeat(ids, rows[axis])) for axis in leaf.axes}
        return _Candidates(leaf, found)

    if isinstance(output, dict):
        marked = {key: mark(part, key, levels.get(key)) for key, part in output.items()}
    else:
        marked = mark(output, None, levels.get(None))
    if padding.seed_axis is not None:
        return _cut_to_seeds(marked, batch, padding.seed_axis, with_index)
    return Predictions(output, map_leaves(index, marked, _is_whole))


def of_seeds_alone(output: Any, batch: Batch) -> Any:
    """With zeros in the rows that ``with_rows_known`` will cut off, so that a trace need not compute them."""
    axis = getattr(padding_of(batch), "seed_axis", None)
    key = typed_name(store_of(axis), "input_id") if axis and base_name(axis) == "node" else None
    places: Any = fields_of(batch)[key] if key is not None and key in fields_of(batch) else None

    def zeroed(leaf: Any) -> Any:
        is_on_axis = isinstance(leaf, Tensor) and leaf.dim() and identical(leaf.size(0), places.size(0))
        return torch.where(expand_rows(places >= 0, leaf), leaf, leaf.new_zeros(())) if is_on_axis else leaf

    return output if places is None else map_leaves(zeroed, output, _is_whole)


def _rows_per_graph(batch: Batch, ids: np.ndarray) -> Dict[str, np.ndarray]:
    """By axis, over all parts of the batch. A field with several rows for each graph counts as an axis too."""
    found = {}
    for path, part in members_of(batch):
        padding = padding_of(part)
        if padding is not None and padding.ids is ids:
            axes = [axis for axis in padding.layout.masked_axes if base_name(axis) != SEED_ROWS]
            found.update({in_part(path, a) if path else a: padding.rows_per_graph(a) for a in axes})
            found.update({key: found["graph"] * f.rows for key, f in padding.layout.fields.items() if f.rows > 1})
    return found


def _is_whole(item: object) -> bool:
    """A list of host values, such as ``batch.smiles``, has one for each graph."""
    if isinstance(item, list):
        return not any(isinstance(part, (Tensor, _Rows)) for part in item)
    return isinstance(item, (_Rows, BaseData))


def _marked(leaf: Any, padding: Padding, rows: Dict[str, np.ndarray], key: Any, level: Optional[str]) -> Any:
    if not isinstance(leaf, Tensor) or leaf.dim() == 0:
        return leaf
    sizes = {axis: int(counts.sum()) for axis, counts in rows.items()}
    axes = [axis for axis, size in sizes.items() if size == len(leaf)]
    if key in padding.layout.stores:
        axes = [axis for axis in axes if store_of(axis) in (key, None)]
    what = "A prediction" if key is None else f"The prediction {key!r}"
    if not axes and not (padding.seed_axis and len(leaf) == padding.samples):
        raise ValueError(
            f"{what} has shape {list(leaf.shape)} and the batch has the sizes {sizes}, so it is not known whose rows "
            "those are. Give it one row for each node, edge or graph"
            + ("." if padding.seed_axis else ", or return it from a predict_step of your own.")
        )
    return _Rows(leaf, [str(level)] if level in axes and padding.seed_axis else axes, level, what)


def batch_indices(batch: Batch) -> List[int]:
    """The dataset index of each real graph. For one large graph, the ``index`` of each row of a prediction."""
    padding: Any = padding_of(batch)
    return (padding.ids if padding.seed_axis is None else _seeds_of(batch, padding.seed_axis)[-1]).tolist()


def _seeds_of(batch: Batch, axis: str) -> Tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's place in the input, the rows that are seeds, what sorts those by place, and their ids so sorted."""
    fields, store = fields_of(batch), store_of(axis)
    places = fields[typed_name(store, "input_id")]
    rows = (places >= 0).nonzero()[:, 0]
    order = places[rows].argsort()
    ids = fields[typed_name(store, "n_id")] if base_name(axis) == "node" else places
    return places, rows, order, ids[rows[order]].cpu()


def _cut_to_seeds(marked: Any, batch: Batch, axis: str, with_index: bool) -> Any:
    places, rows, order, ids = _seeds_of(batch, axis)

    def real(leaf: Any) -> Any:
        if not isinstance(leaf, _Rows):
            return leaf
        if axis in leaf.axes:
            return leaf.values[rows[order].to(leaf.values.device)]
        if len(leaf.values) == len(rows):  # The step has picked the seeds itself.
            return leaf.values[order.to(leaf.values.device)] if with_index else leaf.values
        raise ValueError(
            f"{leaf.what} has one row for each {leaf.axes[0]}, but only seeds are predicted, and they lie along "
            f"{axis!r}. Return one row for each of those, or a dict with such an entry."
        )

    def beside_rows(values: Tensor) -> Any:
        return map_leaves(lambda leaf: values if isinstance(leaf, _Rows) else None, marked, _is_whole)

    seeds = len(rows) if not with_index else None
    marked = _along(marked, axis, seeds) or marked if isinstance(marked, dict) else marked
    output = map_leaves(real, marked, _is_whole)
    return SeedPredictions(output, beside_rows(ids), beside_rows(places[rows[order]].cpu())) if with_index else output


def _along(marked: Dict[Any, Any], axis: str, seeds: Optional[int]) -> Dict[Any, Any]:
    """Without the entries along other axes, such as the other node types of a heterogeneous model."""
    kept = {}
    for key, part in marked.items():
        part = _along(part, axis, seeds) if isinstance(part, dict) else part
        is_other = isinstance(part, _Rows) and part.axes and axis not in part.axes and len(part.values) != seeds
        if not is_other and not (isinstance(part, dict) and not part):
            kept[key] = part
    return kept


def _index_of(parts: Sequence[_Candidates]) -> Tensor:
    axes = [axis for axis in parts[0].by_axis if all(axis in part.by_axis for part in parts)]
    axes = [axis for axis in axes if axis == parts[0].level] or axes
    found = [torch.cat([part.by_axis[axis] for part in parts]) for axis in axes]
    if not found or not all(torch.equal(found[0], other) for other in found):
        raise ValueError(
            f"{parts[0].what} has as many rows as {' and '.join(map(repr, axes)) or 'no single axis'}, so it is not "
            "known whose rows those are. Name its level in a Target, or write a predict_step."
        )
    return found[0]


def _concatenate(parts: Sequence[Any], name: str = "output") -> Any:
    first = parts[0]
    if isinstance(first, (Tensor, np.ndarray)):
        return _join_arrays(parts, name)
    if isinstance(first, _Candidates):
        return _index_of(parts)
    if isinstance(first, dict):
        _require_same(name, "keys", [sorted(map(repr, part)) for part in parts])
        return {key: _concatenate([part[key] for part in parts], f"{name}[{key!r}]") for key in first}
    if isinstance(first, Batch):
        return [graph for part in parts for graph in (unpad(part) if padding_of(part) else part.to_data_list())]
    is_list = isinstance(first, list) and bool(first)
    if isinstance(first, tuple) or (
        is_list and (isinstance(first[0], (Tensor, _Candidates)) or holds_node_pairs(first))
    ):
        _require_same(name, "length", list(map(len, parts)))
        return tuple(_concatenate(column, f"{name}[{place}]") for place, column in enumerate(zip(*parts)))
    if isinstance(first, list):
        return [item for part in parts for item in part]
    return None if first is None else list(parts)


def _join_arrays(parts: Sequence[Union[Tensor, np.ndarray]], name: str) -> Union[Tensor, np.ndarray]:
    _require_same(name, "type", ["Tensor" if isinstance(part, Tensor) else type(part).__name__ for part in parts])
    tensors = [part for part in parts if isinstance(part, Tensor)]
    pairs = joined_node_pairs(tensors, name) if tensors else None
    if pairs is not None:
        return pairs
    shapes = list(dict.fromkeys(tuple(part.shape) for part in parts if tuple(part.shape) != (0,)))
    is_index = name.endswith("edge_index']") and len(parts) > 1 and all(shape[:1] == (2,) for shape in shapes)
    if is_index or len({shape[1:] for shape in shapes}) > 1:
        raise ValueError(
            f"collect cannot join {name}, which has the shapes {list(map(list, shapes[:4]))}. It "
            "joins along the first dimension, and pairs of a batch's own nodes along the second. Put the dimension "
            "that varies first, or read this entry from the list that trainer.predict returns."
        )
    if tensors:
        return torch.cat([torch.atleast_1d(part) for part in tensors])
    return np.concatenate([np.atleast_1d(part) for part in parts])


def _require_same(name: str, what: str, found: Sequence[object]) -> None:
    for number, each in enumerate(found):
        if each != found[0]:
            raise ValueError(
                f"collect cannot join {name}, which has the {what} {found[0]} in batch 0 and {each} in batch {number}. "
                "Return one structure from every batch, or read this entry from the list that trainer.predict returns."
            )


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
