"""Dealing seeds out to steps whose samples fit a budget."""

import itertools
import math
from typing import Any, Dict, Iterator, List, Mapping, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor

from padlight.batching.padding.metadata import SEED_ROWS
from padlight.sampling.arrays import bytes_in
from padlight.sampling.contents import Content
from padlight.sampling.graph import LargeGraph, Sample
from padlight.sampling.samplers import Sampler
from padlight.sampling.seeds import LinkSeeds, Seeds

Axis = Tuple[str, Any]  # A level, such as "node", "edge" or "link", and the type.
TAIL, _ATTEMPTS = 16, 64
_LEAST_ROOM = 1 << 26


def derive_seed(*numbers: int) -> int:
    """Derive one random seed that depends on all of ``numbers``."""
    return int(np.random.SeedSequence([len(numbers), *numbers]).generate_state(1, np.uint64)[0] >> np.uint64(2))


class SampledStep(NamedTuple):
    """One step before padding: its rows of ``Seeds.items``, their subgraph, and its real rows on each axis."""

    items: Tensor
    sample: Sample
    rows: List[Tensor]  # As from a `Sampler`.
    load: Dict[Axis, int]
    content: Optional[Content] = None  # What a transform has made of it.


def draw(sampler: Sampler, seeds: Seeds, items: Tensor, random_seed: int) -> SampledStep:
    """Sample the subgraph around ``items``, however large it turns out."""
    sample, rows = sampler(seeds, items, random_seed)
    step, transform = SampledStep(items, sample, rows, load_of(sample)), sampler.transforms.get(seeds.name)
    if isinstance(seeds, LinkSeeds):
        step.load["link", seeds.kind] = len(rows[0])
    elif sample.batch is not None or seeds.times is not None or transform is not None:
        step.load[SEED_ROWS, seeds.kind] = len(items)
    return step if transform is None else transform(step, random_seed)


def load_of(sample: Sample) -> Dict[Axis, int]:
    load: Dict[Axis, int] = {("node", kind): len(ids) for kind, ids in sample.nodes.items()}
    return {**load, **{("edge", kind): pairs.size(1) for kind, pairs in sample.edge_index.items()}}


def overflow_error(graph: LargeGraph, what: str, axis: Axis, needed: int, capacity: int) -> ValueError:
    level, kind = axis
    setting = f"num_{level}s" + f"[{kind!r}]" * graph.is_hetero if level in ("node", "edge") else f"extra[{level!r}]"
    return ValueError(
        f"{what} has {needed} {level}s, but the budget holds {max(capacity, 0)} beside its padding, and padlight cuts "
        f"no neighbourhood. Pass a budget whose {setting} is larger by {needed - capacity} or more."
    )


class SeedPacker:
    """Packs seed nodes or links into steps whose samples fit a ``capacity``.

    A step that overflows keeps its first seeds, is drawn again, and leaves the others to later steps.
    """

    def __init__(self, sampler: Sampler, seeds: Seeds, capacity: Mapping[Axis, int]) -> None:
        self.sampler = sampler
        self.seeds = seeds
        self.capacity = capacity

    def fit(self, items: Tensor, random_seed: int) -> SampledStep:
        """A step of as many of the first ``items`` as were found to fit."""
        redraws = 0
        for attempt in itertools.count():
            step = draw(self.sampler, self.seeds, items, random_seed + redraws)
            share, axis = min((self.capacity[axis] / max(rows, 1e-9), axis) for axis, rows in step.load.items())
            if step.load[axis] <= self.capacity[axis]:
                break
            if len(items) == 1 and self.sampler.adds_edges(self.seeds) and redraws < _ATTEMPTS:
                redraws += 1  # No bound on such a sample is known, so even a learned budget may be too small for it.
            elif len(items) == 1:
                what = self.seeds.describe(items[0])
                raise overflow_error(self.sampler.graph, what, axis, step.load[axis], self.capacity[axis])
            # Shedding seeds does little while a hub is among those that stay, so each attempt sheds more.
            items = items[: max(int(len(items) * share * 0.98 ** (attempt**2)), 1)]
        return step

    def in_order(self, items: Tensor, most: int, random_seed: int, caution: float = 1.0) -> List[range]:
        """Plan consecutive steps of up to ``most`` items each, and return the range of each.

        Fitting a step with ``derive_seed(random_seed, start)`` repeats it. For other draws, a ``caution`` below 1
        keeps only that share of a step that is limited by the budget.
        """
        steps: List[range] = []
        start, count = 0, most
        while start < len(items):
            taken = len(self.fit(items[start : start + count], derive_seed(random_seed, start)).items)
            is_limited = taken < min(most, len(items) - start)
            steps.append(range(start, start + (math.ceil(caution * taken) if is_limited else taken)))
            start, count = (
                steps[-1].stop,
                min(most, math.ceil(1.25 * taken) if taken == count else (count + taken) // 2),
            )
        return steps

    def in_steps(self, items: Tensor, shares: Sequence[int], random_seed: int, shuffle: bool) -> Iterator[SampledStep]:
        """All ``items`` in one step for each of ``shares``, in proportion to them as far as they fit. None is empty."""
        for step in self._deal(items, shares, max(len(shares) - TAIL, 0), random_seed):
            items = items[len(step.items) :]
            yield step
        # The last step can pass nothing on. So the last few are drawn ahead, until they hold all that is left.
        tail = self.ahead(items, shares[-TAIL:], random_seed, shuffle, _ATTEMPTS)
        if tail is None:
            raise RuntimeError(
                f"The last {len(items)} seeds of {self.seeds.name} do not fit the epoch's last steps, as their "
                "neighbourhoods are far larger than those of the trial batches. Pass a larger budget."
            )
        yield from tail

    def ahead(
        self, items: Tensor, shares: Sequence[int], random_seed: int, shuffle: bool, attempts: int
    ) -> Optional[List[SampledStep]]:
        """Draw steps that hold all ``items``, one for each of ``shares``. Return None if all ``attempts`` fail."""
        for attempt in range(attempts):
            steps = list(
                self._deal(items, shares, len(shares), derive_seed(random_seed, 0, attempt), greed=attempt % 8)
            )
            if sum(len(step.items) for step in steps) == len(items):
                return steps
            if shuffle and attempt % 2:
                items = items[
                    torch.randperm(len(items), generator=torch.Generator().manual_seed(random_seed + attempt))
                ]
        return None

    def _deal(
        self, items: Tensor, shares: Sequence[int], steps: int, random_seed: int, greed: int = 0
    ) -> Iterator[SampledStep]:
        """The first ``steps``. Each tries to take ``greed`` eighths more than its part of what is left."""
        rest = sum(shares)
        for number, share in enumerate(shares[:steps]):
            count = -(-len(items) * share * (8 + greed) // (8 * rest))
            step = self.fit(
                items[: min(count, len(items) - (len(shares) - number - 1))], derive_seed(random_seed, number)
            )
            items, rest = items[len(step.items) :], rest - share
            yield step


class RepeatedSteps:
    """Draws the steps that ``SeedPacker.in_order`` has planned, and keeps those that are asked for a second time.

    Attributes:
        room: The bytes that are left for them, of as many as the sampler's index takes.
    """

    def __init__(self, packer: SeedPacker, items: Tensor, random_seed: int) -> None:
        self.packer = packer
        self.items = items
        self.random_seed = random_seed
        self.room = room_for_steps(packer.sampler)
        self._seen: Dict[range, Optional[SampledStep]] = {}

    def __call__(self, part: range) -> SampledStep:
        step = self._seen.get(part)
        if step is None:
            step = self.packer.fit(self.items[part.start : part.stop], derive_seed(self.random_seed, part.start))
            is_worthwhile = part in self._seen and self.packer.sampler.is_sealed(self.packer.seeds)
            self._seen[part] = None
            if is_worthwhile and (size := bytes_in([step.sample, step.rows])) <= self.room:
                self._seen[part], self.room = step, self.room - size
        return step


def room_for_steps(sampler: Sampler) -> int:
    return 0 if sampler.neighbors is None else max(sampler.neighbors.index_bytes, _LEAST_ROOM)
