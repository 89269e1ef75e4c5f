"""Dealing one dataset's graphs to training, validation and test, for good."""

from typing import Callable, Dict, NamedTuple, Optional, Sequence

import numpy as np
import torch

from padlight.batching.planning.sources import Source


class DatasetSplit(NamedTuple):
    """A dataset, and whether each of its graphs is for training (0), validation (1) or testing (2)."""

    source: Source
    parts: np.ndarray


def random_split(
    source: Source,
    shares: Sequence[float],
    random_seed: int,
    earlier: Optional[DatasetSplit],
    deal: Optional[Callable[[np.ndarray], Optional[np.ndarray]]] = None,
) -> Optional[DatasetSplit]:
    """Split the graphs at random into parts with these ``shares``.

    Graphs keep the part that they had ``earlier``, and only appended ones are dealt out. Returns None if some have been
    removed or have changed places. ``deal`` takes the place of chance: it gets the kept parts, and returns all,
    or None to leave them to chance.
    """
    count, kept = len(source.table), np.zeros(0, np.int64)
    if earlier is not None:
        old, new = _identities(earlier.source, source), _identities(source, earlier.source)
        if source.dataset is earlier.source.dataset or any(np.isin(new[key], old[key]).any() for key in new):
            if count < len(earlier.parts) or any(_has_moved(old[key], new[key]) for key in new):
                return None
            kept = earlier.parts
    parts = None if deal is None else deal(kept)
    if parts is not None:
        return DatasetSplit(source, parts)
    wanted = np.diff([0, *np.rint(np.cumsum(shares[:-1]) * count).astype(int), count])
    lacking = np.maximum(wanted - np.bincount(kept, minlength=len(shares)), 0)
    order = torch.randperm(int(lacking.sum()), generator=torch.Generator().manual_seed(random_seed)).numpy()
    dealt = np.arange(len(shares)).repeat(lacking)[order.argsort()]
    return DatasetSplit(source, np.concatenate([kept, dealt])[:count])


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
