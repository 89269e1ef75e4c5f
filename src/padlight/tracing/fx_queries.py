"""Questions about torch's operators, and about a traced graph of them."""

import operator
from typing import Any, Callable, List, Mapping, Optional, Sequence, Set

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from padlight import compat

_COPIES = ("alias", "detach", "clone")


def name_of(target: object) -> str:
    """``add`` for ``aten.add_.Tensor``, and for every other form of it."""
    if compat.foreign_name(target):
        return str(target)  # In full, so that an operator of the user's does not pass for one of torch's.
    name = getattr(target, "__name__", "").split(".")[0]
    return name if name.endswith("__") else name.rstrip("_")


def reads_shape_only(name: str) -> bool:
    return name.endswith("_like") or name.startswith("new_")


def is_random(operator: object, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Attention is tagged as random whether or not it has dropout, and so is its gradient."""
    if torch.Tag.nondeterministic_seeded not in getattr(operator, "tags", ()) or "backward" in name_of(operator):
        return False
    return bool(compat.named_arguments(operator, args, kwargs).get("dropout_p", True))


def inputs_of(module: GraphModule) -> List[Node]:
    return [node for node in module.graph.nodes if node.op == "placeholder"]


def outputs_of(module: GraphModule) -> List[Node]:
    return list(next(iter(reversed(module.graph.nodes))).args[0])


def evaluate(module: GraphModule, node: Node, value_of: Callable[[Node], Any]) -> Any:
    """Compute a node that is neither an input nor the output, given the values of earlier ones."""
    if isinstance(node.target, str):
        return getattr(module, node.target)
    return node.target(*map_arg(node.args, value_of), **map_arg(node.kwargs, value_of))


def is_view(node: Node) -> bool:
    if not node.all_input_nodes:
        return False  # Autograd takes the conjugate of a number with the operator that makes a view of a tensor.
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    # The "unsafe" views hide from autograd that they are.
    is_hidden = name_of(node.target).lstrip("_") in ("unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
    return is_hidden or (getattr(node.target, "is_view", False) and not compat.writes_in_place(node.target))


def targets_of(node: Node) -> List[Node]:
    """The arguments that ``node`` writes to, wherever they stand: first, as ``out``, or in a list."""
    declared = compat.written_arguments(node.target) if compat.writes_in_place(node.target) else []
    return _nodes_given_as(declared, node) + statistics_tracked_by(node)


def statistics_tracked_by(node: Node) -> List[Node]:
    """Stock BatchNorm updates its running statistics, although its operator does not declare that."""
    is_norm = "batch_norm" in name_of(node.target)
    is_training = is_norm and compat.named_arguments(node.target, node.args, node.kwargs).get("training")
    return _nodes_given_as(["running_mean", "running_var"] if is_training else [], node)


def _nodes_given_as(names: List[str], node: Node) -> List[Node]:
    found: List[Node] = []
    if names:
        arguments = compat.named_arguments(node.target, node.args, node.kwargs)
        map_arg([arguments.get(name) for name in names], found.append)
    return found


def written_by(node: Node) -> Set[Node]:
    """What ``node`` changes in place: its targets, and each tensor that one is a view or a later state of."""
    changed: Set[Node] = set()
    waiting = targets_of(node)
    while waiting:
        target = waiting.pop()
        if target not in changed:
            changed.add(target)
            if target.target is operator.getitem or is_view(target):
                waiting.append(target.all_input_nodes[0])
            elif compat.writes_in_place(target.target):
                waiting += targets_of(target)
    return changed


def written_in(module: GraphModule) -> Set[Node]:
    """That includes the result of a write in place, if a later one changes the same tensor through another view."""
    changed: Set[Node] = set()
    for node in reversed(module.graph.nodes):
        targets = written_by(node)
        changed |= {node, *targets} if compat.writes_in_place(node.target) and targets & changed else targets
    return changed


def copied_input(node: Node, changed: Set[Node]) -> Optional[Node]:
    """The input that ``node`` is an unchanged copy of."""
    while node not in changed and name_of(node.target) in _COPIES:
        node = node.all_input_nodes[0]
    return node if node.op == "placeholder" and node not in changed else None
