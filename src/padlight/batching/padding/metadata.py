"""What one of padlight's batches carries on the host, beside its fields."""

import weakref
from dataclasses import dataclass, field
from functools import cached_property
from typing import Callable, Dict, List, Mapping, NamedTuple, Optional, Tuple, TypeVar

import numpy as np
from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.data.data import BaseData

from padlight import compat
from padlight.batching.schema.bounds import Bounds
from padlight.batching.schema.field_names import base_name, fields_of, own_axis, store_of, typed_name
from padlight.batching.schema.layout import Extent, Layout
from padlight.batching.schema.matrices import matrix_of
from padlight.batching.schema.nesting import flat_fields
from padlight.batching.schema.trees import entries_of

Size = TypeVar("Size")  # An integer, or in a trace a symbol.
SEED_ROWS = "seed_row"  # The axis of a sample's fields that have a row for each seed node alone, such as `seed_time`.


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


class ScoredRows(NamedTuple):
    """What is scored in a batch of one large graph: ``count`` nodes or links along ``axis``."""

    axis: str
    count: int  # type: ignore[assignment]
    come_first: bool
    is_whole: bool = False  # Whether every step has all of the graph.


@dataclass(eq=False)
class Padding:
    """What a padded batch, or its real rows, know of themselves. A traced step sees neither ``ids`` nor ``counts``."""

    layout: Layout
    sizes: Dict[str, int]  # The rows that this batch has on each axis.
    capacities: Dict[str, int]  # Those that it has when it is padded.
    bounds: Bounds
    ids: Optional[np.ndarray]  # Each real graph's index in its dataset.
    counts: Optional[Dict[str, np.ndarray]]  # Each real graph's rows on each axis.
    is_padded: bool
    seeds: Optional[ScoredRows] = None
    depth: int = 0  # For a part of a tuple or dict of graphs, how many containers of the item lie around it.
    path: str = ""  # In a trace, where it is among the batches of the step.
    copy_of: Optional[Batch] = None  # For a batch that is all padding, the one with real rows that it was made from.
    versions: Dict[str, Tuple[Callable[[], object], Optional[int]]] = field(default_factory=dict)

    def of_real_rows(self) -> "Padding":
        shared = self.capacities, self.bounds, self.ids, self.counts
        return Padding(self.layout, self.real_sizes, *shared, False, self.seeds, self.depth, self.path, self.copy_of)

    def rows_per_graph(self, axis: str) -> np.ndarray:
        assert self.counts is not None, "real counts are not known while tracing"
        return self.counts[axis]

    @cached_property
    def real_sizes(self) -> Dict[str, int]:
        return {axis: int(self.rows_per_graph(axis).sum()) for axis in self.capacities}

    def real(self, axis: str) -> int:
        return self.real_sizes[axis]

    def real_counts(self) -> Dict[str, int]:
        """The real rows by axis, and the seeds."""
        return {**self.real_sizes, "seed": self.seeds.count} if self.seeds else dict(self.real_sizes)

    @property
    def seed_axis(self) -> Optional[str]:
        return self.seeds.axis if self.seeds else None

    @property
    def samples(self) -> int:
        """The real graphs, or the seeds in a batch of one large graph."""
        return self.seeds.count if self.seeds else self.real("graph")

    @property
    def extents(self) -> Mapping[str, Extent]:
        """Those of the layout, and of the numbers that PyG's loaders add to a sample."""
        return {**self.layout.extents, **self._numbers()} if self.seeds else self.layout.extents

    def _numbers(self) -> Dict[str, Extent]:
        numbers = {"num_graphs": Extent("graph", None)} if self.seeds and not self.layout.stores else {}
        if self.seeds and self.seeds.come_first:
            size, rows = (typed_name(store_of(self.seeds.axis), name) for name in ("batch_size", SEED_ROWS))
            numbers[size] = Extent(rows if rows in self.capacities else "seed", None)
        return numbers

    def complete_real_rows(self, batch: BaseData) -> None:
        """Give ``batch`` those numbers, and make sparse matrices of its entries."""
        fields = fields_of(batch)
        for key in self.layout.matrices:
            if key in fields:
                fields[key] = self.matrix(key, fields[key], self.sizes)
        self.add_numbers(batch)

    def add_numbers(self, batch: BaseData) -> None:
        """Give a sample its counts. Padding goes with the last hop, so that trimming by layer takes it off first."""
        fields, counts = fields_of(batch), self.real_counts()
        for key, extent in self._numbers().items():
            if not self.is_padded or extent.axis != "graph":
                fields[key] = extent.rows(counts)
        for key, axes in self.layout.hops.items():
            *first, last = (counts[axis] for axis in axes)
            fields[key] = [*first, self.sizes[axes[-1]] - sum(first) if self.is_padded else last]

    def matrix(self, key: str, entries: Mapping[str, Tensor], sizes: Mapping[str, int]) -> Tensor:
        """The sparse field ``key``, for these ``sizes`` of the axes."""
        spec = self.layout.matrices[key].spec.matrix
        assert spec is not None
        return matrix_of(entries["index"], entries["value"], self.matrix_sizes(key, sizes), spec.layout)

    def matrix_sizes(self, key: str, sizes: Mapping[str, Size]) -> List[Size]:
        field = self.layout.matrices[key]
        assert field.spec.matrix is not None
        pairs = zip(field.points, field.spec.matrix.sizes)
        return [fixed if axis is None else sizes[axis] for axis, fixed in pairs]  # type: ignore[misc]

    def note_versions(self, batch: BaseData, keys: Optional[List[str]] = None) -> None:
        """Remember the indices and flags of real rows as the loader gave them. A GPU's cannot be read to check them."""
        for key, value in () if self.is_padded else flat_fields(batch).items():
            if isinstance(value, Tensor) and not value.is_floating_point() and (keys is None or key in keys):
                self.versions[key] = weakref.ref(value), compat.version_of(value)

    def is_unchanged(self, key: str, value: object) -> bool:
        noted = self.versions.get(key)
        return noted is not None and noted[0]() is value and noted[1] == compat.version_of(value)

    def __getstate__(self) -> Dict[str, object]:
        return {**vars(self), "versions": {}}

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

    def __deepcopy__(self, memo: object) -> "Padding":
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
