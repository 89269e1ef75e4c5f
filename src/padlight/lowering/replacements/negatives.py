"""PyG's ``negative_sampling`` in torch alone. Stock draws with Python's generator, and filters with NumPy."""

import math
from typing import Optional, Tuple, Union

import torch
from torch import Tensor
from torch_geometric.utils.num_nodes import maybe_num_nodes

from padlight import compat


def negative_sampling(
    edge_index: Tensor,
    num_nodes: Union[int, Tuple[int, int], None] = None,
    num_neg_samples: Optional[float] = None,
    method: str = "sparse",
    force_undirected: bool = False,
) -> Tensor:
    """Distinct pairs that are no edges, each as likely as any other. There are fewer only if no more exist."""
    num_nodes = maybe_num_nodes(edge_index) if num_nodes is None else num_nodes
    sizes = (num_nodes, num_nodes) if isinstance(num_nodes, int) else num_nodes
    numbering = sizes, sizes is num_nodes, force_undirected and sizes is not num_nodes
    edges, pairs = compat.number_edges(edge_index, *numbering)
    wanted = edge_index.size(1) if num_neg_samples is None else num_neg_samples
    wanted = math.floor(wanted * edge_index.size(1)) if isinstance(wanted, float) else wanted
    taken = edges.unique()
    ranks = _distinct_below(pairs - taken.size(0), wanted // 2 if numbering[2] else wanted, edge_index.device)
    skipped = torch.searchsorted(taken - torch.arange(taken.size(0), device=taken.device), ranks, right=True)
    return compat.numbered_edges(ranks + skipped, *numbering)


def _distinct_below(end: int, wanted: int, device: torch.device) -> Tensor:
    """Among many numbers, three draws for each one leave enough that differ. Few numbers are shuffled instead."""
    places = torch.arange(3 * wanted + 32, device=device)
    draws = torch.rand(places.size(0), dtype=torch.float64, device=device)
    shuffled = torch.where(places < end, draws, 2).sort(stable=True)[1]
    found = torch.where(places[-1] + 1 >= end, shuffled, (draws * end).long())
    ranked, order = found.sort(stable=True)
    is_new = torch.cat([ranked[:1] >= 0, ranked[1:] != ranked[:-1]]) & (ranked < end)
    return found[torch.zeros_like(is_new).scatter(0, order, is_new)][:wanted]
