"""The padded tensors behind a batch of real rows. A field that a hook has changed is padded anew, on its own axis."""

import math
from typing import Any, Dict, List, NamedTuple, Optional, Set, Tuple, Union

import numpy as np
import torch
from torch import Tensor

from padlight.batching.padding.metadata import Padding, padding_of
from padlight.batching.schema.field_names import base_name
from padlight.batching.schema.layout import Extent
from padlight.batching.schema.nesting import flat_fields

_GROWTH = 1.5


class Indices(NamedTuple):
    """What is known of a field of indices or flags."""

    high: int  # They lie between 0 and this.
    repeats: Optional[int] = None  # How often one can occur in a row.
    end: Optional[str] = None  # For a sorted vector, the count that is its last entry plus one.
    are_true: bool = False
    into: Tuple[str, ...] = ()  # The axis at whose real rows they point, or one for each row of a matrix.


class PaddedField(NamedTuple):
    value: Any  # A padded tensor, or None for a field that is a count.
    extents: Tuple[Extent, ...]
    indices: Optional[Indices] = None


class Repadded(NamedTuple):
    """``counts`` and ``capacities`` are by axis. A field that is not among ``fields`` has no padded dimension."""

    fields: Dict[str, PaddedField]
    counts: Dict[str, int]
    capacities: Dict[str, int]


class Repadder:
    """Remembers, for the batches of one stage, the capacities that it gave to changed fields.

    Attributes:
        revisions: How often it had to give or change one.
    """

    def __init__(self) -> None:
        self.slots: Dict[Tuple[str, int], Union[int, Tuple[int]]] = {}  # A capacity, or a fixed size in a tuple.
        self.changed: Set[str] = set()
        self.revisions = 0
        self.others: Dict[str, Repadder] = {}
        self.known: Tuple[Any, Dict[str, Optional[Indices]]] = None, {}

    def for_part(self, path: str) -> "Repadder":
        """The one for a further batch that the step gets, at ``path``."""
        return self.others.setdefault(path, Repadder())

    def __call__(self, batch: Any, is_unseen: bool = False) -> Repadded:
        """``is_unseen`` says that no Python of the user's has had the batch since the loader checked its indices."""
        padding = padding_of(batch)
        if padding is None or padding.source is None:
            return Repadded({}, {}, {})
        source: Any = padding_of(padding.source)
        result = Repadded({}, dict(padding.sizes), dict(source.sizes))
        if padding.seed_axis is not None:
            result.counts["seed"], result.capacities["seed"] = padding.real("seed"), source.sizes[padding.seed_axis]
        indices = self._indices(source)
        for key, value in flat_fields(batch).items():
            cut, known = padding.cuts.get(key), indices.get(key)
            is_intact = cut is not None and cut.is_intact(value) and key not in self.changed
            if is_intact and known is not None and known.into and not is_unseen:
                # A write before the cut, or through NumPy, is not counted. To look on a GPU would be to wait for it.
                if type(value) is Tensor and value.is_cpu:
                    is_intact = _points_within(value, [result.counts[axis] for axis in known.into])
                else:
                    known = known._replace(into=())
            if cut is not None and cut.extent is not None and is_intact:
                if not isinstance(value, list):
                    padded = None if cut.extent.dim is None else cut.padded
                    result.fields[key] = PaddedField(padded, (cut.extent,), known)
            elif isinstance(value, Tensor) and value.layout == torch.strided:
                self.revisions += key not in self.changed
                self.changed.add(key)
                result.fields[key] = self._padded(key, value, cut and cut.extent, known, result)
        for field in result.fields.values():
            if field.indices is not None and field.indices.end is not None:
                axis = field.extents[0].axis
                used = np.flatnonzero(padding.rows_per_graph(axis))
                result.counts[field.indices.end] = int(used[-1]) + 1 if len(used) else 0
                result.capacities[field.indices.end] = source.sizes["graph"]
        return result

    def _indices(self, padding: Padding) -> Dict[str, Optional[Indices]]:
        if self.known[0] != (padding.layout, padding.sizes, padding.bounds):
            self.known = (padding.layout, padding.sizes, padding.bounds), indices_of(padding)
        return self.known[1]

    def _padded(
        self, key: str, value: Tensor, extent: Optional[Extent], indices: Optional[Indices], result: Repadded
    ) -> PaddedField:
        extents, padded = [], value.detach()
        for dim, size in enumerate(value.shape):
            slots = self._slots(key, dim, size, value.dim(), extent, result)
            if isinstance(slots, int):
                axis = f"dimension {dim} of {key}"
                result.counts[axis], result.capacities[axis] = size, slots
                extents.append(Extent(axis, dim))
                padded = torch.cat(
                    [padded, padded.new_zeros(*padded.shape[:dim], slots - size, *padded.shape[dim + 1 :])], dim
                )
        return PaddedField(padded, tuple(extents), _still_true(indices, value))

    def _slots(self, key: str, dim: int, size: int, ndim: int, extent: Optional[Extent], result: Repadded) -> Any:
        known = self.slots.get((key, dim))
        if known == (size,) or (isinstance(known, int) and size <= known):
            return known
        fitting = [result.capacities[axis] for axis, count in result.counts.items() if count == size]
        if extent is not None and extent.dim == dim and size <= extent.rows(result.capacities):
            slots: Any = extent.rows(result.capacities)
        elif known is None and dim != (extent.dim if extent else ndim - 1 if "index" in base_name(key) else 0):
            slots = (size,)
        elif fitting:
            slots = max(fitting)
        else:
            slots = (size,) if known is None and extent is None else math.ceil(_GROWTH * size) + 1
        self.slots[key, dim] = slots
        self.revisions = self.revisions + (known is not None)
        return slots


def indices_of(padding: Padding) -> Dict[str, Optional[Indices]]:
    """Return what is known of each field of indices or flags, in a padded batch as the loader made it."""
    layout, sizes, bounds = padding.layout, padding.sizes, padding.bounds
    found: Dict[str, Optional[Indices]] = {}
    for key, extent in layout.extents.items():
        field = layout.fields.get(key)
        if field is None and base_name(key).endswith("batch"):
            width = bounds.widths[extent.axis] * extent.factor
            found[key] = Indices(sizes["graph"] - 1, width, f"graphs up to the last in {key}", into=("graph",))
        elif field is None and base_name(key).endswith("mask"):
            found[key] = Indices(1, are_true=True)
        elif field is None and base_name(key).endswith("ptr"):
            found[key] = Indices(max(layout.extents[each].rows(sizes) for each in layout.extents))
        elif field is not None and field.points and field.level != "graph" and set(field.points) <= set(sizes):
            repeats = bounds.max_degree if base_name(key) == "edge_index" else bounds.widths.get(field.level)
            axes = tuple(map(str, field.points))
            is_by_row = extent.dim == 1 and len(field.spec.shape) == 1
            into = axes[:1] if len(set(axes)) == 1 else axes if is_by_row else ()
            found[key] = Indices(max(sizes[axis] for axis in axes) - 1, repeats, into=into)
    return found


def _points_within(value: Tensor, counts: List[int]) -> bool:
    rows = value.detach().numpy().reshape(len(counts), value.numel() // len(counts))
    return not rows.size or bool(rows.min() >= 0 and (rows.max(1) < counts).all())


def _still_true(indices: Optional[Indices], value: Tensor) -> Optional[Indices]:
    """What holds of a changed field. Its repeats may grow a little, as by added loops, without another trace."""
    if indices is None or value.dtype not in (torch.int64, torch.int32):
        return None
    if value.numel() and (value.min() < 0 or value.max() > indices.high):
        return None
    rows: List[Tensor] = list(value.reshape(-1, value.size(-1))) if value.numel() and value.dim() else []
    most = None if indices.repeats is None else 2 * indices.repeats + 1
    return Indices(indices.high, most if most and all(row.bincount().max() <= most for row in rows) else None)
