"""PyG's layers that split rows by type in a Python loop, and layers that are made inside the step."""

from typing import Any, Optional

import torch
import torch_geometric.nn as gnn
from torch import Tensor
from torch_geometric.nn import MessagePassing

from padlight.compat import patches
from padlight.lowering.indices import in_range
from padlight.lowering.replacements.registry import replacing
from padlight.lowering.tensor import Stock, wrapped

_PLAIN = ("add", "sum", "mean", "min", "max")


@replacing(patches.RGCN, gnn.RGCNConv, "forward")
def _rgcn(stock: Stock, conv: gnn.RGCNConv, x: Any, edge_index: object, edge_type: Optional[Tensor] = None) -> Tensor:
    """Let each edge pick its relation's weights. PyG's loop would give each relation the capacity of all edges."""
    is_stock = all(getattr(type(conv), m) is getattr(gnn.RGCNConv, m) for m in ("message", "aggregate", "update"))
    is_plain = is_stock and conv.aggr in _PLAIN and conv.flow == "source_to_target"
    if not is_plain or not isinstance(edge_index, Tensor) or edge_index.layout != torch.strided or edge_type is None:
        return stock(conv, x, edge_index, edge_type)
    sources, targets = x if isinstance(x, tuple) else (x, x)
    if sources is None:
        sources = torch.arange(conv.in_channels_l, device=edge_index.device)
        targets = targets if isinstance(x, tuple) else sources
    weight, relations, count = conv.weight, conv.num_relations, targets.size(0)
    if conv.num_bases is not None:
        weight = (conv.comp @ weight.flatten(1)).view(relations, *weight.shape[1:])
    is_known = (edge_type >= 0) & (edge_type < relations)
    row, column = torch.where(is_known, edge_index, 0)
    column = in_range(wrapped(column), count)
    has_features = targets.is_floating_point()
    if not has_features:
        ids = in_range(wrapped(sources), weight.size(1), counts_back=True)
        row, sources = edge_type * weight.size(1) + ids.index_select(0, row), weight.flatten(0, 1)
    # Each target has a slot for each relation. Slot 0 takes edges of no known relation, which PyG leaves out.
    slots = torch.where(is_known, torch.stack([row, column * relations + edge_type + 1]), 0)
    h = conv.propagate(slots, x=sources, edge_type_ptr=None, size=(sources.size(0), count * relations + 1))
    h = h[1:].view(count, relations, h.size(1))
    if conv.num_blocks is not None:
        out = torch.einsum("nrbi,rbio->nbo", h.unflatten(2, (conv.num_blocks, -1)), weight).flatten(1)
    else:
        out = h.flatten(1) @ weight.flatten(0, 1) if has_features else h.sum(1)
    if conv.root is not None:
        out = out + (targets @ conv.root if has_features else conv.root[targets])
    return out if conv.bias is None else out + conv.bias


@replacing(patches.HETERO_LINEAR, gnn.HeteroLinear, "forward")
def _hetero_linear(stock: Stock, layer: gnn.HeteroLinear, x: Tensor, type_vec: Tensor) -> Tensor:
    types, inputs, outputs = layer.weight.shape
    type_vec = in_range(wrapped(type_vec.to(x.device)), types)
    # Whichever is smaller: each row's result for all types, or each row's own matrix.
    if types <= inputs:
        every = (x @ layer.weight.transpose(0, 1).flatten(1)).view(-1, outputs)
        out = every.index_select(0, torch.arange(x.size(0), device=x.device) * types + type_vec)
    else:
        out = torch.bmm(x.unsqueeze(1), layer.weight.index_select(0, type_vec)).squeeze(1)
    return out if layer.bias is None else out + layer.bias.index_select(0, type_vec).to(out.dtype)


@replacing(patches.PROPAGATE_TEMPLATES, MessagePassing, "_set_jittable_templates")
def _without_templates(stock: Stock, layer: MessagePassing, raise_on_error: bool = False) -> None:
    """Keep the generic ``propagate`` in a layer that the step makes, as in ``SimpleConv()(x, edge_index)``."""
