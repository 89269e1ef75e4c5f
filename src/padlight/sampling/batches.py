"""A sample as a step, and the budget in terms of real rows."""

import itertools
from dataclasses import replace
from typing import Dict, List, Mapping, Optional, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch

from padlight.batching.budget import Budget
from padlight.batching.padding.gather import DeviceTable
from padlight.batching.padding.metadata import Padding, ScoredRows, known_padding
from padlight.batching.padding.real_rows import cut
from padlight.batching.padding.steps import Step, Steps, batches_of, gathered, like
from padlight.batching.schema.field_names import fields_of
from padlight.batching.schema.nesting import assign, flat_fields
from padlight.sampling.fields import Fields
from padlight.sampling.graph import LargeGraph, axis_name
from padlight.sampling.samplers import Sampler, WholeGraph
from padlight.sampling.seeds import LinkSeeds, NodeSeeds, Seeds
from padlight.sampling.sizing import check_budget, learn_capacity, link_capacity
from padlight.sampling.steps import Axis, SampledStep
from padlight.sampling.tables import SampleTables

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
    """Makes steps of one sampler's samples. A batch is one real graph, and the padding another."""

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
        self._whole: Dict[object, Tuple[Batch, Batch]] = {}  # A blank batch and the padded one.
        self._tables: Dict[str, SampleTables] = {}

    def __call__(self, seeds: Seeds, step: SampledStep, device: torch.device) -> Batch:
        """A batch that is not gathered yet. Only a whole graph, which is padded once and kept, is on ``device``."""
        axis = axis_name(self.graph, "link" if isinstance(seeds, LinkSeeds) else "node", seeds.kind)
        if isinstance(seeds, LinkSeeds) or not isinstance(self.sampler, WholeGraph):
            return self._sample(seeds, step, axis)
        if (seeds.kind, device) not in self._whole:
            # What validation makes in inference mode could not serve training.
            with torch.inference_mode(False):
                whole = gathered(self._sample(seeds, step, axis)).to(device)
                self._whole = {(seeds.kind, device): (self._tables[seeds.name].specimen.blank, whole)}
        blank, whole = self._whole[seeds.kind, device]
        own = _seed_fields(seeds, step, known_padding(whole).capacities[axis])
        padding = replace(known_padding(whole), seeds=ScoredRows(axis, int(own["seed_mask"].sum()), False, True))
        own = {
            axis_name(self.graph, key, seeds.kind): values.to(device, non_blocking=True) for key, values in own.items()
        }
        return Step(_WholeGraphStep(blank, whole, own, padding), 0, padding).as_batch()

    def _sample(self, seeds: Seeds, step: SampledStep, axis: str) -> Batch:
        if isinstance(seeds, LinkSeeds):
            scored = seeds.scored(step.items)[:, 0]
            labels, places = seeds.labels_at(scored), seeds.input_ids_at(scored)
            given = {"edge_label_index": step.rows, "input_id": places, "edge_label": labels}
            rows = ScoredRows(axis, len(scored), True, isinstance(self.sampler, WholeGraph))
        else:
            marks = _seed_fields(seeds, step, step.load["node", seeds.kind])
            given, count = {**marks}, int(marks["seed_mask"].sum())
            rows = ScoredRows(axis, count, bool(marks["seed_mask"][:count].all()))
        added = {axis_name(self.graph, key, seeds.kind): each for key, each in given.items() if each is not None}
        if seeds.name not in self._tables:
            self._tables[seeds.name] = SampleTables(self.fields, self.budget, self.max_degree, axis, added)
        tables, plan = self._tables[seeds.name], [np.zeros(1, np.int64)]
        return next(batches_of(tables(step.sample, added), plan, tables.sizes, tables.bounds, seeds=rows))


class _WholeGraphStep(Steps):
    """Every form is the padded graph that is kept, or a view of it, with the seed fields of this step."""

    def __init__(self, blank: Batch, whole: Batch, seed_fields: Mapping[str, Tensor], padding: Padding) -> None:
        self.whole = whole
        self.fields = {**flat_fields(whole), **seed_fields}
        super().__init__(blank, list(self.fields), [padding])

    def batch(self, number: int, padding: Padding) -> Batch:
        batch = like(self.whole, self.paddings[0])
        for key, value in self.fields.items():
            # Traces rely on the bounds of indices and masks, so no edit may reach those that are kept.
            field = padding.layout.fields.get(key)
            is_relied_on = isinstance(value, Tensor) and (field is None or field.points)
            is_copied_anyway = field is not None and field.spec.dim and not padding.is_padded
            assign(fields_of(batch), key, value.clone() if is_relied_on and not is_copied_anyway else value)
        return batch if padding.is_padded else cut(batch, padding)

    def fixed_size(self, keys: Sequence[str], on_device: Optional[DeviceTable] = None) -> List[Tensor]:
        return [self.fields[key][None] for key in keys]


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
