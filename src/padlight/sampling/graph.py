"""One large graph as node types and edge types. A homogeneous graph has one of each."""

import copy
from functools import lru_cache
from typing import Any, Dict, List, Mapping, NamedTuple, Optional, Tuple, Union

import numpy as np
import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import BaseStorage

from padlight.batching.planning.snapshot import peek
from padlight.batching.schema.field_names import typed_name
from padlight.sampling.stores import Stored, from_stores, is_pair_of_stores, whole

EdgeType = Tuple[str, str, str]
Kind = Union[str, EdgeType]
NODE, EDGE = "node", ("node", "to", "node")
_typed_name = lru_cache(1 << 12, typed=True)(typed_name)  # Each step asks for dozens of names.


class Sample(NamedTuple):
    """A subgraph. ``edge_index`` counts within ``nodes``; ``nodes`` and ``edges`` hold ids in the whole graph.

    Attributes:
        edges: It lacks a type whose edges are not those of the graph.
        batch: If each seed has a subgraph of its own, the seed of each node.
        hops: By node and edge type, the rows that each hop has added, if the rows are in that order.
        known: By type and name, the rows of a field that the sampler had at hand, which spares a slow read.
    """

    nodes: Dict[str, Tensor]
    edges: Dict[EdgeType, Tensor]
    edge_index: Dict[EdgeType, Tensor]
    batch: Optional[Dict[str, Tensor]] = None
    hops: Optional[Dict[Kind, List[int]]] = None
    known: Optional[Dict[Tuple[Kind, str], Tensor]] = None


class LargeGraph:
    """A checked view of ``data``, a ``Data`` or ``HeteroData``.

    Attributes:
        num_edges: By type, the edges of ``data``.
        kept: For a type whose ``edge_index`` here lacks some of those, the id in ``data`` of each edge that it has.
    """

    def __init__(self, data: Union[Data, HeteroData]) -> None:
        self.data = data
        self.is_hetero = isinstance(data, HeteroData)
        self.node_stores: Dict[str, BaseStorage] = dict(data.node_items()) if self.is_hetero else {NODE: data.stores[0]}
        self.edge_stores: Dict[EdgeType, BaseStorage] = (
            dict(data.edge_items()) if self.is_hetero else {EDGE: data.stores[0]}
        )
        self.num_nodes = {kind: self._count_nodes(kind) for kind in self.node_stores}
        self.edge_index = {kind: self._edges(kind) for kind in self.edge_stores}
        self.device = next((edges.device for edges in self.edge_index.values()), torch.device("cpu"))
        self.num_edges = {kind: edges.size(1) for kind, edges in self.edge_index.items()}
        self.kept: Dict[EdgeType, Tensor] = {}

    def keeping(self, kept: Mapping[EdgeType, Tensor]) -> "LargeGraph":
        """A view with only these edges of their types. No field is copied."""
        graph = copy.copy(self)
        graph.kept = {kind: ids.to(self.device) for kind, ids in kept.items()}
        graph.edge_index = {**self.edge_index, **{k: self.edge_index[k][:, ids] for k, ids in graph.kept.items()}}
        return graph

    def of_kept(self, kind: EdgeType, edges: Tensor) -> Tensor:
        """The ids in ``data`` of these places in ``edge_index``."""
        return self.kept[kind][edges.to(self.device)] if kind in self.kept else edges

    def name(self, kind: Any) -> str:
        """Return how messages refer to the store of a node or edge type."""
        return f"data[{kind!r}]" if self.is_hetero else "data"

    def node_type(self, kind: Any, argument: str) -> str:
        if not self.is_hetero or not isinstance(kind, str) or kind not in self.num_nodes:
            known = f"the node types are {list(self.num_nodes)}" if self.is_hetero else "the graph has no types"
            raise ValueError(f"{argument} names the node type {kind!r}, but {known}.")
        return kind

    def edge_type(self, kind: Any, argument: str) -> EdgeType:
        """``kind`` may be a triple, or a relation's name or a pair of node types that fits one triple only."""
        given = tuple(kind) if isinstance(kind, list) else kind
        found = [full for full in self.edge_index if given in (full, full[1], full[::2], "__".join(full))]
        if not self.is_hetero or len(found) != 1:
            known = f"the edge types are {list(self.edge_index)}" if self.is_hetero else "the graph has no types"
            raise ValueError(f"{argument} names the edge type {kind!r}, but {known}.")
        return found[0]

    def check_ids(self, ids: Tensor, kind: str, what: str) -> None:
        for found in map(int, (ids.min(), ids.max()) if ids.numel() else ()):
            if not 0 <= found < self.num_nodes[kind]:
                raise ValueError(
                    f"{what} has the node {found}, but {self.name(kind)} has {self.num_nodes[kind]} nodes, numbered "
                    "from 0. Correct the ids, or set num_nodes if nodes without features are meant."
                )

    def weights(self, kind: EdgeType, key: Optional[str]) -> Optional[Tensor]:
        """None for an edge type without the field, whose edges are all drawn alike."""
        if key is not None and not any(key in store for store in self.edge_stores.values()):
            raise ValueError(f"weight_attr={key!r} is not a field of the edges. They have {sorted(self.data.keys())}.")
        if key is None or key not in self.edge_stores[kind]:
            return None
        weight = torch.as_tensor(whole(self.edge_stores[kind][key]), device=self.device)
        count = self.num_edges[kind]
        if weight.shape not in ((count,), (count, 1)):
            raise ValueError(
                f"{self.name(kind)}.{key} has shape {list(weight.shape)}, but weight_attr needs one number for each "
                f"of the {count} edges."
            )
        if count and not 0 <= float(weight.min()) <= float(weight.max()) < float("inf"):
            raise ValueError(
                f"{self.name(kind)}.{key} runs from {float(weight.min())} to {float(weight.max())}, but weight_attr "
                "needs finite weights that are not negative."
            )
        return weight.detach().reshape(count)[self.kept.get(kind, slice(None))]

    def _count_nodes(self, kind: str) -> int:
        count = self.node_stores[kind].num_nodes
        if count is None:
            raise ValueError(f"The number of nodes in {self.name(kind)} is unknown. Give it x, or set its num_nodes.")
        return int(count)

    def _edges(self, kind: EdgeType) -> Tensor:
        edges, what = self.edge_stores[kind].get("edge_index"), f"{self.name(kind)}.edge_index"
        if not is_pairs(edges):
            raise ValueError(f"{what} is {describe(edges)}. It must be an integer tensor of shape [2, num_edges].")
        edges = edges.as_tensor() if isinstance(edges, EdgeIndex) else edges
        for ends, end in zip(edges, kind[::2]):
            self.check_ids(ends, self.node_type(end, what) if self.is_hetero else end, what)
        return edges


def axis_name(graph: LargeGraph, level: str, kind: Any) -> str:
    """What a batch calls this level, or field, of the type ``kind``."""
    return _typed_name(kind, level) if graph.is_hetero else level


def is_named_reverse(kind: EdgeType, other: EdgeType) -> bool:
    """Whether one of the two has the name that ``ToUndirected`` gives to the reverse of the other."""
    return other[::2] == kind[::-2] and (other[1] == f"rev_{kind[1]}" or kind[1] == f"rev_{other[1]}")


def is_pairs(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.int64, torch.int32) and value.shape[:-1] == (2,)


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    if isinstance(value, (np.ndarray, Stored)):
        return f"an array of shape {list(value.shape)}"
    return "missing" if value is None else f"a {type(value).__name__}"


def only_graph(data: Any) -> Union[Data, HeteroData]:
    """The graph itself, that of a dataset of one, or that of two stores."""
    if isinstance(data, (Data, HeteroData)):
        return data
    if is_pair_of_stores(data):
        return from_stores(*data)
    is_dataset = hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, (str, dict))
    graph = peek("data", data, lambda: data[0]) if is_dataset and len(data) else None
    if not isinstance(graph, (Data, HeteroData)):
        raise TypeError(f"data is {describe(data)}. Pass a Data, a HeteroData, or a dataset that holds one of them.")
    if len(data) > 1:
        raise ValueError(f"data holds {len(data)} graphs. Pass one, or use PaddedDataModule for a dataset of many.")
    return graph
