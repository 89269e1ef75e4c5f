"""Each node's edges of one type, and drawing some of them."""

from typing import Optional, Tuple

import torch
from torch import Tensor

from padlight.batching.planning.memory import machine_memory

CHUNK = 1 << 18  # Edges handled at a time at set-up, so that temporaries stay small beside the graph.
_FLOYD_LIMIT = 128  # Floyd's method takes time quadratic in the fan-out.
_TRIES_PER_DRAW = 4
_BYTES_PER_DRAW = 64


def at(values: Tensor, places: Tensor) -> Tensor:
    """``values[places]``, which takes several times as long on a CPU."""
    return values.index_select(0, places)


def ragged_range(counts: Tensor) -> Tuple[Tensor, Tensor]:
    """For groups of these sizes laid end to end: each entry's group, and its place in that group."""
    group = torch.repeat_interleave(counts)
    starts = counts.cumsum(0) - counts
    return group, torch.arange(len(group), device=counts.device) - at(starts, group)


class Adjacency:
    """The edges grouped by one of their ends. It holds a permutation of the edges, and no copy of them.

    Args:
        near: For each edge, the end from which it is found.
        far: The other end.
        num_nodes: How many nodes ``near`` numbers.
        weight: For each edge, a number in proportion to which it is drawn.
    """

    def __init__(self, near: Tensor, far: Tensor, num_nodes: int, weight: Optional[Tensor] = None) -> None:
        self.near = near
        self.far = far
        self.weight = weight
        self.ptr = torch.zeros(num_nodes + 1, dtype=torch.long, device=near.device)
        for ends in near.split(CHUNK):
            self.ptr[1:].index_add_(0, ends.long(), torch.ones_like(ends, dtype=torch.long))
        self.ptr.cumsum_(0)
        self.order = torch.empty(len(near), dtype=torch.int32 if len(near) < 2**31 else torch.long, device=near.device)
        free = self.ptr[:-1].clone()
        for start in range(0, len(near), CHUNK):
            ends, edges = near[start : start + CHUNK].long().sort(stable=True)
            nodes, counts = ends.unique_consecutive(return_counts=True)
            self.order[free[ends] + ragged_range(counts)[1]] = (edges + start).to(self.order.dtype)
            free[nodes] += counts
        self.cumulative = None if weight is None else self._cumulative_shares(weight)

    def all(self, nodes: Tensor) -> Tuple[Tensor, Tensor]:
        """Every edge of each node: the place in ``nodes``, ascending, and the edge's id."""
        start = at(self.ptr, nodes)
        owner, place = ragged_range(at(self.ptr, nodes + 1) - start)
        return owner, at(self.order, at(start, owner) + place).long()

    def draw(self, nodes: Tensor, fan_out: int, replace: bool, generator: torch.Generator) -> Tuple[Tensor, Tensor]:
        """Up to ``fan_out`` edges of each node, or all for -1, in the form that ``all`` returns."""
        if fan_out < 0:
            return self.all(nodes)
        draws = len(nodes) * fan_out if replace else 0
        if draws > CHUNK and draws * _BYTES_PER_DRAW > machine_memory():
            raise MemoryError(
                f"With replace=True, num_neighbors={fan_out:,} draws up to {draws:,} edges for {len(nodes):,} nodes, "
                "which do not fit in memory. Lower it, or pass -1 to take each edge once."
            )
        start = at(self.ptr, nodes)
        degree = at(self.ptr, nodes + 1) - start
        crowded = degree > fan_out
        counts = (degree > 0) * fan_out if replace else degree.clamp(max=fan_out)
        owner, place = ragged_range(counts)
        if replace:
            place = self._independent(at(start, owner), at(degree, owner), generator)
        elif fan_out and crowded.any():
            chosen = self._distinct(start[crowded], degree[crowded], fan_out, generator)
            place.masked_scatter_(at(crowded, owner), chosen.contiguous())
        edges = at(self.order, at(start, owner) + place).long()
        if self.weight is None:
            return owner, edges
        possible = self.weight[edges] > 0
        return owner[possible], edges[possible]

    def _cumulative_shares(self, weight: Tensor) -> Tensor:
        """Each node's weights are scaled to add up to one, or heavy nodes would round away those of light ones."""
        totals = torch.zeros(len(self.ptr) - 1, dtype=torch.float64, device=weight.device)
        for ends, weights in zip(self.near.split(CHUNK), weight.split(CHUNK)):
            totals.index_add_(0, ends.long(), weights.double())
        shares = totals.new_zeros(len(weight) + 1)
        for part, edges in zip(shares[1:].split(CHUNK), self.order.split(CHUNK)):
            part.copy_((weight[edges.long()] / totals[self.near[edges.long()].long()]).nan_to_num(0))
        return shares.cumsum_(0)

    def _independent(self, start: Tensor, degree: Tensor, generator: torch.Generator) -> Tensor:
        """One place among each node's edges."""
        chance = _uniform(start.shape, generator)
        if self.cumulative is None:
            return (chance * degree).long()
        low, high = self.cumulative[start], self.cumulative[start + degree]
        place = torch.searchsorted(self.cumulative, low + chance * (high - low), right=True) - 1 - start
        return torch.minimum(place, degree - 1)

    def _distinct(self, start: Tensor, degree: Tensor, count: int, generator: torch.Generator) -> Tensor:
        """``[nodes, count]``: different places among the edges of nodes that have more than ``count``."""
        if self.weight is None and count <= _FLOYD_LIMIT:
            return _floyd(degree, count, generator)
        # Independent draws, less their repeats, are draws without replacement. So a hub's edges need not be read.
        shape = (len(start), _TRIES_PER_DRAW * count)
        tries = self._independent(start[:, None].expand(shape), degree[:, None].expand(shape), generator)
        ordered, turn = tries.sort(dim=1, stable=True)
        is_new = torch.ones_like(tries, dtype=torch.bool).scatter(1, turn[:, 1:], ordered[:, 1:] != ordered[:, :-1])
        rank = is_new.cumsum(1)
        enough = rank[:, -1] >= count
        places = tries.new_empty(len(start), count)
        places[enough] = tries[is_new & (rank <= count) & enough[:, None]].view(-1, count)
        places[~enough] = self._race(start[~enough], degree[~enough], tries[~enough], count, generator)
        return places

    def _race(self, start: Tensor, degree: Tensor, won: Tensor, count: int, generator: torch.Generator) -> Tensor:
        """Add to the places already ``won`` the edges that arrive first, at a rate of their weight."""
        owner, place = ragged_range(degree)
        time = -torch.log1p(-_uniform(owner.shape, generator))
        if self.weight is not None:
            time = time / self.weight[self.order[start[owner] + place].long()].abs()  # A weight may be -0.0.
        time[(degree.cumsum(0) - degree)[:, None] + won] = -1
        by_time = time.argsort()
        by_node = by_time[owner[by_time].sort(stable=True)[1]]
        return place[by_node[place < count]].view(-1, count)


def _uniform(shape: Tuple[int, ...], generator: torch.Generator) -> Tensor:
    # Single precision has too few values to treat a hub's edges alike.
    return torch.rand(shape, generator=generator, dtype=torch.float64, device=generator.device)


def _floyd(degree: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Floyd's uniform subsets, for all nodes at once and in a time that does not depend on the degree."""
    last = degree - count + torch.arange(count, device=degree.device)[:, None]
    places = (_uniform(last.shape, generator) * (last + 1)).long()
    for turn in range(1, count):
        places[turn] = torch.where((places[:turn] == places[turn]).any(0), last[turn], places[turn])
    return places.t()
