"""Replaying traced steps in this process: which trace is valid, and how it is prepared and called."""

import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Callable, Dict, Hashable, List, NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor

from padlight.runtimes.compile import compile_graph
from padlight.tracing.graphs import inputs_of, written_in
from padlight.tracing.prune import prune
from padlight.tracing.recording import Subject, dividing_by, loss_of
from padlight.tracing.spare_masks import drop_spare_masks
from padlight.tracing.trace import Settings, Trace, Values, broken
from padlight.tracing.traces import Traces
from padlight.tracing.trees import TraceError

# (state, the trace's arguments) to the step's tensors followed by the gradients.
Executable = Callable[[List[Tensor], List[Tensor]], Sequence[Tensor]]
Gradients = List[Tuple[Tensor, Tensor]]  # (parameter, its gradient)


class Replayed(NamedTuple):
    result: Any
    gradients: Gradients


@dataclass
class _Stage:
    traces: Traces
    prepared: Dict[Hashable, Tuple[Executable, List[int]]] = field(default_factory=dict)
    compiled: Dict[str, Any] = field(default_factory=dict)
    is_eager: bool = False
    has_warned: bool = False


class Runtime:
    """Traces each stage's step once, compiles it if asked, and replays it. Lightning makes the update."""

    def __init__(self, compile: bool) -> None:
        self.compile = compile
        self.shows_progress = False
        self.stages: Dict[Hashable, _Stage] = {}
        self.undisturbed = False  # Whether none of the user's code has run since the last replay, of the same step.
        self.epoch: Any = None

    def run(
        self,
        key: Hashable,
        subject: Subject,
        batch: Any,
        differentiate: bool,
        factors: Optional[Tensor] = None,
        may_be_eager: bool = False,
    ) -> Replayed:
        """Replay the step on ``batch``. ``key`` names the stage, and ``factors`` are as in ``record_step``.

        A batch that no trace fits is run eagerly. With ``may_be_eager``, so is a step that cannot be traced.
        """
        key = key if factors is None else (key, len(factors))
        if key not in self.stages:
            self.stages[key] = _Stage(Traces(subject, Settings(differentiate)))
        stage = self.stages[key]
        stage.traces.subject.step, stage.traces.subject.arguments = subject.step, subject.arguments
        replay = None
        try:
            replay = None if stage.is_eager else self._replay(stage, batch, factors)
        except TraceError as error:
            if not may_be_eager:
                raise
            stage.is_eager = stage.has_warned = True
            warnings.warn(
                f"padlight could not trace the step, so it runs eagerly, which is slower. {error}", stacklevel=2
            )
        if replay is None:
            return self._eagerly(stage, batch, differentiate, factors)
        trace, outputs, values = replay
        gradients = [
            (slot.get(), gradient) for slot, gradient in zip(trace.trained, outputs[len(trace.record.outputs) :])
        ]
        if trace.checks and differentiate:
            self.update_by_hand(gradients)
        return Replayed(trace.finish(batch, outputs, values), gradients)

    def prepare(self, trace: Trace, graph: Callable[..., Sequence[Tensor]]) -> Executable:
        return lambda state, tensors: graph(*state, *tensors)

    def take_over_update(self, optimizer: Optional[torch.optim.Optimizer]) -> bool:
        """Whether the next training step will make the update too. None says that it may not."""
        return False

    def update_by_hand(self, gradients: Gradients) -> None:
        """Make an update that was taken over, but is no part of a replay."""

    def release(self) -> None:
        self.stages.clear()

    def _replay(
        self, stage: _Stage, batch: Any, factors: Optional[Tensor]
    ) -> Optional[Tuple[Trace, Sequence[Tensor], Values]]:
        inputs = stage.traces.inputs(batch)
        for trace, values in stage.traces.fitting(inputs, factors, self.epoch, self.undisturbed):
            state, tensors = trace.state(), trace.arguments(inputs, values, factors)
            execute, written = self._prepared(stage, trace, tensors, factors is not None)
            undo = _undoing([state[index] for index in written], tensors[-1].device) if trace.checks else None
            with torch.no_grad():
                outputs = execute(state, tensors)
            trace.read(outputs, values)
            if undo is None or not broken(trace.checks, values):
                return trace, outputs, values
            undo()
        return None

    def _eagerly(self, stage: _Stage, batch: Any, differentiate: bool, factors: Optional[Tensor]) -> Replayed:
        subject = stage.traces.subject
        if not stage.has_warned:
            stage.has_warned = True
            warnings.warn(f"{stage.traces.miss}. Such batches run eagerly, which is slower.", stacklevel=2)
        with torch.set_grad_enabled(differentiate), dividing_by(factors):
            result = subject.eagerly(batch)
            loss = loss_of(result) if differentiate else None
            gradients: Gradients = []
            if loss is not None:
                weights = [weight for weight in subject.model.parameters() if weight.requires_grad]
                found = torch.autograd.grad(loss if factors is None else loss * factors[0], weights, allow_unused=True)
                gradients = [(w, torch.empty_like(w).copy_(g)) for w, g in zip(weights, found) if g is not None]
                result = {**result, "loss": loss.detach()} if isinstance(result, dict) else loss.detach()
        if differentiate:
            self.update_by_hand(gradients)
        return Replayed(result, gradients)

    def _prepared(
        self, stage: _Stage, trace: Trace, tensors: List[Tensor], is_scaled: bool
    ) -> Tuple[Executable, List[int]]:
        """With the positions of the state that it changes."""
        # A change often leaves the graph as it was, as `if self.current_epoch < 5` does in most epochs.
        key = trace.identity, bool(trace.checks), *(slot.identity for slot in trace.trained)
        if key not in stage.prepared:
            prune(trace.graph.graph)
            drop_spare_masks(trace.graph)
            trace.graph.recompile()
            changed = written_in(trace.graph)
            written = [
                index for index, node in enumerate(inputs_of(trace.graph)[: len(trace.slots)]) if node in changed
            ]
            if trace.identity not in stage.compiled:
                stage.compiled[trace.identity] = (
                    compile_graph(
                        trace.graph, trace.state() + tensors, len(trace.trained), is_scaled, self.shows_progress
                    )
                    if self.compile
                    else trace.graph.forward
                )
            stage.prepared[key] = (
                self.prepare(trace, _with_own_gradients(trace, stage.compiled[trace.identity])),
                written,
            )
        return stage.prepared[key]


def _undoing(tensors: List[Tensor], device: torch.device) -> Callable[[], None]:
    """The generator is put back too, or a second attempt would favour the draws that fit its trace."""
    with torch.no_grad():
        saved = [tensor.clone() for tensor in tensors]
    generator: Any = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    draws = generator.get_state()

    @torch.no_grad()
    def undo() -> None:
        generator.set_state(draws)
        for tensor, old in zip(tensors, saved):
            tensor.copy_(old)

    return undo


def _with_own_gradients(trace: Trace, graph: Callable[..., Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
    """Give each gradient memory of its own, in its parameter's layout: clipping and fused optimizers assume both.

    A copy inside the graph would not do, as Inductor merges equal outputs again.
    """
    copied: Optional[List[int]] = None

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        nonlocal copied
        outputs = list(graph(*inputs))
        first = len(outputs) - len(trace.trained)
        if copied is None:
            users = Counter(tensor.untyped_storage().data_ptr() for tensor in (*inputs, *outputs))
            copied = [
                index
                for index, (slot, gradient) in enumerate(zip(trace.trained, outputs[first:]))
                if users[gradient.untyped_storage().data_ptr()] > 1 or gradient.stride() != slot.get().stride()
            ]
        for index in copied:
            outputs[first + index] = torch.empty_like(trace.trained[index].get()).copy_(outputs[first + index])
        return outputs

    return run
