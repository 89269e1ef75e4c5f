"""Questions about a traced graph of torch operators."""

import operator
from typing import Any, Iterable, List, Set

from torch.fx import GraphModule, Node

from padlight import compat

_COPIES = ("alias", "detach", "clone")


def name_of(target: Any) -> str:
    """``add`` for ``aten.add_.Tensor``, and for every other form of it."""
    name = getattr(target, "__name__", "").split(".")[0]
    return name if name.endswith("__") else name.rstrip("_")


def inputs_of(module: GraphModule) -> List[Node]:
    return [node for node in module.graph.nodes if node.op == "placeholder"]


def outputs_of(module: GraphModule) -> List[Node]:
    return list(next(iter(reversed(module.graph.nodes))).args[0])


def source_of(node: Any) -> Node:
    """The node that ``node`` is a plain copy of."""
    while name_of(node.target) in _COPIES:
        node = node.args[0]
    return node


def written_by(node: Node) -> List[Node]:
    """What ``node`` changes in place: its first argument, and each tensor that this is a view or a later state of."""
    changed: List[Any] = []
    target: Any = node.args[0] if compat.writes_in_place(node.target) else None
    while isinstance(target, Node):
        changed.append(target)
        is_view = target.target is operator.getitem or getattr(target.target, "is_view", False)
        target = target.args[0] if is_view or compat.writes_in_place(target.target) else None
    return changed


def ancestors(nodes: Iterable[Node]) -> Set[Node]:
    """The nodes themselves, and all that they are computed from."""
    found: Set[Node] = set()
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if node not in found:
            found.add(node)
            waiting += node.all_input_nodes
    return found
