"""Attention. No real query attends to a padding key."""

import math
from typing import Optional

import torch

from padlight.lowering.counts import Number, apply, capacity, tensor_of
from padlight.lowering.masks import agreed, aligned, broadcast_dims, filled, masked, positions, sealed
from padlight.lowering.rules.registry import constant, rule
from padlight.lowering.state import lowering
from padlight.lowering.tensor import Padded, Stock, capacities


@rule("scaled_dot_product_attention")
def _attention(
    func: Stock,
    query: Padded,
    key: Padded,
    value: Padded,
    attn_mask: Optional[Padded] = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: object,
) -> Padded:
    lead = broadcast_dims(*(x.dims[:-2] for x in (query, key, value)))
    queries, keys, width = query.dims[-2], agreed(key.dims[-2], value.dims[-2]), agreed(query.dims[-1], key.dims[-1])
    shapes = (queries, width), (keys, width), (keys, value.dims[-1])
    given = [filled(aligned(x, (*lead, *shape))) for x, shape in zip((query, key, value), shapes)]
    pairs = (*lead, queries, keys)
    capacities(pairs)

    bias = given[0].new_zeros(given[0].size(-2), given[1].size(-2))
    if attn_mask is not None:
        own = aligned(attn_mask, pairs).slots
        bias = torch.where(own, bias, -math.inf) if own.dtype == torch.bool else own + bias
    if is_causal:
        bias = torch.where(positions(queries)[:, None] >= positions(keys), bias, -math.inf)
    # Padding queries attend to all, as attention over nothing is NaN.
    bias = masked(masked(bias, pairs, -math.inf, [len(pairs) - 1]), pairs, 0, range(len(pairs) - 1))
    lowering().draws += bool(dropout_p)
    if isinstance(width, Number) and options.get("scale") is None:  # Torch would go by the slots.
        given[0] = given[0] * (capacity(width) / tensor_of(apply("max", width, 1)).double()).sqrt().to(query.dtype)
    options = {name: constant(option) for name, option in options.items()}
    return sealed(func(*given, bias, dropout_p, **options), (*lead, queries, value.dims[-1]))
