"""Small products with a thin side as multiplications and sums, which Inductor joins with the masks around them."""

from functools import reduce
from typing import Optional

from torch import Tensor
from torch.fx import GraphModule

from padlight.passes.editing import aten, replace
from padlight.runtimes.rewrites.plain import plain_nodes

THIN = 16
_MOST_WORK = 1 << 22  # In multiplications. Such a loop reuses no operand, so beyond this cuBLAS is likely to win.


def expand_thin_products(module: GraphModule) -> None:
    plain = plain_nodes(module)
    for node in list(module.graph.nodes):
        if node in plain and node.target in (aten.mm.default, aten.addmm.default) and not node.kwargs:
            replace(node, _expanded)


def _expanded(*operands: Tensor) -> Optional[Tensor]:
    *bias, left, right = operands
    (rows, inner), columns = left.shape, right.size(1)
    if not 0 < rows * inner * columns <= _MOST_WORK:
        return None
    if inner <= THIN:
        terms = [left.narrow(1, place, 1) * right.narrow(0, place, 1) for place in range(inner)]
    elif columns == 1:
        terms = [(left * right.t()).sum(1, keepdim=True)]
    else:
        return None
    return reduce(Tensor.add, terms + bias).contiguous()
