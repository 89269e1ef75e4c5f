"""A pass over a loader that is not padlight's, which leaves the loader and all random state as they were."""

import copy
import itertools
import math
from contextlib import suppress
from typing import Callable, Iterable

from torch.utils.data import DataLoader, IterableDataset

from padlight.batching.planning.snapshot import undoing_writes
from padlight.utils.randomness import keeping_generators


def survey(loader: object, most: float, read: Callable[[Iterable[object]], None]) -> None:
    """Have ``read`` take the ``most`` first batches, unless the pass might be endless or could not be undone."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return
    try:
        count, own = math.ceil(min(most, len(loader))), copy.copy(loader)
    except TypeError:  # Its sampler has no length.
        return
    own.num_workers, own.timeout, own.pin_memory = 0, 0, False  # Persistent workers would keep what they drew.
    with keeping_generators(), undoing_writes({"the loader": own}, empties_caches=True) as snapshot:
        if not snapshot.has_iterators:
            with suppress(Exception):  # It may need its workers. The run will meet any other error.
                read(itertools.islice(own, count))
