"""Running a model in float64 on the CPU, whatever its own dtypes and devices are."""

from contextlib import contextmanager
from typing import Any, Callable, Dict, Iterator, Optional, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from padlight.compat import patches
from padlight.geometry.search import neighbor_pairs
from padlight.tracing.python_state.slots import find_slots, standing_in

_CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)


@contextmanager
def widened(model: torch.nn.Module, copy: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Give ``model`` what ``copy`` makes of its tensors, in float64 on the CPU, for the duration."""
    slots = find_slots(model)
    in_float64 = patches.DEFAULT_DTYPE.setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64)
    originals = (group[0].get() for group in slots)
    state = [widen(copy(tensor).detach()).requires_grad_(tensor.requires_grad) for tensor in originals]
    with torch.autocast("cpu", enabled=False), in_float64, standing_in(slots, state):
        yield


def widen(value: object) -> Any:
    if isinstance(value, Tensor):
        dtype = torch.float64 if value.dtype.is_floating_point else value.dtype
        return value if value.is_cpu and value.dtype == dtype else value.to("cpu", dtype)
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    return torch.device("cpu") if isinstance(value, torch.device) else value


class Float64OnCpu(TorchFunctionMode):
    """Overrules the model's own casts and devices, such as ``batch.x.float()``."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Optional[Dict[str, Any]] = None
    ) -> Any:
        if getattr(func, "__name__", "") in ("__get__", "__set__"):
            return func(*args)
        args, kwargs = list(map(widen, args)), {key: widen(value) for key, value in (kwargs or {}).items()}
        if func is neighbor_pairs:  # Rounding must not decide between neighbours that are equally far.
            args[:2] = [points.detach().float().double() for points in args[:2]]
        return (Tensor.double if func in _CASTS else func)(*args, **kwargs)
