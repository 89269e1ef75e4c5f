"""A padded batch cut to its real rows, which is all that Python gets to see of it."""

import copy
from dataclasses import replace
from typing import Any, Callable, Dict, List, Mapping, NamedTuple, Optional

import torch
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.data.data import BaseData

from padlight import compat
from padlight.batching.padding.metadata import Padding, PaddingError, known_padding, padding_of, set_padding
from padlight.batching.schema.field_names import base_name, fields_of, store_of, typed_name
from padlight.batching.schema.layout import Extent
from padlight.batching.schema.matrices import entries_in, is_matrix, matrix_of
from padlight.batching.schema.nesting import (
    assign,
    entries_of,
    flat_fields,
    flattened,
    graphs_in,
    inner_name,
    map_members,
    rebuilt,
)


class Cut(NamedTuple):
    """One field of a batch of real rows, as it was cut."""

    value: Any
    version: Optional[int]
    padded: Any
    extent: Optional[Extent]

    def is_intact(self, value: Any) -> bool:
        return value is self.value and (self.version is None or self.version == compat.version_of(value))


def is_padded(batch: Any) -> bool:
    padding = padding_of(batch)
    return padding is not None and padding.present and padding.counts is not None


def real_rows(batch: Any) -> Any:
    """Cut a padded batch to what PyG's own loader would give, with masks that are all True.

    Tuples and dicts of batches are cut part by part. Anything else is returned as it is.
    """
    if isinstance(batch, (list, tuple, dict)):
        return _real_parts(batch) if any(map(is_padded, graphs_in(batch))) else batch
    if not is_padded(batch):
        return batch
    padding = known_padding(batch)
    sizes = {axis: padding.real(axis) for axis in padding.sizes}
    # A `Batch` answers `batch_size` with its number of graphs, where a sampled graph's is its number of seeds.
    is_sample = padding.seed_axis is not None and not isinstance(batch, HeteroData)
    real = compat.as_single_graph(batch) if is_sample else copy.copy(batch)
    fields, extents, cuts = fields_of(real), padding.layout.extents, {}
    for key, value in flat_fields(batch).items():
        extent = extents.get(key) or _extent_of_added(padding, key, value)
        part = value if extent is None else _first_rows(key, value, extent, padding, sizes)
        assign(fields, key, part)
        cuts[key] = Cut(part, compat.version_of(part), value, extent)
    for key in padding.layout.matrices:
        if key in fields:
            fields[key] = matrix = joined_matrix(padding, key, fields[key], sizes)
            cuts[key] = Cut(matrix, compat.version_of(matrix), None, None)
    numbers = {"num_graphs": ("graph", sizes["graph"])} if is_sample else {}
    if padding.seeds_come_first:
        numbers[typed_name(store_of(padding.seed_axis), "batch_size")] = "seed", padding.real("seed")
    for key, (axis, count) in numbers.items():
        fields[key], cuts[key] = count, Cut(count, None, None, Extent(axis, None))
    compat.set_num_graphs(real, sizes["graph"])
    set_padding(real, replace(padding, sizes=sizes, present=False, source=batch, cuts=cuts))
    return real


def _real_parts(tree: Any, count: Optional[int] = None) -> Any:
    """Inside an item of ``count`` samples, what lies beside the graphs has a row for each slot."""
    entries = entries_of(tree)
    if entries is None:
        return real_rows(tree) if count is None or isinstance(tree, BaseData) else tree[:count]
    if count is not None and all(isinstance(item, str) for _, item in entries):
        return tree[:count] if isinstance(tree, list) else tree
    if count is None and is_padded(tree) and known_padding(tree).depth == _depth_of_first(tree):
        count = known_padding(tree).real("graph")
    return rebuilt(tree, [_real_parts(item, count) for _, item in entries])


def _depth_of_first(tree: Any) -> int:
    inside = [item for _, item in entries_of(tree) or () if padding_of(item)]
    return 1 + _depth_of_first(inside[0]) if inside else 0


def matrix_sizes(padding: Padding, key: str, sizes: Mapping[str, Any]) -> List[Any]:
    """The rows and columns of the sparse field ``key``, for these ``sizes`` of the axes."""
    field: Any = padding.layout.matrices[key]
    return [fixed if axis is None else sizes[axis] for axis, fixed in zip(field.points, field.spec.matrix.sizes)]


def joined_matrix(padding: Padding, key: str, entries: Mapping[str, Tensor], sizes: Mapping[str, int]) -> Tensor:
    spec: Any = padding.layout.matrices[key].spec.matrix
    return matrix_of(entries["index"], entries["value"], matrix_sizes(padding, key, sizes), spec.layout)


def with_entries(batch: Any) -> Any:
    """A batch of real rows whose sparse fields are dicts of their entries, as they are in a padded batch."""
    padding = known_padding(batch)
    split = copy.copy(batch) if padding.layout.matrices else batch
    fields = fields_of(split)
    for key in padding.layout.matrices:
        if key in fields and key in padding.cuts and padding.cuts[key].is_intact(fields[key]):
            fields[key] = {name: padding.cuts[inner_name(key, name)].value for name in ("index", "value")}
        elif key in fields and is_matrix(fields[key]):
            fields[key] = entries_in(fields[key])
    return split


def _first_rows(key: str, value: Any, extent: Extent, padding: Padding, sizes: Dict[str, int]) -> Any:
    rows, slots = extent.rows(sizes), extent.rows(padding.sizes)
    if extent.dim is None:
        return rows
    found = value.shape[extent.dim : extent.dim + 1] if isinstance(value, Tensor) else (len(value),)
    if found != (slots,):
        raise PaddingError(
            f"The field {key!r} of a padded batch had {slots} rows and now has {list(found)}, so its real rows are not "
            "known. Change it after the batch is cut: in a hook of the module, or under padlight.padded."
        )
    if not isinstance(value, Tensor) or not extent.dim:
        return value[:rows]
    return value.narrow(extent.dim, 0, rows).contiguous()


def _extent_of_added(padding: Padding, key: str, value: Any) -> Optional[Extent]:
    """Tell from its length which axis a field lies along that was set after padding, if any."""
    if not isinstance(value, Tensor) or not value.dim():
        return None
    dim = value.dim() - 1 if "index" in base_name(key) else 0
    return None if value.size(dim) not in padding.sizes.values() else Extent(padding.axis_with(key, value, dim), dim)


def moved_together(
    reals: List[BaseData], transfer: Callable[[List[BaseData]], List[BaseData]], device: torch.device
) -> List[BaseData]:
    """Batches of real rows on a ``device``, to which ``transfer`` takes their padded sources."""
    sources = transfer([copy.copy(known_padding(real).source) for real in reals])

    def move(value: Any) -> Any:
        return map_members(lambda each: each.to(device) if isinstance(each, Tensor) else each, value)

    return [_after_edits(real, real_rows(source), move) for real, source in zip(reals, sources)]


def converted(batch: Any, convert: Callable[[Any], Any]) -> Any:
    """``convert(batch)``, for a function of a batch or a field. Real rows keep their link to the padded ones."""
    if graphs_in(batch) and not isinstance(batch, BaseData):
        return map_members(lambda member: converted(member, convert), batch)
    source = getattr(padding_of(batch), "source", None)
    return convert(batch) if source is None else _after_edits(batch, real_rows(convert(source)), convert)


def _after_edits(real: BaseData, fresh: BaseData, convert: Callable[[Any], Any]) -> BaseData:
    """``fresh`` with the changes that hooks have made to ``real``."""
    cuts, old, new = known_padding(real).cuts, flat_fields(real), fields_of(fresh)
    for key, value in fields_of(real).items():
        entries = flattened({key: value})
        is_same = all(name in cuts and cuts[name].is_intact(entry) for name, entry in entries.items())
        if not is_same or (key not in old and (key not in new or entries.keys() != flattened({key: new[key]}).keys())):
            new[key] = convert(value)
    for key in dict(new.items()).keys() - dict(fields_of(real).items()).keys():
        del new[key]
    return fresh
