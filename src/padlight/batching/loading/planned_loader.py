"""What all padded loaders share: passes that can be shared out among processes, resumed, and read ahead."""

import itertools
import os
from dataclasses import replace
from operator import methodcaller
from typing import Any, Dict, Iterator, List, NamedTuple, Optional, Tuple

import numpy as np
import torch
from torch.utils.data import SequentialSampler
from torch_geometric.data import Batch

from padlight.batching.padding.lifelike import unmark_seeds
from padlight.batching.padding.metadata import known_padding, set_padding
from padlight.batching.padding.steps import Item, gathered, step_of
from padlight.batching.schema.field_names import fields_of, suffixed
from padlight.batching.schema.trees import graphs_in, map_graphs


class Ranks(NamedTuple):
    """This process's number, among ``size`` processes."""

    rank: int = 0
    size: int = 1

    @classmethod
    def of_process_group(cls) -> "Ranks":
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return cls(torch.distributed.get_rank(), torch.distributed.get_world_size())
        return cls()

    def gather(self, value: Item) -> List[Item]:
        """The ``value`` of each process. All of them must call this."""
        values = [value] * self.size
        if self.size > 1:
            torch.distributed.all_gather_object(values, value)
        return values


def shared_random_seed() -> int:
    """Return the seed of ``seed_everything``, or 0. Torch's own differs among processes until someone sets it."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


class Epochs(SequentialSampler):
    """Each pass moves on one epoch, unless ``set_epoch`` is called.

    Under ``overfit_batches``, Lightning tries to replace any other kind of sampler.
    """

    def __init__(self) -> None:
        super().__init__(())
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


class Pass:
    """One epoch's batches for this process, from number ``first`` on.

    Attributes:
        entropy: Seeds the dataset's transforms. With the epoch, it determines every batch.
    """

    def __init__(self, batches: Iterator[Batch], first: int, entropy: int) -> None:
        self.source = enumerate(batches, first)
        self.first = first
        self.entropy = entropy
        self.held: Dict[int, Batch] = {}

    def __iter__(self) -> Iterator[Batch]:
        for number in itertools.count(self.first):
            self.held.pop(number - 1, None)
            found = self.ahead(range(number, number + 1))
            if not found:
                return
            yield found[0]

    def ahead(self, numbers: range) -> List[Batch]:
        """Batches that are still to come, or the latest one, as far as the epoch goes."""
        while numbers and numbers[-1] not in self.held:
            with torch.inference_mode(False):  # Its tensors would not count their changes, which a trace has to follow.
                number, batch = next(self.source, (0, None))
            if batch is None:
                break
            self.held[number] = batch
        return [self.held[number] for number in numbers if number in self.held]


class PlannedLoader:
    """Yields every sample once per pass, in batches of one shape.

    Several processes take the plan's steps in turn. One that gets no step in the last round gets a batch that is all
    padding. It is not a ``DataLoader``, since Lightning rebuilds those around a sampler of its own.

    Attributes:
        ranks: The processes that share the steps. If None, those of ``torch.distributed``.
        random_seed: Seeds the plan. If None, one process uses ``default_random_seed``, and several a shared seed.
        repeats: Whether every epoch has the plan of the first.
        yields_steps: Whether a batch is gathered only when something looks into it. Under a Trainer, nothing does.
        is_counted: Whether a Trainer has taken its length, and will not reload it.
        per_call: How many steps make one call to a device, and so are gathered together.
    """

    batch_sampler = None
    masker: Any = None  # A `Masker`, which belongs to a later layer.
    budget: Any = None
    pin_memory = False
    repeats = False
    yields_steps = False
    is_counted = False
    per_call = 1
    runs_transforms = False
    opening: Optional[str] = None  # A digest of the latest pass: of a stream's first graphs, or a sampler's draws.

    def __init__(self, random_seed: Optional[int]) -> None:
        self.random_seed = random_seed
        self.default_random_seed = 0
        self.ranks: Optional[Ranks] = None
        self.sampler = Epochs()
        self.current: Optional[Pass] = None
        self._resumed: Dict[int, Tuple[int, int]] = {}

    def num_steps(self) -> int:
        """Return the number of steps in an epoch, summed over all processes."""
        raise NotImplementedError

    def batches(self, epoch: int, first: int, stride: int, entropy: int) -> Iterator[Batch]:
        """The epoch's steps from number ``first`` on, ``stride`` apart. That is the number of processes."""
        raise NotImplementedError

    def digest(self) -> str:
        """Return a short text that changes with the samples, but not with how they are batched."""
        raise NotImplementedError

    def contents(self) -> Dict[str, str]:
        """Return a digest of each field whose values are known and repeat. Compare two with ``same_contents``."""
        return {}

    def require_free_reads(self, reason: str) -> None:
        """Refuse data that would change by being read ahead for this ``reason``."""

    def sharing(self) -> Ranks:
        """Return the processes that share the steps of an epoch."""
        return self.ranks or Ranks.of_process_group()

    def plan_seed(self) -> int:
        """Return the random seed that decides which samples share a step."""
        if self.random_seed is not None:
            return self.random_seed
        return self.default_random_seed if self.sharing().size == 1 else shared_random_seed()

    def resume(self, epoch: int, first: int, entropy: int) -> None:
        """Let the next pass, if it is of ``epoch``, go on with an earlier one from its batch ``first``."""
        self._resumed = {epoch: (first, entropy)}

    def __len__(self) -> int:
        return -(-self.num_steps() // self.sharing().size)

    def __iter__(self) -> Iterator[Batch]:
        # A generator reads the epoch at the first batch. Lightning makes the iterator before it sets the epoch.
        resumed = self._resumed.get(self.sampler.epoch)
        first, entropy = resumed or (0, int(torch.randint(2**62, ())) if self.runs_transforms else 0)
        batches = self._own_batches(0 if self.repeats else self.sampler.epoch, first, entropy)
        self.current = Pass(batches, first, entropy)
        self._resumed = {}
        self.sampler.epoch += 1
        yield from self.current

    def _own_batches(self, epoch: int, first: int, entropy: int) -> Iterator[Batch]:
        rank, size = self.sharing()
        batches = self.batches(epoch, first * size + rank, size, entropy)
        if size > 1 and rank >= (self.num_steps() % size or size) and first < len(self):
            batches = itertools.chain(batches, self._filler(epoch, entropy))
        for batch in batches:
            for step in filter(None, map(step_of, graphs_in(batch) if self.pin_memory else ())):
                step.on_gathering = methodcaller("pin_memory")
            yield batch if self.yields_steps else gathered(batch)

    def _filler(self, epoch: int, entropy: int) -> Iterator[Batch]:
        yield all_padding(next(self.batches(epoch, 0, self.sharing().size, entropy)))


def all_padding(batch: Item) -> Item:
    """A copy of a padded batch in which no row is real."""
    ids = np.zeros(0, np.int64)
    return map_graphs(lambda part: _blank(part, ids, batch), batch)


def _blank(batch: Batch, ids: np.ndarray, whole: object) -> Batch:
    padding = known_padding(batch)
    blank = batch.clone()
    fields = fields_of(blank)
    for axis in padding.layout.masked_axes:
        fields[suffixed(axis, "mask")].fill_(False)
    counts = {axis: np.zeros(0, np.int64) for axis in padding.counts or ()}
    seeds = padding.seeds and padding.seeds._replace(count=0)
    empty = replace(padding, ids=ids, counts=counts, seeds=seeds, copy_of=whole)
    unmark_seeds(blank, empty)
    set_padding(blank, empty)
    return blank
