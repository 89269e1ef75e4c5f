"""Which graphs share a step.

``sizes`` is ``[num_graphs, num_axes]`` and ``capacity`` is ``[num_axes]``, the real rows that a step can hold. Axis 0
counts graphs. A plan is a list with one array of graph positions per step.
"""

import math
from typing import Any, List, Optional, Tuple

import numpy as np

# How far above a perfect packing to try, in turn.
_SLACKS = (0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64)
_MAX_ROUNDS, _PATIENCE, _TRIALS = 300, 12, 3


def pack_in_order(sizes: np.ndarray, capacity: np.ndarray, batch_size: Optional[int] = None) -> List[np.ndarray]:
    """Consecutive graphs, as many as fit, but no more than ``batch_size`` a step on average."""
    totals = np.concatenate([np.zeros_like(capacity)[None], np.cumsum(sizes, 0)]).T.copy()

    def pack(pace: int) -> List[np.ndarray]:
        steps: List[np.ndarray] = []
        start = 0
        while start < len(sizes):
            fits = (
                int(total.searchsorted(total[start] + limit, "right")) - 1 for total, limit in zip(totals, capacity)
            )
            end = min(*fits, (len(steps) + 1) * pace)
            assert end > start, "every graph fits the budget"
            steps.append(np.arange(start, end))
            start = end
        return steps

    tight = pack(len(sizes))
    return pack(batch_size) if batch_size and len(tight) * batch_size < len(sizes) else tight


class ShuffledPlan:
    """Random plans of one length, each a pure function of seed and epoch.

    An epoch starts as a plain shuffle, cut into equal steps. Overfull steps then trade graphs with light ones until
    all fit, which moves few graphs. If that stalls, a packing found at set-up is stirred instead, so no epoch fails.
    """

    def __init__(self, sizes: np.ndarray, capacity: np.ndarray, batch_size: Optional[int] = None) -> None:
        self.sizes = sizes
        self.capacity = capacity
        self.known = self._first_packing(batch_size)

    def __len__(self) -> int:
        return len(self.known)

    def __call__(self, random_seed: int, epoch: int) -> List[np.ndarray]:
        rng = np.random.default_rng([random_seed, epoch])
        grid = _deal(self.sizes, self.capacity, len(self), rng)
        if grid is None:
            grid = _Packing(self.known.copy(), self.sizes, self.capacity, rng).stir()
        return [step[step >= 0] for step in rng.permutation(grid)]

    def _first_packing(self, batch_size: Optional[int]) -> np.ndarray:
        wanted = math.ceil(len(self.sizes) / batch_size) if batch_size else 1
        rng = np.random.default_rng(0)
        order = rng.permutation(len(self.sizes))
        greedy = pack_in_order(self.sizes[order], self.capacity)
        perfect = (self.sizes.sum(0) / np.maximum(self.capacity, 1)).max()
        for steps in sorted({max(wanted, math.ceil(perfect * (1 + slack))) for slack in (0, *_SLACKS)}):
            if steps > max(wanted, len(greedy)):
                break
            grid = _deal(self.sizes, self.capacity, steps, rng)
            if grid is not None:
                return grid
            if batch_size and steps == wanted:
                # Dealing can fail by chance. A budget chosen from the data has a packing that it was chosen for.
                needed, grid = tight_packing(self.sizes, batch_size)
                if (needed <= self.capacity).all():
                    return grid
        grid = np.full((len(greedy), max(map(len, greedy))), -1)
        for row, step in zip(grid, greedy):
            row[: len(step)] = order[step]
        return grid


def tight_packing(sizes: np.ndarray, batch_size: int) -> Tuple[np.ndarray, np.ndarray]:
    """Find the least capacity that holds shuffled steps of ``batch_size`` graphs on average, and one such packing."""
    steps = math.ceil(len(sizes) / batch_size)
    rng = np.random.default_rng(0)
    for slack in _SLACKS:
        capacity = np.maximum(np.ceil(sizes.sum(0) / steps * (1 + slack)).astype(np.int64), sizes.max(0))
        # Spare graph slots let small graphs fill a step, but each unused one takes nodes and edges for its padding.
        capacity[0] = min(batch_size + min(batch_size // 2, math.ceil(batch_size * max(slack, 1 / 32))), len(sizes))
        for _ in range(_TRIALS):
            grid = _deal(sizes, capacity, steps, rng)
            if grid is None:
                break
        if grid is not None:
            return capacity, grid
    capacity = np.maximum(capacity, np.sort(sizes, 0)[-batch_size:].sum(0))
    grid = _deal(sizes, capacity, steps, rng)
    assert grid is not None, "any batch_size graphs fit"
    return capacity, grid


def _deal(sizes: np.ndarray, capacity: np.ndarray, steps: int, rng: np.random.Generator) -> Optional[np.ndarray]:
    """A random ``[steps, slots]`` grid of graph positions (-1 is an empty slot) that fits, if one is found."""
    slots = min(int(capacity[0]), 2 * math.ceil(len(sizes) / steps))
    if slots * steps < len(sizes):
        return None
    grid = np.full(slots * steps, -1)
    grid[: len(sizes)] = rng.permutation(len(sizes))
    return _Packing(grid.reshape(slots, steps).T.copy(), sizes, capacity, rng).balance()


def balanced(
    steps: List[np.ndarray], width: int, sizes: np.ndarray, capacity: np.ndarray, rng: np.random.Generator
) -> Optional[List[np.ndarray]]:
    """``steps`` of at most ``width`` graphs, after the overfull ones have traded. None if that does not suffice."""
    if max(map(len, steps)) > width:
        return None
    grid = np.full((len(steps), min(width, 2 * max(map(len, steps)))), -1)
    for row, step in zip(grid, steps):
        row[: len(step)] = step
    for _ in range(_TRIALS):
        if _Packing(grid, sizes, capacity, rng).balance() is not None:
            return [step[step >= 0] for step in grid]
    return None


class _Packing:
    def __init__(self, grid: np.ndarray, sizes: np.ndarray, capacity: np.ndarray, rng: np.random.Generator) -> None:
        self.grid = grid
        self.rng = rng
        # The grid's width bounds the graph count. Position -1 finds the appended zero.
        self.sizes = np.pad(sizes[:, 1:], ((0, 1), (0, 0))).T.copy()
        self.capacity = np.maximum(capacity[1:], 1)
        self.load = self.sizes.take(grid, 1).sum(-1)

    def balance(self) -> Optional[np.ndarray]:
        stalled = 0
        for _ in range(_MAX_ROUNDS):
            overfull = self._excess(self.load) > 0
            if not overfull.any():
                return self.grid
            if stalled == _PATIENCE or len(self.grid) == 1:
                break
            heavy = self.rng.permutation(np.flatnonzero(overfull))[: len(self.grid) // 2]
            # Noise varies the partners, so that a pair with no useful trade does not meet for ever.
            fill = (self.load / self.capacity[:, None]).max(0)
            fill += self.rng.random(len(fill)) * 0.01 * 2**stalled
            fill[heavy] = np.inf
            light = np.argsort(fill, kind="stable")[: len(heavy)]
            tries = int(np.clip(8192 // len(heavy), 24, 512))
            stalled = 0 if self._trade(heavy, light, tries, must_improve=True) else stalled + 1
        return None

    def stir(self) -> np.ndarray:
        half = len(self.grid) // 2
        for _ in range(4 * self.grid.shape[1] if half else 0):
            order = self.rng.permutation(len(self.grid))
            self._trade(order[:half], order[half : 2 * half], 16, must_improve=False)
        return self.grid

    def _excess(self, load: np.ndarray) -> Any:
        # Squared, so that spreading an excess over two steps counts as progress.
        return sum((np.maximum(rows - limit, 0) / limit) ** 2 for rows, limit in zip(load, self.capacity))

    def _trade(self, left: np.ndarray, right: np.ndarray, tries: int, must_improve: bool) -> bool:
        """For each pair of steps, make the best of ``tries`` random swaps. Returns whether any was made."""
        left_slots, right_slots = self.rng.integers(self.grid.shape[1], size=(2, len(left), tries))
        width = self.grid.shape[1]  # `take` is several times faster than an index of arrays.
        given, taken = map(self.grid.take, (left[:, None] * width + left_slots, right[:, None] * width + right_slots))
        change = self.sizes.take(taken, 1) - self.sizes.take(given, 1)
        cost = self._excess(self.load[:, left, None] + change) + self._excess(self.load[:, right, None] - change)
        # Swaps come before moves into an empty slot: equal counts give every graph the same weight in training.
        cost += 1e-15 * ((given < 0) | (taken < 0))
        best = np.arange(len(left)), cost.argmin(1)
        if must_improve:
            made = cost[best] < self._excess(self.load[:, left]) + self._excess(self.load[:, right])
        else:
            made = cost[best] == 0
        chosen = best[0][made], best[1][made]
        left, right = left[made], right[made]
        self.grid[left, left_slots[chosen]], self.grid[right, right_slots[chosen]] = taken[chosen], given[chosen]
        self.load[:, left] += change[:, chosen[0], chosen[1]]
        self.load[:, right] -= change[:, chosen[0], chosen[1]]
        return bool(made.any())
