"""The thin module that PopTorch traces. The user's module stays on the host, with its Trainer and its metrics."""

from contextlib import ExitStack
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from padlight.masking.isolation import Snapshot
from padlight.runtimes.ipu.base import MicroBatch
from padlight.runtimes.ipu.stage import Stage, stage_starts
from padlight.runtimes.ipu.weights import Weight
from padlight.tracing.trace import record_step
from padlight.tracing.trees import TraceError, named_leaves

_OTHER_LOSSES = ("cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div")


def stacked(stage: Stage, slots: Sequence[MicroBatch]) -> List[Tensor]:
    """The arguments of a call. PopTorch cuts each along dimension 0, so one is added for that."""
    controls = [torch.cat([slot.factors.new_tensor([slot.is_real]), slot.factors]) for slot in slots]
    return [torch.stack(controls), *(torch.stack([slot.tensors[index] for slot in slots]) for index in stage.sent)]


class Wrapper(torch.nn.Module):
    """Holds aliases of the weights' copies. Only the ``trained`` are parameters, as PopTorch updates every one."""

    def __init__(self, poptorch: Any, stage: Stage, trained: Sequence[Weight]) -> None:
        super().__init__()
        self.poptorch, self.stage = poptorch, stage
        self.names = {weight: "model__" + weight.name.replace(".", "__") for weight in stage.weights}
        self.names = {weight: name for weight, name in self.names.items() if weight.copy.numel()}
        for weight, name in self.names.items():
            if weight in trained:
                self.register_parameter(name, torch.nn.Parameter(weight.copy))
            else:
                self.register_buffer(name, weight.copy.detach())

    def forward(self, controls: Tensor, *sent: Tensor) -> Tuple[Tensor, ...]:
        stage, pipeline = self.stage, self.stage.settings.pipeline
        if pipeline:
            self.poptorch.Block.start("0", ipu_id=0)
        is_real, factors = controls[0, 0] > 0, controls[0, 1:]
        tensors = [leaf for _, leaf in named_leaves(stage.batch, "batch") if isinstance(leaf, Tensor)]
        tensors = [torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu") for tensor in tensors]
        for index, tensor in zip(stage.sent, sent):
            tensors[index] = tensor[0]
        held = {weight: getattr(self, name) for weight, name in self.names.items()}
        placement = _Placement(controls.device, held, stage.written, is_real if stage.has_fillers else None)

        def start(number: int) -> None:
            placement.store()  # A buffer has to be written on the IPU that holds it.
            self.poptorch.Block.start(str(number), ipu_id=number)

        with ExitStack() as stack:
            stack.callback(Snapshot(stage.model).restore)
            stack.enter_context(stage_starts(stage.model, pipeline, start))
            if stage.settings.report_dir:
                self._name_scopes(stack)
            stack.enter_context(torch.set_grad_enabled(stage.training))
            with placement:
                recorded = record_step(stage.model, stage.step, stage.batch, tensors, factors)
                if [output.shape for output in recorded.outputs] != [output.shape for output in stage.outputs]:
                    raise TraceError(
                        "The step logs or returns other tensors under PopTorch than in its rehearsal. Do not let "
                        "those depend on poptorch.isRunningOnIpu(), or on a global that the step changes."
                    )
                outputs = [recorded.outputs[index].unsqueeze(0) for index in stage.returned]
            placement.store()
            if not stage.training:
                # An executor needs an output, even if the step only writes to buffers.
                return (*outputs, controls.clone())
            objective: Any = recorded.objective
            # Each of torch's losses marks itself as the one to train on, unless it feeds a later mark.
            for mark in placement.losses:
                objective = torch.where(factors[0] < 0, mark.detach().float().sum(), objective)
            return (*outputs, self.poptorch.identity_loss(objective, reduction="sum"))

    def _name_scopes(self, stack: ExitStack) -> None:
        """PopVision groups operators by these. PopTorch sets them for its own submodules only."""
        for name, module in list(self.stage.model.named_modules())[1:]:
            scope = self.poptorch.NameScope(name.rpartition(".")[2])
            stack.enter_context(module.register_forward_pre_hook(lambda *_, scope=scope: scope.__enter__()))
            stack.enter_context(module.register_forward_hook(lambda *_, scope=scope: scope.__exit__(None, None, None)))


class _Placement(TorchFunctionMode):
    """Puts the device's tensor in place of each of the user's, and moves what else is on the CPU as a constant.

    A weight that the step writes gets a working copy where a filler must not change it, or where the device holds it
    in another type. ``store`` writes those back.
    """

    def __init__(
        self, device: torch.device, held: Dict[Weight, Tensor], written: Sequence[Weight], is_real: Optional[Tensor]
    ) -> None:
        super().__init__()
        self.device, self.held, self.written, self.is_real = device, held, written, is_real
        self.owners = {id(weight.host): weight for weight in held}
        self.working: Dict[Weight, Tensor] = {}
        self.unstored: Dict[Weight, Tensor] = {}
        self.moved: Dict[int, Tuple[Tensor, Tensor]] = {}  # The originals are held so that their ids stay theirs.
        self.losses: List[Tensor] = []

    def store(self) -> None:
        with torch.no_grad():
            for weight, working in list(self.unstored.items()):
                held, value = self.held[weight], working.to(self.held[weight].dtype)
                held.copy_(value if self.is_real is None else torch.where(self.is_real, value, held))
        self.unstored.clear()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Optional[Dict[str, Any]] = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors: List[Tensor] = []
        _map_arguments(lambda value: tensors.append(value) if isinstance(value, Tensor) else None, (args, kwargs))
        if not tensors or not all(map(self._is_literal, tensors)):
            args, kwargs = _map_arguments(self._place, (args, kwargs))
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name.endswith("_loss") or name in _OTHER_LOSSES:
            self.losses.append(result)
        # What a factory such as torch.eye made on the CPU may be filled with random numbers next.
        return self._place(result) if isinstance(result, Tensor) and not self._is_literal(result) else result

    def _is_literal(self, tensor: Tensor) -> bool:
        """A count such as the number of graphs, which has to stay where Python can read it."""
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
