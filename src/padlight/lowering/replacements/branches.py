"""PyG's layers that would make the host wait for a branch, although its outcome is certain or makes no difference."""

from importlib import import_module
from typing import Any, Optional

import torch
from torch import Tensor
from torch_geometric.nn.models.visnet import NeighborEmbedding
from torch_geometric.nn.pool.connect import FilterEdges

from padlight import compat
from padlight.compat import patches
from padlight.lowering.counts import capacity, identical, note_positive
from padlight.lowering.replacements.registry import replacing
from padlight.lowering.requirements import require
from padlight.lowering.state import lowering
from padlight.lowering.tensor import Padded, Stock, like

_LEAST_RATIO = 1e-30  # A smaller one could round to zero.
_NO_NODE = "Pooling by min_score keeps no node of a graph with NaN scores. Mend its data, or lower the learning rate"


@replacing(patches.TOP_K, import_module("torch_geometric.nn.pool.select.topk"), "topk")
def _topk(
    stock: Stock, x: Tensor, ratio: Optional[float], batch: Tensor, min_score: Optional[float] = None, tol: float = 1e-7
) -> Tensor:
    """By ratio or number, each graph keeps a node whatever the scores are. By ``min_score``, one with NaN does not."""
    chosen: Any = stock(x, ratio, batch, min_score, tol)
    if min_score is None:
        # In float16, the size of a large graph overflows, and it keeps no node.
        keeps_one = (ratio or 0) > _LEAST_RATIO and x.dtype != torch.float16
    else:
        keeps_one = _is_ruined_by_nan(x) and lowering().requirements is not None
    if keeps_one and isinstance(batch, Padded) and batch.numel() > 0:
        if min_score is not None:
            require((batch[chosen] == batch.max()).any(), RuntimeError, _NO_NODE)
        note_positive(chosen.size(0))
        lowering().memos["in the last graph", chosen.token, batch.token] = True
    return chosen


def _is_ruined_by_nan(scores: Tensor) -> bool:
    """Whether an update would spread it. In half precision a scaler may skip that, and rounding loses ``tol``."""
    return scores.requires_grad and scores.dtype in (torch.float32, torch.float64) and not compat.autocast_dtypes()


@replacing(patches.TOP_K, FilterEdges, "forward")
def _filter_edges(
    stock: Stock, layer: FilterEdges, select_output: Any, edge_index: Tensor, edge_attr: Any = None, batch: Any = None
) -> object:
    """If the last graph keeps a node, the pooled batch has the same number of graphs, which a readout asks for."""
    result = stock(layer, select_output, edge_index, edge_attr, batch)
    chosen, clusters = select_output.node_index, select_output.cluster_index
    if all(isinstance(each, Padded) for each in (chosen, clusters, batch, result.batch)):
        has_own_clusters = clusters.facts.repeats == 1 and identical(clusters.size(0), result.batch.size(0))
        pooled, largest = result.batch, batch.facts.largest
        is_in_last_graph = ("in the last graph", chosen.token, batch.token) in lowering().memos
        if has_own_clusters and is_in_last_graph and largest is not None:
            # A replay that overflows a learned capacity leaves rows unwritten, and must not fail before it is undone.
            slots = pooled.slots.clamp(max=capacity(largest + 1) - 1)
            result.batch = like(pooled, slots, pooled.zeroed, pooled.facts._replace(largest=largest))
            result.batch.is_learned = pooled.is_learned
    return result


@replacing(patches.VISNET, NeighborEmbedding, "forward")
def _neighbor_embedding(
    stock: Stock, layer: Any, z: Tensor, x: Tensor, edge_index: Tensor, edge_weight: Tensor, edge_attr: Tensor
) -> Tensor:
    """Leave out self-loops without asking whether there are any."""
    others = edge_index[0] != edge_index[1]
    filters = layer.cutoff(edge_weight[others]).unsqueeze(1) * layer.distance_proj(edge_attr[others])
    around = layer.propagate(edge_index[:, others], x=layer.embedding(z), W=filters)
    return layer.combine(torch.cat([x, around], 1))
