"""Sizes and fill, alike for loaders of many graphs and of one."""

import copy
import itertools
import warnings
from contextlib import suppress
from typing import Any, Dict, Union

import numpy as np

from padlight.batching.loading.padded_loader import PaddedLoader
from padlight.batching.padding.metadata import SEED_ROWS
from padlight.batching.schema.field_names import base_name
from padlight.cli.messages import without_info_logs
from padlight.sampling.graph import axis_name
from padlight.sampling.loader import SampledLoader
from padlight.training.datamodules.fill import fill_of, rows_per_step

Loader = Union[PaddedLoader, SampledLoader]
_STEPS = 64


def step_rows(loader: Loader) -> Dict[str, np.ndarray]:
    """The real rows of each step, by the budget's axis. Of one large graph, only the first steps are drawn."""
    if isinstance(loader, PaddedLoader):
        return rows_per_step(loader)
    loads = [step.load for step in itertools.islice(loader.steps(0), _STEPS)]
    axes = [axis for axis in loads[0] if axis[0] != SEED_ROWS]
    rows = {axis_name(loader.batcher.graph, *axis): np.array([load[axis] for load in loads]) for axis in axes}
    return {name if name in loader.budget.sizes else base_name(name): counts for name, counts in rows.items()}


def fill(loader: Loader) -> Dict[str, float]:
    return fill_of(loader) if isinstance(loader, PaddedLoader) else loader.fill()


def fill_by_batch_size(data: Any, split: str) -> Dict[int, Dict[str, float]]:
    """Return the fill of the budget that would be chosen, for some batch sizes around the datamodule's own."""
    found = {}
    with without_info_logs(), suppress(MemoryError):  # The curve ends where batches stop fitting.
        for size in sorted({max(int(data.batch_size * 2.0**power), 1) for power in range(-4, 4)}):
            trial = copy.copy(data)
            trial.batch_size, trial.budget = size, None
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # They are about sizes that the user has not chosen.
                found[size] = fill(trial._served(split))
    return found
