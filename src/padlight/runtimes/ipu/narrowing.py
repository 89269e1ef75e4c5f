"""An IPU has no 64-bit types. PopTorch converts them without looking at the values."""

from typing import Callable, Mapping, Optional

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from padlight.batching.schema.trees import map_leaves, named_leaves
from padlight.tracing.forward import origin_of
from padlight.tracing.fx_queries import is_view, name_of
from padlight.tracing.trees import TraceError

NARROW = {torch.int64: torch.int32, torch.float64: torch.float32}
_GROWING = ("add", "sub", "rsub", "mul", "pow", "sum", "prod", "cumprod")


def overflows(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Whether any finite value is beyond the range of ``dtype``."""
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    beyond = (tensor < limits.min) | (tensor > limits.max)
    return (beyond & (tensor.abs() != float("inf")) if dtype.is_floating_point else beyond).any()


def check_fits(tensor: Tensor, dtype: Optional[torch.dtype], name: str, where: Callable[[], str] = str) -> None:
    if dtype is not None and overflows(tensor, dtype):
        finite = tensor[tensor.isfinite()]
        raise _too_large(f"{name} holds {finite[finite.abs().argmax()].item()}", dtype, where())


def _too_large(finding: str, dtype: torch.dtype, where: str) -> TraceError:
    return TraceError(
        f"{finding}, which does not fit the IPU's {dtype}. Rescale or renumber the values, or keep them out of the "
        "step's arithmetic." + where
    )


def overflow_error(node: Node, dtype: torch.dtype) -> TraceError:
    origin = origin_of(node)
    return _too_large(f"The operator {origin.operator} gives a 64-bit value", dtype, f" It is called at\n{origin.line}")


def check_result(node: Node, result: object, narrowed: Mapping[torch.dtype, torch.dtype]) -> None:
    """Raise if what the CPU has computed for ``node`` would not fit the type that an IPU computes it in."""
    is_wide = isinstance(result, Tensor) and result.dtype in narrowed and not is_view(node)
    if isinstance(result, Tensor) and is_wide and overflows(result, narrowed[result.dtype]):
        raise overflow_error(node, narrowed[result.dtype])


def can_wrap(node: Node) -> bool:
    """Whether ``node`` is integer arithmetic whose result may be larger than its operands."""
    if name_of(node.target) not in _GROWING:
        return False
    values = [each.meta["val"] for each in (node, *node.all_input_nodes)]
    is_of_flags = all(value.dtype == torch.bool for value in values[1:])
    return values[0].dtype in (torch.int32, torch.int64) and values[0].numel() > 0 and not is_of_flags


def wraps(node: Node, value_of: Callable[[Node], Tensor]) -> Tensor:
    """Integers wrap around on the device without a sign, so their arithmetic is repeated there in float32."""
    args, kwargs = map_arg((node.args, node.kwargs), lambda source: value_of(source).float())
    assert callable(node.target)
    result = node.target(*args, **{key: value for key, value in kwargs.items() if key != "dtype"})
    return (result.abs() >= 2.0**31).any()


def batch_to_half(batch: object) -> object:
    def is_wide(leaf: object) -> bool:
        return isinstance(leaf, Tensor) and leaf.dtype in (torch.float32, torch.float64)

    for name, leaf in named_leaves(batch, "batch"):
        if is_wide(leaf):
            check_fits(leaf, torch.float16, name)
    return map_leaves(lambda leaf: leaf.half() if is_wide(leaf) else leaf, batch)
