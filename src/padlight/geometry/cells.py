"""Cell lists: in a large cloud of up to three dimensions, a point is compared only with those of adjacent cells."""

import itertools
import math
from typing import Callable, Iterator, List, Tuple, Union

import torch
from torch import Tensor

MOST_DIMENSIONS = 3
_FURTHEST = 2**36  # In cells from the centre. The outermost ones hold all beyond, where float64 would mistake them.
_FACTORS = (0x2545F4914F6CDD1D, 0x1B03738712FAD5C9, 0x369DEA0F31A53F85)  # Any large odd numbers.
_CANDIDATES_AT_ONCE = 2**18
_COST = 6  # Of a candidate, in pairs of the search that compares all.
_SAMPLED, _MARGIN = 16, 2.5  # So many rows give the usual squared distance, and cells start at this multiple of it.
_ROUNDS, _GROWTH = 8, 2.5  # The squared radius grows so, for the points that lack some of their nearest neighbours.


class CellSearch:
    """It finds what ``neighbor_pairs`` describes.

    ``graph_x`` and ``graph_y`` give the graph of each point, and ``sizes`` the points in ``x`` of each of the latter.
    """

    def __init__(
        self, x: Tensor, y: Tensor, graph_x: Tensor, graph_y: Tensor, sizes: Tensor, most: int, skips_own: bool
    ) -> None:
        dtype = torch.promote_types(x.dtype, torch.float32)
        self.x, self.y = x.detach().to(dtype), y.detach().to(dtype)
        self.graph_x, self.graph_y, self.sizes = graph_x, graph_y, sizes
        self.most, self.skips_own = min(most, len(x)), skips_own
        self.centre = self.x.nan_to_num(0, 0, 0).median(0)[0].double()

    def pairs(
        self, rows: Tensor, r: Union[float, Tensor, None], among_all: Callable[[Tensor], Tensor]
    ) -> Tuple[List[Tensor], Tensor]:
        """The pairs of some of these ``rows`` of ``y``, in parts, and the other rows, for which cells do not pay."""
        rows = rows[self.y[rows].isfinite().all(1)]
        if r is not None:
            r = r.detach() if isinstance(r, Tensor) else r
            return self._within(rows, r * r, are_nearest=False)
        found: List[Tensor] = []
        spread = float((self.x.nan_to_num(0, 0, 0) - self.centre).abs().max())
        while len(rows) > _SAMPLED:  # What is left each time lies much denser or much sparser than the rest.
            sampled = self._distances(*among_all(rows[:: len(rows) // _SAMPLED]))
            usual = float(sampled[sampled > 0].median()) if sampled.any() else (spread / _FURTHEST) ** 2
            parts, left = self._within(rows, _MARGIN * usual, are_nearest=True)
            found, rows, is_stuck = found + parts, left, len(left) > 0.9 * len(rows)
            if is_stuck:
                break
        return found, rows

    def _distances(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Squared, and rounded as in ``feature_by_feature``."""
        squares = (self.x.index_select(0, columns) - self.y.index_select(0, rows)).square_().unbind(1)
        return sum(squares[1:], squares[0])

    def _within(self, rows: Tensor, limit: Union[float, Tensor], are_nearest: bool) -> Tuple[List[Tensor], Tensor]:
        """``limit`` is the squared radius, or a first guess at one if the neighbours ``are_nearest``."""
        found, left = [], []
        for _ in range(_ROUNDS if 0 < limit < math.inf else 0):
            order, starts, counts = self._runs(rows, float(limit) ** 0.5 * 1.001)
            is_crowded = counts.sum(1) * _COST >= self.sizes[rows]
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
        keys, order = _keys(*self._cells(self.x, self.graph_x, side)).sort()
        steps = list(itertools.product((-1, 0, 1), repeat=self.x.size(1) - 1))
        shifts = torch.tensor([sum(step * factor for step, factor in zip(each, _FACTORS[1:])) for each in steps])
        lines, places = self._cells(self.y[rows], self.graph_y[rows], side)
        wanted = _keys(lines[:, None] + shifts, places[:, None])
        starts, ends = (torch.searchsorted(keys, wanted + step) for step in (-1, 2))
        return order, starts, ends - starts

    def _cells(self, points: Tensor, graph: Tensor, side: float) -> Tuple[Tensor, Tensor]:
        """A hash of each point's line of cells, which is linear as integers wrap around, and its place on that line."""
        cells = ((points.double() - self.centre) / side).nan_to_num(0).floor().clamp(-_FURTHEST, _FURTHEST).long()
        return (torch.cat([graph[:, None], cells[:, 1:]], 1) * torch.tensor(_FACTORS[: cells.size(1)])).sum(1), cells[
            :, 0
        ]

    def _near(
        self, rows: Tensor, order: Tensor, starts: Tensor, counts: Tensor, limit: Union[float, Tensor]
    ) -> Tuple[Tensor, Tensor, Tensor]:
        """For each pair within the radius, its place among the ``rows``, its row of ``x``, and its distance."""
        places, lengths = torch.repeat_interleave(counts.sum(1)), counts.flatten()
        offsets = (starts.flatten() + lengths - lengths.cumsum(0)).repeat_interleave(lengths)
        own, columns = rows.index_select(0, places), order.index_select(0, offsets + torch.arange(len(places)))
        distances = self._distances(own, columns)
        is_near = (distances < limit) & (own != columns) if self.skips_own else distances < limit
        kept = is_near.nonzero()[:, 0]
        kept = kept[self.graph_x[columns[kept]] == self.graph_y[own[kept]]]  # Two hashes may be close by chance.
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


def _keys(lines: Tensor, places: Tensor) -> Tensor:
    return (lines & (2**62 - 1)) + places


def _parts(candidates: Tensor) -> Iterator[slice]:
    lengths = (candidates.cumsum(0) // _CANDIDATES_AT_ONCE).unique_consecutive(return_counts=True)[1]
    ends = lengths.cumsum(0).tolist()
    return map(slice, [0, *ends], ends)
