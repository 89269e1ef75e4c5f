"""A batch whose fields are padded tensors, and whose sizes are symbols."""

import math
from typing import Any, Dict, Mapping, Optional

from torch import Tensor

from padlight.batching.padding.fixed_size import Indices, PaddedField
from padlight.lowering.indices import note_rows
from padlight.lowering.tensor import Facts, Padded


def field_of(field: PaddedField, slots: Optional[Tensor], counts: Mapping[str, Any]) -> Any:
    """Return a field of a batch as the traced step sees it. ``counts`` has the symbolic size of each axis."""
    if slots is None:
        numbers = [counts[each.axis] if each[2:] == (1, 0) else each.rows(counts) for each in field.extents]
        return numbers[0] if field.extents[0].dim is None else numbers
    dims: Dict[Any, Any] = dict(enumerate(slots.shape))
    dims.update({extent.dim: extent.rows(counts) for extent in field.extents})
    result = Padded(slots, list(dims.values()), _facts(field.indices, counts))
    if field.indices is not None and len(field.indices.into) > 1:
        note_rows(result, [counts.get(axis) for axis in field.indices.into])
    return result


def _facts(indices: Optional[Indices], counts: Mapping[str, Any]) -> Facts:
    if indices is None:
        return Facts()
    largest = None if indices.end is None else counts[indices.end] - 1
    span = (int(indices.are_true), indices.high)
    axes = (*indices.into, indices.end) if len(indices.into) == 1 else ()
    below = tuple(counts[axis] for axis in axes if axis is not None and axis in counts)
    repeats = math.inf if indices.repeats is None else indices.repeats
    return Facts(span, repeats, largest, largest is not None and indices.is_sorted, below)
