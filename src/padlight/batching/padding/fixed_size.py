"""Fixed-size tensors from real rows that Python has seen, so that whatever a hook did to them reaches the step."""

import math
from typing import Dict, Iterator, Mapping, NamedTuple, Optional, Set, Tuple, Union

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch

from padlight.batching.padding.metadata import Padding, known_padding
from padlight.batching.schema.field_names import base_name
from padlight.batching.schema.frames import frame_tensors, is_frame
from padlight.batching.schema.layout import Extent
from padlight.batching.schema.nesting import flat_fields, inner_name

_GROWTH = 1.5


class Indices(NamedTuple):
    """What is known of a field of indices or flags."""

    high: int  # They lie between 0 and this.
    repeats: Optional[int] = None  # How often one can occur in a row.
    end: Optional[str] = None  # The count that is their largest plus one.
    are_true: bool = False
    into: Tuple[str, ...] = ()  # The axis at whose real rows they point, or one for each row of a matrix.
    is_sorted: bool = True  # Of those that have an end.


class PaddedField(NamedTuple):
    value: Optional[Tensor]  # None for a count, or for a list of counts, whose extents have a dimension.
    extents: Tuple[Extent, ...]
    indices: Optional[Indices] = None
    key: Optional[str] = None  # Its name in the batch, if it lies along the same axis as when a step gives it.


class FixedSize(NamedTuple):
    """A batch's ``fields`` by name, and its ``counts`` and ``capacities`` by axis."""

    fields: Dict[str, PaddedField]
    counts: Dict[str, int]
    capacities: Dict[str, int]
    is_rare: bool = False  # Whether few batches get these capacities, so that compiling for them does not pay.


class FieldPadder:
    """Pads the real rows of one stage's batches. What it learns of a field stays, so that few traces serve all.

    Attributes:
        slots: By field and dimension that is not on an axis of the loader's, a capacity, or a fixed size in a tuple.
        broken: By field of indices, the parts of ``Indices`` that a batch has contradicted.
        revisions: How often it has learned something.
    """

    def __init__(self) -> None:
        self.slots: Dict[Tuple[str, int], Union[int, Tuple[int]]] = {}
        self.broken: Dict[str, Set[str]] = {}
        self.revisions = 0
        self.others: Dict[str, FieldPadder] = {}
        self._kinds: Set[Tuple[str, torch.dtype, int]] = set()
        self._known: Tuple[object, Dict[str, Indices]] = None, {}

    def for_part(self, path: str) -> "FieldPadder":
        """The one for a further batch that the step gets, at ``path``."""
        return self.others.setdefault(path, FieldPadder())

    def __call__(self, batch: Batch, is_unseen: bool = False) -> FixedSize:
        """``is_unseen`` says that no Python of the user's has had the batch since the loader checked its indices."""
        padding = known_padding(batch)
        if self._known[0] != (padding.layout, padding.capacities, padding.bounds):
            self._known = (padding.layout, padding.capacities, padding.bounds), indices_of(padding)
        result, extents = FixedSize({}, padding.real_counts(), dict(padding.capacities)), padding.extents
        if padding.seeds is not None:
            result.capacities["seed"] = padding.capacities[padding.seeds.axis]
        for key, value in _with_frames_opened(flat_fields(batch)).items():
            extent, indices = extents.get(key), self._known[1].get(key)
            if isinstance(value, Tensor) and value.layout == torch.strided:
                field = self._padded(key, value, extent, result)
                if indices is not None:
                    found = () if is_unseen else _contradictions(indices, key, value, padding, field.key is not None)
                    indices = self._without(key, indices, {*found, *["end"] * (field.key is None)})
                result.fields[key] = field._replace(indices=indices)
            elif extent is not None and extent.dim is None and value == extent.rows(result.counts):
                result.fields[key] = PaddedField(None, (extent,))
            elif key in padding.layout.hops and value == [result.counts[axis] for axis in padding.layout.hops[key]]:
                result.fields[key] = PaddedField(None, tuple(Extent(axis, 0) for axis in padding.layout.hops[key]))
        for name, axis in ends_of(result.fields).items():
            result.counts[name], result.capacities[name] = graphs_in_use(padding, axis), padding.capacities["graph"]
        return result

    def _padded(self, key: str, value: Tensor, extent: Optional[Extent], result: FixedSize) -> PaddedField:
        self.revisions += (key, value.dtype, value.dim()) not in self._kinds
        self._kinds.add((key, value.dtype, value.dim()))
        extents, padded = [], value.detach()
        for dim, size in enumerate(value.shape):
            if extent and extent.dim == dim and size == extent.rows(result.counts) and (key, dim) not in self.slots:
                extents.append(extent)
            else:
                slots = self._slots(key, dim, size, value.dim(), extent, result)
                if not isinstance(slots, int):
                    continue
                extents.append(Extent(f"dimension {dim} of {key}", dim))
                result.counts[extents[-1].axis], result.capacities[extents[-1].axis] = size, slots
            padded = filled_up(padded, dim, extents[-1].rows(result.capacities))
        return PaddedField(padded, tuple(extents), key=key if extents == [extent] else None)

    def _slots(
        self, key: str, dim: int, size: int, ndim: int, extent: Optional[Extent], result: FixedSize
    ) -> Union[int, Tuple[int]]:
        known = self.slots.get((key, dim))
        if known is not None and (size <= known if isinstance(known, int) else known == (size,)):
            return known
        fitting = [result.capacities[axis] for axis, count in result.counts.items() if count == size]
        slots: Union[int, Tuple[int]]
        if extent is not None and extent.dim == dim and size <= extent.rows(result.capacities):
            slots = extent.rows(result.capacities)
        elif known is None and dim != (extent.dim if extent else ndim - 1 if "index" in base_name(key) else 0):
            slots = (size,)
        elif fitting:
            slots = max(fitting)
        else:
            slots = (size,) if known is None and extent is None else math.ceil(_GROWTH * size) + 1
        self.slots[key, dim] = slots
        self.revisions += 1
        return slots

    def _without(self, key: str, indices: Indices, found: Set[str]) -> Optional[Indices]:
        """What still holds. Repeats may grow a little, as by added loops, before their bound is given up."""
        broken = self.broken.setdefault(key, set())
        self.revisions += not found <= broken
        broken |= found
        if not broken or "high" in broken:
            return None if broken else indices
        repeats = _loosened(indices.repeats) if "repeats" in broken else indices.repeats
        end, into = None if "end" in broken else indices.end, () if "into" in broken else indices.into
        return indices._replace(repeats=None if "more repeats" in broken else repeats, end=end, into=into)


def _with_frames_opened(fields: Dict[str, object]) -> Dict[str, object]:
    frames = {key: frame_tensors(value) for key, value in fields.items() if is_frame(value)}
    return {**fields, **{inner_name(key, name): each for key in frames for name, each in frames[key].items()}}


def rounded_up(slots: float) -> int:
    """To one of sixteen sizes in an octave, so that another run is likely to find its code in the cache."""
    step = 2 ** max(int(math.log2(slots)) - 4, 0)
    return math.ceil(slots / step) * step


def filled_up(value: Tensor, dim: int, slots: int) -> Tensor:
    """The padding repeats a real row. Zeros would hide a rule that forgets to mask it from the comparison."""
    shape = [slots - size if axis == dim else size for axis, size in enumerate(value.shape)]
    return torch.cat([value, value.narrow(dim, 0, 1).expand(shape) if value.size(dim) else value.new_ones(shape)], dim)


def indices_of(padding: Padding) -> Dict[str, Indices]:
    """Return what is known of each field of indices or flags, as the loader makes them."""
    layout, sizes, bounds = padding.layout, padding.capacities, padding.bounds
    found: Dict[str, Indices] = {}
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


def ends_of(fields: Mapping[str, PaddedField]) -> Dict[str, str]:
    """The name of each count that ends a sorted vector, with the axis of that vector."""
    return {each.indices.end: each.extents[0].axis for each in fields.values() if each.indices and each.indices.end}


def graphs_in_use(padding: Padding, axis: str) -> int:
    """The number of graphs up to the last one that has rows on ``axis``."""
    rows = padding.rows_per_graph(axis)
    return len(rows) if len(rows) and rows[-1] else int(np.flatnonzero(rows).max(initial=-1)) + 1


def _loosened(repeats: Optional[int]) -> Optional[int]:
    return None if repeats is None else 2 * repeats + 1


def _contradictions(indices: Indices, key: str, value: Tensor, padding: Padding, is_on_axis: bool) -> Iterator[str]:
    """The parts of ``indices`` that do not hold for ``value``."""
    if not (type(value) is Tensor and value.is_cpu) and padding.is_unchanged(key, value):
        # To look on a GPU would be to wait for it. Torch counts no write through `data`, so the step checks the range.
        yield from ["into"] * bool(indices.into)
        return
    if value.dtype not in ((torch.bool,) if indices.are_true else (torch.int64, torch.int32)) or not value.dim():
        yield "high"
        return
    entries = value.numpy(force=True)
    if not entries.size:
        return
    if entries.min() < indices.are_true or entries.max() > indices.high:
        yield "high"
        return
    ends = [padding.sizes[axis] for axis in indices.into]
    has_rows = len(ends) == 1 or (entries.ndim == 2 and len(entries) == len(ends))
    if ends and not (has_rows and (entries.reshape(len(ends), -1).max(1) < ends).all()):
        yield "into"
    if indices.repeats is not None and entries.shape[-1] > indices.repeats:
        most = max(np.bincount(row).max() for row in entries.reshape(-1, entries.shape[-1]))
        yield from ["repeats"] * int(most > indices.repeats) + ["more repeats"] * int(most > _loosened(indices.repeats))
    if indices.end is not None and is_on_axis:
        last = graphs_in_use(padding, padding.extents[key].axis) - 1
        if entries.ndim > 1 or entries[-1] != last or (entries[1:] < entries[:-1]).any():
            yield "end"
