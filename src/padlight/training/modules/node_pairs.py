"""Predictions that hold pairs of a batch's nodes, such as the ``edge_index`` of attention weights.

A batch numbers its nodes from 0, so joining such tensors takes the batch's node counts. Those are noted on the tensor,
in plain values, since ``collect`` gets nothing but what the step has returned.
"""

from typing import Dict, Iterator, List, Optional, Sequence, Tuple

import torch
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.data.data import BaseData
from torch_geometric.data.storage import BaseStorage

from padlight.batching.schema.trees import map_leaves, tensors_in
from padlight.masking.running import current

_NOTES = "padlight_node_pairs"
# For an edge type that the pairs could be of: the nodes at each end; whether the pairs are among its edges or hold
# them all; whether that cannot be chance; and whether they reach its last node, which those of a pooled graph do not.
_Note = Tuple[List[int], bool, bool, bool]


def may_hold_node_pairs(output: object) -> bool:
    """Whether ``output`` has an integer matrix. No size is read, since in a trace that would make a guard."""
    return any(map(_is_integer_matrix, tensors_in(output)))


def with_node_pairs_noted(output: object) -> object:
    """A predict step's ``output``, with notes on each tensor that could hold pairs of the running batch's nodes."""
    batch = current().batch  # type: ignore[union-attr]

    def noted(leaf: object) -> object:
        if not isinstance(leaf, Tensor) or not _is_integer_matrix(leaf) or len(leaf) != 2:
            return leaf
        pairs = leaf.detach().cpu()  # Lightning would move it there, and lose the notes.
        found = {name: _note(pairs.long(), *stores) for name, *stores in _edge_types(batch)}
        notes = {name: note for name, note in found.items() if note is not None}
        vars(pairs)[_NOTES] = notes
        return pairs if notes else leaf

    return map_leaves(noted, output, lambda item: isinstance(item, BaseData))


def holds_node_pairs(output: object) -> bool:
    return any(hasattr(tensor, _NOTES) for tensor in tensors_in(output))


def joined_node_pairs(parts: Sequence[Tensor], name: str) -> Optional[Tensor]:
    """Join the batches' pairs, with the nodes numbered through all batches. None unless they are known to be pairs."""
    notes: List[Dict[str, _Note]] = [getattr(part, _NOTES, {}) for part in parts]
    kinds = [kind for kind in notes[0] if all(kind in each for each in notes)]
    kinds = [kind for kind in kinds if kind in name] or kinds
    known = [kind for kind in kinds if all(each[kind][1] for each in notes)]
    # Tensors of one width may also be two rows of something else, such as the likeliest classes of two graphs.
    if kinds and ("edge_index" in name or len({part.size(1) for part in parts}) > 1):
        known = known or [kind for kind in kinds if any(each[kind][3] for each in notes)]
    elif known and all(torch.equal(*part) for part in parts):  # Loops are among any edges.
        known = []
    else:
        known = [kind for kind in known if any(each[kind][2] for each in notes)]
    counts = [torch.tensor([each[kind][0] for each in notes]) for kind in known]
    if not counts or not all(torch.equal(counts[0], other) for other in counts):
        return None
    starts = counts[0].cumsum(0) - counts[0]
    return torch.cat([part + start[:, None].to(part.dtype) for part, start in zip(parts, starts)], 1)


def _is_integer_matrix(tensor: Tensor) -> bool:
    return tensor.dim() == 2 and tensor.dtype in (torch.int64, torch.int32)


def _edge_types(batch: object) -> Iterator[Tuple[str, BaseStorage, BaseStorage, BaseStorage]]:
    """The name and the store of each edge type, and the stores of its ends."""
    if isinstance(batch, HeteroData):
        yield from ((repr(kind), store, batch[kind[0]], batch[kind[-1]]) for kind, store in batch.edge_items())
    elif isinstance(batch, BaseData):
        yield "", batch.stores[0], batch.stores[0], batch.stores[0]


def _note(pairs: Tensor, store: BaseStorage, source: BaseStorage, target: BaseStorage) -> Optional[_Note]:
    """Describe ``pairs`` as edges of ``store``. Returns None unless each pair joins two nodes of one graph."""
    if "batch" not in source or "batch" not in target:
        return None
    graphs = [source.batch.cpu(), target.batch.cpu()]
    counts = torch.tensor([[len(each)] for each in graphs])
    if ((pairs < 0) | (pairs >= counts)).any() or not torch.equal(graphs[0][pairs[0]], graphs[1][pairs[1]]):
        return None

    def codes(edges: Tensor) -> Tensor:
        """A number for each edge other than a self-loop, which layers add and remove."""
        first, second = edges.cpu().long()
        return (first * counts[1] + second)[(first != second) | (source is not target)]

    own = codes(pairs)
    fields = [value for key, value in store.items() if "index" in key and isinstance(value, Tensor)]
    given = [codes(value) for value in fields if _is_integer_matrix(value) and len(value) == 2]
    has_all = any(len(each) and torch.isin(each, own).all() for each in given)
    # A row of small integers for each of two graphs is easily among their edges by chance.
    is_sure = has_all or graphs[0][-1:].tolist() != [1]
    is_known = has_all or any(torch.isin(own, each).all() for each in given)
    return counts.flatten().tolist(), is_known, is_sure, bool((pairs == counts - 1).any())
