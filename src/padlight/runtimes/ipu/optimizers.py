"""The user's optimizer stays on the host, for schedulers and checkpoints. A copy of it makes the updates."""

import inspect
from types import ModuleType
from typing import Any, Dict, List, Mapping, MutableMapping, NoReturn, Optional, Sequence, SupportsFloat, Union
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from padlight import compat
from padlight.runtimes.ipu.weights import Weight

_STOCK = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop)
_NO_CLIPPING = ("RMSprop", "LAMB")
# PopTorch refuses the first, drops the second, and dampens the first step too, which torch does not.
_UNSUPPORTED = ("amsgrad", "maximize", "dampening")
# These choose the program, so are fixed at compilation.
_CONSTANT = ("nesterov", "centered")
_TORCH_ONLY = ("params", "foreach", "fused", "capturable", "differentiable", "maximize")

_DEVICE_KEYS = ("ipu_state", "ipu_param")
# PopTorch's form of an optimizer's state, under those keys. Only PopTorch can read it.
_device_states: MutableMapping[Optimizer, Dict[str, Any]] = WeakKeyDictionary()


class IPUUpdate:
    """An optimizer and the clipping before it, checked. ``where`` is the line that made the optimizer."""

    def __init__(self, optimizer: Optimizer, max_grad_norm: Optional[float], where: str) -> None:
        self.optimizer = optimizer
        self.max_grad_norm = max_grad_norm
        self.where = where
        self.kind = type(optimizer).__name__
        groups = optimizer.param_groups
        self.fixed = {
            "gradient_clip_val": max_grad_norm,
            "The optimizer's parameters": [list(map(id, group["params"])) for group in groups],
            **{f"The optimizer's {name}": [group.get(name) for group in groups] for name in _CONSTANT},
        }
        if type(optimizer) not in _STOCK and not is_poptorchs(optimizer):
            self.refuse(f"The optimizer is {self.kind}, but an IPU has only SGD, Adam, AdamW, RMSprop and LAMB")
        if compat.has_step_hooks(optimizer):
            self.refuse("The optimizer has a step hook, which an update on an IPU would skip")
        for group in groups:
            names = (*_UNSUPPORTED, *(["decoupled_weight_decay"] if self.kind == "Adam" else []))
            for name in filter(group.get, names):
                self.refuse(f"{self.kind} has {name}={group[name]}, which an IPU does not support as torch does")
        if max_grad_norm and self.kind in _NO_CLIPPING:
            self.refuse(f"gradient_clip_val is set, but an IPU clips only with SGD, Adam and AdamW, not {self.kind}")

    def refuse(self, problem: str) -> NoReturn:
        raise NotImplementedError(f"{problem}. Change the optimizer at\n{self.where}")

    def clipping_fault(self, loss_scaling: Optional[float]) -> Optional[str]:
        """PopART clips what feeds its update operator, which is not always the gradient."""
        groups = self.optimizer.param_groups
        mixed_in = {"SGD": ("momentum", "weight_decay"), "Adam": ("weight_decay",)}.get(self.kind, ())
        causes = [name for name in mixed_in if any(group[name] for group in groups)]
        if self.kind == "SGD" and {loss_scaling or 1, getattr(self.optimizer, "loss_scaling", 1)} != {1}:
            causes.append("loss scaling")
        if not (self.max_grad_norm and causes):
            return None
        return (
            f"With {self.kind}, PopTorch clips after applying {' and '.join(causes)}, so gradient_clip_val would give "
            "other updates than in torch. It agrees for AdamW, for Adam without weight_decay and for plain SGD"
        )

    def check_unchanged(self, now: "IPUUpdate") -> None:
        changed = [name for name in self.fixed if self.fixed[name] != now.fixed[name]]
        if changed or now.optimizer is not self.optimizer:
            raise NotImplementedError(
                f"{[*changed, 'The optimizer'][0]} changed during the fit, but an IPU compiles the update once. Start "
                "another fit for the change."
            )

    def among(self, weights: Sequence[Weight]) -> List[Weight]:
        """Those of ``weights`` that the optimizer has."""
        given = {id(parameter) for group in self.optimizer.param_groups for parameter in group["params"]}
        return [weight for weight in weights if id(weight.host) in given]

    def groups_over(self, weights: Sequence[Weight], stand_ins: Sequence[Tensor]) -> Dict[int, List[Tensor]]:
        """By the index of each parameter group, the stand-ins of its parameters. Empty groups are left out."""
        found = {id(weight.host): stand_in for weight, stand_in in zip(weights, stand_ins)}
        groups = ([found[id(p)] for p in group["params"] if id(p) in found] for group in self.optimizer.param_groups)
        return {index: group for index, group in enumerate(groups) if group}


def is_poptorchs(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__ == "poptorch.optim"


class PopTorchOptimizer:
    """The ``poptorch.optim`` class of the same name. Only that can save its state."""

    def __init__(
        self, poptorch: ModuleType, update: IPUUpdate, groups: Dict[int, List[Tensor]], loss_scaling: Optional[float]
    ) -> None:
        self.source = update.optimizer
        self.indices = list(groups)
        device_class = getattr(poptorch.optim, update.kind)
        arguments = [name for name in inspect.signature(device_class).parameters if name not in _TORCH_ONLY]
        self.names = [name for name in arguments if name in self.source.defaults]
        extras = {name: getattr(self.source, name) for name in arguments if hasattr(self.source, name)}
        if update.max_grad_norm:
            extras["max_grad_norm"] = update.max_grad_norm
        if loss_scaling is not None and extras.get("loss_scaling", 1) == 1:
            extras["loss_scaling"] = loss_scaling
        # PopTorch lets a setting change after compilation only if it was passed explicitly.
        settings = {**extras, **self._settings(self.source.param_groups[self.indices[0]])}
        self.optimizer = device_class([{"params": group} for group in groups.values()], **settings)
        for name in set(_CONSTANT).intersection(self.names):
            self.optimizer.variable_attrs.markAsConstant(name)

        if any(value is not None for state in self.source.state.values() for value in state.values()):
            refuse_lost_state("torch", "PopTorch")
        if saved_state(self.source):
            self.optimizer.load_state_dict({**self.optimizer.state_dict(), **saved_state(self.source)})
        self.follow()

    def follow(self) -> None:
        """Take over what a scheduler has set."""
        for index, group in zip(self.indices, self.optimizer.param_groups):
            group.update(self._settings(self.source.param_groups[index]))

    def save_state(self) -> None:
        _keep_device_state(self.source, self.optimizer.state_dict())

    def _settings(self, group: Mapping[str, Any]) -> Dict[str, Any]:
        def plain(value: Union[SupportsFloat, Sequence[SupportsFloat]]) -> object:
            if isinstance(value, Sequence):
                return tuple(map(plain, value))
            return value if isinstance(value, bool) else float(value)

        return {name: plain(group[name]) for name in self.names}


def has_memory(groups: Sequence[Mapping[str, Any]]) -> bool:
    """Whether an update depends on earlier gradients, as with all but SGD without momentum."""
    return any("nesterov" not in group or group["momentum"] for group in groups)


def has_device_state(state: Mapping[str, Any]) -> bool:
    """Whether a saved optimizer needs what only PopTorch can read."""
    return _is_from_device(state) and has_memory(state["param_groups"])


def _is_from_device(state: Mapping[str, Any]) -> bool:
    return all(state.get(key) is not None for key in _DEVICE_KEYS)


def saved_state(optimizer: Optimizer) -> Dict[str, Any]:
    return _device_states.get(optimizer, {})


def forget_state(optimizer: Optimizer) -> None:
    _device_states.pop(optimizer, None)


def load_state(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    """Restore from a checkpoint of any runtime. What the runtime cannot read, it refuses when it starts."""
    optimizer.load_state_dict({**state, **dict.fromkeys(_DEVICE_KEYS)})
    _keep_device_state(optimizer, state)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for index, saved in state["state"].items():
        if parameters[index].dtype == torch.float16:
            # Torch has cast the state to the parameter's type, in which squared gradients vanish.
            optimizer.state[parameters[index]] = {k: v if v is None else v.float().clone() for k, v in saved.items()}


def _keep_device_state(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    forget_state(optimizer)
    if _is_from_device(state):
        _device_states[optimizer] = {key: state[key] for key in _DEVICE_KEYS}


def refuse_lost_state(written_by: str, read_by: str) -> NoReturn:
    raise ValueError(
        f"The optimizer's state was saved by {written_by}, and {read_by} cannot read it, so its momentum and moment "
        f"estimates would be lost. Resume on {written_by}. To train these weights further with a new optimizer, load "
        "them with load_from_checkpoint and fit without ckpt_path."
    )
