"""The times of a graph's nodes or edges, and of the seeds."""

import itertools
from typing import Dict, List, Mapping, NamedTuple, Optional, Union

import numpy as np
import torch
from torch import Tensor

from padlight.sampling.graph import EdgeType, Kind, LargeGraph, describe, is_named_reverse
from padlight.sampling.held_out import is_among
from padlight.sampling.splits import tensor_or_field

GivenTimes = Union[str, List[int], List[float], Tensor, None]


class Times(NamedTuple):
    """The field ``key`` on the host, for the types that have it. A type without it exists at every time."""

    key: str
    nodes: Dict[str, Tensor]
    edges: Dict[EdgeType, Tensor]

    @property
    def are_floats(self) -> bool:
        return any(each.is_floating_point() for each in (*self.nodes.values(), *self.edges.values()))


def graph_times(graph: LargeGraph, key: str, levels: Mapping[object, str]) -> Times:
    """Read ``time_attr``, which either nodes or edges have."""
    times = Times(key, {}, {})
    for kind, store in graph.node_stores.items():
        if key in store and (graph.is_hetero or _is_of_nodes(graph, key, levels)):
            values = _read(graph, kind, key, "time_attr")
            times.nodes[kind] = _checked(values, f"{graph.name(kind)}.{key}", graph.num_nodes[kind], "nodes")
    for relation, store in graph.edge_stores.items():
        if key in store and (graph.is_hetero or not times.nodes):
            values = _read(graph, relation, key, "time_attr")
            rows = "edges" if graph.is_hetero else f"edges, or for each of the {graph.data.num_nodes} nodes"
            times.edges[relation] = _checked(values, f"{graph.name(relation)}.{key}", graph.num_edges[relation], rows)
    if bool(times.nodes) == bool(times.edges):
        raise ValueError(
            f"time_attr={key!r} is a field of {'both nodes and' if times.nodes else 'neither nodes nor'} edges. Name "
            f"one that either has. The fields are {sorted(graph.data.keys())}."
        )
    if len({each.is_floating_point() for each in (*times.nodes.values(), *times.edges.values())}) > 1:
        raise TypeError(f"time_attr={key!r} holds integers in some types and floats in others. Give all one dtype.")
    for timed, other in itertools.product(times.edges, graph.edge_index):
        if other not in times.edges and _is_reverse(graph, timed, other):
            raise ValueError(
                f"{graph.name(timed)} has {key!r}, but its reverse {other} has not, and would show every seed the "
                "future. Give it the same times."
            )
    return times


def seed_times(
    graph: LargeGraph, times: Optional[Times], kind: Kind, given: GivenTimes, name: str, ids: Tensor
) -> Tensor:
    """Read the argument ``name``, with a time for each of ``ids``. It may also name a field of the seed nodes."""
    values = _read(graph, kind, given, name)
    if isinstance(given, str) and isinstance(kind, str) and values.shape[:1] == (graph.num_nodes[kind],):
        values = values[ids]
    if times is not None and values.is_floating_point() != times.are_floats:
        raise TypeError(
            f"{name} is {describe(values)}, but time_attr={times.key!r} holds "
            f"{'floats' if times.are_floats else 'integers'}, and rounding could let a seed see the future. Give both "
            "one dtype."
        )
    return _checked(values, name, len(ids), "seeds")


def lacking_times(times: Times, split: str, seeds: str) -> str:
    return f"With time_attr={times.key!r}, each of {seeds} needs a time up to which it sees. Pass input_{split}_time."


def _read(graph: LargeGraph, kind: Kind, given: GivenTimes, name: str) -> Tensor:
    """In a dtype that torch can sort and compare, and with nothing rounded, as torch would a list of floats."""
    store = graph.node_stores[kind] if isinstance(kind, str) else graph.edge_stores[kind]
    held = store.get(given) if isinstance(given, str) else given
    values = tensor_or_field(graph, kind, store, np.asarray(held) if isinstance(held, (list, tuple)) else given, name)
    if values.dtype in (torch.float16, torch.bfloat16):
        return values.float()
    if "uint" in str(values.dtype) and ((values := values.long()) < 0).any():
        raise ValueError(f"{name} holds a time of 2**63 or more. Give it smaller ones.")
    return values


def _is_reverse(graph: LargeGraph, kind: EdgeType, other: EdgeType) -> bool:
    """Whether ``other`` is named as the reverse of ``kind``, or has nothing but its edges, turned round."""
    edges = graph.edge_index[other]
    if is_named_reverse(kind, other):
        return True
    is_alike = other[::2] == kind[::-2] and 0 < edges.size(1) == graph.num_edges[kind]
    return is_alike and bool(is_among(graph, kind, edges.flip(0), graph.edge_index[kind]).all())


def _is_of_nodes(graph: LargeGraph, key: str, levels: Mapping[object, str]) -> bool:
    """Where the sizes leave it open, ``levels`` decides, and then the name, as in PyG."""
    rows = np.shape(graph.data[key])[:1]
    (nodes,), (edges,) = graph.num_nodes.values(), graph.num_edges.values()
    return rows == (nodes,) and (nodes != edges or levels.get(key, "edge" if "edge" in key else "node") == "node")


def _checked(values: Tensor, name: str, count: int, rows: str) -> Tensor:
    if values.shape not in ((count,), (count, 1)) or values.dtype == torch.bool or values.is_complex():
        raise ValueError(f"{name} is {describe(values)}, but needs a time for each of the {count} {rows}.")
    if values.is_floating_point() and values.isnan().any():
        raise ValueError(f"{name} holds NaN, which is neither early nor late. Give every row a time.")
    return values.reshape(count)
