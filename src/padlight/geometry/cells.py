"""Cell lists: in a large cloud of up to three dimensions, a point is compared only with those of adjacent cells."""

import itertools
import math
from typing import Iterator, List, Tuple, Union

import torch
from torch import Tensor

MOST_DIMENSIONS = 3
_CELLS = 2**13  # Along each axis. The outermost ones hold all that lies beyond them.
_CANDIDATES_AT_ONCE = 2**18
_COST = 6  # Of a candidate, in pairs of the search that compares all.
_ROUNDS, _GROWTH = 8, 2.5  # The squared radius grows so, for the points that lack some of their nearest neighbours.


class CellSearch:
    """It finds what ``neighbor_pairs`` describes. ``graph_x`` and ``graph_y`` give the graph of each point."""

    def __init__(self, x: Tensor, y: Tensor, graph_x: Tensor, graph_y: Tensor, most: int, skips_own: bool) -> None:
        dtype = torch.promote_types(x.dtype, torch.float32)
        self.x, self.y = x.detach().to(dtype), y.detach().to(dtype)
        self.graph_x, self.graph_y, self.most, self.skips_own = graph_x, graph_y, most, skips_own
        self.sizes = graph_x.bincount(minlength=int(graph_y[-1]) + 1)
        self.centre = self.x.nan_to_num(0, 0, 0).median(0)[0].double()

    def distances(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Squared, and rounded as in ``feature_by_feature``."""
        squares = (self.x.index_select(0, columns) - self.y.index_select(0, rows)).square_().unbind(1)
        return sum(squares[1:], squares[0])

    def pairs(self, limit: Union[float, Tensor], are_nearest: bool) -> Tuple[List[Tensor], Tensor]:
        """The pairs of some rows of ``y``, in parts, and the other rows, for which cells do not pay.

        ``limit`` is the squared radius, or a first guess at one if the neighbours ``are_nearest``.
        """
        rows, found, left = self.y.isfinite().all(1).nonzero()[:, 0], [], []
        for _ in range(_ROUNDS if 0 < limit < math.inf else 0):
            order, starts, counts = self._runs(rows, float(limit) ** 0.5 * 1.001)
            is_crowded = counts.sum(1) * _COST >= self.sizes[self.graph_y[rows]]
            left.append(rows[is_crowded])
            rows, starts, counts = (each[~is_crowded] for each in (rows, starts, counts))
            lacking = [rows[:0]]
            for part in _parts(counts.sum(1)):
                near = self._near(rows[part], order, starts[part], counts[part], limit)
                pairs, short = self._first(rows[part], *near, are_nearest)
                found.append(pairs)
                lacking.append(short)
            rows, limit = torch.cat(lacking), limit * _GROWTH
            if not len(rows):
                break
        return found, torch.cat([*left, rows]).sort()[0]

    def _runs(self, rows: Tensor, side: float) -> Tuple[Tensor, Tensor, Tensor]:
        """The order of ``x`` by cells. For each row, where in it each line of three cells starts, and its length."""
        keys, order = self._keys(self.x, self.graph_x, side).sort()
        lines = itertools.product((-1, 0, 1), repeat=self.x.size(1) - 1)
        shifts = torch.tensor([sum(step * _CELLS**axis for axis, step in enumerate(line, 1)) for line in lines])
        # The points of one cell share their runs.
        cells, own = self._keys(self.y[rows], self.graph_y[rows], side).unique(return_inverse=True)
        starts, ends = (torch.searchsorted(keys, cells[:, None] + shifts + step) for step in (-1, 2))
        return order, starts[own], (ends - starts)[own]

    def _keys(self, points: Tensor, graph: Tensor, side: float) -> Tensor:
        cells = ((points.double() - self.centre) / side).nan_to_num(0).floor() + _CELLS // 2
        powers = _CELLS ** torch.arange(points.size(1))
        return (cells.clamp(1, _CELLS - 2).long() * powers).sum(1) + graph * _CELLS**MOST_DIMENSIONS

    def _near(
        self, rows: Tensor, order: Tensor, starts: Tensor, counts: Tensor, limit: Union[float, Tensor]
    ) -> Tuple[Tensor, Tensor, Tensor]:
        """For each pair within the radius, its place among the ``rows``, its row of ``x``, and its distance."""
        places, lengths = torch.repeat_interleave(counts.sum(1)), counts.flatten()
        offsets = (starts.flatten() + lengths - lengths.cumsum(0)).repeat_interleave(lengths)
        own, columns = rows.index_select(0, places), order.index_select(0, offsets + torch.arange(len(places)))
        distances = self.distances(own, columns)
        is_near = (distances < limit) & (own != columns) if self.skips_own else distances < limit
        kept = is_near.nonzero()[:, 0]
        return places[kept], columns[kept], distances[kept]

    def _first(
        self, rows: Tensor, places: Tensor, columns: Tensor, distances: Tensor, are_nearest: bool
    ) -> Tuple[Tensor, Tensor]:
        """The pairs of each row in their order, and the rows whose nearest neighbours lie further out."""
        order = (places * len(self.x) + columns).argsort()
        if are_nearest:
            order = order[distances[order].sort(stable=True)[1]]
            order = order[places[order].sort(stable=True)[1]]
        counts = places.bincount(minlength=len(rows))
        is_short = (counts < self.most) & are_nearest
        ends = torch.where(is_short, 0, counts.cumsum(0) - counts + self.most)
        kept = (torch.arange(len(places)) < ends[places]).nonzero()[:, 0]
        return torch.stack([rows[places[kept]], columns[order[kept]]]), rows[is_short]


def _parts(candidates: Tensor) -> Iterator[slice]:
    lengths = (candidates.cumsum(0) // _CANDIDATES_AT_ONCE).unique_consecutive(return_counts=True)[1]
    ends = lengths.cumsum(0).tolist()
    return map(slice, [0, *ends], ends)
