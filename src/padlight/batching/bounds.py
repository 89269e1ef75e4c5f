"""How large one real graph can be, for layers that need a fixed width."""

from dataclasses import dataclass, field
from typing import Any, Dict, Mapping, Optional

import numpy as np

from padlight.batching.names import base


@dataclass
class Bounds:
    """Upper bounds on a real graph's rows on each axis, and on a real node's in- and out-degree in ``edge_index``."""

    widths: Dict[str, int]
    max_degree: int
    used: bool = field(default=False, compare=False)  # Until a layer has asked, no trace depends on the numbers.

    @classmethod
    def of_graphs(cls, counts: Mapping[str, np.ndarray], degrees: np.ndarray, margin: int = 0) -> "Bounds":
        widths = {axis: int(rows.max(initial=0)) + margin for axis, rows in counts.items()}
        return cls(widths, int(degrees.max(initial=0)) + margin)

    @classmethod
    def of_sizes(cls, sizes: Mapping[str, int]) -> "Bounds":
        """True of whatever fits the padded ``sizes``."""
        widths = {axis: size - 1 for axis, size in sizes.items()}
        return cls(widths, max((width for axis, width in widths.items() if base(axis) == "edge"), default=0))

    def covering(self, other: "Bounds") -> "Bounds":
        widths = {axis: max(width, other.widths.get(axis, 0)) for axis, width in self.widths.items()}
        return Bounds(widths, max(self.max_degree, other.max_degree))

    def outgrown_by(self, other: "Bounds") -> Optional[str]:
        """Why a step that was traced with these bounds cannot serve a batch that has the ``other`` ones."""
        if not self.used or other is self:
            return None
        pairs = {f"{axis} rows in a graph": (width, other.widths.get(axis, 0)) for axis, width in self.widths.items()}
        pairs["edges at a node"] = self.max_degree, other.max_degree
        for what, (traced, found) in pairs.items():
            if found > traced:
                return f"The step was traced for at most {traced} {what}, but this batch may have {found}"
        return None

    def __deepcopy__(self, memo: Any) -> "Bounds":
        return self  # A use through a copy of the batch counts too.
