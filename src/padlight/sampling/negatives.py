"""Pairs of nodes that are not linked."""

import math
import numbers
from typing import List, Optional, Sequence, Tuple

import torch
from torch import Tensor
from torch_geometric.sampler import NegativeSampling

from padlight.sampling.graph import EdgeType, LargeGraph, describe
from padlight.sampling.pairs import PairIndex

_MAX_ROUNDS = 64
_ROUNDS_PER_LINK, _MOST_TRIES = 8, 1 << 20
Known = Tuple[Tensor, Optional[Tensor]]  # Pairs that are linked, and perhaps from when on.


def negative_ratio(options: Optional[NegativeSampling], ratio: Optional[float]) -> float:
    """Return the number of negatives for each link, from either of PyG's two arguments for it."""
    if options is not None:
        if ratio is not None:
            raise ValueError("Got neg_sampling as well as neg_sampling_ratio. Pass one or the other.")
        ratio = options.amount
    if ratio is not None and not (isinstance(ratio, numbers.Real) and 0 <= ratio < math.inf):
        raise ValueError(f"neg_sampling_ratio is {ratio!r}. Pass the number of negatives for each link, such as 1.0.")
    return float(ratio or 0)


class Candidates:
    """The nodes for one end of negatives. Each is drawn in proportion to its ``weight``, once its ``time`` has come."""

    def __init__(self, name: str, count: int, weight: Optional[Tensor], time: Optional[Tensor]) -> None:
        self.name = name
        self.count = count
        self.is_uniform = weight is None and time is None
        if weight is not None and not (weight.shape == (count,) and weight.min() >= 0 and 0 < weight.sum() < math.inf):
            raise ValueError(
                f"neg_sampling's {name} is {describe(weight)}. Pass a finite weight for each of the {count} nodes, "
                "with none below 0 and one above."
            )
        if not self.is_uniform:
            self.order = torch.arange(count) if time is None else time.sort(stable=True)[1]
            self.times = None if time is None else time[self.order]
            weights = torch.ones(count) if weight is None else weight[self.order]
            self.cumulative = torch.cat([weights.new_zeros(1), weights]).double().cumsum(0)

    def draw(self, count: int, until: Optional[Tensor], generator: torch.Generator) -> Tensor:
        if self.is_uniform:
            return torch.randint(self.count, (count,), generator=generator)
        total = self.cumulative[-1]
        if self.times is not None and until is not None:
            dtype = torch.result_type(self.times, until)
            total = self.cumulative[torch.searchsorted(self.times.to(dtype), until.to(dtype), right=True)]
            if not total.all():
                raise ValueError(
                    f"A link has the time {until.min().item()}, at which no node exists, or none with a {self.name} "
                    "above 0, to draw a negative from. Leave out the links that are so early."
                )
        share = 1 - torch.rand(count, generator=generator, dtype=torch.float64)
        return self.order[torch.searchsorted(self.cumulative, share * total) - 1]


class Negatives:
    """Draws independently from the pairs that are no loop and not ``known``. A triplet keeps its link's source."""

    def __init__(
        self, graph: LargeGraph, kind: EdgeType, known: Sequence[Known], ends: List[Candidates], are_triplets: bool
    ) -> None:
        self.name = graph.name(kind)
        self.known = known
        self.ends = ends
        self.are_triplets = are_triplets
        self.same_type = kind[0] == kind[2]

    def __call__(self, links: Tensor, times: Optional[Tensor], each: int, random_seed: int) -> Tensor:
        """``[2, each * num_links]``: node ids, of which pair ``i`` belongs to link ``i % num_links``."""
        generator = torch.Generator().manual_seed(random_seed)
        if self.are_triplets or times is not None or not all(end.is_uniform for end in self.ends):
            return self._for_each(links.repeat(1, each), None if times is None else times.repeat(each), generator)
        found, wanted = torch.zeros(2, 0, dtype=torch.long), each * links.size(1)
        for attempt in range(_MAX_ROUNDS):
            # Each round reads all edges, so it draws more than it needs.
            size = wanted + wanted // 16 + 64 * 2 ** min(attempt, 10)
            pairs = torch.stack([end.draw(size, None, generator) for end in self.ends])
            found = torch.cat([found, pairs[:, self._is_free(pairs, None)][:, :wanted]], 1)
            wanted = each * links.size(1) - found.size(1)
            if not wanted:
                return found
        raise ValueError(
            f"Nearly every pair of nodes in {self.name} is linked, so {each * links.size(1)} negatives cannot be "
            "found. Turn negative sampling off, and pass links that are labelled 0."
        )

    def _for_each(self, links: Tensor, times: Optional[Tensor], generator: torch.Generator) -> Tensor:
        """A link for which no free pair turns up keeps a linked one, as in PyG. Its source may be linked to all."""
        found, left = torch.empty_like(links), torch.arange(links.size(1))
        for attempt in range(_ROUNDS_PER_LINK):
            tries = max(min(4**attempt, _MOST_TRIES // len(left)), 1)
            owners = left.repeat(tries)
            until = None if times is None else times[owners]
            sources = links[0, owners] if self.are_triplets else self.ends[0].draw(len(owners), until, generator)
            pairs = torch.stack([sources, self.ends[1].draw(len(owners), until, generator)])
            is_found, turn = self._is_free(pairs, until).view(tries, -1).max(0)
            found[:, left] = pairs[:, turn * len(left) + torch.arange(len(left))]
            left = left[~is_found]
            if not len(left):
                break
        return found

    def _is_free(self, pairs: Tensor, until: Optional[Tensor]) -> Tensor:
        index = PairIndex(pairs, self.ends[1].count)
        is_free = (pairs[0] != pairs[1]) | (not self.same_type)
        for edges, times in self.known:
            if times is None or until is None:
                is_free &= ~index.is_among(edges)
            else:
                is_linked, first = index.earliest(edges, times)
                is_free &= ~is_linked | (first > until)
        return is_free
