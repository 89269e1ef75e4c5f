"""An optimizer's step in a form that a CUDA graph can hold."""

from typing import Any, Dict, List, Sequence

import torch
from torch import Tensor

from padlight import compat

_FUSED = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


class CapturedUpdate:
    """A capture fixes every Python number, so the learning rates are read from tensors instead.

    The optimizer is altered only while it is being captured. Schedulers, monitors and checkpoints see it as it was.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, device: torch.device) -> None:
        self.optimizer = optimizer
        self.device = device
        self.settings = _settings(optimizer)
        self.rates = [torch.zeros((), dtype=torch.float32, device=device) for _ in optimizer.param_groups]
        self.written: List[Any] = [None] * len(self.rates)

    @staticmethod
    def supports(optimizer: torch.optim.Optimizer) -> bool:
        groups = optimizer.param_groups
        return (
            type(optimizer) in _FUSED
            and not compat.has_step_hooks(optimizer)
            and not any(group["differentiable"] for group in groups)
            # The fused kernels read a float32 rate, which would round a float64 update.
            and all(parameter.dtype == torch.float32 for group in groups for parameter in group["params"])
        )

    def is_current(self) -> bool:
        """Whether no setting but a learning rate has changed."""
        return _settings(self.optimizer) == self.settings and not compat.has_step_hooks(self.optimizer)

    def state(self) -> List[Tensor]:
        return [value for state in self.optimizer.state.values() for value in state.values() if value is not None]

    def write_rates(self) -> None:
        for index, group in enumerate(self.optimizer.param_groups):
            rate = float(group["lr"])
            if rate != self.written[index]:
                self.rates[index].fill_(rate)
                self.written[index] = rate

    def step(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """The optimizer's own step, which also creates its state."""
        self.optimizer.zero_grad(set_to_none=True)
        for parameter, gradient in zip(parameters, gradients):
            parameter.grad = gradient
        self.optimizer.step()

    def fused_step(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """The same step without a host read. Needs the state to exist, and ``move_counters`` to have run."""
        groups = self.optimizer.param_groups
        saved = [dict(group) for group in groups]
        try:
            for group, rate in zip(groups, self.rates):
                group.update(lr=rate, fused=True, foreach=False, capturable=True)
            self.step(parameters, gradients)
        finally:
            for group, original in zip(groups, saved):
                group.clear()
                group.update(original)

    def move_counters(self, for_capture: bool) -> None:
        """Put Adam's step counts on the device, or back where its own step keeps them."""
        for group in self.optimizer.param_groups:
            on_device = for_capture or group.get("fused") or group.get("capturable")
            for parameter in group["params"]:
                state = self.optimizer.state.get(parameter, {})
                if "step" in state:
                    state["step"] = state["step"].to(self.device if on_device else "cpu", torch.float32)


def _settings(optimizer: torch.optim.Optimizer) -> List[Dict[str, Any]]:
    def plain(key: str, value: Any) -> Any:
        if key == "params":
            return list(map(id, value))
        return tuple(value) if isinstance(value, list) else value

    return [{key: plain(key, value) for key, value in group.items() if key != "lr"} for group in optimizer.param_groups]
