"""The ways from a step's seeds to its subgraph."""

from typing import Any, Dict, Optional, Tuple, Union

import torch
from torch import Tensor
from torch_geometric.sampler import BaseSampler, EdgeSamplerInput, HeteroSamplerOutput, NodeSamplerInput, SamplerOutput

from padlight.sampling.adjacency import at
from padlight.sampling.graph import EDGE, NODE, LargeGraph, Sample
from padlight.sampling.neighbors import NeighborSampler
from padlight.sampling.seeds import NodeSeeds, Seeds


class Sampler:
    """Finds the subgraph of a step.

    It is called with rows of ``NodeSeeds.items`` or ``LinkSeeds.scored``, and returns a ``Sample`` and a tensor of
    shape ``[ends, items]``. That has the row in the sample of each seed node, or of both ends of each link.
    """

    neighbors: Optional[NeighborSampler] = None

    def __init__(self, graph: LargeGraph) -> None:
        self.graph = graph

    def __call__(self, seeds: Seeds, items: Tensor, random_seed: int) -> Tuple[Sample, Tensor]:
        raise NotImplementedError

    def units(self, seeds: Seeds) -> Seeds:
        """Return what is dealt out to the steps: the seeds themselves, or groups of them."""
        return seeds

    def largest(self, seeds: Seeds) -> Dict[Any, int]:
        """By axis, the most rows that one of those units brings, if that is simple to tell."""
        return {}


class WholeGraph(Sampler):
    """Gives every step the whole graph. Nodes keep their order, for models that have weights for each."""

    def __call__(self, seeds: Seeds, items: Tensor, random_seed: int) -> Tuple[Sample, Tensor]:
        nodes = {kind: torch.arange(count) for kind, count in self.graph.num_nodes.items()}
        edges = {kind: torch.arange(pairs.size(1)) for kind, pairs in self.graph.edge_index.items()}
        return Sample(nodes, edges, {kind: e.long() for kind, e in self.graph.edge_index.items()}), items[:, 1:].t()


class Neighbors(Sampler):
    """Samples around the seeds with the built-in ``NeighborSampler``."""

    neighbors: NeighborSampler

    def __init__(self, neighbors: NeighborSampler) -> None:
        self.graph = neighbors.graph
        self.neighbors = neighbors

    def __call__(self, seeds: Seeds, items: Tensor, random_seed: int) -> Tuple[Sample, Tensor]:
        ids = items[:, 1:].t()
        if isinstance(seeds, NodeSeeds):
            return self.neighbors({seeds.kind: ids[0]}, random_seed), torch.arange(len(items))[None]
        source, _, target = seeds.kind
        if source == target:
            nodes, rows = ids.unique(return_inverse=True)
            return self.neighbors({source: nodes}, random_seed), rows
        (sources, first), (targets, second) = (end.unique(return_inverse=True) for end in ids)
        return self.neighbors({source: sources, target: targets}, random_seed), torch.stack([first, second])


class Custom(Sampler):
    """One of PyG's samplers. It draws from torch's generator, which is seeded for the call and then put back."""

    def __init__(self, graph: LargeGraph, sampler: BaseSampler) -> None:
        if not isinstance(sampler, BaseSampler):
            raise TypeError(f"The sampler is {sampler!r}. Pass an instance of torch_geometric.sampler.BaseSampler.")
        self.graph = graph
        self.sampler = sampler

    def __call__(self, seeds: Seeds, items: Tensor, random_seed: int) -> Tuple[Sample, Tensor]:
        places, *ids = items.t().contiguous()
        kind = seeds.kind if self.graph.is_hetero else None
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(random_seed)
            if isinstance(seeds, NodeSeeds):
                output = self.sampler.sample_from_nodes(NodeSamplerInput(places, ids[0], input_type=kind))
                rows = torch.arange(len(items))[None]
            else:
                output = self.sampler.sample_from_edges(EdgeSamplerInput(places, *ids, input_type=kind), None)
                rows = output.metadata[1].cpu()
        sample = self._sample(output)
        for (end, _, _), wanted, found in zip(seeds.ends(), ids, rows):
            if found.max() >= len(sample.nodes[end]) or not torch.equal(at(sample.nodes[end].cpu(), found), wanted):
                raise ValueError(
                    f"{type(self.sampler).__name__} returned nodes in which the seeds are not where PyG puts them: "
                    "first for sample_from_nodes, and at the edge_label_index in metadata[1] for sample_from_edges."
                )
        return sample, rows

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
        return sample
