"""What a padded batch carries on the host, beside its fields."""

from dataclasses import dataclass, field
from typing import Any, Dict, Optional

import numpy as np
from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.data.data import BaseData

from padlight.batching.padding.spare_rows import SpareRows
from padlight.batching.schema.bounds import Bounds
from padlight.batching.schema.field_names import base_name, own_axis, store_of
from padlight.batching.schema.layout import Layout
from padlight.batching.schema.nesting import entries_of


class PaddingError(ValueError):
    """Raised when the real rows of a tensor cannot be told from its padding. The message says what to change.

    Examples:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from padlight import Budget, PaddingError, pad, unpad
        >>> batch = pad([Data(x=torch.ones(3, 4))], Budget(num_nodes=8, num_edges=8, num_graphs=2))
        >>> batch.score = torch.zeros(8)  # One for each node, or for each edge?
        >>> try:
        ...     unpad(batch)
        ... except PaddingError as error:
        ...     print(str(error).split(". ")[-1])
        Use a budget whose sizes all differ.
    """


@dataclass(frozen=True)
class Padding:
    """What a padded batch knows of itself on the host. A traced step sees neither ``ids`` nor ``counts``."""

    layout: Layout
    sizes: Dict[str, int]
    bounds: Bounds
    ids: Optional[np.ndarray] = None  # Each real graph's index in its dataset.
    counts: Optional[Dict[str, np.ndarray]] = None  # Each real graph's rows on each axis.
    present: bool = True  # False for a batch that has masks, but was cut to its real size.
    # Which padding graphs are proper graphs, in this batch and, as far as is known, in all others of its loader.
    spare_rows: SpareRows = SpareRows.NONE
    # In a batch of one large graph, the axis of its seed nodes or links. `counts["seed"]` has their number.
    seed_axis: Optional[str] = None
    copy_of: Optional[Batch] = None  # For a batch that is all padding, the one with real rows that it was made from.
    seeds_come_first: bool = False
    source: Optional[Batch] = None  # For a batch of real rows, the padded one that it was cut from.
    cuts: Dict[str, Any] = field(default_factory=dict)  # For such a batch, how each field was cut.
    depth: int = 0  # For a part of a tuple or dict of graphs, how many containers of the item lie around it.
    path: str = ""  # In a trace, where it is among the batches of the step.

    def rows_per_graph(self, axis: str) -> np.ndarray:
        assert self.counts is not None, "real counts are not known while tracing"
        return self.counts[axis]

    def real(self, axis: str) -> int:
        return int(self.rows_per_graph(axis).sum())

    @property
    def samples(self) -> int:
        """The real graphs, or the seeds in a batch of one large graph."""
        return self.real("seed" if self.seed_axis else "graph")

    def axis_with(self, key: str, value: Tensor, dim: int = 0) -> str:
        """The only axis that has as many slots as a field has rows. Its store decides among types, not among levels."""
        sizes, store = {axis: self.sizes[axis] for axis in self.layout.masked_axes}, store_of(key)
        axes = [axis for axis, size in sizes.items() if size == value.size(dim)]
        if store is not None and own_axis(store) in axes and len(set(map(base_name, axes))) == 1:
            return own_axis(store)
        if len(axes) == 1:
            return axes[0]
        remedy = "Use a budget whose sizes all differ." if axes else "Give it one row for each node, edge or graph."
        raise PaddingError(
            f"The field {key!r}, added after padding, has shape {list(value.shape)} and the padded sizes are {sizes}, "
            f"so its real rows cannot be told from padding. {remedy}"
        )

    def __deepcopy__(self, memo: Any) -> "Padding":
        return self


def padding_of(batch: object) -> Optional[Padding]:
    """Return the padding metadata of a batch that padlight has made, and None for anything else.

    Of a tuple or dict of batches it is that of the first, which tells the number of samples and their indices.
    """
    if isinstance(batch, (list, tuple, dict)):
        return next(filter(None, (padding_of(part) for _, part in entries_of(batch) or ())), None)
    return getattr(batch, "_padding", None)


def known_padding(batch: BaseData) -> Padding:
    """Return the padding metadata of a batch that padlight is known to have made."""
    padding = padding_of(batch)
    assert padding is not None
    return padding


def set_padding(batch: Batch, padding: Padding) -> None:
    # PyG keeps a name with a leading underscore out of the fields, and carries it through copies and pickles.
    batch._padding = padding
