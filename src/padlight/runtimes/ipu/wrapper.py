"""The thin module that PopTorch traces. The user's module stays on the host, with its Trainer and its metrics."""

import functools
from contextlib import ExitStack
from typing import Any, List, Sequence, Tuple

import torch
from torch import Tensor

from padlight import compat
from padlight.lowering.frames import on_each_call
from padlight.lowering.state import Lowering
from padlight.masking.batch_weights import BatchWeights
from padlight.runtimes.ipu.base import MicroBatch
from padlight.runtimes.ipu.narrowing import Wraps
from padlight.runtimes.ipu.placement import Placement
from padlight.runtimes.ipu.program import Program, stage_starts
from padlight.runtimes.ipu.weights import Weight
from padlight.tracing.recording import number_slots, record_step
from padlight.tracing.trees import TraceError
from padlight.utils.patching import replaced


def stacked(program: Program, slots: Sequence[MicroBatch]) -> List[Tensor]:
    """The arguments of a call. PopTorch cuts each along dimension 0, so one is added for that."""
    vectors = [slot.batch_weights.vector for slot in slots]
    controls = [torch.cat([vector.new_tensor([slot.is_real]), vector]) for slot, vector in zip(slots, vectors)]
    return [torch.stack(controls), *(torch.stack([slot.tensors[index] for slot in slots]) for index in program.sent)]


class Wrapper(torch.nn.Module):
    """Holds aliases of the weights' copies. Only the ``trained`` are parameters, as PopTorch updates every one."""

    def __init__(self, poptorch: Any, program: Program, trained: Sequence[Weight]) -> None:
        super().__init__()
        self.poptorch = poptorch
        self.program = program
        self.wraps = Wraps()
        self.names = {weight: "model__" + weight.name.replace(".", "__") for weight in program.weights}
        self.names = {weight: name for weight, name in self.names.items() if weight.copy.numel()}
        for weight, name in self.names.items():
            if weight in trained:
                self.register_parameter(name, torch.nn.Parameter(weight.copy))
            else:
                self.register_buffer(name, weight.copy.detach())

    def forward(self, controls: Tensor, *sent: Tensor) -> Tuple[Tensor, ...]:
        program, pipeline = self.program, self.program.settings.pipeline
        if pipeline:
            self.poptorch.Block.start("0", ipu_id=0)
        is_real, batch_weights = controls[0, 0] > 0, BatchWeights(controls[0, 1:])
        tensors = [torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu") for tensor in program.inputs.tensors]
        tensors.append(torch.zeros(number_slots(program.inputs), device="cpu"))
        for index, tensor in zip(program.sent, sent):
            tensors[index] = tensor[0].clone()  # PopTorch would follow a write to it back into the stacked input.
        held = {weight: getattr(self, name) for weight, name in self.names.items()}
        placement = Placement(controls.device, held, program.written, is_real if program.has_fillers else None)

        # The same hints lead the step along the same branches as in its rehearsal.
        state = Lowering(program.trace.hints, controls.device)
        state.stock_ties = False

        def start(number: int) -> None:
            placement.store()  # A buffer has to be written on the IPU that holds it.
            with replaced(placement, "starts_block", True), on_each_call(None):
                self.poptorch.Block.start(str(number), ipu_id=number)

        with ExitStack() as stack:
            stack.enter_context(compat.indexing_seen_by_modes([*tensors, *(weight.host for weight in held)]))
            stack.enter_context(stage_starts(program.model, pipeline, start))
            if program.settings.report_dir:
                self._name_scopes(stack)
            stack.enter_context(torch.set_grad_enabled(program.training))
            with placement:
                recorded = record_step(
                    program.spec, program.inputs.with_tensors(tensors[:-1]), state, tensors[-1], batch_weights
                )
                recorded.store()
                shapes = [[output.shape for output in outputs] for outputs in (recorded.outputs, program.outputs)]
                if shapes[0] != shapes[1] or recorded.numbers != program.trace.record.numbers:
                    raise TraceError(
                        "The step logs or returns other tensors under PopTorch than in its rehearsal. Do not let "
                        "those depend on poptorch.isRunningOnIpu()."
                    )
                outputs = [recorded.outputs[index].unsqueeze(0) for index in program.returned]
            placement.store()
            # Executors run a shallow copy of this module.
            self.wraps.calls[:] = placement.wraps.calls
            # The last flag is never set. It keeps this an output, which an executor needs one of.
            outputs.append(torch.stack([*placement.wraps.flags, controls[0, 0] < 0]).unsqueeze(0))
            if not program.training:
                return tuple(outputs)
            objective: Any = recorded.objective
            # Each of torch's losses marks itself as the one to train on, unless it feeds a later mark.
            for mark in placement.losses:
                objective = torch.where(batch_weights.loss_share < 0, mark.detach().float().sum(), objective)
            return (*outputs, self.poptorch.identity_loss(objective, reduction="sum"))

    def _name_scopes(self, stack: ExitStack) -> None:
        """PopVision groups operators by these. PopTorch sets them for its own submodules only."""
        for name, module in list(self.program.model.named_modules())[1:]:
            scope = self.poptorch.NameScope(name.rpartition(".")[2])
            stack.enter_context(module.register_forward_pre_hook(functools.partial(_unwatched, scope.__enter__, ())))
            stack.enter_context(module.register_forward_hook(functools.partial(_unwatched, scope.__exit__, [None] * 3)))


def _unwatched(call: Any, args: Sequence[Any], *_: Any) -> None:
    """What PopTorch changes in Python is no part of the step, and must not be undone."""
    with on_each_call(None):
        call(*args)
