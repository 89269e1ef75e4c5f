"""An estimate of a node's time, in floating-point operations. Passes choose by it, and never by timing."""

from torch.fx import Node

from padlight.passes.editing import aten
from padlight.passes.patterns import is_float, shape_of
from padlight.tracing.fx_queries import is_view

# While a CPU gathers or scatters an entry, or passes over one in a fused loop, a product makes so many operations.
PER_INDEXED_ENTRY, PER_ENTRY = 40, 10
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)


def work_of(node: Node) -> int:
    if node.op != "call_function" or not is_float(node) or is_view(node):
        return 0
    inner = 2 * shape_of(node.args[-2])[-1] if node.target in _PRODUCTS else 0
    return shape_of(node).numel() * (inner + PER_ENTRY)
