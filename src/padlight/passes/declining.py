"""The steps whose gradients would change if their writes in place became new tensors. They get no pass."""

from typing import Set

from torch.fx import GraphModule, Node

from padlight.passes.patterns import following_weights
from padlight.tracing.fx_queries import is_random, is_view, name_of, targets_of
from padlight.tracing.prune import memory_owners
from padlight.tracing.trees import TraceError

_SAVING_NO_VALUES = ("add", "sub", "where", "clone", "cat", "stack", "_to_copy", "sum", "mean")
_OVERWRITING = ("copy", "fill", "zero")


def decline_writes_that_autograd_sees(module: GraphModule) -> None:
    owner, has_gradient = memory_owners(module.graph), following_weights(module.graph, differentiably=True)
    saved: Set[Node] = set()
    for node in module.graph.nodes:
        targets, name = targets_of(node), name_of(node.target)
        for target in targets:
            # After a write through `.data`, torch's backward pass reads the new values.
            is_hidden = target not in has_gradient and (owner[target] in saved or owner[target] in has_gradient)
            # The old values then get a gradient of zero, which weight decay tells from none.
            is_overwritten = target in has_gradient and (name in _OVERWRITING or is_random(node.target, (), {}))
            if is_hidden or is_overwritten:
                raise TraceError("The step changes a tensor in place that its backward pass depends on.")
        if node in has_gradient and not is_view(node) and name not in _SAVING_NO_VALUES:
            saved.update(owner[each] for each in node.all_input_nodes if each not in targets)
