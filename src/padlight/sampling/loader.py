"""Iterating over a split's seeds in padded batches."""

import itertools
from typing import Callable, Dict, Iterator, List, Optional, Sequence, Tuple

import torch
from torch_geometric.data import Batch

from padlight.batching.loading.micro_batches import CallShape
from padlight.batching.loading.planned_loader import PlannedLoader
from padlight.batching.padding.metadata import SEED_ROWS
from padlight.batching.schema.digest import digest_of
from padlight.batching.schema.field_names import base_name, typed_name
from padlight.batching.schema.fingerprint import Fingerprint
from padlight.batching.schema.trees import tensors_in
from padlight.sampling.batches import Batcher
from padlight.sampling.graph import axis_name
from padlight.sampling.seeds import LinkSeeds, Seeds
from padlight.sampling.steps import TAIL, RepeatedSteps, SampledStep, SeedPacker, derive_seed
from padlight.sampling.stores import fingerprint_of_graph

_STEPS_MEASURED = 32


class Watched:
    """Objects with the fingerprint that they had at first. Steps read their rows of the ``uncopied`` anew."""

    def __init__(self, roots: Sequence[object], uncopied: Sequence[object]) -> None:
        self.roots = roots
        self.uncopied = uncopied
        self.fingerprint = fingerprint_of_graph(roots, uncopied)

    def is_current(self) -> bool:
        return fingerprint_of_graph(self.roots, self.uncopied) == self.fingerprint


class SampledLoader(PlannedLoader):
    """Serves a split's seeds. The batches depend on ``random_seed`` and the epoch only.

    Attributes:
        watched: The graph and the arguments that the batches are made from.
        renew: Makes this split's loader for the graph as it is now.
    """

    device = torch.device("cpu")
    watched: Watched
    renew: Callable[[], "SampledLoader"]
    _FROM_GRAPH = ("batcher", "seeds", "budget", "packer", "watched", "shares", "repeated", "most", "_plan")

    def __init__(self, batcher: Batcher, seeds: Seeds, random_seed: int) -> None:
        super().__init__(random_seed)
        self.batcher = batcher
        self.seeds = seeds
        self.budget = batcher.budget
        self.packer = SeedPacker(batcher.sampler, seeds, batcher.capacity)
        self._digests: Dict[str, Tuple[Fingerprint, str]] = {}

    def __iter__(self) -> Iterator[Batch]:
        # Lightning keeps a loader, and its length, from epoch to epoch.
        if not self.watched.is_current():
            fresh = self.renew()
            if fresh.num_steps() != self.num_steps():
                raise RuntimeError(
                    f"The graph has been edited, and {self.seeds.name} now takes {fresh.num_steps()} steps for this "
                    f"loader's {self.num_steps()}. Ask the datamodule for a new loader: in a fit, edit the graph at "
                    "the end of an epoch, with Trainer(reload_dataloaders_every_n_epochs=1)."
                )
            vars(self).update({name: value for name, value in vars(fresh).items() if name in self._FROM_GRAPH})
        yield from super().__iter__()

    def steps(self, epoch: int, first: int = 0, stride: int = 1) -> Iterator[SampledStep]:
        raise NotImplementedError

    def batches(self, epoch: int, first: int, stride: int, entropy: int) -> Iterator[Batch]:
        return (self.batcher(self.seeds, step, self.device) for step in self.steps(epoch, first, stride))

    def digest(self) -> str:
        seeds, fields = self.seeds, self.batcher.fields
        covered = sorted(filter(fields.in_digest, fields.fields), key=lambda field: (str(field.kind), field.key))
        given: Tuple[object, ...] = (seeds.pairs, seeds.labels) if isinstance(seeds, LinkSeeds) else (seeds.ids,)
        given += () if seeds.times is None else (seeds.times,)
        return self._digest_of("", [*given, *self.batcher.graph.edge_index.values(), *(f.values for f in covered)])

    def contents(self) -> Dict[str, str]:
        fields = self.batcher.fields
        others = {str(typed_name(f.kind, f.key)): [f.values] for f in fields.fields if not fields.in_digest(f)}
        nested = (field for field in fields.carried if not isinstance(field.values, (list, tuple)))
        others.update({str(typed_name(field.kind, field.key)): tensors_in(field.values) for field in nested})
        times = self.batcher.sampler.neighbors and self.batcher.sampler.neighbors.times
        others.update({"time_attr": [*times.nodes.values(), *times.edges.values()]} if times else {})
        return {name: self._digest_of(name, parts) for name, parts in others.items() if parts}

    def _digest_of(self, name: str, parts: List[object]) -> str:
        """Each checkpoint asks again, and a digest takes far longer than a fingerprint."""
        fingerprint = fingerprint_of_graph(parts, ())
        if name not in self._digests or self._digests[name][0] != fingerprint:
            self._digests[name] = fingerprint, digest_of(parts)
        return self._digests[name][1]

    def fill(self) -> Dict[str, float]:
        """The share of node, edge and link slots that is real, in the first steps of the first epoch."""
        loads = [step.load for step in itertools.islice(self.steps(0), _STEPS_MEASURED)]
        sizes, shares = self.budget.sizes, {}
        for level in dict.fromkeys(level for level, _ in loads[0] if level != SEED_ROWS):
            axes = [axis for axis in loads[0] if axis[0] == level]
            names = [axis_name(self.batcher.graph, *axis) for axis in axes]
            slots = sum(sizes[name if name in sizes else base_name(name)] for name in names)
            shares[level] = sum(load[axis] for load in loads for axis in axes) / (len(loads) * slots)
        return shares


class TrainingLoader(SampledLoader):
    """Draws anew in each epoch, always in one step for each of ``shares``."""

    def __init__(self, batcher: Batcher, seeds: Seeds, random_seed: int, shares: List[int], shuffle: bool) -> None:
        super().__init__(batcher, seeds, random_seed)
        self.shares = list(shares)
        self.shuffle = shuffle

    def num_steps(self) -> int:
        return len(self.shares)

    def steps(self, epoch: int, first: int = 0, stride: int = 1) -> Iterator[SampledStep]:
        random_seed = derive_seed(self.plan_seed(), 0)
        items, shares = self.seeds.items(derive_seed(random_seed, epoch), self.shuffle), self.shares
        # A step depends on what earlier ones left over, so those that are passed over must be drawn too. Where each
        # process has steps enough to even out overflows, it deals out a part of the seeds by itself instead.
        if stride == 1 or not self.shuffle or len(shares) < TAIL * stride:
            steps = self.packer.in_steps(items, shares, derive_seed(random_seed, epoch, 0), self.shuffle)
            return itertools.islice(steps, first, None, stride)
        done, rank = divmod(first, stride)
        before = (sum(sum(shares[other::stride]) for other in range(end)) for end in (rank, rank + 1))
        start, stop = (len(items) * share // sum(shares) for share in before)
        steps = self.packer.in_steps(
            items[start:stop], shares[rank::stride], derive_seed(random_seed, epoch, 1 + rank), True
        )
        return itertools.islice(steps, done, None)

    def fill_last_call(self, call_shape: CallShape) -> None:
        """Add steps until each update of the epoch's last call has one, as a sampled batch cannot be halved later."""
        while 0 < len(self) % call_shape.per_call < call_shape.iterations and len(self) < self.seeds.given:
            largest = self.shares.index(max(self.shares))
            share = self.shares[largest]
            self.shares[largest : largest + 1] = [max(share // 2, 1), share - share // 2]


class EvaluationLoader(SampledLoader):
    """Yields the same batches in every pass, with the seeds in input order."""

    def __init__(self, batcher: Batcher, seeds: Seeds, random_seed: int, batch_size: int) -> None:
        super().__init__(batcher, seeds, random_seed)
        self.repeated = RepeatedSteps(self.packer, seeds.items(derive_seed(random_seed), shuffle=False), random_seed)
        self.most = batch_size
        self._plan: Optional[List[range]] = None

    @property
    def plan(self) -> List[range]:
        """Found by sampling the split once, which settles the length whatever overflows."""
        if self._plan is None:
            self._plan = self.packer.in_order(self.repeated.items, self.most, self.repeated.random_seed)
        return self._plan

    def num_steps(self) -> int:
        return len(self.plan)

    def steps(self, epoch: int, first: int = 0, stride: int = 1) -> Iterator[SampledStep]:
        return map(self.repeated, self.plan[first::stride])
