"""oneDNN's matrix product, which torch has only as a private operator, and Inductor only for constant weights."""

import functools

import torch
from torch import Tensor


def onednn_product(left: Tensor, right: Tensor, transposes: bool) -> Tensor:
    """``left @ right``, or ``left @ right.t()``. With gaps in ``right``, oneDNN would be a thousand times slower."""
    weight = right.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, weight if transposes else weight.t(), None, "none", [], "")


@functools.lru_cache(None)
def call_onednn_directly() -> None:
    """Have compiled code make ``padlight::product`` without going through Python, which a small product would feel."""
    from torch._inductor import ir, lowering, mkldnn_ir

    def lower(left: ir.IRNode, right: ir.IRNode, transposes: bool) -> object:
        kernel = mkldnn_ir.LinearUnary
        left, right = (kernel.require_contiguous(kernel.realize_input(each)) for each in (left, right))
        weight = right if transposes else ir.PermuteView.create(right, [1, 0])
        layout = ir.FixedLayout(torch.device("cpu"), left.get_dtype(), [left.get_size()[0], weight.get_size()[0]])
        call = kernel(layout, [left, weight], [None, "none", [-1], ""])
        return ir.TensorBox.create(mkldnn_ir._create_output_node(call))

    lowering.register_lowering(torch.ops.padlight.product.default, type_promotion_kind=None)(lower)
