"""What tells a padded batch of one large graph from others: only its seeds are scored."""

from dataclasses import replace
from typing import Any

import numpy as np

from padlight.batching.padding.metadata import known_padding, set_padding
from padlight.batching.schema.field_names import base, fields_of, store_of, typed


def mark_seeds(batch: Any, axis: str, is_whole: bool = False) -> Any:
    """Note that the seeds lie along ``axis``, and that no padding row is one, though it may be the copy of one."""
    padding = known_padding(batch)
    fields, count = fields_of(batch), padding.real(axis)
    fields[typed(store_of(axis), "input_id")][count:] = -1
    come_first = True
    if base(axis) == "node":
        flags = fields[typed(store_of(axis), "seed_mask")]
        flags[count:] = False
        count = int(flags.sum())
        come_first = not is_whole and bool(flags[:count].all())
    counts = {**(padding.counts or {}), "seed": np.array([count])}
    set_padding(batch, replace(padding, seeds=axis, counts=counts, seeds_come_first=come_first))
    return batch
