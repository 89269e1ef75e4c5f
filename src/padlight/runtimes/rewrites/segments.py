"""Sums by index as sums over sorted segments, which torch's ``embedding_bag`` makes quickly on the CPU."""

from typing import Any, Dict, Hashable, List, Optional, Set, Tuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from padlight.lowering.rules.sorting import LIBRARY
from padlight.runtimes.rewrites.spare_masks import mask_of
from padlight.tracing.fx_queries import is_view, written_in

aten = torch.ops.aten
_LONG = 8192  # A shorter index is sorted in less time than a call back into Python takes.
_WIDE = 8  # Narrower rows are scattered in less time than their index is sorted.
_MANY_HEADS = 16  # Each takes a call of its own.
_RESHAPES = (aten.view.default, aten.unsqueeze.default, aten.expand.default)


def is_by_row(node: Node) -> bool:
    """Whether it scatters whole rows of float32 on the CPU."""
    base, index, source = (node.args[place].meta["val"] for place in (0, 2, 3))  # type: ignore[union-attr]
    fits = index.shape == source.shape and base.shape[1:] == source.shape[1:] and source.dim() and source.numel()
    return bool(node.args[1] == 0 and _is_expanded(index) and fits and source.is_cpu and source.dtype == torch.float32)


def _is_expanded(index: Tensor) -> bool:
    return all(size == 1 or not stride for size, stride in zip(index.shape[1:], index.stride()[1:]))


def sum_by_segments(module: GraphModule) -> None:
    """On the CPU, each scatter sorts its index anew. One sort serves all sums by the same index, and masks them too."""
    graph, changed = module.graph, written_in(module)
    sums: Dict[Hashable, List[Tuple[Node, Node, Optional[Node]]]] = {}
    for node in graph.nodes:
        if node.target is aten.scatter_add.default and is_by_row(node) and viewed(node.args[2]) not in changed:
            source, mask = _without_mask(node.args[3], changed)
            rows = len(node.meta["val"])
            index = _plainest(node.args[2], rows, mask, changed)
            value = index.meta["val"]
            key = viewed(index), value.storage_offset(), value.stride(0), len(value), rows, mask
            sums.setdefault(key, []).append((node, source, mask))
    for group in sums.values():
        if len(group) == 1 and group[0][1].meta["val"][0].numel() < _WIDE:
            continue
        first, _, mask = group[0]
        with graph.inserting_before(first):
            segments = graph.call_function(_segments, (first.args[2], len(first.meta["val"]), mask))
        for node, source, _ in group:
            message = _as_message(source, node.meta["val"].shape, mask, changed)
            node.target = _add_segments if message is None else _add_messages
            node.args = node.args[0], segments, *(message or [source])


def _plainest(index: Any, rows: int, mask: Optional[Node], changed: Set[Node]) -> Node:
    """The same index before it was checked, masked and reshaped, which each sum has done in its own way.

    A clamp hides no bad index here, as ``keep_checks`` has given that of each sum a flag.
    """
    if index.target is aten.where.self:
        inner = index.args[1] if mask is not None and mask_of(index) is mask else None
    elif index.target is aten.clamp.default:
        inner = index.args[0] if index.args[1:] == (0, rows - 1) else None
    else:
        inner = index.args[0] if index.target in _RESHAPES else None
    if inner is None or viewed(inner) in changed or inner.meta["val"].shape[:1] != index.meta["val"].shape[:1]:
        return index
    return _plainest(inner, rows, mask, changed) if _is_expanded(inner.meta["val"]) else index


def _without_mask(source: Node, changed: Set[Node]) -> Tuple[Node, Optional[Node]]:
    """Rows from before some were set to zero, and the flags of those that were not."""
    masked: Any = source
    while masked.target is aten.view.default and masked.args[0].meta["val"].shape[:1] == source.meta["val"].shape[:1]:
        masked = masked.args[0]
    mask = mask_of(masked)
    if mask is None or not changed.isdisjoint([source, masked, mask, *map(viewed, masked.all_input_nodes)]):
        return source, None
    rows, filler = masked.args[1:]
    is_zero = filler.target is aten.scalar_tensor.default and filler.args[0] == 0
    is_alike = (rows.meta["val"].shape, rows.meta["val"].dtype) == (masked.meta["val"].shape, masked.meta["val"].dtype)
    return (rows, mask) if is_zero and is_alike else (source, None)


def _as_message(
    source: Any, shape: torch.Size, mask: Optional[Node], changed: Set[Node]
) -> Optional[Tuple[Node, Node, Optional[Node]]]:
    """The table, the index and any weights, if ``source`` is gathered rows times at most one weight for each head."""

    def gathered(node: Any) -> Optional[Tuple[Node, Node]]:
        inner, own = _without_mask(node, changed)
        if own is mask and inner.meta["val"].shape == node.meta["val"].shape:  # The sum leaves those rows out anyway.
            node = inner
        while node.target is aten.view.default and node.args[0].meta["val"].shape == node.meta["val"].shape:
            node = node.args[0]
        if node.target not in (aten.index_select.default, aten.gather.default) or node.args[1] != 0:
            return None
        table, index = node.args[0], node.args[2]
        rows, is_expanded = table.meta["val"], not any(index.meta["val"].stride()[1:])
        fits = rows.shape[1:] == node.meta["val"].shape[1:] == shape[1:] and rows.dtype == torch.float32
        return (
            (table, index)
            if fits and is_expanded and changed.isdisjoint([node, viewed(table), viewed(index)])
            else None
        )

    if len(shape) < 2 or source in changed or source.meta["val"].shape[1:] != shape[1:]:
        return None
    if source.target is not aten.mul.Tensor:
        found = gathered(source)
        return found and (*found, None)
    for rows, weights in (source.args, source.args[::-1]):
        found = gathered(rows) if isinstance(rows, Node) else None
        while getattr(weights, "target", None) is aten.expand.default:
            weights = weights.args[0]
        value: Any = getattr(weights, "meta", {}).get("val")
        is_per_head = isinstance(value, Tensor) and value.shape == (*source.meta["val"].shape[:-1], 1)
        is_per_head = is_per_head and value[0].numel() <= _MANY_HEADS
        if found and is_per_head and value.dtype == torch.float32 and viewed(weights) not in changed:
            return (*found, weights) if rows.meta["val"].shape == source.meta["val"].shape else None
    return None


def _add_messages(
    base: Tensor, segments: Tuple[Tensor, Tensor], table: Tensor, index: Tensor, weights: Optional[Tensor]
) -> Tensor:
    """Gather, weight and sum in one pass for each head, without a tensor of all messages."""
    order, offsets = segments
    rows = index.reshape(index.size(0), -1)[:, 0][order].long()
    if weights is None:
        return base + _sum_bags(rows, table, offsets).view(base.shape)
    by_head = weights.reshape(order.size(0), -1).t()[:, order].contiguous()
    tables = table.reshape(table.size(0), len(by_head), -1).transpose(0, 1).contiguous()
    sums = [_sum_bags(rows, part, offsets, each) for part, each in zip(tables, by_head)]
    return base + torch.stack(sums, 1).view(base.shape)


def _sum_bags(rows: Tensor, table: Tensor, offsets: Tensor, weights: Optional[Tensor] = None) -> Tensor:
    """Torch skips the entries after the last offset. Only its slower kernels add them to the last bag, a spare one."""
    flat = table.reshape(table.size(0), -1)
    return F.embedding_bag(rows, flat, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True)[:-1]


def _segments(index: Tensor, rows: int, mask: Optional[Tensor]) -> Tuple[Tensor, Tensor]:
    """The entries in the order of their rows, with the masked ones last, and the offsets of ``_sum_bags``."""
    index = index.reshape(index.size(0), -1)[:, 0].long()
    mask = mask if mask is None else mask.reshape(-1)
    if isinstance(index.size(0), torch.SymInt) or len(index) >= _LONG:
        return torch.ops.padlight.segments(index, rows, mask)
    taken = torch.ones_like(index) if mask is None else mask.long()
    counts = index.new_zeros(rows).scatter_add(0, index, taken)  # This raises on a row that is out of range.
    return torch.where(taken > 0, index, rows).sort(stable=True)[1], F.pad(counts, (1, 1)).cumsum(0)


def _sorted_segments(index: Tensor, rows: int, mask: Optional[Tensor]) -> Tuple[Tensor, Tensor]:
    """NumPy sorts several times faster than torch, and a sampler's edges need no sorting at all."""
    keys, order = index.numpy(), np.arange(len(index))
    if keys.min() < 0 or keys.max() >= rows:
        raise RuntimeError(f"An index is out of bounds for a size of {rows}.")
    keys = keys if mask is None else np.where(mask.numpy(), keys, rows)
    starts = np.concatenate([[0], np.bincount(keys, minlength=rows + 1)[:-1], [0]]).cumsum()
    if (keys[1:] < keys[:-1]).any():
        bits = len(keys).bit_length()
        packed = (keys << bits | order).astype(np.uint32 if rows.bit_length() + bits <= 32 else np.int64, copy=False)
        packed.sort()
        order = (packed & (2**bits - 1)).astype(np.int64, copy=False)
    return torch.from_numpy(order), torch.from_numpy(starts)


LIBRARY.define("segments(Tensor index, int rows, Tensor? mask) -> (Tensor, Tensor)")
LIBRARY.impl("segments", _sorted_segments, "CPU")
LIBRARY.impl("segments", lambda index, rows, mask: (index.new_empty(index.size(0)), index.new_empty(rows + 2)), "Meta")


def _add_segments(base: Tensor, segments: Tuple[Tensor, Tensor], source: Tensor) -> Tensor:
    order, offsets = segments
    return base + _sum_bags(order, source, offsets).view(base.shape)


def viewed(node: Any) -> Node:
    return viewed(node.all_input_nodes[0]) if is_view(node) else node
