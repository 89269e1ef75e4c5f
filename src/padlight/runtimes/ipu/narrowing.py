"""An IPU has no 64-bit types. PopTorch converts them without looking at the values."""

import traceback
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

import torch
from torch import Tensor

from padlight.lowering.dispatch import name_of_function
from padlight.lowering.spelling import operator_of
from padlight.lowering.state import current_frames
from padlight.tracing.source_locations import user_location
from padlight.tracing.trees import TraceError, map_leaves, named_leaves

NARROW = {torch.int64: torch.int32, torch.float64: torch.float32}
_GROWING = ("add", "sub", "mul", "multiply", "pow", "square", "sum", "prod", "cumsum", "cumprod")

Stack = Sequence[Tuple[str, int, str]]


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


def current_stack() -> Stack:
    """For a later ``user_location``, which reads files, and so is too slow to call for each operator."""
    return [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in current_frames()]


def check_flag(name: str, dtype: torch.dtype, stack: Stack, overflowed: Tensor) -> None:
    if overflowed:
        where = user_location([traceback.FrameSummary(*frame) for frame in stack])
        raise too_large(f"The operator {name} gives a 64-bit value", dtype, f" It is called at\n{where}")


class Wraps:
    """Integers wrap around on the device without a sign, so their arithmetic is repeated there in float32."""

    def __init__(self) -> None:
        self.flags: List[Tensor] = []
        self.calls: List[Tuple[str, Stack]] = []

    def note(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Dict[str, Any]) -> None:
        name, _ = operator_of(name_of_function(func))
        given = [*args, *kwargs.values()]
        types = {value.dtype for value in given if isinstance(value, Tensor)}
        if name not in _GROWING or not types & {torch.int32, torch.int64} or any(t.is_floating_point for t in types):
            return
        if any(isinstance(value, float) or getattr(value, "is_floating_point", None) is True for value in given):
            return

        def wide(value: Any) -> Any:
            return value.float() if isinstance(value, Tensor) else value

        result = func(*map(wide, args), **{k: wide(v) for k, v in kwargs.items() if k not in ("dtype", "out")})
        if isinstance(result, Tensor) and result.numel():
            self.flags.append((result.abs() >= 2.0**31).any())
            self.calls.append((name, current_stack()))

    def check(self, flags: Tensor) -> None:
        """``flags`` has a row for each slot of a call."""
        for position in flags.any(0).nonzero().flatten().tolist():
            name, stack = self.calls[position]
            check_flag(name, torch.int32, stack, flags[:, position].any())


def batch_to_half(batch: Any) -> Any:
    def is_wide(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and leaf.dtype in (torch.float32, torch.float64)

    for name, leaf in named_leaves(batch, "batch"):
        if is_wide(leaf):
            check_fits(leaf, torch.float16, name)
    return map_leaves(lambda leaf: leaf.half() if is_wide(leaf) else leaf, batch)
