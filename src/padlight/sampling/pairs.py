"""Finding some pairs of nodes among many edges."""

from typing import Iterator, NamedTuple, Tuple

import torch
from torch import Tensor

from padlight.sampling.adjacency import CHUNK


def are_among(ids: Tensor, values: Tensor, other_ids: Tensor, other_values: Tensor) -> Tensor:
    """Whether each id comes with the same value among the others."""
    distinct, ranks = torch.cat([values, other_values]).unique(return_inverse=True)
    codes = torch.cat([ids, other_ids]) * len(distinct) + ranks
    return torch.isin(codes[: len(ids)], codes[len(ids) :])


class Around(NamedTuple):
    """For pairs with a time each. One that has no edge on a side of its time has that time itself there.

    Attributes:
        is_edge: Whether it has an edge at all.
        is_at: Whether it has one at its time.
        past: The time of its latest edge up to then, or for ``n`` pairs that are alike, the first of the latest ``n``.
        coming: The time of its next edge after that.
    """

    is_edge: Tensor
    is_at: Tensor
    past: Tensor
    coming: Tensor


class PairIndex:
    """The edges are looked up among the ``pairs``, which spares a sorted copy of them. Results are by pair."""

    def __init__(self, pairs: Tensor, num_targets: int) -> None:
        self.num_targets = num_targets
        self.codes, self.inverse = self._codes(pairs).unique(return_inverse=True)

    def is_among(self, edges: Tensor) -> Tensor:
        is_found = torch.zeros_like(self.codes, dtype=torch.bool)
        for places, _ in self._matches(edges):
            is_found[places] = True
        return is_found[self.inverse]

    def earliest(self, edges: Tensor, times: Tensor) -> Tuple[Tensor, Tensor]:
        """Whether a pair is among ``edges``, and if so, the first of their ``times``."""
        places, ids = map(torch.cat, zip(*self._matches(edges)))
        is_found = torch.zeros_like(self.codes, dtype=torch.bool).index_fill_(0, places, True)
        found = times.new_zeros(len(self.codes)).scatter_reduce_(0, places, times[ids], "amin", include_self=False)
        return is_found[self.inverse], found[self.inverse]

    def around(self, edges: Tensor, times: Tensor, own: Tensor) -> Around:
        """Where each pair's ``own`` time lies among the ``times`` of its edges."""
        places, ids = map(torch.cat, zip(*self._matches(edges)))
        distinct, ranks = torch.cat([own, times[ids]]).unique(return_inverse=True)
        size, count = len(distinct), len(own)
        codes, first = (places * size + ranks[count:]).sort()[0], self.inverse * size
        mine = first + ranks[:count]
        start, at, after, end = (torch.searchsorted(codes, each) for each in (first, mine, mine + 1, first + size))
        _, group, repeats = mine.unique(return_inverse=True, return_counts=True)
        ordered = distinct[torch.cat([codes % size, ranks[:1]])]  # The spare entry is for pairs without such an edge.
        past = torch.where(start < after, ordered[torch.maximum(after - repeats[group], start)], own)
        return Around(start < end, at < after, past, torch.where(after < end, ordered[after], own))

    def _matches(self, edges: Tensor) -> Iterator[Tuple[Tensor, Tensor]]:
        """The places in ``codes`` that edges have, and those edges."""
        for number, part in enumerate(edges.split(CHUNK, 1)):
            linked = self._codes(part.cpu().long())
            places = torch.searchsorted(self.codes, linked).clamp(max=len(self.codes) - 1)
            ids = (self.codes[places] == linked).nonzero()[:, 0]
            yield places[ids], ids + number * CHUNK

    def _codes(self, pairs: Tensor) -> Tensor:
        return pairs[0] * self.num_targets + pairs[1]
