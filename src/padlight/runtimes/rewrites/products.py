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
# In multiplications. Below this, its longer set-up outweighs its faster loops. With AVX2 they gain far less.
_ONEDNN_WORK, _AVX2_FACTOR = 1 << 22, 16
_CACHED_ENTRIES = 1 << 18  # A larger matrix is slow to transpose.
_SMALL_WEIGHT = 1 << 16  # One copy in the other order is then quicker than oneDNN's own, which each thread makes.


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
    work = rows * inner * columns if has_onednn and min(inner, columns) >= _FEW_COLUMNS else 0
    has_avx512 = compat.processor().get("avx512_f")
    if left.is_contiguous():
        if work < _ONEDNN_WORK * (1 if has_avx512 else _AVX2_FACTOR):
            return "plain", 1
        # With AVX2, oneDNN's convolutions are faster on wide rows than its products.
        return "convolution" if not has_avx512 and inner >= _WIDE_ROW and rows >= _MANY_ROWS else "onednn", 1
    # What is left are the gradients of weights, which add up over all rows of a batch.
    if has_avx512 and work >= _ONEDNN_WORK and rows >= _FEW_COLUMNS:
        is_long, are_rows = left.numel() >= _CACHED_ENTRIES, left.t().is_contiguous() and right.is_contiguous()
        if is_long and are_rows and torch.get_num_threads() > 1:  # On one, torch would not give it to oneDNN.
            return "filter_gradient", 1
        if columns >= (_WIDE_ROW if is_long else 2 * _FEW_COLUMNS):  # Fewer do not repay a transposed copy.
            return "onednn", 1
    if 1 < columns < min(_FEW_COLUMNS, rows):
        return "transposed", _parts(right.t(), left.t())
    return "plain", _parts(left, right) if columns >= _FEW_COLUMNS else 1


def _product(way: str, parts: int, left: Tensor, right: Tensor, bias: Optional[Tensor] = None) -> Tensor:
    if way == "onednn":
        transposes = right.stride(1) != 1 and right.numel() > _SMALL_WEIGHT
        product = torch.ops.padlight.product(left, right.t() if transposes else right, transposes)
    elif way == "convolution":
        product = torch.ops.padlight.convolution(left, right.t().contiguous())
    elif way == "filter_gradient":
        product = _filter_gradient(left.t(), right)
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


def _pixels(rows: Tensor) -> Tensor:
    """An image whose channels come last, so nothing is copied."""
    return rows.contiguous()[None, None].permute(0, 3, 1, 2)


def _convolution(input: Tensor, weight: Tensor) -> Tensor:
    image = torch.mkldnn_convolution(_pixels(input), weight[..., None, None], None, (0, 0), (1, 1), (1, 1), 1)
    return image[0, :, 0].t().contiguous()


def _filter_gradient(gradient: Tensor, input: Tensor) -> Tensor:
    """``gradient.t() @ input``. oneDNN's product would need a transposed copy of the first."""
    weight = input.new_empty(gradient.size(1), 1, 1, input.size(1)).permute(0, 3, 1, 2)
    how = None, (1, 1), (0, 0), (1, 1), False, (0, 0), 1, (False, True, False)
    return aten.convolution_backward(_pixels(gradient), _pixels(input), weight, *how)[1].flatten(1).contiguous()


LIBRARY.define("product(Tensor left, Tensor right, bool transposes) -> Tensor")
LIBRARY.impl("product", compat.onednn_product, "CPU")
LIBRARY.impl("product", lambda x, y, transposes: x.new_empty(x.size(0), y.size(0 if transposes else 1)), "Meta")
LIBRARY.define("convolution(Tensor input, Tensor weight) -> Tensor")
LIBRARY.impl("convolution", _convolution, "CPU")
LIBRARY.impl("convolution", lambda input, weight: input.new_empty(input.size(0), len(weight)), "Meta")
