"""A sample as a step, and the budget in terms of real rows."""

import itertools
from typing import Dict, List, Mapping, Optional

import torch
from torch_geometric.data import Batch

from padlight.batching.budget import Budget
from padlight.batching.padding.metadata import SEED_ROWS, ScoredRows
from padlight.batching.padding.steps import Step
from padlight.sampling.contents import Content, Reader, seed_axis, seed_fields, seed_marks
from padlight.sampling.graph import LargeGraph, axis_name
from padlight.sampling.padded import Devices, Form, PaddedSample
from padlight.sampling.samplers import Sampler, WholeGraph
from padlight.sampling.seeds import NodeSeeds, Seeds
from padlight.sampling.sizing import check_budget, learn_capacity, seed_capacity
from padlight.sampling.steps import Axis, SampledStep

# What the padding graph needs to look like data: no edge or link of it is then a loop. Other axes need one row.
_RESERVED = {"node": 2, "edge": 2}
_HOST = torch.device("cpu")


def budget_for(graph: LargeGraph, capacity: Mapping[Axis, int]) -> Budget:
    """Its sizes all differ, so that a row count names its axis."""
    sizes = {"graph": 2}
    for (level, kind), rows in _budgeted(capacity).items():
        candidates = itertools.count(rows + _RESERVED.get(level, 1))
        taken = {*sizes.values(), sizes.get("node", 0) + sizes.get("edge", 0)}
        sizes[axis_name(graph, level, kind)] = next(size for size in candidates if size not in taken)
    return Budget.from_sizes(sizes)


def capacity_of(sampler: Sampler, budget: Budget, further: Mapping[Axis, int]) -> Dict[Axis, int]:
    """The real rows that ``budget`` holds. ``further`` has the other axes, with the rows to use where it is silent."""
    if not isinstance(budget, Budget):
        raise TypeError(f"The budget is {budget!r}. Pass a padlight.Budget(num_nodes, num_edges, num_graphs=2).")
    graph, sizes = sampler.graph, budget.sizes
    axes = [*(("node", kind) for kind in graph.num_nodes), *(("edge", kind) for kind in graph.edge_index)]
    if any(axis_name(graph, *axis) not in sizes for axis in axes):
        wanted = f"dicts with the types {[kind for _, kind in axes]}" if graph.is_hetero else "integers"
        raise ValueError(f"{budget} does not suit the graph. Give num_nodes and num_edges as {wanted}.")
    capacity = dict(further)
    for axis in [*axes, *further]:
        size = sizes.get(axis_name(graph, *axis), sizes.get(axis[0]))
        reserved = 1 if isinstance(sampler, WholeGraph) else _RESERVED.get(axis[0], 1) * (budget.num_graphs - 1)
        if size is not None:
            capacity[axis] = size - reserved
    return capacity


def with_further_sizes(graph: LargeGraph, budget: Budget, capacity: Mapping[Axis, int]) -> Budget:
    """``budget``, with a size for each axis that it lacks."""
    sizes = budget.sizes
    for (level, kind), rows in _budgeted(capacity).items():
        if level not in sizes and axis_name(graph, level, kind) not in sizes:
            candidates = itertools.count(rows + budget.num_graphs - 1)
            sizes[axis_name(graph, level, kind)] = next(size for size in candidates if size not in sizes.values())
    return budget if sizes == budget.sizes else Budget.from_sizes(sizes)


def _budgeted(capacity: Mapping[Axis, int]) -> Dict[Axis, int]:
    """Without the rows of the seed nodes, which follow from ``batch_size``."""
    return {axis: rows for axis, rows in capacity.items() if axis[0] != SEED_ROWS}


class Batcher:
    """Makes steps of one sampler's samples. A batch is one real graph, and the padding another."""

    def __init__(self, reader: Reader, sampler: Sampler, budget: Budget, capacity: Dict[Axis, int]) -> None:
        self.reader = reader
        self.fields = reader.fields
        self.sampler = sampler
        self.budget = budget
        self.capacity = capacity
        self.graph = graph = reader.graph
        self.sizes = budget.sizes
        for level, kind in capacity.keys() - _budgeted(capacity):
            candidates = itertools.count(capacity[level, kind] + 1)
            self.sizes[axis_name(graph, level, kind)] = next(n for n in candidates if n not in budget.sizes.values())
        self.max_degree = max(budget.sizes.values())
        neighbors = sampler.neighbors
        is_subgraph = neighbors and not (neighbors.replace or neighbors.subgraph_type == "bidirectional")
        if isinstance(sampler, WholeGraph) or (is_subgraph and not sampler.transforms):
            ends = (ends for edges in graph.edge_index.values() for ends in edges if len(ends))
            self.max_degree = max((int(each.bincount().max()) for each in ends), default=0)
        self._forms: Dict[str, Form] = {}
        self._whole: Optional[Content] = None
        self._kept: Dict[torch.device, Dict[str, object]] = {}

    def devices(self, device: torch.device) -> Devices:
        """For a run on ``device``. Python finds a sample on the host, unless its user has put the graph elsewhere."""
        if isinstance(self.sampler, WholeGraph):
            return Devices(device, device)
        is_there = self.sampler.neighbors is not None and self.sampler.neighbors.device == device
        return Devices(device if is_there and self.graph.device == device else _HOST, device if is_there else _HOST)

    def __call__(self, seeds: Seeds, step: SampledStep, device: torch.device) -> Batch:
        """A batch that is not gathered yet."""
        graph, count, is_whole = self.graph, len(step.rows[0]), isinstance(self.sampler, WholeGraph)
        content = step.content or self._read(seeds, step)
        scored = ScoredRows(seed_axis(graph, seeds), count, True, is_whole)
        if isinstance(seeds, NodeSeeds):
            scored = ScoredRows(axis_name(graph, "node", seeds.kind), count, not is_whole, is_whole)
            marks = seed_marks(graph, seeds, step.items, step.rows[0], content.counts[scored.axis])
            content = content._replace(placed={**content.placed, **marks})
        if seeds.name not in self._forms:
            self._forms[seeds.name] = Form(content, self.sizes, self.max_degree)
        if is_whole and device not in self._kept:
            self._kept = {device: {}}
        padded = PaddedSample(self._forms[seeds.name], content, scored, self.devices(device), self._kept.get(device))
        return Step(padded, 0, padded.padding).as_batch()

    def _read(self, seeds: Seeds, step: SampledStep) -> Content:
        content = self._whole or self.reader(step.sample, self.sizes)
        if isinstance(self.sampler, WholeGraph):
            self._whole = content
        placed = {**content.placed, **seed_fields(self.graph, seeds, step.items, step.sample, step.rows)}
        return content._replace(
            placed=placed, counts={**content.counts, seed_axis(self.graph, seeds): len(step.rows[0])}
        )


def make_batcher(
    reader: Reader, sampler: Sampler, splits: List[Seeds], budget: Optional[Budget], batch_size: int, shuffle: bool
) -> Batcher:
    """Make the batcher that ``splits`` share. A given ``budget`` is checked, and otherwise one is learned."""
    graph, further = reader.graph, seed_capacity(splits, batch_size, isinstance(sampler, WholeGraph))
    if budget is None or sampler.transforms:  # A transform may bring axes of its own.
        learned = learn_capacity(sampler, splits, batch_size, shuffle)
        further = {**learned, **further}
    if budget is None:
        budget = budget_for(graph, learned)
        return Batcher(reader, sampler, budget, capacity_of(sampler, budget, further))
    capacity = capacity_of(sampler, budget, further)
    check_budget(sampler, splits, capacity, batch_size)
    return Batcher(reader, sampler, with_further_sizes(graph, budget, capacity), capacity)
