"""Finding some pairs of nodes among many edges."""

from typing import Iterator, Tuple

import torch
from torch import Tensor

from padlight.sampling.adjacency import CHUNK


def are_among(ids: Tensor, values: Tensor, other_ids: Tensor, other_values: Tensor) -> Tensor:
    """Whether each id comes with the same value among the others."""
    distinct, ranks = torch.cat([values, other_values]).unique(return_inverse=True)
    codes = torch.cat([ids, other_ids]) * len(distinct) + ranks
    return torch.isin(codes[: len(ids)], codes[len(ids) :])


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

    def reduce(self, edges: Tensor, values: Tensor, reduction: str) -> Tuple[Tensor, Tensor]:
        """Whether a pair is among ``edges``, and if so, the ``"amin"`` or ``"amax"`` of their ``values``."""
        places, ids = map(torch.cat, zip(*self._matches(edges)))
        is_found = torch.zeros_like(self.codes, dtype=torch.bool).index_fill_(0, places, True)
        found = values.new_zeros(len(self.codes)).scatter_reduce_(0, places, values[ids], reduction, include_self=False)
        return is_found[self.inverse], found[self.inverse]

    def has_value(self, edges: Tensor, values: Tensor, own: Tensor) -> Tensor:
        """Whether a pair is among ``edges`` with its ``own`` value."""
        places, ids = map(torch.cat, zip(*self._matches(edges)))
        return are_among(self.inverse, own, places, values[ids])

    def _matches(self, edges: Tensor) -> Iterator[Tuple[Tensor, Tensor]]:
        """The places in ``codes`` that edges have, and those edges."""
        for number, part in enumerate(edges.split(CHUNK, 1)):
            linked = self._codes(part.cpu().long())
            places = torch.searchsorted(self.codes, linked).clamp(max=len(self.codes) - 1)
            ids = (self.codes[places] == linked).nonzero()[:, 0]
            yield places[ids], ids + number * CHUNK

    def _codes(self, pairs: Tensor) -> Tensor:
        return pairs[0] * self.num_targets + pairs[1]
