"""Epochs that serve a selection of the graphs: those that a sampler draws, or all but an incomplete last batch."""

import copy
import math
from contextlib import ExitStack
from typing import Any, List, NamedTuple, Optional, Tuple

import numpy as np
import torch
from torch.utils.data import DistributedSampler, Subset
from torch_geometric.loader import ImbalancedSampler

from padlight.batching.planning.epoch_plan import ShuffledPlan, balanced, pack_in_order
from padlight.batching.planning.sources import Source
from padlight.batching.schema.digest import digest_of
from padlight.utils.patching import replaced
from padlight.utils.randomness import seeded

_TRIAL_GRAPHS, _MOST_TRIALS = 4096, 16
_DEVIATIONS = 8  # By which an epoch's rows may exceed those of the trials.


class Drawing(NamedTuple):
    """How each epoch's graphs are picked. ``sampler`` may be a function that makes one for a dataset."""

    sampler: Any = None
    drop_last: bool = False

    @property
    def picks(self) -> bool:
        return self.sampler is not None or self.drop_last

    @property
    def is_factory(self) -> bool:
        return isinstance(self.sampler, type) or (callable(self.sampler) and not hasattr(self.sampler, "__iter__"))

    def over(self, source: Source, ids: np.ndarray) -> "Drawing":
        """Check the sampler, and make it if need be, for the graphs at ``ids``."""
        if self.sampler is None:
            return self
        if source.is_stream:
            raise ValueError(f"A sampler picks graphs by index, but {source.table.name} is a stream. Drop one of them.")
        sampler, dataset = self.sampler, source.dataset
        if self.is_factory and len(ids) < len(source.table):
            dataset = dataset[ids.tolist()] if hasattr(dataset, "index_select") else Subset(dataset, ids.tolist())
        made = getattr(sampler, "func", sampler)  # Of a partial.
        if isinstance(made, type) and issubclass(made, ImbalancedSampler) and hasattr(dataset, "class_ids"):
            dataset = dataset.class_ids()  # It refuses a `y` of floats, which a missing label needs.
        if self.is_factory:
            with seeded(0), source.undoing_writes():
                sampler = sampler(dataset)
        if isinstance(sampler, DistributedSampler):
            raise TypeError("Got a DistributedSampler, but a padded loader shares its steps out by itself. Drop it.")
        if not hasattr(sampler, "__iter__") or hasattr(sampler, "__next__"):
            raise TypeError(f"Got {sampler!r} as sampler. Pass a torch Sampler, or indices that can be read again.")
        return self._replace(sampler=sampler)

    def draw(self, count: int, shuffle: bool, random_seed: int, epoch: int) -> np.ndarray:
        """Positions among ``count`` graphs. The seed and the epoch decide them, so all processes get the same."""
        if self.sampler is None:
            return np.random.default_rng([random_seed, epoch]).permutation(count) if shuffle else np.arange(count)
        with ExitStack() as stack:
            stack.enter_context(seeded(random_seed, epoch, 0x5A))
            own = getattr(self.sampler, "generator", None)
            if isinstance(own, torch.Generator):  # Its state would depend on the epochs before.
                seed = int(np.random.default_rng([own.initial_seed(), random_seed, epoch]).integers(2**62))
                stack.enter_context(replaced(self.sampler, "generator", torch.Generator(own.device).manual_seed(seed)))
            if hasattr(self.sampler, "set_epoch"):
                self.sampler.set_epoch(epoch)
            drawn = np.array(list(self.sampler))
        if drawn.ndim != 1 or drawn.dtype.kind not in "iu" or not 0 <= drawn.min() <= drawn.max() < count:
            raise ValueError(
                f"The sampler yields {np.array2string(drawn, threshold=8)}, but must yield single indices from 0 to "
                f"{count - 1}, of the graphs that it is given with."
            )
        return drawn

    def trials(self, count: int) -> List[np.ndarray]:
        """Some epochs to judge sizes by. They are drawn from a copy, as a sampler may count its epochs."""
        trial = self._replace(sampler=copy.copy(self.sampler))
        first = trial.draw(count, False, 0, 0)
        more = 0 if self.sampler is None else min(_TRIAL_GRAPHS // len(first), _MOST_TRIALS)
        return [first, *(trial.draw(count, False, 0, 1 + epoch) for epoch in range(more))]


def headroom(rows: np.ndarray, largest: Any, count: int) -> Any:
    """How far the rows of ``count`` draws may exceed their mean, if ``rows`` are those of earlier draws."""
    return _DEVIATIONS * rows.std(0) * math.sqrt(count) + 2 * largest


class DrawnPlan:
    """Plans of one length. The draws are cut into steps in their order, and only overfull steps trade graphs.

    Args:
        drawing: Picks among ``len(places)`` graphs.
        places: For each of those, its row of ``sizes``, or -1 if it is skipped.
        batch_size: The graphs in a step. None stands for as many as can be relied on to fit.

    Attributes:
        digest: That of the latest epoch's draws.
    """

    def __init__(
        self,
        drawing: Drawing,
        shuffle: bool,
        places: np.ndarray,
        sizes: np.ndarray,
        capacity: np.ndarray,
        batch_size: Optional[int],
    ) -> None:
        self.drawing = drawing
        self.shuffle = shuffle
        self.places = places
        self.sizes = sizes
        self.capacity = capacity
        self.batch_size = batch_size if batch_size and batch_size <= capacity[0] else None
        self.digest: Optional[str] = None
        self._latest: Tuple[Any, List[np.ndarray]] = None, []
        trials = [places[drawn][places[drawn] >= 0] for drawn in drawing.trials(len(places))]
        self.trial, count = trials[0], len(trials[0])
        if drawing.drop_last and batch_size and count < batch_size:
            raise ValueError(f"drop_last=True leaves none of {count} graphs at batch_size={batch_size}. Lower that.")
        self.whole = batch_size if drawing.drop_last else None
        if self.batch_size:
            self.steps = count // self.batch_size if drawing.drop_last else math.ceil(count / self.batch_size)
        else:
            rows = sizes[np.concatenate(trials)]
            most = rows.mean(0) * count + headroom(rows, sizes.max(0), count) * (drawing.sampler is not None)
            growth = (np.minimum(most, sizes.max(0) * count) / np.maximum(rows.mean(0) * count, 1)).max()
            known = max(len(ShuffledPlan(sizes[trial], capacity)) for trial in trials[:3])
            self.steps = min(math.ceil(known * max(growth, 1.02)), count)

    def __len__(self) -> int:
        return self.steps

    def __call__(self, random_seed: int, epoch: int) -> List[np.ndarray]:
        if self._latest[0] != (random_seed, epoch):  # A sampler with a state of its own is read once in an epoch.
            drawn = self.places[self.drawing.draw(len(self.places), self.shuffle, random_seed, epoch)]
            self.digest = digest_of([drawn])
            self._latest = (random_seed, epoch), self.pack(drawn[drawn >= 0], random_seed, epoch)
        return self._latest[1]

    def pack(self, drawn: np.ndarray, *random_seeds: int) -> List[np.ndarray]:
        """Divide the ``drawn`` graphs into the steps of an epoch."""
        drawn = drawn[: len(drawn) - len(drawn) % self.whole] if self.whole else drawn
        if self.batch_size and math.ceil(len(drawn) / self.batch_size) == self.steps:
            steps, width = np.split(drawn, range(self.batch_size, len(drawn), self.batch_size)), self.batch_size
        else:
            steps, width = np.array_split(drawn, self.steps), int(self.capacity[0])
        rng = np.random.default_rng(random_seeds)
        plan = balanced(steps, width, self.sizes, self.capacity, rng) if len(drawn) >= self.steps else None
        if plan is not None:
            return plan
        plan = [drawn[step] for step in pack_in_order(self.sizes[drawn], self.capacity)]
        if not len(plan) <= self.steps <= len(drawn):
            raise ValueError(
                f"The {len(drawn):,} graphs that were drawn for this epoch do not fit its {self.steps:,} steps, as "
                "they differ in number or size from the draws at set-up. Keep the sampler's length, and after a change "
                "of its weights make a new loader, with Trainer(reload_dataloaders_every_n_epochs=1)."
            )
        while len(plan) < self.steps:
            longest = max(range(len(plan)), key=lambda number: len(plan[number]))  # type: ignore[index]
            plan[longest : longest + 1] = np.array_split(plan[longest], 2)
        return plan
