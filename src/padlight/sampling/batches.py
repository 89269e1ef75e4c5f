"""A step's sample as a padded batch, and the budget in terms of real rows."""

import copy
import itertools
from typing import Any, Dict, List, Mapping, Optional

import torch
from torch_geometric.data import Batch

from padlight.batching.budget import Budget
from padlight.sampling.fields import Fields, store_in
from padlight.sampling.graph import LargeGraph, axis_name
from padlight.sampling.padder import Padder
from padlight.sampling.samplers import Sampler, WholeGraph
from padlight.sampling.seed_fields import mark_seeds
from padlight.sampling.seeds import LinkSeeds, NodeSeeds, Seeds
from padlight.sampling.sizing import check_budget, learn_capacity, link_capacity
from padlight.sampling.steps import Axis, SampledStep

# What the padding graph needs to look like data: no edge or link of it is then a loop.
_RESERVED = {"node": 2, "edge": 2, "link": 1}


def budget_for(graph: LargeGraph, capacity: Mapping[Axis, int]) -> Budget:
    """Its sizes all differ, so that a row count names its axis."""
    sizes = {"graph": 2}
    for (level, kind), rows in capacity.items():
        candidates = itertools.count(rows + _RESERVED[level])
        taken = {*sizes.values(), sizes.get("node", 0) + sizes.get("edge", 0)}
        sizes[axis_name(graph, level, kind)] = next(size for size in candidates if size not in taken)
    return Budget.from_sizes(sizes)


def capacity_of(sampler: Sampler, budget: Budget, links: Mapping[Axis, int]) -> Dict[Axis, int]:
    """The real rows that ``budget`` holds. ``links`` has the link axes, with the rows to use where it is silent."""
    if not isinstance(budget, Budget):
        raise TypeError(f"The budget is {budget!r}. Pass a padlight.Budget(num_nodes, num_edges, num_graphs=2).")
    graph, sizes = sampler.graph, budget.sizes
    axes = [*(("node", kind) for kind in graph.num_nodes), *(("edge", kind) for kind in graph.edge_index)]
    if any(axis_name(graph, *axis) not in sizes for axis in axes):
        wanted = f"dicts with the types {[kind for _, kind in axes]}" if graph.is_hetero else "integers"
        raise ValueError(f"{budget} does not suit the graph. Give num_nodes and num_edges as {wanted}.")
    capacity = dict(links)
    for axis in [*axes, *links]:
        size = sizes.get(axis_name(graph, *axis), sizes.get(axis[0]))
        reserved = 1 if isinstance(sampler, WholeGraph) else _RESERVED[axis[0]] * (budget.num_graphs - 1)
        if size is not None:
            capacity[axis] = size - reserved
    return capacity


def with_link_sizes(graph: LargeGraph, budget: Budget, capacity: Mapping[Axis, int]) -> Budget:
    """``budget``, with a size for each link axis that it lacks."""
    sizes = budget.sizes
    for (level, kind), rows in capacity.items():
        if level == "link" and "link" not in sizes and axis_name(graph, level, kind) not in sizes:
            candidates = itertools.count(rows + budget.num_graphs - 1)
            sizes[axis_name(graph, level, kind)] = next(size for size in candidates if size not in sizes.values())
    return budget if sizes == budget.sizes else Budget.from_sizes(sizes)


class Batcher:
    """Pads the steps of one sampler. A batch is one real graph, and the padding another."""

    def __init__(self, fields: Fields, sampler: Sampler, budget: Budget, capacity: Dict[Axis, int]) -> None:
        self.fields = fields
        self.sampler = sampler
        self.budget = budget
        self.capacity = capacity
        self.graph = graph = fields.graph
        self.max_degree = max(budget.sizes.values())
        if isinstance(sampler, WholeGraph) or (sampler.neighbors is not None and not sampler.neighbors.replace):
            ends = (ends for edges in graph.edge_index.values() for ends in edges if len(ends))
            self.max_degree = max((int(each.bincount().max()) for each in ends), default=0)
        self._whole: Dict[Any, Batch] = {}
        self._padders: Dict[str, Padder] = {}

    def __call__(self, seeds: Seeds, step: SampledStep, device: torch.device) -> Batch:
        """Only a whole graph, which is padded once and then kept, goes to ``device`` here."""
        axis = axis_name(self.graph, "link" if isinstance(seeds, LinkSeeds) else "node", seeds.kind)
        if isinstance(seeds, LinkSeeds) or not isinstance(self.sampler, WholeGraph):
            return mark_seeds(self._pad(seeds, step, axis), axis)
        if (seeds.kind, device) not in self._whole:
            # What validation makes in inference mode could not serve training.
            with torch.inference_mode(False):
                self._whole = {(seeds.kind, device): self._pad(seeds, step, axis).to(device)}
        batch = copy.copy(self._whole[seeds.kind, device])
        store = store_in(batch, seeds.kind)
        for key, values in _seed_fields(seeds, step, len(store.seed_mask)).items():
            store[key] = values.to(device)
        return mark_seeds(batch, axis, is_whole=True)

    def _pad(self, seeds: Seeds, step: SampledStep, axis: str) -> Batch:
        if isinstance(seeds, LinkSeeds):
            scored = seeds.scored(step.items)[:, 0]
            labels, places = seeds.labels_at(scored), seeds.input_ids_at(scored)
            given = {"edge_label_index": step.rows, "input_id": places, "edge_label": labels}
        else:
            given = {**_seed_fields(seeds, step, step.load["node", seeds.kind])}
        added = {axis_name(self.graph, key, seeds.kind): rows for key, rows in given.items() if rows is not None}
        if seeds.name not in self._padders:
            self._padders[seeds.name] = Padder(self.fields, self.budget, self.max_degree, axis, added)
        return self._padders[seeds.name](step.sample, added)


def make_batcher(
    fields: Fields, sampler: Sampler, splits: List[Seeds], budget: Optional[Budget], batch_size: int, shuffle: bool
) -> Batcher:
    """Make the batcher that ``splits`` share. A given ``budget`` is checked, and otherwise one is learned."""
    links = link_capacity(sampler, splits, batch_size)
    if budget is None:
        budget = budget_for(fields.graph, learn_capacity(sampler, splits, batch_size, shuffle))
        return Batcher(fields, sampler, budget, capacity_of(sampler, budget, links))
    capacity = capacity_of(sampler, budget, links)
    check_budget(sampler, splits, capacity)
    return Batcher(fields, sampler, with_link_sizes(fields.graph, budget, capacity), capacity)


def _seed_fields(seeds: NodeSeeds, step: SampledStep, rows: int) -> Dict[str, torch.Tensor]:
    places = torch.full((rows,), -1).index_copy(0, step.rows[0], seeds.places(step.items))
    return {"seed_mask": places >= 0, "input_id": places}
