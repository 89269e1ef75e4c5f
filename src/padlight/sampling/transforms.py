"""A user's ``transform``, which gets each sample as PyG's loaders give it, and may change its fields and sizes."""

from typing import Callable, Dict, Iterator, List, Optional, Tuple, Union

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from padlight.batching.padding.gather import CheckedTable
from padlight.batching.schema.field_names import (
    base_name,
    fields_of,
    own_axis,
    store_in,
    store_of,
    stores_of,
)
from padlight.batching.schema.tabulate import tabulate
from padlight.sampling.contents import Content, Placed, Reader, plain_layout, row_dim, seed_axis, seed_fields
from padlight.sampling.fields import rows_in
from padlight.sampling.graph import NODE, axis_name, describe
from padlight.sampling.padded import hop_axis
from padlight.sampling.samplers import Sampler
from padlight.sampling.seeds import NodeSeeds, Seeds
from padlight.sampling.steps import SampledStep, derive_seed, draw
from padlight.sampling.stores import whole
from padlight.utils.randomness import seeded

Graph = Union[Data, HeteroData]
Transform = Callable[[Graph], Graph]
_PROBES = 8
_HOPS = ("num_sampled_nodes", "num_sampled_edges")


class _Result:
    """A transformed sample. What is taken out of ``data`` is no business of a table."""

    def __init__(self, data: Graph, given: Content, of_seeds: Dict[str, Placed], counts: Dict[str, int]) -> None:
        self.data = data
        self.fields = dict(fields_of(data).items())
        self.given = given
        self.of_seeds = of_seeds
        self.counts = counts

    def rows(self, key: str) -> Optional[int]:
        value = self.fields.get(key)
        if not isinstance(value, Tensor) or not value.dim():
            return rows_in(value)
        if key in self.given.placed or key in self.of_seeds:
            return value.size(row_dim(key))
        holder = stores_of(self.data)[store_of(key)] if isinstance(self.data, HeteroData) else self.data.stores[0]
        dim = self.data.__cat_dim__(base_name(key), value, holder)
        return value.size(dim) if isinstance(dim, int) else None


class Transformed:
    """Transforms the steps of one split. The axis of each field is settled by samples of several sizes."""

    def __init__(self, transform: Transform, reader: Reader, sampler: Sampler, seeds: Seeds, batch_size: int) -> None:
        if not callable(transform):
            raise TypeError(f"transform is {describe(transform)}. Pass a function, or a dict with one for each split.")
        self.transform = transform
        self.reader = reader
        self.seeds = seeds
        self.axis = seed_axis(reader.graph, seeds)
        probes = [self._apply(*each) for each in _probes(sampler, seeds, batch_size)]
        first = probes[0]
        self.keys = set(first.fields)
        self.placed: Dict[str, Optional[str]] = {}
        levels = {axis_name(reader.graph, f.key, f.kind): "graph" for f in reader.fields.fields if f.level == "graph"}
        levels = {key: level for key, level in levels.items() if key in self.keys}
        for key, value in first.fields.items():
            if key in levels or base_name(key) in (*_HOPS, "num_nodes", "edge_index"):
                continue
            axis = next((a for a in self._axes(first, key) if all(p.rows(key) == p.counts[a] for p in probes)), None)
            is_whole = key in first.given.placed and first.given.placed[key].axis is None
            if key in first.of_seeds:
                self.placed[key] = first.of_seeds[key].axis
            elif is_whole or not isinstance(value, Tensor) or (axis == self.axis and value.size(0) == first.rows(key)):
                self.placed[key] = None if is_whole else axis
            elif axis is not None and axis != self.axis:
                levels[key] = axis
        table = tabulate([self._rest(probe) for probe in probes], "the transformed samples")
        self.specs = table.specs
        self.layout = plain_layout(table, {key: level for key, level in levels.items() if key in table.columns})

    def __call__(self, step: SampledStep, random_seed: int) -> SampledStep:
        result, graph = self._apply(step, random_seed), self.reader.graph
        table = CheckedTable(tabulate([self._rest(result)], "the transformed samples", like=self.specs), self.layout)
        counts = {**result.counts, **{axis: int(rows[0]) for axis, rows in table.counts.items()}}
        placed = {}
        for key, axis in self.placed.items():
            placed[key] = Placed(
                result.fields[key], axis, result.of_seeds[key].points if key in result.of_seeds else ()
            )
            _check(key, placed[key], result.rows(key), counts)
        hops = {key: list(map(int, each)) for key, each in result.fields.items() if base_name(key) in _HOPS}
        # The counts of the hops are those from before the transform, as in PyG.
        most = {**counts, **{hop_axis(key): max([counts[hop_axis(key)], *each]) for key, each in hops.items()}}
        load = dict.fromkeys(step.load, 0)
        axes = {axis_name(graph, *axis): axis for axis in load}
        load.update({axes.get(a, (base_name(a), store_of(a))): rows for a, rows in most.items() if a != "graph"})
        return step._replace(load=load, content=Content(table, placed, counts, hops))

    def _apply(self, step: SampledStep, random_seed: int) -> _Result:
        graph, seeds, count = self.reader.graph, self.seeds, len(step.items)
        given, of_seeds = self.reader(step.sample), seed_fields(graph, seeds, step.items, step.sample, step.rows)
        input_id, size = (axis_name(graph, key, seeds.kind) for key in ("input_id", "batch_size"))
        fields = {key: each.values for key, each in {**given.placed, **of_seeds}.items()}
        own = {size: count, input_id: step.items[:, 0].clone()} if isinstance(seeds, NodeSeeds) else {}
        fields.update(own or {input_id: of_seeds[input_id].values[:count].clone()})  # type: ignore[index]
        fields.update(
            {axis_name(graph, f.key, f.kind): whole(f.values) for f in self.reader.fields.fields if f.level == "graph"}
        )
        data = HeteroData() if graph.is_hetero else Data()
        for kind in graph.num_nodes:
            if "num_nodes" in graph.node_stores[kind]:
                store_in(data, kind).num_nodes = len(step.sample.nodes[kind])
        for key, value in {**fields, **given.hops}.items():
            store_in(data, store_of(key))[base_name(key)] = (
                value.to(graph.device) if key in of_seeds or _is_id(key) else value
            )
        with seeded(random_seed):
            data = self.transform(data)
        if not isinstance(data, HeteroData if graph.is_hetero else Data):
            wanted = type(graph.data).__name__
            raise TypeError(
                f"The transform returned {describe(data)}. It must return the {wanted} that it has changed."
            )
        store = store_in(data, seeds.kind)
        for key in own:
            store.pop(base_name(key), None)
        if isinstance(seeds, NodeSeeds):
            if "n_id" not in store or not torch.equal(store.n_id[:count].cpu(), step.items[:, 1]):
                raise ValueError("The transform has moved the seeds, or removed n_id. They must stay the first nodes.")
        else:
            store.input_id = of_seeds[input_id].values
        counts = {self.axis: len(step.rows[0])}
        for kind, store in data.node_items() if graph.is_hetero else [(NODE, data)]:
            counts[axis_name(graph, "node", kind)] = store.num_nodes = int(store.num_nodes)
        for kind, store in data.edge_items() if graph.is_hetero else [(NODE, data)]:
            counts[axis_name(graph, "edge", kind)] = store.num_edges
        return _Result(data, given, of_seeds, counts)

    def _axes(self, result: _Result, key: str) -> List[str]:
        """Those that a field may lie along, the likeliest first."""
        store, before = store_of(key), result.given.placed.get(key)
        own = ["node", "edge"] if store is None else [own_axis(store)]
        return [
            axis for axis in (before and before.axis, *own, self.axis) if axis is not None and axis in result.counts
        ]

    def _rest(self, result: _Result) -> Graph:
        """The sample without the fields that are placed."""
        for key in sorted(self.keys ^ result.fields.keys()):
            raise ValueError(f"The transform gives {key!r} to some samples only. Give all of them the same fields.")
        for key in result.fields:
            if key in self.placed or base_name(key) in _HOPS:
                del fields_of(result.data)[key]
        return result.data


def _is_id(key: str) -> bool:
    return base_name(key) in ("n_id", "e_id", "edge_index", "input_id")


def _probes(sampler: Sampler, seeds: Seeds, batch_size: int) -> Iterator[Tuple[SampledStep, int]]:
    items = seeds.items(0, True)
    for number in range(_PROBES):
        count = max(min(batch_size, len(items)) - number % 3, 1)
        start = number * count % (len(items) - count + 1)
        yield draw(sampler, seeds, items[start : start + count], derive_seed(number)), number


def _check(key: str, field: Placed, rows: Optional[int], counts: Dict[str, int]) -> None:
    if field.axis is not None and rows != counts[field.axis]:
        raise ValueError(
            f"After the transform, {key!r} has {rows} rows, but the sample has {counts[field.axis]} on its axis "
            f"{field.axis!r}. Give it a row for each in every sample."
        )
    if field.points and isinstance(field.values, Tensor) and field.values.numel():
        for ends, axis in zip(field.values if len(field.points) > 1 else [field.values], field.points):
            if not 0 <= ends.min() <= ends.max() < counts[axis]:
                raise ValueError(f"After the transform, {key!r} points outside the {counts[axis]} rows of {axis!r}.")
