"""Each node's edges of one type, and drawing some of them."""

from typing import Dict, Optional, Tuple

import numpy as np
import torch
from torch import Tensor

from padlight.batching.planning.memory import machine_memory
from padlight.sampling.arrays import at, converted, count_up, library, on_tensors, owners, uniform, where

CHUNK = 1 << 18  # Edges handled at a time at set-up, so that temporaries stay small beside the graph.
_FLOYD_LIMIT = 128  # Floyd's method takes time quadratic in the fan-out.
_TRIES_PER_DRAW = 4
_BYTES_PER_DRAW = 64


def ranges(start: Tensor, counts: Tensor) -> Tuple[Tensor, Tensor]:
    """For ranges of these lengths laid end to end: the number of each entry's range, and the entry."""
    owner = owners(counts)
    entries = at(start + counts - counts.cumsum(0), owner)
    entries += count_up(0, len(owner), owner)
    return owner, entries


class Adjacency:
    """The edges grouped by one of their ends. A *place* is a position in that order.

    Args:
        near: For each edge, the end from which it is found.
        far: The other end.
        num_nodes: How many nodes ``near`` numbers.
        weight: For each edge, a number in proportion to which it is drawn.
        time: For each edge, from when on it is seen.

    Attributes:
        ptr: The first place of each node.
        entries: For each place, its edge and that edge's far end in one number, which halves the misses of the cache.
            The edges of a node ascend in time, and then in their ids.
    """

    def __init__(
        self, near: Tensor, far: Tensor, num_nodes: int, weight: Optional[Tensor] = None, time: Optional[Tensor] = None
    ) -> None:
        self.near = near
        self.far = far
        self.weight = weight
        self.ptr = torch.zeros(num_nodes + 1, dtype=torch.long, device=near.device)
        for ends in near.split(CHUNK):
            self.ptr[1:].index_add_(0, ends.long(), torch.ones_like(ends, dtype=torch.long))
        self.ptr.cumsum_(0)
        if near.is_cpu:  # NumPy asks the system for huge pages, on which reads at random places are quicker.
            order = torch.from_numpy(np.empty(len(near), np.int64))
        else:
            order = near.new_empty(len(near), dtype=torch.long)
        free = self.ptr[:-1].clone()
        for start in range(0, len(near), CHUNK):
            ends, edges = near[start : start + CHUNK].long().sort(stable=True)
            nodes, counts = ends.unique_consecutive(return_counts=True)
            order[ranges(free[nodes], counts)[1]] = edges + start
            free[nodes] += counts
        self.times = None if time is None else self._sort_by(time, order)
        self.cumulative = None if weight is None else self._cumulative_shares(weight, order)
        self._far_bits = int(far.max()).bit_length() if len(far) else 0
        for edges in order.split(CHUNK):
            edges.copy_((edges << self._far_bits) + at(far, edges))
        self.entries = order

    def index(self) -> Dict[str, Tensor]:
        """The tensors that drawing reads, by the name of their attribute."""
        held = vars(self).items()
        return {name: each for name, each in held if isinstance(each, Tensor) and name not in ("near", "far")}

    def span(self, nodes: Tensor) -> Tuple[Tensor, Tensor]:
        """The first place of each node, and the number of its edges."""
        start = at(self.ptr, nodes)
        return start, at(self.ptr, nodes + 1) - start

    def edges_at(self, places: Tensor) -> Tuple[Tensor, Tensor]:
        """The ids of the edges, and their far ends."""
        entries = at(self.entries, places)
        edges = entries >> self._far_bits
        entries &= (1 << self._far_bits) - 1
        return edges, entries

    def all(self, nodes: Tensor) -> Tuple[Tensor, Tensor]:
        """Every edge of each node: the position in ``nodes``, ascending, and the edge's id."""
        owner, places = ranges(*self.span(nodes))
        return owner, self.edges_at(places)[0]

    def count_until(self, start: Tensor, degree: Tensor, time: Tensor, inclusive: bool = True) -> Tensor:
        """How many edges of each span lie before its ``time``, or at it. All spans are bisected at once."""
        assert self.times is not None
        minimum, last, end = library(start).minimum, start - 1, start + degree - 1
        end[end < 0] = 0
        for bit in reversed(range(int(degree.max()).bit_length() if len(degree) else 0)):
            found = at(self.times, minimum(last + (1 << bit), end))
            last += (found <= time if inclusive else found < time) * (1 << bit)
        return minimum(last + 1 - start, degree)

    def draw(
        self, start: Tensor, degree: Tensor, fan_out: int, replace: bool, generator: torch.Generator
    ) -> Tuple[Tensor, Tensor]:
        """Up to ``fan_out`` places of each span, or all for -1, in the form that ``ranges`` returns."""
        if fan_out < 0:
            return ranges(start, degree)
        draws = len(start) * fan_out if replace else 0
        if draws > CHUNK and draws * _BYTES_PER_DRAW > machine_memory():
            raise MemoryError(
                f"With replace=True, num_neighbors={fan_out:,} draws up to {draws:,} edges for {len(start):,} nodes, "
                "which do not fit in memory. Lower it, or pass -1 to take each edge once."
            )
        crowded = where(degree > (0 if replace else fan_out))
        counts = degree + 0
        counts[crowded] = fan_out
        owner, places = ranges(start, counts)
        if replace:
            first = at(start, owner)
            places = first + on_tensors(self._independent, first, at(degree, owner), generator)
        elif fan_out and len(crowded):
            first, sizes = at(start, crowded), at(degree, crowded)
            if self.weight is None and fan_out <= _FLOYD_LIMIT:
                offsets = _floyd(sizes, fan_out, "int32" if len(self.entries) < 2**31 else "int64", generator)
            else:
                offsets = on_tensors(self._distinct, first, sizes, fan_out, generator)
            slots = at(counts.cumsum(0), crowded) + count_up(-fan_out, 0, start)[:, None]
            places[slots.reshape(-1)] = (first + offsets).reshape(-1)
        if self.weight is None:
            return owner, places
        possible = on_tensors(self._has_weight, places)
        return owner[possible], places[possible]

    def _sort_by(self, time: Tensor, order: Tensor) -> Tensor:
        """Sort each node's edges in ``order``, and return their times."""
        times, marks = torch.empty_like(time), torch.arange(0, len(order), CHUNK, device=order.device)
        bounds = [*self.ptr[torch.searchsorted(self.ptr, marks)].tolist(), len(order)]
        for start, stop in zip(bounds, bounds[1:]):
            edges = order[start:stop]
            ascending, by_time = at(time, edges).sort(stable=True)
            by_node = at(at(self.near, edges), by_time).sort(stable=True)[1]
            times[start:stop], order[start:stop] = at(ascending, by_node), at(edges, at(by_time, by_node))
        return times

    def _cumulative_shares(self, weight: Tensor, order: Tensor) -> Tensor:
        """Each node's weights are scaled to add up to one, or heavy nodes would round away those of light ones."""
        totals = torch.zeros(len(self.ptr) - 1, dtype=torch.float64, device=weight.device)
        for ends, weights in zip(self.near.split(CHUNK), weight.split(CHUNK)):
            totals.index_add_(0, ends.long(), weights.double())
        shares = totals.new_zeros(len(weight) + 1)
        for part, edges in zip(shares[1:].split(CHUNK), order.split(CHUNK)):
            part.copy_((weight[edges] / totals[self.near[edges].long()]).nan_to_num(0))
        return shares.cumsum_(0)

    def _independent(self, start: Tensor, degree: Tensor, generator: torch.Generator) -> Tensor:
        """One offset into each span."""
        chance = uniform(start, generator)
        if self.cumulative is None:
            return (chance * degree).long()
        low, high = self.cumulative[start], self.cumulative[start + degree]
        place = torch.searchsorted(self.cumulative, low + chance * (high - low), right=True) - 1 - start
        return torch.minimum(place, degree - 1)

    def _has_weight(self, places: Tensor) -> Tensor:
        assert self.weight is not None
        return at(self.weight, self.edges_at(places)[0]) > 0

    def _distinct(self, start: Tensor, degree: Tensor, count: int, generator: torch.Generator) -> Tensor:
        """``[count, spans]``: different offsets into spans that have more than ``count`` edges."""
        # Independent draws, less their repeats, are draws without replacement. So a hub's edges need not be read.
        shape = (len(start), _TRIES_PER_DRAW * count)
        tries = self._independent(start[:, None].expand(shape), degree[:, None].expand(shape), generator)
        ordered, turn = tries.sort(dim=1, stable=True)
        is_new = torch.ones_like(tries, dtype=torch.bool).scatter(1, turn[:, 1:], ordered[:, 1:] != ordered[:, :-1])
        rank = is_new.cumsum(1)
        enough = rank[:, -1] >= count
        offsets = tries.new_empty(len(start), count)
        offsets[enough] = tries[is_new & (rank <= count) & enough[:, None]].view(-1, count)
        offsets[~enough] = self._race(start[~enough], degree[~enough], tries[~enough], count, generator)
        return offsets.t()

    def _race(self, start: Tensor, degree: Tensor, won: Tensor, count: int, generator: torch.Generator) -> Tensor:
        """Add to the offsets already ``won`` the edges that arrive first, at a rate of their weight."""
        owner, offset = ranges(torch.zeros_like(start), degree)
        time = -torch.log1p(-uniform(owner, generator))
        if self.weight is not None:
            time = time / self.weight[self.edges_at(start[owner] + offset)[0]].abs()  # A weight may be -0.0.
        time[(degree.cumsum(0) - degree)[:, None] + won] = -1
        by_time = time.argsort()
        by_node = by_time[owner[by_time].sort(stable=True)[1]]
        return offset[by_node[offset < count]].view(-1, count)


def _floyd(degree: Tensor, count: int, dtype: str, generator: torch.Generator) -> Tensor:
    """Floyd's uniform subsets, for all nodes at once and in a time that does not depend on the degree."""
    degree = converted(degree, dtype)
    spare = degree + count_up(-count, 0, degree)[:, None]
    chance = uniform(spare, generator)
    chance *= spare + 1
    chosen, maximum = converted(chance, dtype), library(degree).maximum
    for turn in range(1, count):
        later = chosen[turn:]
        # A repeat takes its spare offset, which is never lower. This is faster than `where`, which branches.
        maximum(later, (later == chosen[turn - 1]) * spare[turn:], out=later)
    return chosen
