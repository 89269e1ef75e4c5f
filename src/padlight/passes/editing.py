"""Adding nodes to a forward graph by writing plain torch code."""

import operator
from typing import Any, Callable, Dict, Optional, Sequence, Set, Tuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from padlight import compat
from padlight.lowering.tensor import map_arguments

aten = torch.ops.aten
# An edit may change a tensor's layout, after which `view` could fail.
ANY_LAYOUT = dict.fromkeys((aten.view.default, aten._unsafe_view.default), aten.reshape.default)


def insert(before: Node, function: Callable[..., object], /, *args: object, **kwargs: object) -> Any:
    """Add what ``function`` computes from its arguments to the graph, and return the nodes of its result.

    It gets a tensor without values for each node among the arguments. The new nodes have the origin of ``before``.
    """
    mode = _Inserting(before)
    with compat.without_values(), before.graph.inserting_before(before):
        args, kwargs = map_arguments(lambda x: mode.blank(x) if isinstance(x, Node) else x, (args, kwargs))
        with mode:
            return map_arguments(mode.node_of, function(*args, **kwargs))


def replace(node: Node, function: Callable[..., object]) -> bool:
    """Compute ``node`` by ``function``, which gets its arguments. False if that declines, by returning None."""
    found = insert(node, function, *node.args, **node.kwargs)
    if found is None or found is NotImplemented:
        return False
    pairs = [(node, found)] if isinstance(found, Node) else [(part, found[part.args[1]]) for part in node.users]
    for old, new in pairs:
        if old.users:
            wanted, made = old.meta["val"], new.meta["val"]
            assert made.shape == wanted.shape, f"The replacement of {node.target} has another shape."
            old.replace_all_uses_with(new if made.dtype == wanted.dtype else insert(node, Tensor.to, new, wanted.dtype))
        if old is not node:
            node.graph.erase_node(old)
    node.graph.erase_node(node)
    return True


def put_in_order(graph: Graph) -> None:
    """Move each node that is read before it is computed to just before its first reader."""
    placed: Set[Node] = set()
    for node in list(graph.nodes):
        waiting = [node]
        while waiting:
            missing = [each for each in waiting[-1].all_input_nodes if each not in placed]
            if missing:
                waiting += missing[::-1]
            elif (ready := waiting.pop()) not in placed:
                placed.add(ready)
                if ready is not node:
                    node.prepend(ready)


def blank_for(node: Node) -> Tensor:
    """A size may be a node too, and stands for itself."""
    value = node.meta["val"]
    return torch.empty(value.shape, dtype=value.dtype, device=value.device) if isinstance(value, Tensor) else value


def is_discrete(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point() and not value.is_complex()


class _Inserting(compat.OperatorMode):
    """Makes a node of each operator that runs."""

    def __init__(self, before: Node) -> None:
        super().__init__()
        self.graph = before.graph
        self.meta: Dict[str, object] = {key: before.meta[key] for key in ("origin", "stage") if key in before.meta}
        self.nodes: Dict[int, Tuple[Tensor, Node]] = {}  # The tensors are held so that their ids stay theirs.

    def blank(self, node: Node) -> Tensor:
        tensor = blank_for(node)
        self.nodes[id(tensor)] = tensor, node
        return tensor

    def node_of(self, value: object) -> object:
        return self.nodes[id(value)][1] if isinstance(value, Tensor) else value

    def __torch_dispatch__(
        self, func: compat.Operator, types: object, args: Sequence[Any] = (), kwargs: Optional[Dict[str, Any]] = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if func.namespace != "prim":
            given = map_arguments(self.node_of, (tuple(args), kwargs or {}))
            self._note(self.graph.call_function(ANY_LAYOUT.get(func, func), *given), result)
        return result

    def _note(self, node: Node, value: object) -> None:
        node.meta.update(self.meta, val=value)
        if isinstance(value, Tensor):
            self.nodes[id(value)] = value, node
        elif isinstance(value, (list, tuple)):
            for position, part in enumerate(value):
                self._note(self.graph.call_function(operator.getitem, (node, position)), part)
