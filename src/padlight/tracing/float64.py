"""Running a model in float64 on the CPU, the same way each time, and so that it leaves no trace."""

from contextlib import contextmanager
from typing import Any, Callable, Dict, Iterator, List, Optional, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from padlight.compat import patches
from padlight.geometry.search import neighbor_pairs
from padlight.tracing.python_state.slots import find_slots, standing_in
from padlight.utils.randomness import keeping_generators

_CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)
DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout, torch.dropout)
# Functions with dropout inside, and the position of its probability among their arguments.
_DROPOUT_ARGUMENT = {F.multi_head_attention_forward: 10, F.scaled_dot_product_attention: 4}
RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_SORTS = (torch.sort, Tensor.sort, torch.argsort, Tensor.argsort)


@contextmanager
def widened(model: torch.nn.Module) -> Iterator[List[Tensor]]:
    """Give ``model`` float64 copies of its tensors on the CPU. On exit it and the random generators are as before."""
    slots = find_slots(model)
    generator = torch.Generator().manual_seed(0)
    in_float64 = patches.DEFAULT_DTYPE.setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64)
    with torch.inference_mode(False), keeping_generators(), torch.autocast("cpu", enabled=False):
        state = [_stand_in(group[0].get(), generator) for group in slots]
        with in_float64, standing_in(slots, state):
            yield state


def _stand_in(tensor: Tensor, generator: torch.Generator) -> Tensor:
    copy = widen(tensor.detach()).clone()
    if copy.is_floating_point() and isinstance(tensor, torch.nn.Parameter):
        # Weights that start at zero hide a fault behind them, and put ReLU on its kink, where rounding picks the side.
        copy += 0.01 * torch.rand(copy.shape, generator=generator, dtype=copy.dtype)
    return copy.requires_grad_(tensor.requires_grad)


def widen(value: Any) -> Any:
    if isinstance(value, Tensor):
        dtype = torch.float64 if value.dtype.is_floating_point else value.dtype
        return value if value.is_cpu and value.dtype == dtype else value.to("cpu", dtype)
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    return torch.device("cpu") if isinstance(value, torch.device) else value


class Float64OnCpu(TorchFunctionMode):
    """Overrules the model's own casts and devices, such as ``batch.x.float()``, and skips dropout."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Optional[Dict[str, Any]] = None
    ) -> Any:
        if getattr(func, "__name__", "") in ("__get__", "__set__"):
            return func(*args)
        args, kwargs = list(map(widen, args)), {key: widen(value) for key, value in (kwargs or {}).items()}
        if func in DROPOUTS:
            return args[0] if args else kwargs["input"]
        if func in _DROPOUT_ARGUMENT or func in RECURRENT:
            position = _DROPOUT_ARGUMENT.get(func, 6 if len(args) > 1 and _is_integral(args[1]) else 5)
            args[position : position + 1] = [0.0] * (len(args) > position)
            kwargs.update({"dropout_p": 0.0} if "dropout_p" in kwargs else {})
        if func is F.rrelu:
            kwargs["training"] = False
        if func in (torch.rand_like, torch.randn_like):  # The order of the draws would follow the strides.
            kwargs["memory_format"] = torch.contiguous_format
        if func is neighbor_pairs:  # Rounding must not decide between neighbours that are equally far.
            args[:2] = [points.detach().float().double() for points in args[:2]]
        if func in _SORTS and args[0].is_floating_point() and args[0].dim():
            return _sort_with_fixed_ties(func, *args, **kwargs)
        return (Tensor.double if func in _CASTS else func)(*args, **kwargs)


def _sort_with_fixed_ties(func: Any, x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    """Torch breaks ties in a way that depends on all other entries, and rounding makes and unmakes them."""
    order = torch.sort(x.detach().float(), dim=dim, descending=descending, stable=True)[1]
    return order if func.__name__ == "argsort" else torch.return_types.sort((x.gather(dim, order), order))


def _is_integral(value: Any) -> bool:
    """Of a recurrent function's second argument: whether it is the lengths of packed sequences."""
    return isinstance(value, Tensor) and not value.is_floating_point()
