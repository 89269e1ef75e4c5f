"""Which table row goes where in several padded batches of one size."""

from typing import Dict, List, Mapping, Sequence

import numpy as np

from padlight.batching.padding.padding_graphs import copies

PerGraph = Mapping[str, np.ndarray]  # Each graph's rows, by axis.


class RowMap:
    """The graph slots of the batches: in each, the real graphs at one of ``steps``, then padding graphs.

    Attributes:
        is_real: ``[batches, slots]``.
        lengths: Each slot's rows on each axis, in the same shape.
        shares: Those of all padding graphs in turn.
    """

    def __init__(self, steps: Sequence[np.ndarray], counts: Sequence[PerGraph], shares: Sequence[PerGraph]) -> None:
        self.steps = steps
        self.positions = np.concatenate(steps)
        self.shares = {axis: np.concatenate([each[axis] for each in shares]) for axis in shares[0]}
        self.lengths: Dict[str, np.ndarray] = {}
        for axis in self.shares:
            parts = [each[axis] for pair in zip(counts, shares) for each in pair]
            self.lengths[axis] = np.concatenate(parts).reshape(len(steps), -1)
        self.is_real = np.arange(self.lengths["graph"].shape[1]) < np.array([[len(step)] for step in steps])


class AxisRows:
    """The rows of one level, of which a field may have ``repeat`` for each. Arrays have one row for each batch.

    ``starts`` is each graph's first row in the table. Padding repeats real rows.

    Attributes:
        index: The table row behind each row.
        ptr: Where each slot's rows begin.
        real: How many rows are real.
    """

    def __init__(self, row_map: RowMap, level: str, repeat: int, starts: np.ndarray) -> None:
        self.lengths = row_map.lengths[level] * repeat
        self.ptr = np.zeros((len(self.lengths), self.lengths.shape[1] + 1), np.int64)
        self.lengths.cumsum(1, out=self.ptr[:, 1:])
        self.real: List[int] = [int(ptr[len(step)]) for ptr, step in zip(self.ptr, row_map.steps)]
        self.size = int(self.ptr[0, -1])
        first = np.zeros_like(self.lengths)
        first[row_map.is_real] = starts[row_map.positions] * repeat
        self.index = self._for_each_row(first - self.ptr[:, :-1])
        self.index += np.arange(self.size)
        for index, lengths, real, step in zip(self.index, self.lengths, self.real, row_map.steps):
            index[real:] = copies(index[:real], lengths[len(step) :])

    def owners(self) -> np.ndarray:
        """The slot of each row."""
        return self._for_each_row(np.indices(self.lengths.shape)[1])

    def mask(self) -> np.ndarray:
        mask = np.zeros(self.index.shape, bool)
        for row, real in zip(mask, self.real):
            row[:real] = True
        return mask

    def _for_each_row(self, per_slot: np.ndarray) -> np.ndarray:
        return per_slot.repeat(self.lengths.ravel()).reshape(len(per_slot), self.size)
