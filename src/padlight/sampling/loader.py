"""Iterating over a split's seeds in padded batches."""

import itertools
import math
from typing import Any, Dict, Iterator, List, Optional

import torch
from torch_geometric.data import Batch

from padlight.batching.groups import Geometry
from padlight.batching.names import base
from padlight.sampling.batches import Batcher, axis_name
from padlight.sampling.seeds import Seeds
from padlight.sampling.steps import Dealer, Step, draw, key_of

_STEPS_MEASURED = 32


class Epochs:
    """Each pass moves on one epoch, unless ``set_epoch`` is called."""

    def __init__(self) -> None:
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


class SampledLoader:
    """Yields every seed once per pass, in batches of one shape. They depend on ``key`` and the epoch only.

    It is not a ``DataLoader``, since Lightning rebuilds those around a sampler of its own.
    """

    batch_sampler = None
    masker: Any = None
    pin_memory = False
    device = torch.device("cpu")

    def __init__(self, batcher: Batcher, seeds: Seeds, key: int) -> None:
        self.batcher, self.seeds, self.key, self.budget = batcher, seeds, key, batcher.budget
        self.dealer, self.sampler = Dealer(batcher.sampler, seeds, batcher.capacity), Epochs()

    def __len__(self) -> int:
        raise NotImplementedError

    def steps(self, epoch: int) -> Iterator[Step]:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Batch]:
        # A generator reads the epoch at the first batch. Lightning makes the iterator before it sets the epoch.
        steps = self.steps(self.sampler.epoch)
        self.sampler.epoch += 1
        for step in steps:
            batch = self.batcher(self.seeds, step, self.device)
            yield batch.pin_memory() if self.pin_memory else batch

    def fill(self) -> Dict[str, float]:
        """The share of node, edge and link slots that is real, in the first steps of the first epoch."""
        loads = [step.load for step in itertools.islice(self.steps(0), _STEPS_MEASURED)]
        sizes, shares = self.budget.sizes, {}
        for level in dict.fromkeys(level for level, _ in loads[0]):
            axes = [axis for axis in loads[0] if axis[0] == level]
            names = [axis_name(self.batcher.graph, *axis) for axis in axes]
            slots = sum(sizes[name if name in sizes else base(name)] for name in names)
            shares[level] = sum(load[axis] for load in loads for axis in axes) / (len(loads) * slots)
        return shares


class TrainingLoader(SampledLoader):
    """Draws anew in each epoch, always in one step for each of ``shares``."""

    def __init__(self, batcher: Batcher, seeds: Seeds, key: int, shares: List[int], shuffle: bool) -> None:
        super().__init__(batcher, seeds, key)
        self.shares, self.shuffle = list(shares), shuffle

    def __len__(self) -> int:
        return len(self.shares)

    def steps(self, epoch: int) -> Iterator[Step]:
        items = self.seeds.items(key_of(self.key, epoch), self.shuffle)
        return self.dealer.in_steps(items, self.shares, key_of(self.key, epoch, 0), self.shuffle)

    def fill_last_call(self, geometry: Geometry) -> None:
        """Add steps until each update of the epoch's last call has one, as a sampled batch cannot be halved later."""
        while 0 < len(self) % geometry.per_call < geometry.iterations and len(self) < self.seeds.total:
            largest = self.shares.index(max(self.shares))
            share = self.shares[largest]
            self.shares[largest : largest + 1] = [max(share // 2, 1), share - share // 2]


class EvaluationLoader(SampledLoader):
    """Yields the same batches in every pass, with the seeds in input order."""

    def __init__(self, batcher: Batcher, seeds: Seeds, key: int, batch_size: int) -> None:
        super().__init__(batcher, seeds, key)
        self.items = seeds.items(key_of(key), shuffle=False)
        self.most = math.ceil(batch_size * seeds.total / seeds.given)
        self._plan: Optional[List[range]] = None

    @property
    def plan(self) -> List[range]:
        """Found by sampling the split once, which settles the length whatever overflows."""
        if self._plan is None:
            self._plan = self.dealer.in_order(self.items, self.most, self.key)
        return self._plan

    def __len__(self) -> int:
        return len(self.plan)

    def steps(self, epoch: int) -> Iterator[Step]:
        for part in self.plan:
            items = self.items[part.start : part.stop]
            yield draw(self.batcher.sampler, self.seeds, items, key_of(self.key, part.start))
