"""What tells a padded batch of one large graph from others: only its seeds are scored."""

from dataclasses import replace

import numpy as np
from torch_geometric.data import Batch

from padlight.batching.padding.metadata import known_padding, set_padding
from padlight.batching.schema.field_names import base_name, fields_of, store_of, typed_name


def mark_seeds(batch: Batch, axis: str, is_whole: bool = False) -> Batch:
    """Note that the seeds lie along ``axis``, and that no padding row is one, though it may be the copy of one."""
    padding = known_padding(batch)
    fields, count = fields_of(batch), padding.real(axis)
    fields[typed_name(store_of(axis), "input_id")][count:] = -1
    come_first = True
    if base_name(axis) == "node":
        flags = fields[typed_name(store_of(axis), "seed_mask")]
        flags[count:] = False
        count = int(flags.sum())
        come_first = not is_whole and bool(flags[:count].all())
    counts = {**(padding.counts or {}), "seed": np.array([count])}
    set_padding(batch, replace(padding, seed_axis=axis, counts=counts, seeds_come_first=come_first))
    return batch
