"""Matrix products in the forms that a CPU's libraries make fastest."""

import functools
from typing import Any, Optional

import torch
from torch import Tensor
from torch.fx import GraphModule

from padlight import compat

aten = torch.ops.aten
_FEW_COLUMNS = 16
_ONEDNN_WORK = 1 << 22  # In multiplications. Below this, its longer set-up outweighs its faster loops.


def prefers_onednn() -> bool:
    """On AMD's processors, MKL leaves AVX-512 unused. A rule, unlike a timing, gives each run the same rounding."""
    processor = compat.processor()
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    is_allowed = has_both and bool(torch.backends.mkldnn.enabled)
    return is_allowed and "AMD" in processor.get("cpu_name", "") and processor.get("avx512_f", False)


def rewrite_products(module: GraphModule) -> None:
    has_onednn = prefers_onednn()
    for node in module.graph.nodes:
        if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
            continue
        *bias, left, right = node.args
        first, second = left.meta["val"], right.meta["val"]
        if first.dtype != torch.float32:  # In half precision, a bias that is added later would be rounded twice.
            continue
        (rows, inner), columns = first.shape, second.size(1)
        if has_onednn and first.is_contiguous() and min(inner, columns) >= _FEW_COLUMNS:
            way = "onednn" if rows * inner * columns >= _ONEDNN_WORK else "plain"
        else:
            is_thin = 1 < columns < min(_FEW_COLUMNS, rows) and not first.is_contiguous()
            way = "transposed" if is_thin else "plain"
        if bias or way != "plain":
            node.target, node.args = _product, (way, left, right, *bias)


def _product(way: str, left: Tensor, right: Tensor, bias: Optional[Tensor] = None) -> Tensor:
    if way == "onednn":
        product = _onednn_linear()(left, right.t().contiguous())
    elif way == "transposed":  # As for the weights of a layer with few inputs, where MKL is four times slower.
        product = torch.mm(right.t(), left.t()).t().contiguous()
    else:
        product = torch.mm(left, right)
    # `addmm` would first copy the bias into each row. The loop that follows adds it for nothing.
    return product if bias is None else product + bias


@functools.lru_cache(maxsize=None)
def _onednn_linear() -> Any:
    """Inductor takes oneDNN's operator with constant weights only, so it gets it inside another."""
    schema = "(Tensor input, Tensor weight) -> Tensor"
    operator = torch.library.custom_op("padlight::linear", compat.onednn_linear, mutates_args=(), schema=schema)
    operator.register_fake(lambda input, weight: input.new_empty(len(input), len(weight)))
    return operator
