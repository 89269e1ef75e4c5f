"""An IPU has no 64-bit types. PopTorch converts them without looking at the values."""

from typing import Any, Optional

import torch
from torch import Tensor

from padlight.tracing.trees import TraceError, map_leaves, named_leaves

NARROW = {torch.int64: torch.int32, torch.float64: torch.float32}


def overflows(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Whether any finite value is beyond the range of ``dtype``."""
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    beyond = (tensor < limits.min) | (tensor > limits.max)
    return (beyond & (tensor.abs() != float("inf")) if dtype.is_floating_point else beyond).any()


def check_fits(tensor: Tensor, dtype: Optional[torch.dtype], name: str, where: str = "") -> None:
    if dtype is not None and overflows(tensor, dtype):
        finite = tensor[tensor.isfinite()]
        raise too_large(f"{name} holds {finite[finite.abs().argmax()].item()}", dtype, where)


def too_large(finding: str, dtype: torch.dtype, where: str = "") -> TraceError:
    return TraceError(
        f"{finding}, which does not fit the IPU's {dtype}. Rescale or renumber the values, or keep them out of the "
        "step's arithmetic." + where
    )


def batch_to_half(batch: Any) -> Any:
    def is_wide(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and leaf.dtype in (torch.float32, torch.float64)

    for name, leaf in named_leaves(batch, "batch"):
        if is_wide(leaf):
            check_fits(leaf, torch.float16, name)
    return map_leaves(lambda leaf: leaf.half() if is_wide(leaf) else leaf, batch)
