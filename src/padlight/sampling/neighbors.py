"""Sampling the neighbourhood of some nodes, hop by hop, with tensor operations only."""

import copy
import itertools
import numbers
from typing import Any, Dict, List, Mapping, NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor

from padlight.batching.schema.trees import map_leaves
from padlight.sampling.adjacency import CHUNK, Adjacency, ranges
from padlight.sampling.arrays import as_tensor, at, bytes_in, count_up, joined, library, quickest, where
from padlight.sampling.graph import EdgeType, Kind, LargeGraph, Sample
from padlight.sampling.numbering import edges_among, number
from padlight.sampling.times import Times

_CHOICES = {
    "sample_direction": ("forward", "backward"),
    "temporal_strategy": ("uniform", "last"),
    "subgraph_type": ("directional", "induced", "bidirectional"),
}


class Limits(NamedTuple):
    """What the subgraph of each seed node may hold. The tensors have an entry for each, in their last dimension.

    Attributes:
        until: The latest time that it sees.
        hidden: By edge type, pairs of nodes whose edges it does not see.
        since: If a type's edges have times, only those from this time on are hidden.
    """

    until: Tensor
    hidden: Dict[EdgeType, List[Tensor]]
    since: Optional[Tensor] = None


class _Nodes(NamedTuple):
    """Nodes of one type. In a disjoint sample, ``roots`` has the seed node in whose subgraph each is."""

    ids: Tensor
    roots: Tensor


class _Edges(NamedTuple):
    """Edges of one type, with the rows of their ends in the sample, and their places in the index."""

    ids: Tensor
    near: Tensor
    far: Tensor
    places: Tensor


class NeighborSampler:
    """Runs on the device of its index. A call's time depends on the sample's size, not on the graph's.

    Args:
        graph: The graph.
        num_neighbors: The edges to draw for each node in each hop, -1 for all; or such a list for each edge type.
        replace: Whether an edge can be drawn several times. Every node that has edges then gets the full number.
        weight_attr: A field of the edges, in proportion to which they are drawn.
        sample_direction: ``"forward"`` draws the edges that point at a node, ``"backward"`` those that leave it.
            Edges keep their direction in the sample.
        times: Those of the nodes or edges. They make the samples disjoint.
        temporal_strategy: ``"last"`` takes the latest edges instead of drawing them.
        disjoint: Whether each seed node gets a subgraph of its own.
        subgraph_type: ``"induced"`` takes all edges among the sampled nodes. ``"bidirectional"`` is up to the caller.
    """

    def __init__(
        self,
        graph: LargeGraph,
        num_neighbors: Any,
        replace: bool = False,
        weight_attr: Optional[str] = None,
        sample_direction: str = "forward",
        times: Optional[Times] = None,
        temporal_strategy: str = "uniform",
        disjoint: bool = False,
        subgraph_type: str = "directional",
    ) -> None:
        for (name, choices), given in zip(_CHOICES.items(), (sample_direction, temporal_strategy, subgraph_type)):
            if given not in choices:
                raise ValueError(f"{name} is {given!r}. Use one of {choices}.")
        self.graph = graph
        self.near = int(sample_direction == "forward")  # The row of edge_index from which edges are found.
        self.times = times
        self.takes_last = temporal_strategy == "last"
        self.disjoint = disjoint or times is not None
        self.subgraph_type = subgraph_type
        if self.takes_last and times is None:
            raise ValueError("temporal_strategy='last' needs times. Pass time_attr, or leave it out.")
        if times is not None and weight_attr is not None:
            raise ValueError("Got time_attr as well as weight_attr, which PyG cannot combine either. Pass one.")
        if self.disjoint and subgraph_type == "induced":
            raise ValueError(
                "As in PyG, subgraph_type='induced' goes with neither disjoint=True nor time_attr. Use 'directional' "
                "or 'bidirectional'."
            )
        self.adjacency = {kind: self._index(kind, graph.weights(kind, weight_attr)) for kind in graph.edge_index}
        self._set_fan_outs(num_neighbors, replace)

    def _index(self, kind: EdgeType, weight: Optional[Tensor]) -> Adjacency:
        (near, far), edges, time = self.ends(kind), self.graph.edge_index[kind], None
        if self.times is not None and kind in self.times.edges:
            time = self.times.edges[kind].to(edges.device)
        elif self.times is not None and far in self.times.nodes:
            time = at(self.times.nodes[far].to(edges.device), edges[1 - self.near])
        return Adjacency(edges[self.near], edges[1 - self.near], self.graph.num_nodes[near], weight, time)

    @property
    def device(self) -> torch.device:
        return next((adjacency.ptr.device for adjacency in self.adjacency.values()), self.graph.device)

    @property
    def index_bytes(self) -> int:
        return bytes_in([adjacency.index() for adjacency in self.adjacency.values()])

    def move_to(self, device: torch.device, room: float) -> None:
        """Sample on ``device`` from now on, if the index takes less than ``room`` bytes. The samples stay the same."""
        if self.index_bytes < room:
            for adjacency in self.adjacency.values():
                vars(adjacency).update({name: each.to(device) for name, each in adjacency.index().items()})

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

    def __call__(self, seed_nodes: Mapping[str, Tensor], random_seed: int, limits: Optional[Limits] = None) -> Sample:
        """The neighbourhood of ``seed_nodes``, which come first. ``random_seed`` settles every draw.

        A node's edges are drawn once, in the hop after the one that first reached it. The seed nodes must be distinct
        unless the sample is disjoint. Its ``batch`` then counts them through all types.
        """
        generator = torch.Generator().manual_seed(random_seed)
        device = self.device
        nothing = quickest(torch.zeros(0, dtype=torch.long, device=device))
        limits = limits and map_leaves(lambda each: each if each is None else quickest(each.to(device)), limits)
        nodes, count = dict.fromkeys(self.graph.num_nodes, _Nodes(nothing, nothing)), 0
        for kind, ids in seed_nodes.items():
            roots = count_up(count, count + len(ids), nothing) if self.disjoint else nothing
            nodes[kind], count = _Nodes(quickest(ids.to(device, torch.long)), roots), count + len(ids)
        hops: Dict[Kind, List[int]] = {kind: [len(each.ids)] for kind, each in nodes.items()}
        found: Dict[EdgeType, List[_Edges]] = {kind: [] for kind in self.adjacency}
        for hop in range(self.hops):
            for relation, edges in self._grow(nodes, hops, hop, generator, limits).items():
                found[relation].append(edges)
        if self.subgraph_type == "induced":
            for relation, adjacency in self.adjacency.items():
                near, far = self.ends(relation)
                among = edges_among(adjacency, nodes[near].ids, nodes[far].ids, self.graph.num_nodes[far])
                found[relation] = [_Edges(*among, nothing)]
        sample = Sample({kind: as_tensor(each.ids) for kind, each in nodes.items()}, {}, {})
        known: Dict[Tuple[Kind, str], Tensor] = {}
        for relation, parts in found.items():
            edge_ids, near_rows, far_rows, places = zip(*parts)
            sample.edges[relation] = as_tensor(joined(edge_ids))
            pairs = joined(far_rows + near_rows if self.near else near_rows + far_rows)
            sample.edge_index[relation] = as_tensor(pairs.reshape(2, len(pairs) // 2))
            hops[relation], times = list(map(len, edge_ids)), self.adjacency[relation].times
            if times is not None and self.times is not None and relation in self.times.edges:
                known[relation, self.times.key] = as_tensor(at(times, joined(places)))
        batch = {kind: as_tensor(each.roots) for kind, each in nodes.items()} if self.disjoint else None
        return sample._replace(batch=batch, hops=None if self.subgraph_type == "induced" else hops, known=known)

    def _grow(
        self,
        nodes: Dict[str, _Nodes],
        hops: Dict[Kind, List[int]],
        hop: int,
        generator: torch.Generator,
        limits: Optional[Limits],
    ) -> Dict[EdgeType, _Edges]:
        """Make one hop. Its nodes join ``nodes``, and their numbers ``hops``. Its edges are returned."""
        reached: Dict[str, Dict[EdgeType, _Nodes]] = {kind: {} for kind in nodes}
        drawn, rows, seeds = {}, {}, sum(hops[kind][0] for kind in nodes)
        for relation, adjacency in self.adjacency.items():
            near, far = self.ends(relation)
            done, fan_out = len(nodes[near].ids) - hops[near][-1], self.fan_outs[relation][hop]
            frontier = _Nodes(*(each[done:] for each in nodes[near]))
            owner = places = frontier.ids[:0]
            if fan_out and len(frontier.ids):
                owner, places = self._draw(relation, frontier, fan_out, generator, limits)
            roots = at(frontier.roots, owner) if self.disjoint else frontier.roots
            edges, others = adjacency.edges_at(places)
            reached[far][relation], drawn[relation] = _Nodes(others, roots), _Edges(edges, owner + done, others, places)
        for kind, parts in reached.items():
            known = nodes[kind]
            if not any(len(part.ids) for part in parts.values()):
                rows.update({relation: part.ids for relation, part in parts.items()})
                hops[kind].append(0)
                continue
            found = _Nodes(*map(joined, zip(known, *parts.values())))
            bound = self.graph.num_nodes[kind] * (seeds if self.disjoint else 1)
            numbers, firsts = number(self._keys(kind, found), bound)
            ends = list(itertools.accumulate(len(part.ids) for part in (known, *parts.values())))
            rows.update({relation: numbers[start:stop] for relation, start, stop in zip(parts, ends, ends[1:])})
            nodes[kind] = _Nodes(at(found.ids, firsts), at(found.roots, firsts) if self.disjoint else known.roots)
            hops[kind].append(len(firsts) - len(known.ids))
        return {relation: edges._replace(far=rows[relation]) for relation, edges in drawn.items()}

    def _keys(self, kind: str, nodes: _Nodes) -> Tensor:
        return nodes.roots * self.graph.num_nodes[kind] + nodes.ids if self.disjoint else nodes.ids

    def _draw(
        self, kind: EdgeType, frontier: _Nodes, fan_out: int, generator: torch.Generator, limits: Optional[Limits]
    ) -> Tuple[Tensor, Tensor]:
        """As ``Adjacency.draw``, from the edges that each node's subgraph may hold."""
        adjacency = self.adjacency[kind]
        (start, degree), hidden = adjacency.span(frontier.ids), None
        if limits is not None and adjacency.times is not None:
            degree = adjacency.count_until(start, degree, at(limits.until, frontier.roots))
        if limits is not None and kind in limits.hidden:
            hidden = self._hidden(kind, frontier, start, degree, limits)
            degree = degree - library(degree).bincount(hidden[0], minlength=len(degree))
        if self.takes_last and adjacency.times is not None and fan_out >= 0:
            older = (degree - fan_out) * (degree > fan_out)
            start, degree = start + older, degree - older
        owner, places = adjacency.draw(start, degree, fan_out, self.replace, generator)
        if hidden is None or not len(hidden[0]):
            return owner, places
        return owner, _skipping(owner, places, *hidden, len(adjacency.entries))

    def _hidden(
        self, kind: EdgeType, frontier: _Nodes, start: Tensor, degree: Tensor, limits: Limits
    ) -> Tuple[Tensor, Tensor]:
        """The positions in ``frontier`` and the places of the hidden edges in these spans, in ascending order."""
        adjacency, codes = self.adjacency[kind], []
        size = len(adjacency.entries) + 1
        for pairs in limits.hidden[kind]:
            ends = where(at(pairs[self.near], frontier.roots) == frontier.ids)
            roots, first, count = (at(each, ends) for each in (frontier.roots, start, degree))
            if self.times is not None and kind in self.times.edges and limits.since is not None:
                earlier = adjacency.count_until(first, count, at(limits.since, roots), inclusive=False)
                first, count = first + earlier, count - earlier
            owner, places = ranges(first, count)
            is_hidden = adjacency.edges_at(places)[1] == at(pairs[1 - self.near], at(roots, owner))
            codes.append((at(ends, owner) * size + places)[is_hidden])
        ordered = library(start).unique(joined(codes))
        return ordered // size, ordered % size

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


def _skipping(owner: Tensor, places: Tensor, hidden_owner: Tensor, hidden: Tensor, size: int) -> Tensor:
    """Turn ``places`` that were counted without their owner's ``hidden`` ones into true places, below ``size``."""
    search = library(places).searchsorted
    rank = count_up(0, len(hidden), hidden) - search(hidden_owner, hidden_owner)
    gaps, base = hidden_owner * size + hidden - rank, owner * size
    return places + search(gaps, base + places, side="right") - search(gaps, base)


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
