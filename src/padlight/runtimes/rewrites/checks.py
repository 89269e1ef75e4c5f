"""Torch's checks of indices, which Inductor's code would leave out or end the process for.

A user's index has been checked and clamped by its rule. What is left are those that rules compute, and those of
operators that have no rule.
"""

from typing import Any, Callable, Dict, Hashable, List, Sequence, Tuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import Argument, map_arg

from padlight import compat
from padlight.passes.editing import blank_for
from padlight.runtimes.rewrites.segments import viewed
from padlight.tracing.fx_queries import name_of, outputs_of, written_in

aten = torch.ops.aten
Failure = Tuple[type, str]
# These take a tensor, a dimension and an index. Inductor lets the first few count a negative index from the end.
_WRAPPING = ("index_select", "index_add", "index_copy", "index_reduce")
_ALONG_A_DIMENSION = (*_WRAPPING, "gather", "scatter", "scatter_add", "scatter_reduce")
_WITH_LABELS = {"nll_loss_forward": (0, 1, 4), "nll_loss_backward": (1, 2, 5)}  # Scores, labels and `ignore_index`.
_PROBABILITIES = "binary_cross_entropy got a prediction or a target that is not between 0 and 1."


def keep_checks(module: GraphModule, on_cpu: bool) -> List[Failure]:
    """On a GPU, a bad value fails an assertion on the device, as in torch's own kernels.

    On a CPU, an error in a loop on several threads cannot be caught. So indices are forced into range, and a last
    output has a flag for each of the failures that are returned.
    """
    checks = _Checks(module, on_cpu)
    for node in list(module.graph.nodes):
        if getattr(node.target, "namespace", None) == "aten":
            with module.graph.inserting_before(node):
                checks.add(node)
    output = next(iter(reversed(module.graph.nodes)))
    if checks.flags:
        with module.graph.inserting_before(output):
            output.args = ([*outputs_of(module), checks.call(aten.stack.default, list(checks.flags))],)
    return list(checks.flags.values())


def raising(step: Callable[..., Sequence[Tensor]], failures: List[Failure]) -> Callable[..., Sequence[Tensor]]:
    """What ``step`` did before ``keep_checks``."""

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        *outputs, last = step(*inputs)
        flags = last.tolist()
        if True in flags:
            kind, message = failures[flags.index(True)]
            raise kind(f"{message} Run without the static strategy to see where.")
        return outputs

    return run if failures else step


class _Checks:
    def __init__(self, module: GraphModule, on_cpu: bool) -> None:
        self.graph, self.changed, self.on_cpu = module.graph, written_in(module), on_cpu
        self.flags: Dict[Node, Failure] = {}
        self.checked: Dict[Hashable, Node] = {}

    def add(self, node: Any) -> None:
        name, args = name_of(node.target), node.args
        if name == "binary_cross_entropy":
            for value in args[:2]:
                self._fail_if(self._differs(value, 0, 1)[1], RuntimeError, _PROBABILITIES)
        elif name == "embedding":
            node.update_arg(1, self._index(args[1], 0, _size(args[0], 0)))
        elif name == "embedding_dense_backward" and self.on_cpu:
            node.update_arg(1, self._index(args[1], 0, args[2]))
        elif name in (_ALONG_A_DIMENSION if self.on_cpu else _WRAPPING):
            node.update_arg(2, self._index(args[2], 0, _size(args[0], args[1])))
        elif name in ("index", "index_put") and self.on_cpu:
            sizes = args[0].meta["val"].shape
            if all(each is None or each.meta["val"].dtype != torch.bool for each in args[1]):
                node.update_arg(1, [each and self._index(each, -size, size) for each, size in zip(args[1], sizes)])
        elif name in _WITH_LABELS and self.on_cpu:
            scores, place, ignored = _WITH_LABELS[name]
            is_ignored = self.call(aten.eq.Scalar, args[place], args[ignored])
            counted = self.call(aten.masked_fill.Scalar, args[place], is_ignored, 0)
            counted = self._index(counted, 0, _size(args[scores], -1))
            node.update_arg(place, self.call(aten.where.self, is_ignored, args[place], counted))

    def call(self, target: Callable[..., object], *args: Argument) -> Node:
        node = self.graph.call_function(target, args)
        with compat.without_values():  # The nodes' own values come from several fake modes, which do not mix.
            node.meta["val"] = target(*map_arg(args, blank_for))
        return node

    def _index(self, index: Any, start: int, end: int) -> Node:
        """Each distinct index is checked once, before it is reshaped or expanded."""
        if not index.meta["val"].numel() or (_is_clamped(index, start, end) and index not in self.changed):
            return index
        if _has_same_entries(index) and viewed(index) not in self.changed:
            inner = self._index(index.args[0], start, end)
            return self.call(index.target, inner, *index.args[1:])
        key = index, start, end
        if key not in self.checked or viewed(index) in self.changed:
            if self.on_cpu:
                inside, is_outside = self._differs(index, start, end - 1)
                self._fail_if(is_outside, IndexError, f"An index or a label is out of bounds for a size of {end}.")
            else:
                inside = self.call(aten.masked_fill.Scalar, index, self.call(aten.lt.Scalar, index, 0), end)
            self.checked[key] = inside
        return self.checked[key]

    def _differs(self, value: Node, least: int, most: int) -> Tuple[Node, Node]:
        """``value`` clamped, and whether that changed it. NaN counts as changed."""
        inside = self.call(aten.clamp.default, value, least, most)
        return inside, self.call(aten.any.default, self.call(aten.ne.Tensor, inside, value))

    def _fail_if(self, flag: Node, kind: type, message: str) -> None:
        if self.on_cpu:
            self.flags[flag] = kind, message
        else:
            self.graph.call_function(aten._assert_async.msg, (self.call(aten.logical_not.default, flag), message))


def _is_clamped(node: Node, start: int, end: int) -> bool:
    low, high = (*node.args, None, None, None)[1:3]
    is_clamp = node.target is aten.clamp.default
    return is_clamp and isinstance(low, int) and isinstance(high, int) and start <= low <= high < end


def _has_same_entries(node: Node) -> bool:
    return node.target in (aten.expand.default, aten.view.default, aten.unsqueeze.default) and not node.kwargs


def _size(node: Node, dim: int) -> int:
    return (node.meta["val"].shape or (1,))[dim]
