"""From datasets to what a loader serves: reading them, and choosing a budget or keeping the last one.

``PaddedDataModule`` and ``create_dataloader`` both take these three steps: ``read``, ``settle_budget`` and ``serve``.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Collection, FrozenSet, Mapping, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from padlight.batching.budget import DEFAULT_BATCH_SIZE, Budget, choose_budget, types_of
from padlight.batching.planning.drawing import Drawing
from padlight.batching.planning.oversized import exceeding
from padlight.batching.planning.sizing import GraphSubset
from padlight.batching.planning.sources import ReadOptions, Source, open_sources


class ServedGraphs(NamedTuple):
    """The graphs that one loader serves, and how it batches them."""

    source: Source
    ids: Optional[np.ndarray]  # The graphs' indices in the dataset. None stands for all.
    budget: Budget
    batch_size: Optional[int]  # The mean number of graphs in a step. None stands for as many as fit.
    is_budget_chosen: bool  # Whether all sizes were chosen from the data, and so have spare rows for padding graphs.
    drawing: Drawing = Drawing()


@dataclass(frozen=True)
class DatasetCache:
    """The datasets as they were last read, and the budget that was chosen for them.

    It is immutable, so that a copy of a datamodule can try other settings without disturbing the original. Its methods
    take the owner's ``budget``, which is None, the ``chosen`` one, or else a user's, which is never replaced.

    Attributes:
        fixed_sizes: By axis, the sizes that a chosen budget has to take as they are.
        sources: What has been read of each dataset, by its name.
        names: The names of the datasets that were read together.
        chosen: The budget that was last chosen.
        batch_size: The batch size that it was chosen for.
        is_choice_current: Whether it has been chosen since the data last changed.
    """

    fixed_sizes: Mapping[str, int] = field(default_factory=dict)
    sources: Mapping[str, Source] = field(default_factory=dict)
    names: FrozenSet[str] = frozenset()
    chosen: Optional[Budget] = None
    batch_size: Optional[int] = None
    is_choice_current: bool = False

    def without_lazy(self, names: Collection[str]) -> "DatasetCache":
        """Forget those of the named datasets whose changes show only when all their graphs are read again."""
        kept = {name: s for name, s in self.sources.items() if s.in_memory or s.is_stream or name not in names}
        return replace(self, sources=kept)

    def read(self, datasets: Mapping[str, Any], budget: Optional[Budget], options: ReadOptions) -> "DatasetCache":
        """Read those of the named ``datasets`` that are new or have changed. If nothing differs, return this cache."""
        current = {name: s for name, s in self.sources.items() if s.dataset is datasets.get(name) and s.is_current()}
        if current.keys() == datasets.keys() == self.names:
            return self
        types = {} if budget is self.chosen else types_of(budget)
        sources = dict(zip(datasets, open_sources(datasets, options, types, current)))
        return replace(self, sources=sources, names=frozenset(sources), is_choice_current=False)

    def settle_budget(
        self,
        budget: Optional[Budget],
        subsets: Sequence[GraphSubset],
        batch_size: Optional[int],
        without_outliers: bool,
    ) -> Tuple["DatasetCache", Budget]:
        """Return the budget for ``subsets``, with a cache that remembers it.

        A chosen budget is looked at again when the data or ``batch_size`` has changed. Without a ``batch_size``, a
        step gets as many graphs as the ``fixed_sizes`` hold. ``without_outliers`` is as in ``choose_sizes``.
        """
        is_same_size = batch_size == self.batch_size
        if budget is not None and (budget is not self.chosen or (self.is_choice_current and is_same_size)):
            return self, budget
        graphs = _graphs_per_step(subsets[0], self.fixed_sizes) if batch_size is None else batch_size
        chosen = choose_budget(subsets, graphs, self.fixed_sizes, without_outliers, budget if is_same_size else None)
        return replace(self, chosen=chosen, batch_size=batch_size, is_choice_current=True), chosen

    def serve(self, source: Source, ids: Optional[np.ndarray], budget: Budget) -> ServedGraphs:
        """Describe the graphs at ``ids`` for a loader. A user's budget is filled, whatever the batch size."""
        if budget is not self.chosen:
            return ServedGraphs(source, ids, budget, None, False)
        return ServedGraphs(source, ids, budget, self.batch_size, not self.fixed_sizes)


def _graphs_per_step(subset: GraphSubset, sizes: Mapping[str, int]) -> int:
    """Estimate how many average graphs the ``sizes`` hold."""
    counts = subset.counts
    fits = ~exceeding(counts, sizes)
    means = {axis: counts[axis][fits].mean() for axis in sizes if axis in counts and fits.any()}
    graphs = min((sizes[axis] / mean for axis, mean in means.items() if mean), default=DEFAULT_BATCH_SIZE)
    return int(graphs) + 1
