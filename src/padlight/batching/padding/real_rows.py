"""The real rows of a padded batch, which are all that Python gets to see of it."""

import copy
from typing import Optional, Sized

import torch
from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.data.data import BaseData

from padlight.batching.padding.metadata import Padding, PaddingError, known_padding, padding_of
from padlight.batching.padding.steps import Item, like, step_of
from padlight.batching.schema.field_names import base_name, fields_of
from padlight.batching.schema.layout import Extent
from padlight.batching.schema.matrices import entries_in, is_matrix
from padlight.batching.schema.nesting import assign, field_name, flat_fields
from padlight.batching.schema.trees import entries_of, graphs_in, rebuilt


def is_padded(batch: object) -> bool:
    padding = padding_of(batch)
    return padding is not None and padding.is_padded and padding.counts is not None


def has_real_rows(batch: object) -> bool:
    """Whether it is one of padlight's batches without its padding, outside a trace."""
    padding = padding_of(batch) if isinstance(batch, BaseData) else None
    return padding is not None and not padding.is_padded and padding.counts is not None


def real_rows(batch: Item) -> Item:
    """What PyG's own loader would give in place of a padded batch, with masks that are all True.

    They are gathered from the step, unless someone has looked into the batch, and so may have changed it. Tuples and
    dicts of batches are taken part by part. Anything else is returned as it is.
    """
    if isinstance(batch, (list, tuple, dict)):
        return _real_parts(batch) if any(map(is_padded, graphs_in(batch))) else batch
    if not is_padded(batch):
        return batch
    step = step_of(batch)
    return cut(batch, known_padding(batch).of_real_rows()) if step is None else step.real_rows().as_batch()


def cut(batch: Batch, real: Padding) -> Batch:
    """The first rows of a padded batch, mostly as views."""
    padded, result = known_padding(batch), like(batch, real)
    fields = fields_of(result)
    for key, value in flat_fields(batch).items():
        is_known = key in padded.layout.extents or field_name(key) in padded.layout.carried
        extent = padded.layout.extents.get(key) if is_known else _extent_of_added(padded, key, value)
        if extent is not None:
            assign(fields, key, _first_rows(key, value, extent, real))
    real.complete_real_rows(result)
    real.note_versions(result)
    return result


def with_entries(batch: Batch) -> Batch:
    """A batch of real rows whose sparse fields are dicts of their entries, as they are in a padded batch."""
    matrices = known_padding(batch).layout.matrices
    split = copy.copy(batch) if matrices else batch
    fields = fields_of(split)
    for key in matrices:
        if key in fields and is_matrix(fields[key]):
            fields[key] = entries_in(fields[key])
    return split


def _real_parts(tree: Item, count: Optional[int] = None) -> Item:
    """Inside an item of ``count`` samples, what lies beside the graphs has a row for each slot."""
    entries = entries_of(tree)
    if entries is None:
        return real_rows(tree) if count is None or isinstance(tree, BaseData) else tree[:count]  # type: ignore[index]
    if count is not None and all(isinstance(item, str) for _, item in entries):
        return tree[:count] if isinstance(tree, list) else tree  # type: ignore[return-value]
    if count is None and is_padded(tree) and known_padding(tree).depth == _depth_of_first(tree):
        count = known_padding(tree).real("graph")
    return rebuilt(tree, [_real_parts(item, count) for _, item in entries])


def _depth_of_first(tree: object) -> int:
    inside = [item for _, item in entries_of(tree) or () if padding_of(item)]
    return 1 + _depth_of_first(inside[0]) if inside else 0


def _first_rows(key: str, value: Sized, extent: Extent, real: Padding) -> object:
    rows, slots = extent.rows(real.sizes), extent.rows(real.capacities)
    if extent.dim is None:
        return rows
    found = value.shape[extent.dim : extent.dim + 1] if isinstance(value, Tensor) else (len(value),)
    if found != (slots,):
        raise PaddingError(
            f"The field {key!r} of a padded batch had {slots} rows and now has {list(found)}, so its real rows are not "
            "known. Change it after the batch is cut: in a hook of the module, or under padlight.padded."
        )
    if not isinstance(value, Tensor) or not extent.dim:
        return value[:rows]  # type: ignore[index]
    return value.narrow(extent.dim, 0, rows).clone(memory_format=torch.contiguous_format)


def _extent_of_added(padding: Padding, key: str, value: object) -> Optional[Extent]:
    """Tell from its length which axis a field lies along that was set after padding, if any."""
    if not isinstance(value, Tensor) or not value.dim():
        return None
    dim = value.dim() - 1 if "index" in base_name(key) else 0
    return None if value.size(dim) not in padding.sizes.values() else Extent(padding.axis_with(key, value, dim), dim)
