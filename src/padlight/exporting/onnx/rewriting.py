"""The table of rewrites, and the dtypes that they compute in."""

from typing import Callable, Dict, NoReturn, Tuple, TypeVar, Union

import torch
from torch import Tensor

from padlight.tracing.trees import TraceError

Result = Union[Tensor, Tuple[Tensor, ...]]
Operator = Callable[..., Tensor]
Operand = Union[Tensor, float]
Rewrite = TypeVar("Rewrite", bound=Callable[..., Result])

REWRITES: Dict[str, Callable[..., Result]] = {}


def rewrite(names: str) -> Callable[[Rewrite], Rewrite]:
    """Register a function for the ATen operators of these ``names``. It gets the operator, then its arguments.

    Each other operator that it calls is rewritten in turn.
    """

    def register(function: Rewrite) -> Rewrite:
        REWRITES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def refuse(problem: str, remedy: str = "Write that with other operators") -> NoReturn:
    raise TraceError(f"The module cannot be exported to ONNX: {problem}. {remedy}, or write a .pt2 file instead.")


def cast(value: Operand, dtype: torch.dtype) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.scalar_tensor(value, dtype=dtype)
    return value if value.dtype == dtype else value.to(dtype)


def wide(tensor: Tensor) -> Tensor:
    """Cast to float32, float64 or int64, since onnxruntime lacks many operators for the narrower dtypes."""
    if tensor.is_floating_point():
        return cast(tensor, torch.float64 if tensor.dtype == torch.float64 else torch.float32)
    return cast(tensor, torch.int64)
