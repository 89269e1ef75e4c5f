"""The split of one dataset, and whether it still holds for that dataset once it has changed or been read again."""

from typing import Any, Dict, Mapping, NamedTuple, Optional

import numpy as np
import torch

from padlight.batching.planning.sources import Source
from padlight.batching.planning.split_rule import NONE_KEPT
from padlight.batching.schema.digest import same_contents


class DatasetSplit(NamedTuple):
    """A dataset, and whether each of its graphs is for training (0), validation (1) or testing (2)."""

    source: Source
    parts: np.ndarray

    def record(self) -> Dict[str, object]:
        """Return the parts, and digests of the graphs. Checkpoints store this, so its keys must stay as they are."""
        return {"parts": torch.tensor(self.parts, dtype=torch.uint8), "contents": self.source.contents()}


def recorded_parts(record: Mapping[str, Any], source: Source) -> Optional[np.ndarray]:
    """Return the part of each recorded graph, or None unless ``source`` begins with the very same graphs."""
    parts = record["parts"].cpu().long().numpy()
    is_same = len(parts) <= len(source.table) and same_contents(record["contents"], source.contents(len(parts)))
    return parts if is_same else None


def kept_parts(source: Source, earlier: Optional[DatasetSplit]) -> Optional[np.ndarray]:
    """Return the parts that the first graphs had ``earlier``, or None if some have been removed or have moved."""
    if earlier is not None:
        old, new = _identities(earlier.source, source), _identities(source, earlier.source)
        if source.dataset is earlier.source.dataset or any(np.isin(new[key], old[key]).any() for key in new):
            has_moved = len(source.table) < len(earlier.parts) or any(_has_moved(old[key], new[key]) for key in new)
            return None if has_moved else earlier.parts
    return NONE_KEPT


def _identities(source: Source, other: Source) -> Dict[Optional[str], np.ndarray]:
    """Numbers to know a graph by, even after an edit: one for each field of nodes or edges, and one for all fields."""
    hashes = {key: found for key, found in source.hashes.items() if key in other.hashes}
    fields = [each.layout.fields for each in (source, other)]
    rowwise = [key for key in hashes if all(key in own and own[key].level != "graph" for own in fields)]
    whole = sum(hashes.values(), np.zeros(len(source.table), np.uint64))
    return {None: whole, **{key: hashes[key] for key in rowwise}}


def _has_moved(old: np.ndarray, new: np.ndarray) -> bool:
    """Whether a value has left one place and come to another, and is not just one that many graphs share."""
    changed = old != new[: len(old)]
    come = np.concatenate([new[: len(old)][changed], new[len(old) :]])
    moved = np.intersect1d(old[changed], come)
    # A reordering keeps the number of graphs that have a value. An edit that makes graphs alike does not.
    before, after = (np.unique(each[np.isin(each, moved)], return_counts=True)[1] for each in (old, new))
    return bool((before == after).any())
