"""Keeping validation and test links out of training and out of the edges that messages pass over."""

from typing import Dict, List, Mapping, Sequence

import torch
from torch import Tensor

from padlight.sampling.adjacency import CHUNK
from padlight.sampling.graph import EdgeType, LargeGraph
from padlight.sampling.seeds import LinkSeeds


def hidden_pairs(
    graph: LargeGraph, scored: Sequence[LinkSeeds], splits: Mapping[str, LinkSeeds]
) -> Dict[EdgeType, Tensor]:
    """By edge type, the pairs that would give ``scored`` away.

    Labels play no part. If only links of label 1 were hidden, an edge's absence would tell its label.
    """
    hidden: Dict[EdgeType, List[Tensor]] = {}
    for seeds in scored:
        links = [other.pairs for other in splits.values() if other.kind == seeds.kind]
        for kind in graph.edge_index:
            if kind == seeds.kind or _repeats(graph, kind, seeds.kind, links):
                hidden.setdefault(kind, []).extend(_turned(seeds.pairs, seeds.kind, kind))
    return {kind: torch.cat(parts, 1) for kind, parts in hidden.items()}


def is_among(graph: LargeGraph, kind: EdgeType, edges: Tensor, pairs: Tensor) -> Tensor:
    """For each of ``edges``, whether it is one of ``pairs``. It makes no copy of all edges."""

    def codes(part: Tensor) -> Tensor:
        source, target = part.cpu().long()
        return source * graph.num_nodes[kind[2]] + target

    known = torch.cat([torch.tensor([-1]), codes(pairs).unique()])
    parts = map(codes, edges.split(CHUNK, 1))
    return torch.cat([known[torch.searchsorted(known, part, right=True) - 1] == part for part in parts])


def _turned(pairs: Tensor, kind: EdgeType, other: EdgeType) -> List[Tensor]:
    """``pairs`` of ``kind`` in each direction in which they could be edges of ``other``."""
    return [pairs.flip(0) if step < 0 else pairs for step in (2, -2) if kind[::step] == other[::2]]


def _repeats(graph: LargeGraph, other: EdgeType, kind: EdgeType, links: Sequence[Tensor]) -> bool:
    """Whether the edges of ``other`` stand for those of ``kind``, rather than for a relation of their own."""
    if other[::2] not in (kind[::2], kind[::-2]):
        return False
    if other[1] == f"rev_{kind[1]}" or kind[1] == f"rev_{other[1]}":
        return True
    own, edges = graph.edge_index[kind].cpu().long(), graph.edge_index[other]
    if any(is_among(graph, other, edges, pairs).all() for pairs in _turned(torch.cat([own, *links], 1), kind, other)):
        return True
    # A reverse that was forgotten in a split has more edges, among them those of splits that were not passed.
    is_only = sum(each[::2] == kind[::2] for each in graph.edge_index) == 1
    return is_only and own.numel() > 0 and bool(is_among(graph, other, own.flip(0), edges).all())
