"""An optimizer's step, with the clipping before it, in a form that a CUDA graph can hold."""

from typing import Dict, Hashable, List, Sequence

import torch
from torch import Tensor

from padlight import compat
from padlight.compat import Group
from padlight.runtimes.base import Update
from padlight.runtimes.captures import Fixed
from padlight.runtimes.changing_momentum import step_with_momentum

_FUSED = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


class CapturedUpdate:
    """A capture fixes every Python number, so learning rates and momenta are read from tensors instead.

    The optimizer is altered only during a step. Schedulers, monitors and checkpoints see it as it was.

    Attributes:
        momentum_changes: Whether one has changed so far, as under ``OneCycleLR``. Torch's kernels take only a number.
    """

    def __init__(self, update: Update, device: torch.device) -> None:
        self.update = update
        self.optimizer = update.optimizer
        self.device = device
        self.settings = _settings(self.optimizer)
        groups = self.optimizer.param_groups
        self.rates = [torch.zeros((), dtype=torch.float32, device=device) for _ in groups]
        self.momenta = [torch.zeros((), dtype=torch.float64, device=device) for _ in groups]
        self.written: Dict[int, float] = {}  # By the id of one of those.
        self.first_momenta = list(map(_momentum, groups))
        self.momentum_changes = False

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
        """Whether no setting but a learning rate or a momentum has changed."""
        return _settings(self.optimizer) == self.settings and not compat.has_step_hooks(self.optimizer)

    def prepare(self) -> Hashable:
        """Send the numbers that have changed to the device. Call it before each step, outside any capture."""
        groups = self.optimizer.param_groups
        self.momentum_changes |= list(map(_momentum, groups)) != self.first_momenta
        for group, rate, momentum in zip(groups, self.rates, self.momenta):
            self._write(rate, float(group["lr"]))
            if self.momentum_changes:
                self._write(momentum, _momentum(group))
        return None

    def fixed(self) -> Fixed:
        states = self.optimizer.state.values()
        addresses: List[object] = [each.data_ptr() for state in states for each in state.values() if each is not None]
        return {"the optimizer": [self, self.momentum_changes], "the optimizer's state": addresses}

    def __call__(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """Once the optimizer has its state, this reads nothing from the device."""
        self._hand_over(parameters, gradients)
        if self.lacks_state():
            self._own_step()
            self.move_counters(for_capture=True)
            return
        self.move_counters(for_capture=True)
        if self.momentum_changes:
            for group, rate, momentum in zip(self.optimizer.param_groups, self.rates, self.momenta):
                step_with_momentum(self.optimizer, group, rate, momentum)
        else:
            self._fused_step()

    def by_hand(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """The same update outside a capture, where the training step may just have changed any setting."""
        if self.is_current():
            self.prepare()
            self(parameters, gradients)
        else:
            self._hand_over(parameters, gradients)
            self._own_step()

    def move_counters(self, for_capture: bool) -> None:
        """Put Adam's step counts on the device, or back where its own step keeps them."""
        for group in self.optimizer.param_groups:
            on_device = bool(for_capture or group.get("fused") or group.get("capturable"))
            device = self.device if on_device else "cpu"
            for state in filter(None, map(self.optimizer.state.get, group["params"])):
                if "step" in state:
                    state["step"] = state["step"].to(device, torch.float32, non_blocking=on_device)

    def _write(self, tensor: Tensor, value: float) -> None:
        if self.written.get(id(tensor)) != value:
            self.written[id(tensor)] = value
            tensor.fill_(value)

    def _hand_over(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        self.optimizer.zero_grad(set_to_none=True)
        for parameter, gradient in zip(parameters, gradients):
            parameter.grad = gradient
        own = [each for group in self.optimizer.param_groups for each in group["params"] if each.grad is not None]
        if own and self.update.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(own, self.update.max_grad_norm)
        if own and self.update.max_grad_value:
            torch.nn.utils.clip_grad_value_(own, self.update.max_grad_value)

    def lacks_state(self) -> bool:
        groups = (group for group in self.optimizer.param_groups if group.get("momentum", True))
        states = (self.optimizer.state.get(x) for group in groups for x in group["params"] if x.grad is not None)
        return any(not state or any(value is None for value in state.values()) for state in states)

    def _own_step(self) -> None:
        self.move_counters(for_capture=False)
        self.optimizer.step()

    def _fused_step(self) -> None:
        groups = self.optimizer.param_groups
        saved = [dict(group) for group in groups]
        # Torch warns of this setting outside a capture, and insists on it inside.
        is_capturing = self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        try:
            for group, rate in zip(groups, self.rates):
                group.update(lr=rate, fused=True, foreach=False, capturable=is_capturing)
            self.optimizer.step()
        finally:
            for group, original in zip(groups, saved):
                group.clear()
                group.update(original)


def _momentum(group: Group) -> float:
    return float(group["betas"][0] if "betas" in group else group["momentum"])


def _settings(optimizer: torch.optim.Optimizer) -> List[Group]:
    """All but the numbers that are read from tensors. Without momentum, SGD takes another path."""

    def plain(key: str, value: object) -> object:
        if isinstance(value, (list, tuple)):
            return list(map(id, value)) if key == "params" else tuple(value[key == "betas" :])
        return bool(value) if key == "momentum" else value

    return [{key: plain(key, value) for key, value in group.items() if key != "lr"} for group in optimizer.param_groups]
