"""Replaying traced steps in this process: which trace is valid, and how it is prepared and called."""

import operator
import warnings
from collections import Counter
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, Callable, Dict, Hashable, Iterable, List, MutableMapping, Optional, Sequence, Set, Tuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch_geometric.data import Batch

from padlight.batching.padding.deferred import PlannedStep, planned_step
from padlight.batching.padding.resident import ResidentTable
from padlight.batching.schema.table import Table
from padlight.masking.batch_weights import BatchWeights
from padlight.runtimes.base import Gradients, Runtime, StepOutput
from padlight.runtimes.compile import compile_graph
from padlight.runtimes.failures import Step, all_or_nothing, checking
from padlight.runtimes.host_operators import upload_constants
from padlight.runtimes.planned import GatheredSteps, PlannedInputs
from padlight.runtimes.rewrites.spare_masks import drop_spare_masks
from padlight.tracing.fx_queries import inputs_of, written_in
from padlight.tracing.inputs import Inputs
from padlight.tracing.prune import prune
from padlight.tracing.recording import StepSpec, loss_of
from padlight.tracing.trace import Trace, TraceSettings, Values, broken
from padlight.tracing.trace_cache import TraceCache
from padlight.tracing.trees import TraceError
from padlight.utils.patching import replaced

# (state, the trace's arguments) to the step's tensors followed by the gradients.
Executable = Callable[[List[Tensor], List[Tensor]], Sequence[Tensor]]
# (state, gathered steps, which of them, their numbers, further arguments) to their tensors and the last gradients.
PlannedExecutable = Callable[
    [List[Tensor], GatheredSteps, slice, Optional[Tensor], List[Tensor]],
    Tuple[List[Sequence[Tensor]], Sequence[Tensor]],
]


@dataclass
class _Replays:
    traces: TraceCache
    compile: bool
    prepared: Dict[Hashable, Tuple[Executable, List[int]]] = field(default_factory=dict)
    compiled: Dict[str, Any] = field(default_factory=dict)
    graphs: Dict[str, GraphModule] = field(default_factory=dict)  # What was compiled.
    prepared_for_plans: Dict[Hashable, PlannedExecutable] = field(default_factory=dict)
    planned: Optional[Tuple[PlannedInputs, PlannedExecutable]] = None
    has_tried_to_plan: Tuple[Any, ...] = ()  # The trace and the table of the latest attempt.
    is_eager: bool = False
    has_warned: bool = False


class ReplayRuntime(Runtime):
    """Traces each stage's step once, compiles it if asked, and replays it. Lightning makes the update."""

    def __init__(self, compile: bool) -> None:
        super().__init__()
        self.compile = compile
        self.uncompiled: Set[Hashable] = set()  # The stages that are too short to repay compiling.
        self.shows_progress = False
        self.stages: Dict[Hashable, _Replays] = {}
        self.skip_guard_check = False  # Whether none of the user's code has run since the last replay.
        self.tables: MutableMapping[int, ResidentTable] = WeakValueDictionary()

    def train(
        self, key: Hashable, spec: StepSpec, batches: Sequence[Any], batch_weights: Sequence[Optional[BatchWeights]]
    ) -> List[StepOutput]:
        """Several ``batches`` need the update to have been taken over, as one follows each."""
        with self.default_dtype():
            outputs = self._replay_planned(self.stages.get(key), spec, batches, None) if len(batches) > 1 else None
            if outputs is not None:
                return outputs
            outputs = [self.run(key, spec, batches[0], True, batch_weights[0])]
            for batch, weights in zip(batches[1:], batch_weights[1:]):
                with replaced(self, "skip_guard_check", True):
                    outputs.append(self.run(key, spec, batch, True, weights))
            return outputs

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
            traces = TraceCache(spec, TraceSettings(differentiate, guards_strides=True), rewrite=_simplify)
            self.stages[key] = _Replays(traces, self.compile and key not in self.uncompiled)
        stage = self.stages[key]
        planned = self._replay_planned(stage, spec, [batch], batch_weights)
        if planned is not None:
            return planned[0]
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
        gradients = trace.with_parameters(outputs[len(outputs) - len(trace.trained) :])
        result = trace.finish(batch, outputs, values)
        if trace.delays_update and differentiate:
            self.update_by_hand(gradients)
        return StepOutput(result, gradients)

    def enforcing(self, trace: Trace, step: Step, written: Sequence[int]) -> Step:
        """``step``, made to stop the run if a requirement fails. It changes its inputs at the positions ``written``."""
        return all_or_nothing(checking(trace, step, trace.raise_failure), written)

    def raise_failure(self) -> None:
        """Wait for the device, and raise for a requirement that has failed there since its replay returned."""

    def prepare(self, trace: Trace, graph: Callable[..., Sequence[Tensor]]) -> Executable:
        return lambda state, tensors: graph(*state, *tensors)

    def prepare_planned(self, inputs: PlannedInputs, graph: Callable[..., Sequence[Tensor]]) -> PlannedExecutable:
        def execute(state: Any, gathered: GatheredSteps, steps: slice, numbers: Any, further: List[Tensor]) -> Any:
            tensors = [each[steps.start] for each in gathered.stacked]
            tensors[-1] = tensors[-1] if numbers is None else numbers[0]
            outputs = graph(*state, *inputs.arguments(tensors), *further)
            kept = len(outputs) - len(inputs.trace.trained)
            # One may be a view of the gathered steps, all of which it would keep alive, and `torch.save` would write.
            return [[each.clone() for each in outputs[:kept]]], outputs[kept:]

        return execute

    def resident_device(self, table: Table) -> torch.device:
        """Where the dataset stays, to have its batches gathered there."""
        return torch.device("cpu")

    def upload(self, tensor: Tensor) -> Tensor:
        """A tensor of the host on the device."""
        return tensor

    def transfer(self, batches: List[Batch]) -> List[Batch]:
        """Move padded batches to the device. This may change them."""
        return [batch.cpu() for batch in batches]

    def take_over_update(self, optimizer: Optional[torch.optim.Optimizer]) -> bool:
        """Whether the next training step will make the update too. None says that it may not."""
        return False

    def update_by_hand(self, gradients: Gradients) -> None:
        """Make an update that was taken over, but is no part of a replay."""

    def release(self) -> None:
        self.stages.clear()

    def _replay_planned(
        self, stage: Optional[_Replays], spec: StepSpec, batches: Sequence[Any], batch_weights: Optional[BatchWeights]
    ) -> Optional[List[StepOutput]]:
        """None if one of the batches has been built, or needs more than the latest trace as it is."""
        steps: List[Any] = list(map(planned_step, batches))
        if stage is None or stage.planned is None or stage.is_eager or not all(steps):
            return None
        inputs, execute = stage.planned
        trace, fitted = inputs.trace, inputs.fit(steps, spec.arguments)
        if fitted is None or not stage.traces.note_replay(trace):
            return None
        gathered, values = fitted
        numbers = inputs.numbers(values) if inputs.has_other_numbers else None
        span, further = slice(steps[0].number, steps[-1].number + 1), [batch_weights.vector] if batch_weights else []
        with torch.no_grad():
            outputs, last = execute(trace.state(), gathered, span, numbers, further)
        if trace.record.leaves:
            trace.read(outputs[0], values[0])
        gradients = trace.with_parameters(last)
        return [StepOutput(result, gradients) for result in map(trace.finish, batches, outputs, values)]

    def _plan(self, stage: _Replays, step: PlannedStep, trace: Trace, inputs: Inputs) -> None:
        """Let later steps like this one go without their batches."""
        gatherer, attempt = step.chunk.gatherer, (trace, step.chunk.gatherer.table, step.chunk.bounds)
        if len(attempt) == sum(map(operator.is_, attempt, stage.has_tried_to_plan)):
            return
        earlier, stage.has_tried_to_plan = stage.planned, attempt
        if earlier is not None and earlier[0].trace is trace and earlier[0].gathered(step.chunk) is not None:
            return
        stage.planned = None
        if not PlannedInputs.suits(trace, inputs) or stage.traces.repadder.changed:
            return
        table = self.tables.get(id(gatherer.table))
        if table is None or table.layout != gatherer.layout:
            table = self.tables[id(gatherer.table)] = ResidentTable(gatherer, self.resident_device(gatherer.table))
        planned = PlannedInputs(trace, stage.graphs[trace.identity], inputs, step.chunk, table, self.upload)
        if not planned.agrees(step, inputs):
            return
        key = trace.identity, planned.has_other_numbers, *(slot.identity for slot in trace.trained)
        if key not in stage.prepared_for_plans:
            stage.prepared_for_plans[key] = self.prepare_planned(planned, self._step(stage, trace))
        stage.planned = planned, stage.prepared_for_plans[key]

    def _replay(
        self, stage: _Replays, batch: Any, batch_weights: Optional[BatchWeights]
    ) -> Optional[Tuple[Trace, Sequence[Tensor], Values]]:
        step = planned_step(batch)
        inputs = stage.traces.inputs(batch)
        for trace, values in stage.traces.fitting(inputs, batch_weights, self.skip_guard_check):
            state, tensors = trace.state(), trace.arguments(inputs, values, batch_weights)
            execute, written = self._prepared(stage, trace, tensors, batch_weights is not None)
            with torch.no_grad(), ExitStack() as unless_kept:
                if trace.checks:
                    unless_kept.callback(_undoing([state[index] for index in written], tensors[-1].device))
                outputs = execute(state, tensors)
                trace.read(outputs, values)
                if broken(trace.checks, values):
                    continue
                if trace.checks:  # Only now, as a way that the step should not have taken may break a requirement.
                    trace.raise_failure(trace.report(outputs))
                unless_kept.pop_all()
            if step is not None:
                self._plan(stage, step, trace, inputs)
            return trace, outputs, values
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
                loss = loss.detach().clone()  # The step may have kept it.
                result = {**result, "loss": loss} if isinstance(result, dict) else loss
        if differentiate:
            self.update_by_hand(gradients)
        return StepOutput(result, gradients)

    def _prepared(
        self, stage: _Replays, trace: Trace, tensors: List[Tensor], is_scaled: bool
    ) -> Tuple[Executable, List[int]]:
        """With the positions of the state that it changes."""
        # A change often leaves the graph as it was, as `if self.current_epoch < 5` does in most epochs.
        key = trace.identity, bool(trace.checks), trace.delays_update, *(slot.identity for slot in trace.trained)
        if key not in stage.prepared:
            upload_constants(trace.graph, tensors[-1].device)
            trace.graph.recompile()
            if trace.identity not in stage.compiled:
                stage.graphs[trace.identity] = trace.graph
                stage.compiled[trace.identity] = (
                    compile_graph(
                        trace.graph, trace.state() + tensors, len(trace.trained), is_scaled, self.shows_progress
                    )
                    if stage.compile
                    else trace.graph.forward
                )
            stage.prepared[key] = self.prepare(trace, self._step(stage, trace)), _written_state(stage, trace)
        return stage.prepared[key]

    def _step(self, stage: _Replays, trace: Trace) -> Step:
        step = _with_own_gradients(trace, stage.compiled[trace.identity])
        if trace.checks or not trace.record.requirements:
            return step
        return self.enforcing(trace, step, _written_state(stage, trace))


def _written_state(stage: _Replays, trace: Trace) -> List[int]:
    graph = stage.graphs[trace.identity]
    changed = written_in(graph)
    return [index for index, node in enumerate(inputs_of(graph)[: len(trace.slots)]) if node in changed]


def _simplify(trace: Trace) -> None:
    prune(trace.graph.graph)
    drop_spare_masks(trace.graph)
    trace.graph.recompile()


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
