"""What becomes of training graphs that exceed the budget, and the count of them."""

import warnings
from typing import Dict, List, Mapping

import numpy as np

from padlight.batching.padding.spare_rows import PaddingNeeds, SpareRows

_DONE = {"skip": "skipped", "trim": "trimmed"}
_MOST_NAMED = 5


class Oversized:
    """One of the modes ``"error"``, ``"skip"`` and ``"trim"``, with a tally of one pass over the data."""

    def __init__(self, mode: str = "error") -> None:
        if mode not in ("error", *_DONE):
            raise ValueError(f"Got oversized={mode!r}. Pass 'error', 'skip' or 'trim'.")
        self.mode = mode
        self.allowed = mode != "error"
        self.reset()

    def reset(self) -> None:
        self.count = self.seen = 0
        self.first: List[int] = []

    def add(self, ids: np.ndarray, over: np.ndarray) -> None:
        self.count = self.count + int(over.sum())
        self.seen = self.seen + len(over)
        self.first = [*self.first, *ids[over][:_MOST_NAMED].tolist()][:_MOST_NAMED]

    def report(self, name: str, sizes: Mapping[str, int], so_far: bool = False) -> None:
        if self.count:
            named = ", ".join(map(str, self.first)) + (", ..." if self.count > len(self.first) else "")
            warnings.warn(
                f"Training {_DONE[self.mode]} {self.count:,} of {'the first ' if so_far else ''}{self.seen:,} graphs "
                f"of {name} for exceeding the padded sizes {dict(sizes)}: graph {named}. Pass a larger budget to keep "
                "them whole.",
                stacklevel=2,
            )


def exceeding(counts: Mapping[str, np.ndarray], sizes: Mapping[str, int]) -> np.ndarray:
    """For each graph, whether it is too large for any of the ``sizes``."""
    over = np.zeros(len(counts["graph"]), bool)
    for axis in counts.keys() & sizes.keys():
        over |= counts[axis] >= sizes[axis]
    return over


def trimmed_sizes(needs: PaddingNeeds, sizes: Mapping[str, int], chosen: bool) -> Dict[str, int]:
    """Return the most rows that a trimmed graph may keep. One that filled the budget would leave no spare rows."""
    spare_rows, slots = (SpareRows.EVERY_GRAPH if chosen else SpareRows.LAST_GRAPH), sizes["graph"] - 1
    return {axis: max(size - needs.reserved(axis, slots, spare_rows), 0) for axis, size in sizes.items()}
