"""Matrix products in the forms that a CPU's libraries make fastest."""

from typing import Optional, Tuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from padlight import compat
from padlight.lowering.rules.sorting import LIBRARY

aten = torch.ops.aten
_FEW_COLUMNS, _ROWS_IN_A_PART = 16, 128
_WIDE_ROW, _MANY_ROWS = 96, 256
# In multiplications. Below this, its longer set-up outweighs its faster loops. With AVX2 they gain a quarter as much.
_ONEDNN_WORK = 1 << 24


def prefers_onednn() -> bool:
    """MKL is not tuned for AMD's processors. A rule, unlike a timing, gives each run the same rounding."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    is_allowed = has_both and bool(torch.backends.mkldnn.enabled)
    return is_allowed and "AMD" in compat.processor().get("cpu_name", "")


def rewrite_products(module: GraphModule) -> None:
    has_onednn = prefers_onednn()
    for node in module.graph.nodes:
        if node.target in (aten.mm.default, aten.addmm.default) and not node.kwargs:
            *bias, left, right = node.args
            if left.meta["val"].dtype == torch.float32:  # In half precision, a later bias would be rounded twice.
                way, parts = _way_of(left.meta["val"], right.meta["val"], has_onednn)
                if bias or (way, parts) != ("plain", 1):
                    node.target, node.args = _product, (way, parts, left, right, *bias)


def _way_of(left: Tensor, right: Tensor, has_onednn: bool) -> Tuple[str, int]:
    """And the number of parts, as in ``_split_product``."""
    (rows, inner), columns = left.shape, right.size(1)
    if left.is_contiguous():
        is_avx2 = not compat.processor().get("avx512_f")
        is_large = rows * inner * columns >= _ONEDNN_WORK * (4 if is_avx2 else 1)
        if not (has_onednn and is_large and min(inner, columns) >= _FEW_COLUMNS):
            return "plain", 1
        # With AVX2, oneDNN's convolutions are faster on wide rows than its products.
        return "convolution" if is_avx2 and inner >= _WIDE_ROW and rows >= _MANY_ROWS else "linear", 1
    # What is left are the gradients of weights, which add up over all rows of a batch.
    if 1 < columns < min(_FEW_COLUMNS, rows):
        return "transposed", _parts(right.t(), left.t())
    return "plain", _parts(left, right) if columns >= _FEW_COLUMNS else 1


def _product(way: str, parts: int, left: Tensor, right: Tensor, bias: Optional[Tensor] = None) -> Tensor:
    if way in ("linear", "convolution"):
        product = getattr(torch.ops.padlight, way)(left, right.t().contiguous())
    elif way == "transposed":  # With few columns, MKL is four times slower than with few rows.
        product = _split_product(right.t(), left.t(), parts).t().contiguous()
    else:
        product = _split_product(left, right, parts)
    # `addmm` would first copy the bias into each row. The loop that follows adds it for nothing.
    return product if bias is None else product + bias


def _parts(left: Tensor, right: Tensor) -> int:
    threads = torch.get_num_threads()
    return threads if len(left) > 1 and len(right) >= threads * max(_ROWS_IN_A_PART, len(left), right.size(1)) else 1


def _split_product(left: Tensor, right: Tensor, parts: int) -> Tensor:
    """Each thread adds up its own rows of the batch, where MKL would have each one read all of them."""
    if parts == 1:
        return torch.mm(left, right)
    end = right.size(0) // parts * parts
    first, second = (each[:end].reshape(parts, end // parts, each.size(1)) for each in (left.t(), right))
    return torch.bmm(first.transpose(1, 2), second).sum(0) + (left.t()[end:, :, None] * right[end:, None]).sum(0)


def _convolution(input: Tensor, weight: Tensor) -> Tensor:
    """The rows are the pixels of an image whose channels come last, so nothing is copied."""
    pixels = input[None, None].permute(0, 3, 1, 2)
    image = torch.mkldnn_convolution(pixels, weight[..., None, None], None, (0, 0), (1, 1), (1, 1), 1)
    return image[0, :, 0].t().contiguous()


# Inductor takes oneDNN's own operators with constant weights only.
for _name, _kernel in {"linear": compat.onednn_linear, "convolution": _convolution}.items():
    LIBRARY.define(f"{_name}(Tensor input, Tensor weight) -> Tensor")
    LIBRARY.impl(_name, _kernel, "CPU")
    LIBRARY.impl(_name, lambda input, weight: input.new_empty(input.size(0), len(weight)), "Meta")
