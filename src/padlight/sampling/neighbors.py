"""Sampling the neighbourhood of some nodes, hop by hop, with tensor operations only."""

import copy
import numbers
from typing import Any, Dict, List, Mapping, Optional, Sequence, Tuple

import torch
from torch import Tensor

from padlight.sampling.adjacency import CHUNK, Adjacency, at
from padlight.sampling.graph import EdgeType, LargeGraph, Sample

_DIRECTIONS = ("forward", "backward")


class NeighborSampler:
    """Runs on the device of the graph's edges. A call's time depends on the sample's size, not on the graph's.

    Args:
        graph: The graph.
        num_neighbors: The edges to draw for each node in each hop, -1 for all; or such a list for each edge type.
        replace: Whether an edge can be drawn several times. Every node that has edges then gets the full number.
        weight_attr: A field of the edges, in proportion to which they are drawn.
        sample_direction: ``"forward"`` draws the edges that point at a node, ``"backward"`` those that leave it.
            Edges keep their direction in the sample.
    """

    def __init__(
        self,
        graph: LargeGraph,
        num_neighbors: Any,
        replace: bool = False,
        weight_attr: Optional[str] = None,
        sample_direction: str = "forward",
    ) -> None:
        if sample_direction not in _DIRECTIONS:
            raise ValueError(f"sample_direction is {sample_direction!r}. Use one of {_DIRECTIONS}.")
        self.graph = graph
        self.near = int(sample_direction == "forward")  # The row of edge_index from which edges are found.
        self.adjacency: Dict[EdgeType, Adjacency] = {}
        for kind, edges in graph.edge_index.items():
            count, weight = graph.num_nodes[self.ends(kind)[0]], graph.weights(kind, weight_attr)
            self.adjacency[kind] = Adjacency(edges[self.near], edges[1 - self.near], count, weight)
        self._set_fan_outs(num_neighbors, replace)
        # Each node's row in the sample being drawn, else -1. Only the entries that a call has set are cleared.
        self._rows = {kind: torch.full((count,), -1, device=graph.device) for kind, count in graph.num_nodes.items()}

    def with_fan_outs(self, num_neighbors: Any, replace: bool) -> "NeighborSampler":
        """Another sampler on the same index."""
        other = copy.copy(self)
        other._set_fan_outs(num_neighbors, replace)
        return other

    def _set_fan_outs(self, num_neighbors: object, replace: bool) -> None:
        """A count above the number of edges takes them all, other than those of weight 0."""
        self.replace = replace
        self.fan_outs = _fan_outs(self.graph, num_neighbors)
        for kind, adjacency in () if replace else self.adjacency.items():
            edges = len(adjacency.near)
            every = -1 if adjacency.weight is None else edges
            self.fan_outs[kind] = [every if count > edges else count for count in self.fan_outs[kind]]

    @property
    def hops(self) -> int:
        return max(map(len, self.fan_outs.values()), default=0)

    @property
    def is_random(self) -> bool:
        return any(count > 0 for counts in self.fan_outs.values() for count in counts)

    def __call__(self, seed_nodes: Mapping[str, Tensor], random_seed: int) -> Sample:
        """The neighbourhood of distinct ``seed_nodes``, which come first. ``random_seed`` settles every draw.

        A node's edges are drawn once, in the hop after the one that first reached it.
        """
        generator = torch.Generator(self.graph.device).manual_seed(random_seed)
        nothing = torch.zeros(0, dtype=torch.long, device=self.graph.device)
        nodes = {kind: [seed_nodes.get(kind, nothing).to(nothing)] for kind in self._rows}
        edges: Dict[EdgeType, List[Tensor]] = {kind: [nothing] for kind in self.adjacency}
        pairs: Dict[EdgeType, List[Tensor]] = {kind: [nothing.expand(2, 0)] for kind in self.adjacency}
        try:
            for kind, (first,) in nodes.items():
                self._rows[kind][first] = torch.arange(len(first), device=first.device)
            done = dict.fromkeys(nodes, 0)
            for hop in range(self.hops):
                frontier = {kind: torch.cat(parts)[done[kind] :] for kind, parts in nodes.items()}
                for relation, adjacency in self.adjacency.items():
                    near, far = self.ends(relation)
                    owner, drawn = adjacency.draw(frontier[near], self.fan_outs[relation][hop], self.replace, generator)
                    ends = [owner + done[near], self._number(far, at(adjacency.far, drawn).long(), nodes[far])]
                    edges[relation].append(drawn)
                    pairs[relation].append(torch.stack(ends[::-1] if self.near else ends))
                done = {kind: done[kind] + len(frontier[kind]) for kind in done}
        finally:
            reached = {kind: torch.cat(parts) for kind, parts in nodes.items()}
            for kind, ids in reached.items():
                self._rows[kind].index_fill_(0, ids, -1)
        edge_index = {kind: torch.cat(parts, 1) for kind, parts in pairs.items()}
        return Sample(reached, {kind: torch.cat(parts) for kind, parts in edges.items()}, edge_index)

    def most_edges(self, counted: EdgeType) -> Dict[str, Tensor]:
        """For each node as a lone seed, an upper bound on the edges of type ``counted`` in its sample."""
        device = self.graph.device
        beyond = {kind: torch.zeros(n, dtype=torch.float64, device=device) for kind, n in self.graph.num_nodes.items()}
        for hop in reversed(range(self.hops)):
            bounds = {kind: torch.zeros_like(bound) for kind, bound in beyond.items()}
            for kind, adjacency in self.adjacency.items():
                (near, far), fan_out = self.ends(kind), self.fan_outs[kind][hop]
                total, largest = torch.zeros_like(bounds[near]), torch.zeros_like(bounds[near])
                for owners, others in zip(adjacency.near.split(CHUNK), adjacency.far.split(CHUNK)) if fan_out else ():
                    brought = beyond[far][others.long()] + (kind == counted)
                    total.index_add_(0, owners.long(), brought)
                    largest.scatter_reduce_(0, owners.long(), brought, "amax")
                if fan_out >= 0:
                    total = largest * fan_out if self.replace else torch.minimum(total, largest * fan_out)
                bounds[near] += total
            beyond = bounds
        return beyond

    def ends(self, kind: EdgeType) -> Tuple[str, str]:
        """The node type from which edges of this type are found, and the type that they lead to."""
        return (kind[2], kind[0]) if self.near else (kind[0], kind[2])

    def _number(self, kind: str, ids: Tensor, known: List[Tensor]) -> Tensor:
        """The sample's row for each of ``ids``. Nodes that are new join ``known``."""
        rows, count = self._rows[kind], sum(map(len, known))
        unseen = at(ids, (at(rows, ids) < 0).nonzero()[:, 0])
        known.append(unseen)  # So that they are cleared even after an interrupt.
        # The highest ticket wins, which picks one mention of each node without sorting, and alike on every run.
        tickets = torch.arange(len(unseen), 0, -1, device=ids.device)
        rows.scatter_reduce_(0, unseen, tickets, "amax")
        known[-1] = fresh = at(unseen, (at(rows, unseen) == tickets).nonzero()[:, 0])
        rows.scatter_(0, fresh, torch.arange(count, count + len(fresh), device=ids.device))
        return at(rows, ids)


def _fan_outs(graph: LargeGraph, num_neighbors: Any) -> Dict[EdgeType, List[int]]:
    if not isinstance(num_neighbors, Mapping):
        return dict.fromkeys(graph.edge_index, _per_hop(num_neighbors, "num_neighbors"))
    given = {
        graph.edge_type(kind, "num_neighbors"): _per_hop(counts, f"num_neighbors[{kind!r}]")
        for kind, counts in num_neighbors.items()
    }
    missing = [kind for kind in graph.edge_index if kind not in given]
    if missing:
        raise ValueError(f"num_neighbors lacks the edge types {missing}. Give each a list; zeros leave a type out.")
    if len(set(map(len, given.values()))) > 1:
        raise ValueError(f"The lists in num_neighbors differ in length: {given}. Give each one entry for every hop.")
    return given


def _per_hop(counts: Any, name: str) -> List[int]:
    def is_count(count: Any) -> bool:
        return isinstance(count, numbers.Integral) and not isinstance(count, bool) and int(count) >= -1

    if not isinstance(counts, Sequence) or not counts or not all(map(is_count, counts)):
        raise ValueError(
            f"{name} is {counts!r}. Pass a list with the number of neighbours for each hop, such as [10, 5]; -1 "
            "takes all."
        )
    return [int(count) for count in counts]
