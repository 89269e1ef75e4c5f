"""Finding the work on the host that keeps a traced graph from being captured."""

from typing import List, Optional, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from padlight import compat
from padlight.tracing.trees import named_leaves


def host_operator(graph: GraphModule, device: torch.device) -> Optional[str]:
    """The first operator whose work on the host a capture would do once only, or fail on."""

    def tensors(nodes: Sequence[Node], on_host: bool) -> List[Tensor]:
        values = (leaf for node in nodes for _, leaf in named_leaves(node.meta.get("val"), ""))
        return [value for value in values if isinstance(value, Tensor) and (value.device != device) == on_host]

    for node in graph.graph.nodes:
        writes = compat.writes_in_place(node.target)
        if node.op != "call_function" or not (node.users or writes):
            continue
        inputs = node.all_input_nodes
        if tensors([node], on_host=True):
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            needs_host = writes or is_random or bool(tensors(inputs, on_host=False))
        else:
            # A kernel takes a single host number as an argument. Anything else is copied.
            copies = "copy" in str(node.target) or "index_put" in str(node.target)
            needs_host = any(value.dim() or copies for value in tensors(inputs, on_host=True))
        if needs_host:
            return str(node.target)
    return None
