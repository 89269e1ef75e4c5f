"""Steps that are whole parts of a graph, as in Cluster-GCN."""

from typing import Any, Dict, Optional

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.loader import ClusterData
from torch_geometric.utils import remove_self_loops, to_undirected

from padlight.sampling.adjacency import Adjacency
from padlight.sampling.arrays import as_tensor, quickest
from padlight.sampling.graph import EDGE, NODE, LargeGraph, Sample, describe
from padlight.sampling.numbering import edges_among
from padlight.sampling.samplers import Drawn, Sampler
from padlight.sampling.seeds import NodeSeeds, PartSeeds, Seeds
from padlight.sampling.splits import tensor_or_field
from padlight.utils.arguments import positive_int


class Clusters(Sampler):
    """A step has the nodes of some parts, and all edges among them, those between its parts too."""

    def __init__(self, graph: LargeGraph, partitions: Any, num_parts: Optional[int]) -> None:
        if graph.is_hetero:
            raise NotImplementedError("loader='cluster' needs a homogeneous graph. Use loader='neighbor'.")
        if (partitions is None) == (num_parts is None):
            raise ValueError("loader='cluster' needs either partitions, with each node's part, or num_parts for METIS.")
        super().__init__(graph)
        count = graph.num_nodes[NODE]
        edges = graph.edge_index[EDGE].cpu()
        if partitions is None:
            partitions = _metis(edges, count, positive_int("num_parts", num_parts))
        part = tensor_or_field(graph, NODE, graph.node_stores[NODE], partitions, "partitions")
        if part.shape != (count,) or part.is_floating_point() or int(part.min()) < 0:
            raise ValueError(
                f"partitions is {describe(part)}. Pass a part's number, from 0, for each of {count} nodes."
            )
        self.part = part.long()
        self.members = Adjacency(self.part, torch.arange(count), int(part.max()) + 1)
        self.incoming = Adjacency(edges[1], edges[0], count)

    def units(self, seeds: Seeds) -> Seeds:
        assert isinstance(seeds, NodeSeeds)
        owners = self.part[seeds.ids]
        by_part = Adjacency(owners, seeds.ids, len(self.members.ptr) - 1)
        return PartSeeds(seeds.name, seeds.kind, owners.unique(), None, by_part)

    def largest(self, seeds: Seeds) -> Dict[Any, int]:
        assert isinstance(seeds, PartSeeds)
        source, target = self.part[self.incoming.far.long()], self.part[self.incoming.near.long()]
        edges = source[source == target].bincount(minlength=len(self.members.ptr) - 1)
        return {
            ("node", NODE): int(self.members.ptr.diff()[seeds.ids].max()),
            ("edge", EDGE): int(edges[seeds.ids].max()),
        }

    def __call__(self, seeds: Seeds, items: Tensor, random_seed: int) -> Drawn:
        assert isinstance(seeds, PartSeeds)
        first, members = seeds.by_part.far[seeds.places(items)], self.members.all(items[:, 1])[1]
        nodes = torch.cat([first, members[~torch.isin(members, first)]])
        ids = quickest(nodes)
        edges, target, source = map(as_tensor, edges_among(self.incoming, ids, ids, len(self.part)))
        return Sample({NODE: nodes}, {EDGE: edges}, {EDGE: torch.stack([source, target])}), [torch.arange(len(first))]


def _metis(edges: Tensor, count: int, num_parts: int) -> Tensor:
    # METIS can crash on an edge without its reverse, on a loop, or on a repeated edge.
    simple = to_undirected(remove_self_loops(edges.long())[0], num_nodes=count)
    try:
        found = ClusterData(Data(edge_index=simple, num_nodes=count), num_parts, log=False).partition
    except ImportError as error:
        raise ImportError("num_parts needs METIS. Install pyg-lib or torch-sparse, or pass partitions.") from error
    return torch.repeat_interleave(found.partptr.diff())[found.node_perm.argsort()]
