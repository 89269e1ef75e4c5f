"""The IPU's execution model on the CPU. It is not an IPU, and says nothing of memory or speed."""

import copy
import warnings
from collections import defaultdict
from typing import Dict, List, Optional, Sequence

import torch
from torch import Tensor

from padlight import compat
from padlight.batching.schema.trees import map_leaves
from padlight.runtimes.ipu.base import IPURuntime, MicroBatch
from padlight.runtimes.ipu.narrowing import check_fits, check_result
from padlight.runtimes.ipu.optimizers import (
    IPUUpdate,
    forget_state,
    has_memory,
    is_poptorchs,
    refuse_lost_state,
    saved_state,
)
from padlight.runtimes.ipu.program import Program
from padlight.runtimes.ipu.settings import IPUSettings
from padlight.runtimes.ipu.weights import Weight
from padlight.tracing.fx_queries import evaluate


class Emulator(IPURuntime):
    """Runs and differentiates the graph that PopTorch would get, for each micro-batch, on private weights."""

    def __init__(self, model: torch.nn.Module, settings: IPUSettings) -> None:
        super().__init__(model, settings)
        self.optimizer: Optional[_EmulatedOptimizer] = None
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
        gradients: Dict[Weight, Tensor] = {}
        self.weights.outdate(program.written, download=lambda: None)
        for position, slot in enumerate(slots):
            if slot.is_real:
                results.append(self._run(program, slot, position % program.call_shape.replicas, gradients))
            if program.training and (position + 1) % program.call_shape.per_update == 0:
                self._update(program, gradients)
                gradients = {}
        return results

    def fetch_optimizer_state(self) -> None:
        """The emulator keeps that state in the user's optimizer all along."""

    def drop(self, program: Program) -> None:
        """The emulator compiles nothing, so it has nothing to free."""

    def _run(self, program: Program, slot: MicroBatch, replica: int, sums: Dict[Weight, Tensor]) -> Sequence[Tensor]:
        """Return the results of one micro-batch, and add its gradients to ``sums``."""
        graph, scale = program.graph, self.settings.loss_scaling or 1.0
        values = {node: w.copy.detach().requires_grad_(w in program.trained) for w, node in graph.weights.items()}
        values.update(zip(graph.fields, (self._narrow(x).to(x.dtype, copy=True).contiguous() for x in slot.tensors)))
        values[graph.batch_weights] = slot.batch_weights.scaled(scale).vector
        number = program.branches.index(slot.branch)
        values[graph.branch] = torch.tensor(number)
        with torch.enable_grad():
            for node in graph.nodes:
                if number in graph.branches.get(node, [number]):
                    values[node] = evaluate(graph.module, node, values.__getitem__)
                    check_result(node, values[node], self.narrowed)
                    continue
                try:
                    values[node] = evaluate(graph.module, node, values.__getitem__)
                except (RuntimeError, IndexError):  # Such as a division by zero, which the step's own `if` avoids.
                    values[node] = map_leaves(lambda x: torch.zeros(x.shape, dtype=x.dtype), node.meta["val"])
        results = program.results_of(slot.branch, [self._narrow(values[node]).clone() for node in graph.results])
        if program.changes_state:  # Otherwise the batch may be one that is computed ahead, and never asked for.
            slot.branch.raise_failure(results)
        if graph.objective is not None:
            wanted = [values[graph.weights[weight]] for weight in program.trained]
            for weight, gradient in zip(program.trained, torch.autograd.grad(values[graph.objective], wanted)):
                sums[weight] = sums.get(weight, 0) + gradient.to(_wide(gradient)) / scale
        # Each replica has buffers of its own, and the first one's are those that come back.
        for weight in [] if replica else program.written:
            weight.copy.copy_(values[graph.writes[graph.weights[weight]]])
        return results

    def _narrow(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.narrowed.get(tensor.dtype, tensor.dtype))

    def _update(self, program: Program, gradients: Dict[Weight, Tensor]) -> None:
        assert self.update is not None
        if self.optimizer is None:
            fault = self.update.clipping_fault(self.settings.loss_scaling)
            if fault:
                warnings.warn(f"{fault}. The emulator clips as torch does, but an IPU run is refused.", stacklevel=2)
            self.optimizer = _EmulatedOptimizer(self.update, self.update.among(program.trained))
        if self.settings.dtype == torch.float16 and not all(g.isfinite().all() for g in gradients.values()):
            raise FloatingPointError(
                f"A gradient is not finite in half precision with loss_scaling={self.settings.loss_scaling}, and an "
                "IPU would apply it. Lower IPUStrategy(loss_scaling=...), or use precision='32-true'."
            )
        self.weights.outdate(self.optimizer.weights, download=lambda: None)
        self.optimizer.step([gradients[weight] for weight in self.optimizer.weights])


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


class _EmulatedOptimizer:
    """Steps the copies, and keeps its state in the user's optimizer, so that checkpoints are torch's own."""

    def __init__(self, update: IPUUpdate, weights: List[Weight]) -> None:
        if is_poptorchs(update.optimizer):
            update.refuse("The emulator takes the optimizers of torch.optim, not those of poptorch.optim")
        if saved_state(update.optimizer) and has_memory(update.optimizer.param_groups):
            refuse_lost_state("PopTorch", "the emulator")
        forget_state(update.optimizer)
        self.update = update
        self.weights = weights
        # An IPU keeps the state of a half-precision weight in float32 too.
        self.wide = [w.copy.to(_wide(w.copy), copy=True) for w in weights]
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
