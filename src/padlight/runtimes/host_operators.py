"""The work on the host that would keep a traced graph from being captured: doing it ahead, or else finding it."""

from typing import Any, Dict, List, Optional, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from padlight import compat
from padlight.batching.schema.trees import named_leaves
from padlight.tracing.fx_queries import inputs_of, is_random, name_of, written_in
from padlight.tracing.prune import prune


def upload_constants(graph: GraphModule, device: torch.device) -> None:
    """Keep on ``device`` what the step would copy there each time, if it is the same each time."""
    if device.type == "cpu":
        return
    changed = written_in(graph)
    constants: Dict[Node, Any] = {}
    for node in list(graph.graph.nodes):
        call: Any = node.target
        if node.op == "get_attr":
            if node not in changed and isinstance(getattr(graph, call), Tensor) and getattr(graph, call).is_cpu:
                constants[node] = getattr(graph, call)
        elif node.op == "call_function" and _tensors([node], device, on_host=True):
            is_pure = node not in changed and not is_random(call, node.args, node.kwargs)
            if is_pure and not compat.foreign_name(call) and all(each in constants for each in node.all_input_nodes):
                constants[node] = call(*map_arg(node.args, constants.get), **map_arg(node.kwargs, constants.get))
        elif node.op == "call_function" and _copies(node):
            for source in filter(constants.__contains__, node.all_input_nodes):
                name = f"uploaded_{source.name}"
                with torch.inference_mode(False):
                    graph.register_buffer(name, constants[source].to(device))
                with graph.graph.inserting_before(node):
                    uploaded = graph.graph.get_attr(name)
                uploaded.meta["val"] = getattr(graph, name)
                node.replace_input_with(source, uploaded)
    prune(graph.graph)


def host_operator(graph: GraphModule, device: torch.device, state: Sequence[Tensor] = ()) -> Optional[str]:
    """The first operator whose work on the host a capture would do once only, or fail on.

    ``state`` are the graph's first inputs. The graph does not know the device of one that was found in a dict.
    """
    known = dict(zip(inputs_of(graph), state))
    for node in graph.graph.nodes:
        writes = compat.writes_in_place(node.target)
        if node.op != "call_function" or not (node.users or writes):
            continue
        inputs = node.all_input_nodes
        if _tensors([node], device, on_host=True):
            draws = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            needs_host = writes or draws or bool(_tensors(inputs, device, False, known))
        else:
            # A kernel takes a single host number as an argument. Anything else is copied.
            needs_host = any(value.dim() or _copies(node) for value in _tensors(inputs, device, True, known))
        if needs_host:
            return str(node.target)
    return None


def _copies(node: Node) -> bool:
    """Whether it would upload even a single number of the host."""
    return "copy" in str(node.target) or name_of(node.target) in ("index", "index_put", "_index_put_impl", "where")


def _tensors(
    nodes: Sequence[Node], device: torch.device, on_host: bool, known: Optional[Dict[Node, Tensor]] = None
) -> List[Tensor]:
    values = (leaf for node in nodes for _, leaf in named_leaves((known or {}).get(node, node.meta.get("val")), ""))
    return [value for value in values if isinstance(value, Tensor) and (value.device != device) == on_host]
