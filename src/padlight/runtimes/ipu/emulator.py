"""The IPU's execution model on the CPU. It is not an IPU, and says nothing of memory or speed."""

import copy
import warnings
from collections import defaultdict
from typing import Dict, List, Optional, Sequence

import torch
from torch import Tensor

from padlight import compat
from padlight.runtimes.failures import all_or_nothing
from padlight.runtimes.ipu.base import IPURuntime, MicroBatch
from padlight.runtimes.ipu.narrowing import check_fits
from padlight.runtimes.ipu.optimizers import (
    Update,
    forget_state,
    has_memory,
    is_poptorchs,
    refuse_lost_state,
    saved_state,
)
from padlight.runtimes.ipu.program import Program
from padlight.runtimes.ipu.settings import IPUSettings
from padlight.runtimes.ipu.weights import Weight


class Emulator(IPURuntime):
    """Replays the rehearsal's graph for each micro-batch, on private weights."""

    emulated = True

    def __init__(self, model: torch.nn.Module, settings: IPUSettings) -> None:
        super().__init__(model, settings)
        self.twin: Optional[_Twin] = None
        if settings.dtype == torch.float16 and not compat.HAS_HALF_ON_CPU:
            raise NotImplementedError(
                f"The emulator needs torch 2.2 or later for precision='16-true', but this is {torch.__version__}. Use "
                "'32-true' here, or IPUStrategy(ipu_model=True) where PopTorch is installed."
            )
        if any(parameter.dtype == torch.float64 for parameter in model.parameters()):
            self.narrowed = {torch.int64: torch.int32}
            warnings.warn(
                "The module is in float64. The emulator keeps that, for exact comparisons, but PopTorch refuses it.",
                stacklevel=2,
            )

    def for_device(self, tensor: Tensor, name: str) -> Tensor:
        check_fits(tensor, self.narrowed.get(tensor.dtype), repr(name))
        return tensor

    def execute(self, program: Program, slots: List[MicroBatch], upload: bool) -> List[Sequence[Tensor]]:
        results: List[Sequence[Tensor]] = []
        scale = self.settings.loss_scaling or 1.0
        gradients: Dict[int, Tensor] = {}
        self.weights.outdate(program.written, download=lambda: None)
        for position, slot in enumerate(slots):
            if slot.is_real:
                outputs = self._replay(program, slot, position % program.call_shape.replicas, scale)
                results.append([self._narrow(outputs[index]).clone() for index in program.returned])
                for trained, gradient in zip(program.trace.trained, outputs[len(program.outputs) :]):
                    gradient = gradient.to(torch.promote_types(gradient.dtype, torch.float32)) / scale
                    gradients[id(trained.get())] = gradients.get(id(trained.get()), 0) + gradient
            if program.training and (position + 1) % program.call_shape.per_update == 0:
                self._update(program, gradients)
                gradients = {}
        return results

    def fetch_optimizer_state(self) -> None:
        """The twin keeps it there."""

    def drop(self, program: Program) -> None:
        """It compiles nothing."""

    def _replay(self, program: Program, slot: MicroBatch, replica: int, scale: float) -> Sequence[Tensor]:
        # Each replica has buffers of its own, and the first one's are those that come back.
        state = [w.copy.clone() if replica and w in program.written else w.copy for w in program.weights]
        inputs = [self._narrow(t).to(t.dtype, copy=True).contiguous() for t in slot.tensors]

        def step(*tensors: Tensor) -> Sequence[Tensor]:
            outputs = program.trace.graph.forward(*tensors)
            if program.changes_state:  # Otherwise the batch may be one that is computed ahead, and never asked for.
                program.raise_failure([outputs[index] for index in program.returned])
            return outputs

        written = [place for place, weight in enumerate(program.weights) if weight in program.written]
        return all_or_nothing(step, written)(*state, *inputs, slot.batch_weights.scaled(scale).vector)

    def _narrow(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.narrowed.get(tensor.dtype, tensor.dtype))

    def _update(self, program: Program, gradients: Dict[int, Tensor]) -> None:
        assert self.update is not None
        if self.twin is None:
            fault = self.update.clipping_fault(self.settings.loss_scaling)
            if fault:
                warnings.warn(f"{fault}. The emulator clips as torch does, but an IPU run is refused.", stacklevel=2)
            self.twin = _Twin(
                self.update, [w for w in program.trained(self.update.optimizer) if id(w.host) in gradients]
            )
        if self.settings.dtype == torch.float16 and not all(g.isfinite().all() for g in gradients.values()):
            raise FloatingPointError(
                f"A gradient is not finite in half precision with loss_scaling={self.settings.loss_scaling}, and an "
                "IPU would apply it. Lower IPUStrategy(loss_scaling=...), or use precision='32-true'."
            )
        self.weights.outdate(self.twin.weights, download=lambda: None)
        self.twin.step([gradients[id(weight.host)] for weight in self.twin.weights])


class _Twin:
    """Steps the copies, and keeps its state in the user's optimizer, so that checkpoints are torch's own."""

    def __init__(self, update: Update, weights: List[Weight]) -> None:
        if is_poptorchs(update.optimizer):
            update.refuse("The emulator takes the optimizers of torch.optim, not those of poptorch.optim")
        if saved_state(update.optimizer) and has_memory(update.optimizer.param_groups):
            refuse_lost_state("PopTorch", "the emulator")
        forget_state(update.optimizer)
        self.update = update
        self.weights = weights
        # An IPU keeps the state of a half-precision weight in float32 too.
        self.wide = [w.copy.to(torch.promote_types(w.copy.dtype, torch.float32), copy=True) for w in weights]
        self.groups = update.groups_over(weights, self.wide)
        self.optimizer = copy.copy(update.optimizer)

    def step(self, gradients: List[Tensor]) -> None:
        source = self.update.optimizer
        self.optimizer.param_groups = [{**source.param_groups[i], "params": group} for i, group in self.groups.items()]
        self.optimizer.state = defaultdict(dict)
        for weight, wide, gradient in zip(self.weights, self.wide, gradients):
            self.optimizer.state[wide] = source.state[weight.host]
            wide.copy_(weight.copy).grad = gradient.contiguous()
        if self.update.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self.wide, self.update.max_grad_norm)
        self.optimizer.step()
        for weight, wide in zip(self.weights, self.wide):
            weight.copy.copy_(wide)
