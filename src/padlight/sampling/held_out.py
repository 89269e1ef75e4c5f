"""Keeping validation and test links out of training and out of the edges that messages pass over."""

from typing import List, Mapping, Tuple

import torch
from torch import Tensor

from padlight.sampling.adjacency import CHUNK
from padlight.sampling.graph import EdgeType, LargeGraph, is_named_reverse
from padlight.sampling.seeds import LinkSeeds


def revealing_types(graph: LargeGraph, seeds: LinkSeeds, splits: Mapping[str, LinkSeeds]) -> Tuple[EdgeType, ...]:
    """The edge types that would give ``seeds`` away.

    Labels play no part. If only links of label 1 were hidden, an edge's absence would tell its label.
    """
    given = [other.pairs for other in splits.values() if other.kind == seeds.kind]
    links = torch.cat([graph.edge_index[seeds.kind].cpu().long(), *given], 1)
    return tuple(
        kind
        for kind in graph.edge_index
        if kind == seeds.kind or _repeats(graph, kind, seeds.kind, links) or _reverses(graph, kind, seeds, links)
    )


def positives(seeds: LinkSeeds) -> Tensor:
    """Which links are not labelled 0."""
    labels = torch.ones(seeds.given) if seeds.labels is None else seeds.labels
    return labels.reshape(seeds.given, -1).ne(0).any(1)


def is_among(graph: LargeGraph, kind: EdgeType, edges: Tensor, pairs: Tensor) -> Tensor:
    """For each of ``edges``, whether it is one of ``pairs``. It makes no copy of all edges."""

    def codes(part: Tensor) -> Tensor:
        source, target = part.cpu().long()
        return source * graph.num_nodes[kind[2]] + target

    known = torch.cat([torch.tensor([-1]), codes(pairs).unique()])
    parts = map(codes, edges.split(CHUNK, 1))
    return torch.cat([known[torch.searchsorted(known, part, right=True) - 1] == part for part in parts])


def turned(pairs: Tensor, kind: EdgeType, other: EdgeType) -> List[Tensor]:
    """``pairs`` of ``kind`` in each direction in which they could be edges of ``other``."""
    return [pairs.flip(0) if step < 0 else pairs for step in (2, -2) if kind[::step] == other[::2]]


def _repeats(graph: LargeGraph, other: EdgeType, kind: EdgeType, links: Tensor) -> bool:
    """Whether every edge of ``other`` is one of the ``links`` of ``kind``."""
    return other[::2] == kind[::2] and bool(is_among(graph, other, graph.edge_index[other], links).all())


def _reverses(graph: LargeGraph, other: EdgeType, scored: LinkSeeds, links: Tensor) -> bool:
    """Whether ``other`` is the reverse of the ``scored`` links' type, of which ``links`` are all that are known.

    A reverse need not match edge for edge. It may have been thinned out, or hold a split that was not passed.
    """
    kind = scored.kind
    if other[::2] != kind[::-2]:
        return False
    flipped = graph.edge_index[other].flip(0)

    def is_mostly_among(edges: Tensor, pairs: Tensor) -> bool:
        return 2 * int(is_among(graph, kind, edges, pairs).sum()) > edges.size(1)

    # The name that ToUndirected gives is reason enough, but no other name is a reason to spare a relation.
    if is_named_reverse(kind, other) or is_mostly_among(flipped, links):
        return True
    # A far larger relation may hold the links too, as views hold purchases. The reverse of that is not theirs.
    for third, edges in graph.edge_index.items():
        is_parallel = third not in (kind, other) and third[::2] == kind[::2]
        if is_parallel and is_among(graph, kind, flipped, edges).all() and is_among(graph, kind, edges, flipped).all():
            return False
    candidates = graph.edge_index[kind], scored.pairs[:, positives(scored)]
    return any(is_mostly_among(edges, flipped) for edges in candidates)
