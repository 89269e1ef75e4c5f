"""A pass that leaves each tensor with one value, so that later ones need not know which tensors share memory."""

import functools
import operator
from typing import Any, Dict, List, Tuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from padlight import compat
from padlight.passes.editing import ANY_LAYOUT, aten, insert
from padlight.passes.patterns import following_weights
from padlight.tracing.forward import refuse
from padlight.tracing.fx_queries import is_random, is_view, name_of, statistics_tracked_by, targets_of
from padlight.tracing.prune import is_alias, prune

_FOREACH = "_foreach_"


def remove_writes(module: GraphModule) -> None:
    """Compute a new tensor for each write in place.

    Two kinds stay: a random draw into a tensor that is made for it, and at the very end a ``copy_`` into each input
    that has changed.
    """
    graph, memory = module.graph, _Memory()
    prune(graph)
    for node in [node for node in graph.nodes if name_of(node.target).startswith(_FOREACH) and targets_of(node)]:
        insert(node, _one_by_one, name_of(node.target)[len(_FOREACH) :], *node.args, **node.kwargs)
        graph.erase_node(node)
    for node in list(graph.nodes):
        if torch.Tag.inplace_view in getattr(node.target, "tags", ()):
            node.target = _as_view(node)
        targets, sources = targets_of(node), node.all_input_nodes
        node.args, node.kwargs = map_arg((node.args, node.kwargs), functools.partial(memory.read, node))
        if statistics_tracked_by(node):
            for target, value in zip(targets, _new_statistics(node)):
                memory.write(node, target, value)
        elif targets:
            if len(targets) > 1 or compat.results_written(node.target) != [True] or compat.foreign_name(node.target):
                refuse(node, f"calls {name_of(node.target)}, which changes its arguments", "Compute new tensors.")
            value = insert(node, _result_of, node.target, targets_of(node)[0], *node.args, **node.kwargs)
            memory.write(node, targets[0], value)
            node.replace_all_uses_with(targets[0])
            graph.erase_node(node)
        elif node.target is operator.getitem:
            memory.bases.update({node: memory.bases[sources[0]]} if sources[0] in memory.bases else {})
        elif is_view(node) and "unsafe" not in name_of(node.target):  # Nothing reads the base of an unsafe view again.
            memory.bases[node] = sources[0]
            memory.views[node, node.args[0]] = node
        node.target = ANY_LAYOUT.get(node.target, node.target)
    for target, value in memory.latest.items():
        if target.op == "placeholder":
            insert(next(iter(reversed(graph.nodes))), aten.copy_.default, target, value)
    prune(graph)


class _Memory:
    """Which node has the present values of each tensor of the original graph."""

    def __init__(self) -> None:
        self.bases: Dict[Node, Node] = {}
        self.latest: Dict[Node, Node] = {}  # For each tensor that is no view, and has been written.
        self.views: Dict[Tuple[Node, Node], Node] = {}  # By the view, and the node that has the values of its base.

    def read(self, reader: Node, node: Node) -> Node:
        if node not in self.bases or not isinstance(node.meta["val"], Tensor):
            return self.latest.get(node, node)
        base = self.read(reader, self.bases[node])
        if (node, base) not in self.views:
            is_current = node.target is operator.getitem and (node.args[0], base) in self.views
            self.views[node, base] = node if is_current else insert(reader, functools.partial(_view, node), base)
        return self.views[node, base]

    def write(self, writer: Node, target: Node, value: Node) -> None:
        if target not in self.bases:
            self.latest[target] = value
            return
        old = self.read(writer, self.bases[target])
        new = insert(writer, functools.partial(_written_through, target), old, value)
        if name_of(target.target) == "detach" and old in following_weights(old.graph, differentiably=True):
            if self.bases[target].op != "placeholder":  # Unlike a weight, it may be infinite.
                problem = "changes a tensor under no_grad or through detach(), although it has a gradient"
                refuse(writer, problem, "Use x + (new - x).detach().")
            new = insert(writer, lambda old, new: new + (old - old.detach()), old, new)
        self.views[target, new] = value
        self.write(writer, self.bases[target], new)


def _one_by_one(name: str, targets: List[Tensor], *args: object, **kwargs: object) -> None:
    for place, target in enumerate(targets):
        getattr(target, f"{name}_")(*(arg[place] if isinstance(arg, list) else arg for arg in args), **kwargs)


def _as_view(node: Node) -> compat.Operator:
    """``squeeze`` for ``squeeze_``, and so on. The trace reads the result of such an operator, not its argument."""
    name, overload = name_of(node.target), str(node.target).rpartition(".")[2]
    if name not in ("squeeze", "unsqueeze", "t", "transpose"):
        refuse(node, f"calls {name}_, which changes a tensor's memory", "Compute a new tensor.")
    return getattr(getattr(aten, name), "int" if name == "transpose" else overload)


def _view(node: Any, base: Tensor) -> Any:
    """The view that ``node`` takes, of another ``base``."""
    if node.target is operator.getitem:
        return _view(node.args[0], base)[node.args[1]]
    return node.target(base, *node.args[1:], **node.kwargs)


def _written_through(view: Node, base: Tensor, values: Tensor) -> Tensor:
    if is_alias(view):
        return _view(view, values)
    places = _view(view, torch.arange(base.numel(), device=base.device).view(base.shape))
    return base.flatten().scatter(0, places.flatten(), values.flatten()).view(base.shape)


def _result_of(write: compat.Operator, target: Tensor, /, *args: Any, **kwargs: object) -> Tensor:
    """What ``write(*args, **kwargs)`` would leave in ``target``."""
    name, written = name_of(write), compat.written_arguments(write)
    kwargs = {key: value for key, value in kwargs.items() if key not in written}
    if is_random(write, args, kwargs) and written == ["self"]:
        return write(torch.zeros(target.shape, dtype=target.dtype, device=target.device), *args[1:], **kwargs)
    if name in ("copy", "fill", "zero"):
        value = args[1] if args[1:] else 0
        result = value.clone() if isinstance(value, Tensor) else torch.full_like(target, value)
    else:
        result = getattr(aten, name.replace("__i", "__"))(*args, **kwargs)
    result = result.to(target.device, target.dtype)
    return result if result.shape == target.shape else result.expand(target.shape)


def _new_statistics(norm: Node) -> Tuple[Node, Node]:
    """Take the running statistics away from a BatchNorm that updates them, and return their next values."""

    def blended(x: Tensor, mean: Tensor, variance: Tensor, momentum: float) -> Tuple[Tensor, ...]:
        x, axes = x.detach().to(torch.promote_types(x.dtype, torch.float32)), [0, *range(2, x.dim())]
        pairs = (mean, x.mean(axes)), (variance, x.var(axes))
        return tuple((old * (1 - momentum) + new * momentum).to(old.dtype) for old, new in pairs)

    x, weight, bias, mean, variance, training, momentum, eps = norm.args
    norm.target, norm.args = aten.native_batch_norm.default, (x, weight, bias, None, None, training, momentum, eps)
    return insert(norm, blended, x, mean, variance, momentum)
