"""The ways from a step's seeds to its subgraph."""

from functools import cached_property
from typing import Any, Callable, Dict, List, Optional, Tuple, Union

import torch
from torch import Tensor
from torch_geometric.sampler import BaseSampler, EdgeSamplerInput, HeteroSamplerOutput, NodeSamplerInput, SamplerOutput

from padlight.sampling.arrays import at
from padlight.sampling.graph import EDGE, NODE, EdgeType, Kind, LargeGraph, Sample
from padlight.sampling.held_out import turned
from padlight.sampling.neighbors import Limits, NeighborSampler
from padlight.sampling.seeds import LinkSeeds, NodeSeeds, Seeds

Drawn = Tuple[Sample, List[Tensor]]


class Sampler:
    """Finds the subgraph of a step.

    It is called with rows of ``Seeds.items``. It returns a ``Sample``, and the rows that ``Seeds.nodes`` have in it.

    Attributes:
        transforms: By the name of a split's seeds, what is done to each of its steps, given a random seed.
    """

    neighbors: Optional[NeighborSampler] = None

    def __init__(self, graph: LargeGraph) -> None:
        self.graph = graph
        self.transforms: Dict[str, Callable] = {}

    def __call__(self, seeds: Seeds, items: Tensor, random_seed: int) -> Drawn:
        raise NotImplementedError

    def units(self, seeds: Seeds) -> Seeds:
        """Return what is dealt out to the steps: the seeds themselves, or groups of them."""
        return seeds

    def largest(self, seeds: Seeds) -> Dict[Any, int]:
        """By axis, the most rows that one of those units brings, if that is simple to tell."""
        return {}

    def without_ids(self) -> List[EdgeType]:
        """The types whose edges in a sample have no ids in the graph."""
        return []

    def adds_edges(self, seeds: Seeds) -> bool:
        """Whether a step may have other edges than those that are drawn."""
        is_reshaped = self.neighbors is not None and self.neighbors.subgraph_type != "directional"
        return is_reshaped or seeds.name in self.transforms

    def is_sealed(self, seeds: Seeds) -> bool:
        """Whether only padlight's code and its index on the host make a step, which is then the same at any time.

        Weights and the seeds' times are read from the user's tensors.
        """
        neighbors = self.neighbors
        if neighbors is None or neighbors.subgraph_type == "bidirectional" or seeds.name in self.transforms:
            return False
        return seeds.times is None and all(e.weight is None and e.ptr.is_cpu for e in neighbors.adjacency.values())


class WholeGraph(Sampler):
    """Gives every step the whole graph. Nodes keep their order, for models that have weights for each."""

    @cached_property
    def sample(self) -> Sample:
        nodes = {kind: torch.arange(count) for kind, count in self.graph.num_nodes.items()}
        edges = {kind: torch.arange(pairs.size(1)) for kind, pairs in self.graph.edge_index.items()}
        return Sample(nodes, edges, {kind: pairs.long() for kind, pairs in self.graph.edge_index.items()})

    def __call__(self, seeds: Seeds, items: Tensor, random_seed: int) -> Drawn:
        return self.sample, seeds.nodes(items)


class Neighbors(Sampler):
    """Samples around the seeds with the built-in ``NeighborSampler``."""

    neighbors: NeighborSampler

    def __init__(self, neighbors: NeighborSampler) -> None:
        super().__init__(neighbors.graph)
        self.neighbors = neighbors

    def __call__(self, seeds: Seeds, items: Tensor, random_seed: int) -> Drawn:
        ends, nodes, rows = seeds.nodes(items), {}, []
        kinds = [seeds.kind] if isinstance(seeds, NodeSeeds) else seeds.kind[::2]
        for kind in dict.fromkeys(kinds):
            own = [ids for ids, end in zip(ends, kinds) if end == kind]
            nodes[kind] = torch.cat(own)
            places = torch.arange(len(nodes[kind]))
            if isinstance(seeds, LinkSeeds) and not self.neighbors.disjoint:
                nodes[kind], places = nodes[kind].unique(return_inverse=True)
            rows += places.split(list(map(len, own)))
        owners = _owners(ends, items) if self.neighbors.disjoint else None
        sample = self.neighbors(nodes, random_seed, None if owners is None else _limits(seeds, items[:, 0][owners]))
        if owners is not None and isinstance(seeds, LinkSeeds):
            sample = _by_item(sample, owners)
        return _bidirectional(self.graph, sample) if self.neighbors.subgraph_type == "bidirectional" else sample, rows

    def without_ids(self) -> List[EdgeType]:
        if self.neighbors.subgraph_type != "bidirectional":
            return []
        kept = _bidirectional(self.graph, self.neighbors({}, 0)).edges
        return [kind for kind in self.graph.edge_index if kind not in kept]


def _owners(ends: List[Tensor], items: Tensor) -> Tensor:
    """The item that each node at these ``ends`` belongs to."""
    return torch.cat([torch.arange(len(ids)) % len(items) for ids in ends])


def _by_item(sample: Sample, owners: Tensor) -> Sample:
    """As in PyG, the subgraphs of a link's ends and of its negatives share one number."""
    batch = sample.batch and {kind: at(owners.to(roots.device), roots) for kind, roots in sample.batch.items()}
    return sample._replace(batch=batch)


def _limits(seeds: Seeds, places: Tensor) -> Optional[Limits]:
    """For seed nodes that belong to the seeds at these ``places`` of the input."""
    if seeds.times is None:
        return None
    if isinstance(seeds, NodeSeeds):
        return Limits(seeds.times[places], {})
    hidden = {kind: turned(seeds.pairs[:, places], seeds.kind, kind) for kind in seeds.hidden_in}
    return Limits(seeds.times[places], hidden, (seeds.times if seeds.since is None else seeds.since)[places])


def _bidirectional(graph: LargeGraph, sample: Sample) -> Sample:
    """PyG's own rules pair the edge types. It picks any of repeated edges, which only the host does alike each time."""
    row, col = ({kind: pairs[end].cpu() for kind, pairs in sample.edge_index.items()} for end in range(2))
    edges = {kind: ids.cpu() for kind, ids in sample.edges.items()}
    if graph.is_hetero:
        both = HeteroSamplerOutput(sample.nodes, row, col, edges).to_bidirectional()
        row, col, edges = both.row, both.col, {kind: ids for kind, ids in both.edge.items() if ids is not None}
    else:
        both = SamplerOutput(sample.nodes[NODE], row[EDGE], col[EDGE], edges[EDGE]).to_bidirectional()
        row, col, edges = {EDGE: both.row}, {EDGE: both.col}, {EDGE: both.edge}
    return Sample(sample.nodes, edges, {kind: torch.stack([row[kind], col[kind]]) for kind in row}, sample.batch)


class Custom(Sampler):
    """One of PyG's samplers. It draws from torch's generator, which is seeded for the call and then put back."""

    def __init__(self, graph: LargeGraph, sampler: BaseSampler) -> None:
        if not isinstance(sampler, BaseSampler):
            raise TypeError(f"The sampler is {sampler!r}. Pass an instance of torch_geometric.sampler.BaseSampler.")
        super().__init__(graph)
        self.sampler = sampler

    def __call__(self, seeds: Seeds, items: Tensor, random_seed: int) -> Drawn:
        places, *ids = (seeds.scored(items) if isinstance(seeds, LinkSeeds) else items).t().contiguous()
        owners = _owners([places], items)
        time = None if seeds.times is None else seeds.times[items[:, 0][owners]]
        options = {"time": time, "input_type": seeds.kind if self.graph.is_hetero else None}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(random_seed)
            if isinstance(seeds, NodeSeeds):
                output = self.sampler.sample_from_nodes(NodeSamplerInput(places, ids[0], **options))
                rows = [torch.arange(len(items))]
            else:
                output = self.sampler.sample_from_edges(EdgeSamplerInput(places, *ids, **options), None)
                sources, targets = output.metadata[1].cpu()
                rows = [sources[: seeds.rows(len(items))], targets]
        sample = self._sample(output)
        for (end, _, _), wanted, found in zip(seeds.ends(), seeds.nodes(items), rows):
            if found.max() >= len(sample.nodes[end]) or not torch.equal(at(sample.nodes[end].cpu(), found), wanted):
                raise ValueError(
                    f"{type(self.sampler).__name__} returned nodes in which the seeds are not where PyG puts them: "
                    "first for sample_from_nodes, and at the edge_label_index in metadata[1] for sample_from_edges."
                )
        return _by_item(sample, owners), rows

    def _sample(self, output: Union[SamplerOutput, HeteroSamplerOutput]) -> Sample:
        def by_type(value: Any, only: Any) -> Dict[Any, Any]:
            return (value or {}) if isinstance(output, HeteroSamplerOutput) else {only: value}

        nothing = torch.zeros(0, dtype=torch.long)
        sample = Sample({kind: by_type(output.node, NODE).get(kind, nothing) for kind in self.graph.num_nodes}, {}, {})
        for kind, whole in self.graph.edge_index.items():
            parts = (output.row, output.col, output.edge)
            row, col, edges = (by_type(part, EDGE).get(kind, nothing) for part in parts)
            order = by_type(self.sampler.edge_permutation, EDGE).get(kind)
            edges = edges if order is None or edges is None else order[edges]
            ends = torch.stack([at(sample.nodes[kind[0]], row), at(sample.nodes[kind[2]], col)])  # Refuses -1.
            if edges is None or not torch.equal(whole[:, edges].to(ends), ends):
                raise ValueError(
                    f"{type(self.sampler).__name__} returned edges whose ids are missing, or are those of other edges "
                    f"of {self.graph.name(kind)}. Set `edge` in its output, and edge_permutation if it sorts the edges."
                )
            sample.edges[kind], sample.edge_index[kind] = edges, torch.stack([row, col])
        if output.batch is not None:
            batch = by_type(output.batch, NODE)
            sample = sample._replace(batch={kind: batch.get(kind, nothing) for kind in sample.nodes})
        counted = {**by_type(output.num_sampled_nodes, NODE), **by_type(output.num_sampled_edges, EDGE)}
        hops: Dict[Kind, List[int]] = {kind: list(map(int, each)) for kind, each in counted.items() if each is not None}
        return sample._replace(hops=hops)
