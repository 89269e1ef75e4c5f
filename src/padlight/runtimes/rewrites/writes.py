"""Keeping a graph's writes to its inputs in order."""

from collections import defaultdict
from typing import Callable, List, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule

from padlight import compat
from padlight.lowering.strides import may_overlap
from padlight.tracing.fx_queries import inputs_of, outputs_of, written_in


def writes_shared_memory(module: GraphModule, tensors: List[Tensor]) -> bool:
    """Whether it changes one of its input ``tensors`` that overlaps another. Inductor takes them all to be apart."""
    changed = written_in(module)
    written = [tensor for tensor, node in zip(tensors, inputs_of(module)) if node in changed]
    return any(sum(may_overlap(tensor, other) for other in tensors) > 1 for tensor in written)


def return_writes(module: GraphModule) -> List[int]:
    """Make it change copies of its inputs, and return those last. The result is the positions of these inputs.

    Inductor makes all writes at the end, in the order of the inputs, so that ``old.copy_(new); new += 1`` may copy the
    later value. One input cannot be out of order, so the largest is still written in place.
    """
    graph, inputs, changed = module.graph, inputs_of(module), written_in(module)
    written = [place for place, node in enumerate(inputs) if node in changed]
    places, copies = sorted(written, key=lambda place: inputs[place].meta["val"].numel())[:-1], []
    for node in (inputs[place] for place in places):
        with graph.inserting_after(inputs[-1]):
            copy = graph.call_function(torch.ops.aten.clone.default, (node,))
        copy.meta["val"] = node.meta["val"].clone()
        node.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)  # type: ignore[misc]
        copies.append(copy)
    next(iter(reversed(graph.nodes))).args = ([*outputs_of(module), *copies],)
    return places


def writing_back(
    step: Callable[..., Sequence[Tensor]], places: List[int], examples: List[Tensor]
) -> Callable[..., Sequence[Tensor]]:
    """What ``step`` did before ``return_writes``."""
    by_dtype = defaultdict(list)  # On a GPU, each group is one kernel's work.
    for number, place in enumerate(places, -len(places)):
        by_dtype[examples[place].dtype].append((place, number))
    groups = [tuple(zip(*group)) for group in by_dtype.values()]

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        outputs = step(*inputs)
        for targets, sources in groups:
            compat.copy_all(list(map(inputs.__getitem__, targets)), list(map(outputs.__getitem__, sources)))
        return outputs[: -len(places)]

    return run if places else step
