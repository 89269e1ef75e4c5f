"""Standing between the user's step and PopTorch's tracer."""

from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from padlight.lowering.dispatch import changes_first_argument, name_of_function
from padlight.lowering.spelling import spelled
from padlight.runtimes.ipu.narrowing import Wraps
from padlight.runtimes.ipu.weights import Weight
from padlight.tracing.source_locations import user_location
from padlight.tracing.trees import TraceError

_OTHER_LOSSES = ("cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div")
# On the CPU they would draw once, and be compiled in.
_DRAWS = ("rand", "randn", "randint", "randperm", "normal")


class Placement(TorchFunctionMode):
    """Puts the device's tensor in place of each of the user's, and moves what else is on the CPU as a constant.

    A weight that the step writes gets a working copy where a filler must not change it, or where the device holds it
    in another type. ``store`` writes those back.
    """

    def __init__(
        self, device: torch.device, held: Dict[Weight, Tensor], written: Sequence[Weight], is_real: Optional[Tensor]
    ) -> None:
        super().__init__()
        self.device = device
        self.held = held
        self.written = written
        self.is_real = is_real
        self.owners = {id(weight.host): weight for weight in held}
        self.working: Dict[Weight, Tensor] = {}
        self.unstored: Dict[Weight, Tensor] = {}
        self.moved: Dict[int, Tuple[Tensor, Tensor]] = {}  # The originals are held so that their ids stay theirs.
        self.losses: List[Tensor] = []
        self.wraps = Wraps()
        self.starts_block = False

    def store(self) -> None:
        with torch.no_grad():
            for weight, working in list(self.unstored.items()):
                held, value = self.held[weight], working.to(self.held[weight].dtype)
                held.copy_(value if self.is_real is None else torch.where(self.is_real, value, held))
        self.unstored.clear()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Optional[Dict[str, Any]] = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of_function(func)
        if name == "begin_ipu_block" and not self.starts_block:
            raise TraceError(
                f"The step starts a PopTorch block of its own, at\n{user_location()}\nRemove it, or call "
                "poptorch.removeBlocks(module), and name the stages with IPUStrategy(pipeline=[...])."
            )
        if name in ("data", "detach") and len(args) == 1 and not self._is_literal(args[0]):
            # To PopTorch, `data` is the tensor itself with its gradient, and `detach` a copy that takes no writes.
            is_weight = id(args[0]) in self.owners or any(args[0] is held for held in self.held.values())
            is_buffer = is_weight and not args[0].requires_grad
            return self._place(args[0]) if is_buffer else self._place(args[0]).detach()
        tensors: List[Tensor] = []
        _map_arguments(lambda value: tensors.append(value) if isinstance(value, Tensor) else None, (args, kwargs))
        if tensors and all(map(self._is_literal, tensors)):
            result = func(*args, **kwargs)
        else:
            if kwargs.get("device") or (name in _DRAWS and not tensors):
                kwargs = {**kwargs, "device": self.device}
            args, kwargs = _as_torch_means_it(name, *_map_arguments(self._place, (args, kwargs)))
            self.wraps.note(func, args, kwargs)
            result = spelled(func, args, kwargs)
        if name.endswith("_loss") or name in _OTHER_LOSSES:
            self.losses.append(result)
        # What a factory such as torch.eye made on the CPU may be filled with random numbers next.
        return self._place(result) if isinstance(result, Tensor) and not self._is_literal(result) else result

    def _is_literal(self, tensor: Tensor) -> bool:
        """An integer such as ``torch.tensor(3)``, which has to stay where Python can read it."""
        is_count = tensor.dim() == 0 and tensor.dtype == torch.int64
        return is_count and tensor.device != self.device and id(tensor) not in {**self.owners, **self.moved}

    def _place(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return self.device
        if not isinstance(value, Tensor):
            return value
        if id(value) in self.owners:
            return self._stand_in(self.owners[id(value)])
        if value.device == self.device:
            return value
        if value.grad_fn is not None:
            raise TraceError(
                f"The step computes with a parameter on the CPU, out of PopTorch's sight, before\n{user_location()}\n"
                "Use torch's operators on it there, or report this."
            )
        if id(value) not in self.moved:
            self.moved[id(value)] = value, value.detach().to(self.device)
        return self.moved[id(value)][1]

    def _stand_in(self, weight: Weight) -> Tensor:
        held, is_written = self.held[weight], weight in self.written
        if weight.host.is_floating_point() and not (is_written and self.is_real is not None):
            return held
        if weight not in self.working:
            self.working[weight] = held.clone() if weight.host.is_floating_point() else held.to(weight.host.dtype)
            self.owners[id(self.working[weight])] = weight
        if is_written:
            self.unstored[weight] = self.working[weight]
        return self.working[weight]


def _map_arguments(fn: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_map_arguments(fn, item) for item in value)
    return {key: _map_arguments(fn, item) for key, item in value.items()} if type(value) is dict else fn(value)


def _as_torch_means_it(name: str, args: Sequence[Any], kwargs: Dict[str, Any]) -> Tuple[Sequence[Any], Dict[str, Any]]:
    """Spell out what torch implies, and PopTorch would leave out without an error."""
    if not torch.is_grad_enabled() and name not in ("requires_grad", "is_leaf", "grad_fn"):
        # PopTorch lets gradients through everything but `detach`.
        kept = int(changes_first_argument(name))
        rest, kwargs = _map_arguments(_without_gradient, (tuple(args[kept:]), kwargs))
        args = (*args[:kept], *rest)
    tensors = [value for value in args if isinstance(value, Tensor)]
    if name == "copy_" and len(tensors) == 2 and args[0].shape != args[1].shape:
        args = (args[0], args[1].expand_as(args[0]), *args[2:])
    return args, kwargs


def _without_gradient(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) and value.requires_grad else value
