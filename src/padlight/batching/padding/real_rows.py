"""A padded batch cut to its real rows, which is all that Python gets to see of it."""

import copy
from dataclasses import replace
from typing import Any, Callable, Dict, List, NamedTuple, Optional

import torch
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.data.data import BaseData

from padlight import compat
from padlight.batching.padding.metadata import Padding, PaddingError, known_padding, padding_of, set_padding
from padlight.batching.schema.field_names import base_name, fields_of, store_of, typed_name
from padlight.batching.schema.layout import Extent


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

    Anything that is not a padded batch is returned as it is.
    """
    if not is_padded(batch):
        return batch
    padding = known_padding(batch)
    sizes = {axis: padding.real(axis) for axis in padding.sizes}
    # A `Batch` answers `batch_size` with its number of graphs, where a sampled graph's is its number of seeds.
    is_sample = padding.seed_axis is not None and not isinstance(batch, HeteroData)
    real = compat.as_single_graph(batch) if is_sample else copy.copy(batch)
    fields, extents, cuts = fields_of(real), padding.layout.extents, {}
    for key, value in fields_of(batch).items():
        extent = extents.get(key) or _extent_of_added(padding, key, value)
        fields[key] = part = value if extent is None else _first_rows(key, value, extent, padding, sizes)
        cuts[key] = Cut(part, compat.version_of(part), value, extent)
    numbers = {"num_graphs": ("graph", sizes["graph"])} if is_sample else {}
    if padding.seeds_come_first:
        numbers[typed_name(store_of(padding.seed_axis), "batch_size")] = "seed", padding.real("seed")
    for key, (axis, count) in numbers.items():
        fields[key], cuts[key] = count, Cut(count, None, None, Extent(axis, None))
    compat.set_num_graphs(real, sizes["graph"])
    set_padding(real, replace(padding, sizes=sizes, present=False, source=batch, cuts=cuts))
    return real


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
        return value.to(device) if isinstance(value, Tensor) else value

    return [_after_edits(real, real_rows(source), move) for real, source in zip(reals, sources)]


def converted(batch: Any, convert: Callable[[Any], Any]) -> Any:
    """``convert(batch)``, for a function of a batch or a field. Real rows keep their link to the padded ones."""
    source = getattr(padding_of(batch), "source", None)
    return convert(batch) if source is None else _after_edits(batch, real_rows(convert(source)), convert)


def _after_edits(real: BaseData, fresh: BaseData, convert: Callable[[Any], Any]) -> BaseData:
    """``fresh`` with the changes that hooks have made to ``real``."""
    cuts, old, new = known_padding(real).cuts, fields_of(real), fields_of(fresh)
    for key, value in old.items():
        if key not in cuts or not cuts[key].is_intact(value):
            new[key] = convert(value)
    for key in cuts:
        if key not in old:
            del new[key]
    return fresh
