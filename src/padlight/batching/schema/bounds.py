"""How large one real graph can be, for layers that need a fixed width."""

from dataclasses import dataclass
from typing import Dict, Mapping

import numpy as np

from padlight.batching.schema.field_names import base_name


@dataclass(frozen=True)
class Bounds:
    """Upper bounds on a real graph's rows on each axis, and on a real node's in- and out-degree in ``edge_index``."""

    widths: Dict[str, int]
    max_degree: int

    @classmethod
    def of_graphs(cls, counts: Mapping[str, np.ndarray], degrees: np.ndarray) -> "Bounds":
        widths = {axis: int(rows.max(initial=0)) for axis, rows in counts.items()}
        return cls(widths, int(degrees.max(initial=0)))

    @classmethod
    def of_sizes(cls, sizes: Mapping[str, int]) -> "Bounds":
        """Return the bounds that hold for any graph that fits the padded ``sizes``."""
        widths = {axis: size - 1 for axis, size in sizes.items()}
        return cls(widths, max((width for axis, width in widths.items() if base_name(axis) == "edge"), default=0))

    def covering(self, other: "Bounds") -> "Bounds":
        widths = {axis: max(width, other.widths.get(axis, 0)) for axis, width in self.widths.items()}
        return Bounds(widths, max(self.max_degree, other.max_degree))
