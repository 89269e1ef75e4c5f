"""A user's ``transform``, which gets each sample as PyG's loaders give it, and may change its fields and sizes."""

from typing import Callable, Dict, Iterator, List, NamedTuple, Optional, Tuple, Union

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import is_sparse

from padlight.batching.padding.gather import CheckedTable
from padlight.batching.schema.field_names import base_name, fields_of, own_axis, store_in, store_of, typed_name
from padlight.batching.schema.tabulate import tabulate
from padlight.sampling.contents import Content, Placed, Reader, plain_layout, row_dim, seed_axis, seed_fields
from padlight.sampling.fields import rows_in
from padlight.sampling.graph import axis_name, describe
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
_NAME = "the transformed samples"


class _Result(NamedTuple):
    """A transformed sample with its ``fields`` and ``counts``, and the fields that the graph and the seeds gave it."""

    data: Graph
    fields: Dict[str, object]
    counts: Dict[str, int]
    given: Dict[str, Placed]
    of_seeds: Dict[str, Placed]

    def rows(self, key: str) -> Optional[int]:
        value = self.fields.get(key)
        if not isinstance(value, Tensor) or not value.dim():
            return rows_in(value)
        is_known = key in self.given or key in self.of_seeds
        dim = (
            row_dim(key)
            if is_known
            else self.data.__cat_dim__(base_name(key), value, store_in(self.data, store_of(key)))
        )
        return value.size(dim) if isinstance(dim, int) else None

    def axes(self, key: str, of_seeds: str) -> List[str]:
        """Those that a field may lie along, the likeliest first."""
        store, before = store_of(key), self.given[key].axis if key in self.given else None
        own = ["node", "edge"] if store is None else [own_axis(store)]
        return [axis for axis in (before, *own, of_seeds) if axis is not None and axis in self.counts]

    def may_outlast_edges(self, key: str) -> bool:
        """Whether a field of the edges may keep rows that only some samples lose, as their repeated edges."""
        edges = typed_name(store_of(key), "edge_index")
        if key not in self.given or base_name(self.given[key].axis or "") != "edge":
            return False
        return edges not in self.fields or (
            base_name(key) == "e_id" and self.fields[edges] is not self.given[edges].values
        )


class Transformed:
    """Transforms the steps of one split. The axis of each field is settled by samples of several sizes."""

    def __init__(self, transform: Transform, reader: Reader, sampler: Sampler, seeds: Seeds, batch_size: int) -> None:
        if not callable(transform):
            raise TypeError(f"transform is {describe(transform)}. Pass a function, or a dict with one for each split.")
        self.transform = transform
        self.reader = reader
        self.seeds = seeds
        self.axis = seed_axis(reader.graph, seeds)
        self.of_graph = {axis_name(reader.graph, f.key, f.kind): f for f in reader.fields.fields if f.level == "graph"}
        probes = [self._apply(*each) for each in _probes(sampler, seeds, batch_size)]
        self.keys = set(probes[0].fields)
        self.placed, levels = self._settle(probes)
        table = tabulate([self._rest(probe) for probe in probes], _NAME)
        self.specs = table.specs
        self.layout = plain_layout(table, {key: level for key, level in levels.items() if key in table.columns})

    def __call__(self, step: SampledStep, random_seed: int) -> SampledStep:
        result = self._apply(step, random_seed)
        table = CheckedTable(tabulate([self._rest(result)], _NAME, like=self.specs), self.layout)
        counts = {**result.counts, **{axis: int(rows[0]) for axis, rows in table.counts.items()}}
        placed = {key: each._replace(values=result.fields[key]) for key, each in self.placed.items()}
        for key, field in placed.items():
            _check(key, field, result.rows(key), counts)
        hops = {key: each for key, each in result.fields.items() if base_name(key) in _HOPS and isinstance(each, list)}
        # The counts of the hops are those from before the transform, as in PyG.
        most = {**counts, **{hop_axis(key): max([counts[hop_axis(key)], *each]) for key, each in hops.items()}}
        load, axes = dict.fromkeys(step.load, 0), {axis_name(self.reader.graph, *axis): axis for axis in step.load}
        load.update({axes.get(a, (base_name(a), store_of(a))): rows for a, rows in most.items() if a != "graph"})
        return step._replace(load=load, content=Content(table, placed, counts, hops))

    def _settle(self, probes: List[_Result]) -> Tuple[Dict[str, Placed], Dict[str, str]]:
        """The fields that no table can hold, and the levels of the others as far as they are clear."""
        first, placed, levels = probes[0], {}, dict.fromkeys(self.of_graph, "graph")
        for key, value in first.fields.items():
            if key in levels or base_name(key) in (*_HOPS, "num_nodes", "edge_index") or is_sparse(value):
                continue
            fitting = (
                axis for axis in first.axes(key, self.axis) if all(p.rows(key) == p.counts[axis] for p in probes)
            )
            axis, is_whole = next(fitting, None), key in first.given and first.given[key].axis is None
            if key in first.of_seeds:
                placed[key] = first.of_seeds[key]
            elif is_whole or not isinstance(value, Tensor) or (axis == self.axis and len(value) == first.rows(key)):
                placed[key] = Placed(None, None if is_whole else axis)
            elif first.may_outlast_edges(key) or (axis is None and key in first.given):
                levels[key] = base_name(key)
            elif axis is not None and axis != self.axis:
                levels[key] = axis
        return placed, levels

    def _apply(self, step: SampledStep, random_seed: int) -> _Result:
        graph, seeds, count = self.reader.graph, self.seeds, len(step.items)
        content, of_seeds = self.reader(step.sample), seed_fields(graph, seeds, step.items, step.sample, step.rows)
        data = self._as_in_pyg(step, content, of_seeds)
        with seeded(random_seed):
            data = self.transform(data)
        if not isinstance(data, HeteroData if graph.is_hetero else Data):
            wanted = "HeteroData" if graph.is_hetero else "Data"
            raise TypeError(f"The transform returned {describe(data)}. It must return the {wanted} that it was given.")
        store = data[seeds.kind] if graph.is_hetero else data.stores[0]
        if isinstance(seeds, NodeSeeds):
            if "n_id" not in store or not torch.equal(store.n_id[:count].cpu(), step.items[:, 1]):
                raise ValueError("The transform has moved the seeds, or removed n_id. They must stay the first nodes.")
            del store["input_id"], store["batch_size"]
        else:
            store.input_id = of_seeds[axis_name(graph, "input_id", seeds.kind)].values
        counts = {self.axis: len(step.rows[0])}
        for kind, nodes in data.node_items() if graph.is_hetero else [(None, data)]:
            counts[typed_name(kind, "node")] = nodes.num_nodes = int(nodes.num_nodes)
        for kind, edges in data.edge_items() if graph.is_hetero else [(None, data)]:
            counts[typed_name(kind, "edge")] = edges.num_edges
        return _Result(data, dict(fields_of(data).items()), counts, content.placed, of_seeds)

    def _as_in_pyg(self, step: SampledStep, content: Content, of_seeds: Dict[str, Placed]) -> Graph:
        """There, ``input_id`` has a row for each seed alone."""
        graph, seeds, places = self.reader.graph, self.seeds, step.items[:, 0].clone()
        fields = {key: each.values for key, each in {**content.placed, **of_seeds}.items()}
        fields.update({key: whole(field.values) for key, field in self.of_graph.items()})
        own: Dict[str, object] = {"input_id": places, "batch_size": len(places)}
        own = own if isinstance(seeds, NodeSeeds) else {"input_id": seeds.input_ids_at(places)}
        fields.update({axis_name(graph, key, seeds.kind): value for key, value in own.items()})
        data = HeteroData() if graph.is_hetero else Data()
        for kind in (kind for kind, store in graph.node_stores.items() if "num_nodes" in store):
            store_in(data, kind).num_nodes = len(step.sample.nodes[kind])
        for key, value in {**fields, **content.hops}.items():
            is_made = key in of_seeds or base_name(key) in ("n_id", "e_id", "edge_index", "input_id")
            if is_made and isinstance(value, Tensor):  # The sampler may have run on another device.
                value = value.to(graph.device)
            store_in(data, store_of(key))[base_name(key)] = value
        return data

    def _rest(self, result: _Result) -> Graph:
        """The sample without the fields that are placed."""
        for key in sorted(self.keys ^ result.fields.keys()):
            raise ValueError(f"The transform gives {key!r} to some samples only. Give all of them the same fields.")
        for key in result.fields:
            if key in self.placed or base_name(key) in _HOPS:
                del fields_of(result.data)[key]
        return result.data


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
            if not 0 <= int(ends.min()) <= int(ends.max()) < counts[axis]:
                raise ValueError(f"After the transform, {key!r} points outside the {counts[axis]} rows of {axis!r}.")
