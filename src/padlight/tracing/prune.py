"""Removing dead operators from a traced graph, in which tensors may share memory and be changed in place."""

import operator
from typing import Container, Dict, Set

import torch
from torch.fx import Graph, Node

from padlight import compat
from padlight.tracing.fx_queries import is_random, is_view, name_of, targets_of

_SOURCES = ("placeholder", "get_attr")


def prune(graph: Graph, dropped: Container[Node] = ()) -> None:
    """Keep what the outputs need, and what changes an input.

    Random draws stay too, unless they are among the ``dropped``, as dropping one would shift all later ones.
    ``Graph.eliminate_dead_code`` will not do: it misses a write through a view, or on torch 2.0 any write.
    """
    owner = memory_owners(graph)
    read = {node for node in graph.nodes if node.op in _SOURCES}
    for node in filter(_may_alias_unseen, graph.nodes):
        read.update(owner[other] for other in (node, *node.all_input_nodes, *node.users))
    for node in reversed(list(graph.nodes)):
        is_kept = _has_effect(node) and node not in dropped
        if node.users or is_kept or any(owner[target] in read for target in targets_of(node)):
            read.update(owner[source] for source in node.all_input_nodes)
        else:
            graph.erase_node(node)


def drop_aliases(graph: Graph) -> None:
    """Remove ``detach`` and ``alias``, which mean nothing without autograd, so that one tensor has one node."""
    owner = memory_owners(graph)
    reshaped = reshaped_in_place(graph)
    for node in list(graph.nodes):
        if is_alias(node) and owner[node] not in reshaped:
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)


def is_alias(node: Node) -> bool:
    return node.target in (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


def memory_owners(graph: Graph) -> Dict[Node, Node]:
    """For each node, the first one that has its memory."""
    owner: Dict[Node, Node] = {}
    for node in graph.nodes:
        shared = node.all_input_nodes[:1] if is_view(node) else []
        if compat.results_written(node.target) == [True]:
            shared = targets_of(node)[:1]
        owner[node] = owner[shared[0]] if shared else node
    return owner


def following_draws(graph: Graph) -> Set[Node]:
    """The nodes whose values may depend on random numbers."""
    owner = memory_owners(graph)
    found: Set[Node] = set()
    for node in graph.nodes:
        if is_random(node.target, node.args, node.kwargs) or any(owner[x] in found for x in node.all_input_nodes):
            found.update(owner[each] for each in (node, *targets_of(node)))
    return {node for node in graph.nodes if owner[node] in found}


def reshaped_in_place(graph: Graph) -> Set[Node]:
    """The owners of memory on which an operator like ``squeeze_`` changes one tensor's shape and not its aliases'."""
    owner = memory_owners(graph)
    return {owner[node] for node in graph.nodes if torch.Tag.inplace_view in getattr(node.target, "tags", ())}


def _may_alias_unseen(node: Node) -> bool:
    if node.op != "call_function" or node.target is operator.getitem:
        return False
    is_foreign = getattr(node.target, "namespace", None) != "aten"
    return is_foreign or name_of(node.target) == "set" or sum(compat.results_written(node.target)) > 1


def _has_effect(node: Node) -> bool:
    if node.op in ("placeholder", "output"):
        return True
    if node.op == "get_attr" or node.target is operator.getitem:
        return False
    is_assertion = not compat.results_written(node.target) and not compat.writes_in_place(node.target)
    return is_assertion or _may_alias_unseen(node) or is_random(node.target, node.args, node.kwargs)
