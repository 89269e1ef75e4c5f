"""Attention within each graph of a dense batch, on the pairs of real rows.

A dense batch is as wide as the largest graph of the dataset, so that most of its entries, and nearly all of its pairs,
may be padding.
"""

import math
from typing import Any, Optional, Tuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch_geometric.utils import scatter, softmax

from padlight import compat
from padlight.compat import patches
from padlight.lowering.counts import apply, assume, capacity, hint, learned_capacity
from padlight.lowering.indices import own_indices
from padlight.lowering.replacements.dense import DenseBatch
from padlight.lowering.replacements.registry import replacing
from padlight.lowering.rules.selections import group_of_each
from padlight.lowering.state import lowering
from padlight.lowering.tensor import Padded, Stock

_FEW_PAIRS = 1 << 17  # With so few, the dense form costs less than learning a capacity.
_MOST_REAL = 0.25  # Of the dense pairs. A list of pairs takes several times as long for each.
_MARGIN = 1.3


@replacing(patches.DENSE_ATTENTION, torch.nn.MultiheadAttention, "forward")
def _attention(
    stock: Stock,
    layer: Any,
    query: Any,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Optional[Tensor] = None,
    need_weights: bool = True,
    attn_mask: Optional[Tensor] = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> Tuple[Tensor, Optional[Tensor]]:
    source = lowering().memos.get(("dense batch", query.token)) if isinstance(query, Padded) else None
    is_plain = query is key is value and not need_weights and attn_mask is None and not is_causal
    pairs = (
        _pairs(source, key_padding_mask)
        if source and is_plain and query.requires_grad == source.rows.requires_grad and _suits(layer, query)
        else None
    )
    if source is None or pairs is None:
        return stock(
            layer, query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
        )
    with own_indices():
        return _within_graphs(layer, source, *pairs), None


def _within_graphs(layer: Any, source: DenseBatch, asking: Tensor, asked: Tensor) -> Tensor:
    rows, batch, (graphs, width), heads = source.rows, source.batch, source.mask.shape, layer.num_heads
    biases = [None] * 3 if layer.in_proj_bias is None else layer.in_proj_bias.chunk(3)
    projections = list(zip(layer.in_proj_weight.chunk(3), biases))
    queries, keys, values = (F.linear(rows, *each).unflatten(1, (heads, -1)) for each in projections)
    scale, kept = 1 / math.sqrt(layer.head_dim), None
    shares = softmax((queries[asking] * keys[asked]).sum(2) * scale, asking, num_nodes=rows.size(0))
    if layer.training and layer.dropout:
        kept = F.dropout(rows.new_ones(graphs, heads, width, width), layer.dropout)
        places = (torch.arange(rows.size(0), device=rows.device) - source.starts[batch]).clamp(0, capacity(width) - 1)
        shares = shares * kept[batch[asking], :, places[asking], places[asked]]
    result = scatter(shares[:, :, None] * values[asked], asking, 0, rows.size(0))
    result = F.linear(result.flatten(1), layer.out_proj.weight, layer.out_proj.bias)

    # The entries that fill the batch up ask too. This is pruned if the step reads only the real rows.
    blank = F.linear(source.fill.expand(layer.embed_dim), *projections[0]).view(heads, -1)
    shares = softmax((blank * keys).sum(2) * scale, batch, num_nodes=graphs)
    terms = source.dense(shares[:, :, None] * values, rows.new_zeros(()))
    others = terms.sum(1, keepdim=True) if kept is None else (kept @ terms.transpose(1, 2)).transpose(1, 2)
    dense: Any = source.dense(result, F.linear(others.flatten(2), layer.out_proj.weight, layer.out_proj.bias))
    lowering().memos["masked rows", dense.token, source.token] = result
    lowering().bypassed.add(dense.token)
    return dense


def _suits(layer: Any, query: Padded) -> bool:
    has_extras = layer.bias_k is not None or layer.add_zero_attn or layer.in_proj_weight is None
    is_plain = layer.batch_first and not has_extras
    is_exact = query.dtype in (torch.float32, torch.float64) and not compat.autocast_dtypes()
    return (
        lowering().learned is not None
        and is_plain
        and is_exact
        and query.ndim == 3
        and query.size(2) == layer.embed_dim
    )


def _pairs(source: DenseBatch, hidden: Optional[Tensor]) -> Optional[Tuple[Tensor, Tensor]]:
    """The two rows of each pair within a graph. None if they are not few, or not all that is attended to."""
    graphs, width = source.mask.slots.shape
    if hidden is None or hidden.dtype != torch.bool or hidden.dim() != 2 or graphs * width**2 < _FEW_PAIRS:
        return None
    pairs = _listed(source, graphs * width**2, width**2)
    is_own = pairs is not None and all(assume("eq", *sizes) for sizes in zip(hidden.shape, source.mask.shape))
    return pairs if is_own and assume("eq", (hidden == source.mask).sum().item(), 0) else None


def _listed(source: DenseBatch, dense: int, largest: int) -> Optional[Tuple[Tensor, Tensor]]:
    """Their slots leave room for the ``largest`` graph, and are checked after each replay."""
    lengths, starts = source.counts[source.batch], source.starts[source.batch]
    count = lengths.sum().item()
    wanted = _MARGIN * (hint(count) - hint(source.mask.size(1)) ** 2) + largest
    slots = learned_capacity(count, wanted, _MOST_REAL * dense)
    if slots is None:
        return None
    lowering().sized.add(slots)
    size, last = apply("min", count, slots), capacity(lengths.size(0)) - 1
    asking = group_of_each(lengths, size)
    with own_indices():
        asked = torch.arange(size, device=asking.device) + (starts + lengths - lengths.cumsum(0))[asking]
    return asking, asked.clamp(0, last)
