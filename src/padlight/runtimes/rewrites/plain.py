"""What the rewrites for a GPU share: which nodes they may compute otherwise or elsewhere, and sums of columns."""

from typing import List, Set

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from padlight.lowering.masks import along
from padlight.passes.editing import aten
from padlight.tracing.fx_queries import written_in
from padlight.tracing.prune import is_alias, memory_owners


def plain_nodes(module: GraphModule) -> Set[Node]:
    """The contiguous tensors whose memory, and whose arguments' memory, nothing writes to.

    Those in half precision are left out, as there each further rounding of a partial sum would show.
    """
    owner = memory_owners(module.graph)
    written = {owner[node] for node in written_in(module)}
    return {
        node
        for node in module.graph.nodes
        if isinstance(value := node.meta.get("val"), Tensor)
        and value.dtype in (torch.float32, torch.float64)
        and value.is_contiguous()
        and written.isdisjoint(owner[each] for each in (node, *node.all_input_nodes))
    }


def column_sums(rows: Node, plain: Set[Node]) -> List[Node]:
    """The nodes that add up the ``rows``."""
    found = []
    for user in filter(plain.__contains__, rows.users):
        if is_alias(user):
            found += column_sums(user, plain)
        elif user.target is aten.sum.dim_IntList and user.args[1] in ([0], (0,)) and not user.kwargs:
            found.append(user)
    return found


def in_blocks(rows: Tensor, size: int) -> Tensor:
    """A matrix as blocks of ``size`` rows, of which the last is filled with zeros."""
    return extended(rows, 0, -len(rows) % size, 0).reshape(-1, size, rows.size(1))


def extended(tensor: Tensor, dim: int, extra: int, value: int) -> Tensor:
    """What ``pad`` gives, for which Inductor would start a kernel that fills the ``extra`` entries."""
    size = tensor.size(dim)
    places = torch.arange(size + extra, device=tensor.device)
    repeated = tensor.index_select(dim, places % size)
    return repeated.masked_fill(along(places >= size, dim, tensor.dim()), value)
