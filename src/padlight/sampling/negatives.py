"""Pairs of nodes that are not linked."""

import math
import numbers
from typing import Any, Optional, Sequence

import torch
from torch import Tensor
from torch_geometric.sampler import NegativeSampling

from padlight.sampling.adjacency import CHUNK
from padlight.sampling.graph import EdgeType, LargeGraph

_MAX_ROUNDS = 64


def negative_ratio(neg_sampling: Any, ratio: Optional[float]) -> float:
    """Return the number of negatives for each link, from either of PyG's two arguments for it."""
    if neg_sampling is not None:
        options = NegativeSampling.cast(neg_sampling)
        if ratio is not None:
            raise ValueError("Got neg_sampling as well as neg_sampling_ratio. Pass one or the other.")
        if not options.is_binary() or options.src_weight is not None or options.dst_weight is not None:
            raise NotImplementedError(f"neg_sampling is {options}. Only mode='binary' without weights is supported.")
        ratio = options.amount
    if ratio is not None and not (isinstance(ratio, numbers.Real) and 0 <= ratio < math.inf):
        raise ValueError(f"neg_sampling_ratio is {ratio!r}. Pass the number of negatives for each link, such as 1.0.")
    return float(ratio or 0)


class Negatives:
    """Draws uniformly and independently from the pairs that are no edge of ``kind``, no loop, and none of ``links``."""

    def __init__(self, graph: LargeGraph, kind: EdgeType, links: Sequence[Tensor]) -> None:
        self.name = graph.name(kind)
        self.known = [graph.edge_index[kind], *links]
        self.sizes = [graph.num_nodes[end] for end in kind[::2]]
        self.same_type = kind[0] == kind[2]

    def __call__(self, count: int, random_seed: int) -> Tensor:
        """Draw ``count`` pairs of node ids, as a tensor of shape ``[2, count]``."""
        generator = torch.Generator().manual_seed(random_seed)
        found, wanted = torch.zeros(2, 0, dtype=torch.long), count
        for attempt in range(_MAX_ROUNDS):
            # Each round reads all edges, so it draws more than it needs.
            size = wanted + wanted // 16 + 64 * 2 ** min(attempt, 10)
            pairs = torch.stack([torch.randint(nodes, (size,), generator=generator) for nodes in self.sizes])
            found = torch.cat([found, pairs[:, self._is_free(pairs)][:, :wanted]], 1)
            wanted = count - found.size(1)
            if not wanted:
                return found
        raise ValueError(
            f"Nearly every pair of nodes in {self.name} is linked, so {count} negatives cannot be found. Turn negative "
            "sampling off, and pass links that are labelled 0."
        )

    def _is_free(self, pairs: Tensor) -> Tensor:
        """The edges are looked up among the pairs, which spares a sorted copy of them."""
        codes, inverse = self._codes(pairs).unique(return_inverse=True)
        is_taken = torch.zeros_like(codes, dtype=torch.bool)
        for part in (part for edges in self.known for part in edges.split(CHUNK, 1)):
            linked = self._codes(part.cpu().long())
            places = torch.searchsorted(codes, linked).clamp(max=len(codes) - 1)
            is_taken[places[codes[places] == linked]] = True
        return ~is_taken[inverse] & ((pairs[0] != pairs[1]) | (not self.same_type))

    def _codes(self, pairs: Tensor) -> Tensor:
        return pairs[0] * self.sizes[1] + pairs[1]
