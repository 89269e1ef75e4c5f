"""Replaying traced steps in this process: which trace is valid, and how it is prepared and called."""

import warnings
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Callable, Dict, Hashable, Iterable, List, Optional, Sequence, Tuple

import torch
from torch import Tensor

from padlight.masking.batch_weights import BatchWeights
from padlight.runtimes.base import Gradients, Runtime, StepOutput
from padlight.runtimes.compile import compile_graph
from padlight.runtimes.spare_masks import drop_spare_masks
from padlight.tracing.fx_queries import inputs_of, written_in
from padlight.tracing.prune import prune
from padlight.tracing.recording import StepSpec, loss_of
from padlight.tracing.trace import Trace, TraceSettings, Values, broken
from padlight.tracing.trace_cache import TraceCache
from padlight.tracing.trees import TraceError

# (state, the trace's arguments) to the step's tensors followed by the gradients.
Executable = Callable[[List[Tensor], List[Tensor]], Sequence[Tensor]]


@dataclass
class _Replays:
    traces: TraceCache
    prepared: Dict[Hashable, Tuple[Executable, List[int]]] = field(default_factory=dict)
    compiled: Dict[str, Any] = field(default_factory=dict)
    is_eager: bool = False
    has_warned: bool = False


class ReplayRuntime(Runtime):
    """Traces each stage's step once, compiles it if asked, and replays it. Lightning makes the update."""

    def __init__(self, compile: bool) -> None:
        super().__init__()
        self.compile = compile
        self.shows_progress = False
        self.stages: Dict[Hashable, _Replays] = {}
        self.skip_guard_check = (
            False  # Whether none of the user's code has run since the last replay, of the same step.
        )

    def train(
        self, key: Hashable, spec: StepSpec, batches: Sequence[Any], batch_weights: Sequence[Optional[BatchWeights]]
    ) -> List[StepOutput]:
        with self.default_dtype():
            return [self.run(key, spec, batch, True, weights) for batch, weights in zip(batches, batch_weights)]

    def evaluate(self, key: Hashable, spec: StepSpec, batch: Any, following: Iterable[Any] = ()) -> Any:
        with self.default_dtype():
            return self.run(key, spec, batch, False, may_be_eager=True).result

    def run(
        self,
        key: Hashable,
        spec: StepSpec,
        batch: Any,
        differentiate: bool,
        batch_weights: Optional[BatchWeights] = None,
        may_be_eager: bool = False,
    ) -> StepOutput:
        """Replay the step on ``batch``. ``key`` names the stage.

        A batch that no trace fits is run eagerly. With ``may_be_eager``, so is a step that cannot be traced.
        """
        key = key if batch_weights is None else (key, len(batch_weights.vector))
        if key not in self.stages:
            self.stages[key] = _Replays(TraceCache(spec, TraceSettings(differentiate)))
        stage = self.stages[key]
        stage.traces.spec.step, stage.traces.spec.arguments = spec.step, spec.arguments
        replay = None
        try:
            replay = None if stage.is_eager else self._replay(stage, batch, batch_weights)
        except TraceError as error:
            if not may_be_eager:
                raise
            stage.is_eager = stage.has_warned = True
            warnings.warn(
                f"padlight could not trace the step, so it runs eagerly, which is slower. {error}", stacklevel=2
            )
        if replay is None:
            return self._eagerly(stage, batch, differentiate, batch_weights)
        trace, outputs, values = replay
        gradients = [
            (slot.get(), gradient) for slot, gradient in zip(trace.trained, outputs[len(trace.record.outputs) :])
        ]
        if trace.checks and differentiate:
            self.update_by_hand(gradients)
        return StepOutput(trace.finish(batch, outputs, values), gradients)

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
        self, stage: _Replays, batch: Any, batch_weights: Optional[BatchWeights]
    ) -> Optional[Tuple[Trace, Sequence[Tensor], Values]]:
        inputs = stage.traces.inputs(batch)
        for trace, values in stage.traces.fitting(inputs, batch_weights, self.epoch, self.skip_guard_check):
            state, tensors = trace.state(), trace.arguments(inputs, values, batch_weights)
            execute, written = self._prepared(stage, trace, tensors, batch_weights is not None)
            undo = _undoing([state[index] for index in written], tensors[-1].device) if trace.checks else None
            with torch.no_grad():
                outputs = execute(state, tensors)
            trace.read(outputs, values)
            if undo is None or not broken(trace.checks, values):
                return trace, outputs, values
            undo()
        return None

    def _eagerly(
        self, stage: _Replays, batch: Any, differentiate: bool, batch_weights: Optional[BatchWeights]
    ) -> StepOutput:
        spec = stage.traces.spec
        if not stage.has_warned:
            stage.has_warned = True
            warnings.warn(f"{stage.traces.miss}. Such batches run eagerly, which is slower.", stacklevel=2)
        with torch.set_grad_enabled(differentiate), batch_weights.dividing() if batch_weights else nullcontext():
            result = spec.eagerly(batch)
            loss = loss_of(result) if differentiate else None
            gradients: Gradients = []
            if loss is not None:
                weights = [weight for weight in spec.model.parameters() if weight.requires_grad]
                found = torch.autograd.grad(
                    loss if batch_weights is None else batch_weights.objective(loss), weights, allow_unused=True
                )
                gradients = [(w, torch.empty_like(w).copy_(g)) for w, g in zip(weights, found) if g is not None]
                result = {**result, "loss": loss.detach()} if isinstance(result, dict) else loss.detach()
        if differentiate:
            self.update_by_hand(gradients)
        return StepOutput(result, gradients)

    def _prepared(
        self, stage: _Replays, trace: Trace, tensors: List[Tensor], is_scaled: bool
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
