"""The two slow parts of a search for nearest neighbours, in forms that a CPU runs faster."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule

from padlight.lowering.rules.sorting import LIBRARY
from padlight.runtimes.rewrites.loops import store
from padlight.runtimes.rewrites.segments import viewed

aten = torch.ops.aten


def rewrite_searches(module: GraphModule) -> None:
    node: Any
    for node in list(module.graph.nodes):
        if node.target is torch.ops.padlight.squared_distances.default:
            node.target = _squared_distances
            store(module, map(viewed, node.args[:2]))
        elif _takes_the_smallest(node):
            order = node.args[0]
            node.target, node.args = torch.ops.padlight.smallest.default, (order.args[0].args[0], node.args[3])
            if not order.users:
                module.graph.erase_node(order)


def _squared_distances(points: Tensor, y: Tensor, graph: Tensor) -> Tensor:
    """Inductor never stores the differences."""
    return (points.index_select(0, graph) - y[:, None]).square().sum(2)


def _takes_the_smallest(node: Any) -> bool:
    """Whether it is ``x.sort(dim=1, stable=True).indices[:, :k]``, of a matrix of float32."""
    if node.target is not aten.slice.Tensor or len(node.args) != 4 or node.args[1:3] != (1, 0):
        return False
    if node.args[0].target is not operator.getitem:
        return False
    sort, place = node.args[0].args
    if sort.target is not aten.sort.stable or place != 1:
        return False
    x, is_plain = sort.args[0].meta["val"], sort.kwargs in ({"stable": True, "dim": 1}, {"stable": True})
    return is_plain and x.dim() == 2 and x.dtype == torch.float32 and 0 < node.args[3] < x.size(1)


def _smallest(x: Tensor, count: int) -> Tensor:
    """With its column in the low bits, each entry is a distinct integer, which NumPy selects among with vectors."""
    values = x.numpy() + np.float32(0)  # Without the sign of a zero.
    bits = np.where(np.isnan(values), np.int32(2**31 - 1), values.view(np.int32))
    keys = np.empty(bits.shape, np.int64)
    np.left_shift(bits ^ ((bits >> 31) & (2**31 - 1)), 32, out=keys, dtype=np.int64)
    keys |= np.arange(x.size(1))
    keys.partition(count - 1)
    return torch.from_numpy(np.sort(keys[:, :count]) & (2**32 - 1))


LIBRARY.define("smallest(Tensor x, int count) -> Tensor")
LIBRARY.impl("smallest", _smallest, "CPU")
LIBRARY.impl("smallest", lambda x, count: x.new_empty(len(x), count, dtype=torch.long), "Meta")
