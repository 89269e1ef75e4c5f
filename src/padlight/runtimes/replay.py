"""Replaying traced steps in this process: which trace is valid, and how it is prepared and called."""

import functools
import itertools
import math
import warnings
from collections import Counter
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Callable, Dict, Hashable, Iterable, List, MutableMapping, NamedTuple, Optional, Sequence, Tuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch_geometric.data import Batch

from padlight.batching.padding.gather import DeviceTable
from padlight.batching.padding.learned_sizes import LearnedSizes
from padlight.batching.padding.metadata import padding_of
from padlight.batching.padding.steps import Step as LoaderStep
from padlight.batching.padding.steps import Steps, step_of
from padlight.batching.schema.field_names import base_name
from padlight.masking.batch_weights import BatchWeights
from padlight.passes.rows import Capacities
from padlight.runtimes.ahead import Ahead
from padlight.runtimes.base import Gradients, Runtime, StepOutput, Update
from padlight.runtimes.compile import compile_graph
from padlight.runtimes.failures import Step, all_or_nothing, checking
from padlight.runtimes.gradient_sums import GradientSums
from padlight.runtimes.host_operators import upload_constants
from padlight.runtimes.optimising import optimising
from padlight.runtimes.repaying import ON_CPU, repays
from padlight.runtimes.rewrites.spare_masks import drop_spare_masks
from padlight.runtimes.step_inputs import Stacked, StepInputs
from padlight.tracing.fx_queries import inputs_of, written_in
from padlight.tracing.inputs import Inputs
from padlight.tracing.prune import prune
from padlight.tracing.recording import StepSpec, loss_of
from padlight.tracing.trace import Trace, Values, broken
from padlight.tracing.trace_cache import TraceCache
from padlight.tracing.trees import TraceError
from padlight.utils.patching import replaced


class Call(NamedTuple):
    """What one call to the device takes besides the state.

    Attributes:
        numbers: In place of those in ``stacked``, if the graph takes others than counts, such as ``batch_idx``.
        further: The vector of the ``BatchWeights``, if there are any. It may still be on the host.
    """

    stacked: Stacked
    numbers: Optional[Tensor]
    further: List[Tensor]

    def arguments(self) -> List[List[Tensor]]:
        """For each step, the tensors that the graph reads."""
        steps = self.stacked.of_each_step()
        for step, numbers in zip(steps, () if self.numbers is None else self.numbers):
            step[-1] = numbers
        return [step + self.further for step in steps]


# Takes the state, and returns the tensors of each step, and the gradients of the last.
Executable = Callable[[List[Tensor], Call], Tuple[List[Sequence[Tensor]], Sequence[Tensor]]]


class _UndoneError(RuntimeError):
    """A kernel has raised, perhaps on a way that the step should not have taken. The eager step will tell."""


class _Prepared(NamedTuple):
    execute: Executable
    read: List[int]  # The positions of the batch's tensors that the graph reads.
    written: List[int]  # The positions of the state that it changes.
    ahead: Optional[Tuple[Ahead, "_Prepared"]] = None  # What finds its numbers before a replay, and that replay.
    is_known: bool = False  # Whether this is such a replay, which the host need not wait for.


@dataclass
class _Stage:
    traces: TraceCache
    compiled: Dict[str, Tuple[GraphModule, Step]] = field(default_factory=dict)  # By the identity of the trace.
    prepared: Dict[Hashable, _Prepared] = field(default_factory=dict)
    by_trace: MutableMapping[Trace, _Prepared] = field(default_factory=WeakKeyDictionary)
    step_inputs: Optional[StepInputs] = None
    on_device: Optional[DeviceTable] = None
    gathering: Optional[Tuple[Hashable, StepInputs, Trace, List[int]]] = None  # How the latest steps were gathered.
    is_eager: bool = False
    has_warned: bool = False


class ReplayRuntime(Runtime):
    """Traces each stage's step once, compiles it if asked, and replays it. Lightning makes the update.

    Attributes:
        steps_ahead: Tells how many steps the running stage will make in all, which decides whether it is compiled.
        sums: Where training steps add their gradients, if an update that was taken over spans several batches.
    """

    least_saving = 0.0  # As in `trim_rows`.
    costs = ON_CPU
    computes_ahead = False  # It pays only where reading a number would make the host wait.

    def __init__(self, compile: bool) -> None:
        super().__init__()
        self.compile = compile
        self.steps_ahead: Callable[[], float] = lambda: math.inf
        self.sums: Optional[GradientSums] = None
        self.gathered: WeakSet[Steps] = WeakSet()
        self.shows_progress = False
        self.stages: Dict[Hashable, _Stage] = {}
        self.skip_guard_check = False  # Whether none of the user's code has run since the last replay.

    def train(
        self, key: Hashable, spec: StepSpec, batches: Sequence[Batch], batch_weights: Sequence[Optional[BatchWeights]]
    ) -> List[StepOutput]:
        """Several ``batches`` need the update to have been taken over, as one follows each."""
        with self.default_dtype():
            outputs = self._on_steps(self._stage(key, spec, True), batches, None) if len(batches) > 1 else None
            if outputs is not None:
                return outputs
            outputs = [self.run(key, spec, batches[0], True, batch_weights[0])]
            for batch, weights in zip(batches[1:], batch_weights[1:]):
                with replaced(self, "skip_guard_check", True):
                    outputs.append(self.run(key, spec, batch, True, weights))
            return outputs

    def evaluate(self, key: Hashable, spec: StepSpec, batch: Batch, following: Iterable[Batch] = ()) -> object:
        with self.default_dtype():
            return self.run(key, spec, batch, False, may_be_eager=True).result

    def run(
        self,
        key: Hashable,
        spec: StepSpec,
        batch: Batch,
        differentiate: bool,
        batch_weights: Optional[BatchWeights] = None,
        may_be_eager: bool = False,
    ) -> StepOutput:
        """Replay the step on ``batch``. ``key`` names the stage.

        A batch that no trace fits is run eagerly. With ``may_be_eager``, so is a step that cannot be traced.
        """
        stage = self._stage(key if batch_weights is None else (key, len(batch_weights.vector)), spec, differentiate)
        with suppress(_UndoneError):  # The attempt below meets it again.
            outputs = self._on_steps(stage, [batch], batch_weights)
            if outputs:
                return outputs[0]
        if batch_weights is not None and batch_weights.vector.is_cpu:
            batch_weights = BatchWeights(self.upload(batch_weights.vector))
        on_inputs = functools.partial(self._on_real_rows, stage, step_of(batch), batch_weights)
        try:
            replay = None if stage.is_eager else stage.traces.attempt(batch, on_inputs)
        except _UndoneError as error:
            replay, stage.traces.miss = None, f"A replay failed before its branches could be checked ({error})"
        except TraceError as error:
            if not may_be_eager:
                raise
            replay, stage.is_eager, stage.has_warned = None, True, True
            warnings.warn(
                f"padlight could not trace the step, so it runs eagerly, which is slower. {error}", stacklevel=2
            )
        return replay()[0] if replay else self._eagerly(stage, batch, differentiate, batch_weights)

    def enforcing(self, trace: Trace, step: Step, written: Sequence[int]) -> Step:
        """``step``, made to stop the run if a requirement fails. It changes its inputs at the positions ``written``."""
        return all_or_nothing(checking(trace, step, trace.raise_failure), written)

    def raise_failure(self) -> None:
        """Wait for the device, and raise for a requirement that has failed there since its replay returned."""

    def prepare(self, trace: Trace, step: Step, written: Sequence[int], delays_update: bool) -> Executable:
        """``step`` takes the state, and then one of ``Call.arguments``. ``written`` is as in ``enforcing``."""

        def execute(state: List[Tensor], call: Call) -> Tuple[List[Sequence[Tensor]], Sequence[Tensor]]:
            (arguments,) = call.arguments()
            outputs = step(*state, *arguments)
            kept = len(outputs) - len(trace.trained)
            # One may be a view of the gathered steps, all of which it would keep alive, and `torch.save` would write.
            return [[each.clone() for each in outputs[:kept]]], outputs[kept:]

        return execute

    def table_on_device(self, steps: Steps) -> Optional[DeviceTable]:
        """The table of ``steps``, if they are to be gathered on the device."""
        return None

    def stack(self, tensors: List[Tensor], numbers: Tensor, is_on_host: bool) -> Stacked:
        """Bring the gathered ``tensors`` of some steps and their ``numbers``, which are on the host, to the device."""
        return Stacked([*tensors, numbers])

    def upload(self, tensor: Tensor) -> Tensor:
        """A tensor of the host on the device."""
        return tensor

    def transfer(self, batch: Batch) -> Batch:
        """Move real rows to the device. This may change ``batch``."""
        return batch.cpu()

    def take_over_update(self, update: Optional[Update]) -> bool:
        return False

    def end_by_hand(self, gradients: Gradients) -> None:
        """Make an update that was taken over, or add to ``sums``, where that is no part of a replay."""

    def update_from(self, sums: GradientSums) -> None:
        """Make an update that was taken over, for the parameters of ``sums`` that have a gradient."""

    def release(self) -> None:
        for steps in self.gathered:  # A loader keeps its last ones.
            steps.gathered.clear()
        self.sums = None
        self.stages.clear()

    def _stage(self, key: Hashable, spec: StepSpec, differentiate: bool) -> _Stage:
        if key not in self.stages:
            capacities = self.capacities.setdefault(repr(key), Capacities())
            settings = optimising(differentiate, capacities, self.least_saving)
            traces = TraceCache(spec, settings, True, _simplify, capacities.note_overflow, LearnedSizes())
            self.stages[key] = _Stage(traces)
        stage = self.stages[key]
        stage.traces.spec.step, stage.traces.spec.arguments = spec.step, spec.arguments
        return stage

    def _on_steps(
        self, stage: _Stage, batches: Sequence[Batch], batch_weights: Optional[BatchWeights]
    ) -> Optional[List[StepOutput]]:
        """Replay consecutive steps. None if Python has looked into one, or if they need more than a known trace."""
        found, inputs = list(map(step_of, batches)), stage.step_inputs
        if found[0] is None or inputs is None or stage.is_eager or inputs.revisions != stage.traces.revisions:
            return None
        steps, first, count = found[0].steps, found[0].number, len(found)
        is_one_run = all(each and each.steps is steps and each.number == n for n, each in enumerate(found, first))
        if not is_one_run or steps.form != inputs.form:
            return None
        for trace, own in stage.traces.fitting(inputs(batches[0], found[0]), None, self.skip_guard_check, False):
            values = [own, *({**own, **counts} for counts in inputs.counts(steps)[first + 1 : first + count])]
            prepared = stage.by_trace.get(trace)
            if prepared is None or trace.needs_batch:
                return None
            known = prepared.ahead and prepared.ahead[0].of_steps(trace, inputs, steps)
            if prepared.ahead and known:
                ahead, prepared = prepared.ahead
                for outputs, each in zip(known[first:], values):
                    ahead.read(trace, outputs, each)
                if broken(trace.checks, own):
                    continue
            if count > 1 and not _repeats_for(trace, values[1:], prepared.is_known):
                return None
            key = inputs, trace.identity, *trace.record.numbers  # The loader keeps its steps, and a trace its module.
            stage.gathering = key, inputs, trace, prepared.read
            if key not in steps.gathered:
                steps.gathered[key] = self._gather(stage, steps, inputs, trace, prepared.read)
            stacked = steps.gathered[key]
            if not isinstance(stacked, Stacked):
                return None
            takes_only_counts = all(name in inputs.inputs.counts for name in trace.record.numbers)
            numbers = None if takes_only_counts else self.upload(inputs.numbers(trace, values))
            call = Call(stacked.part(first, count), numbers, [batch_weights.vector] if batch_weights else [])
            finish = self._replay(trace, prepared, call, batches, values)
            if finish is not None:
                return finish()
        return None

    def _gather(
        self, stage: _Stage, steps: Steps, inputs: StepInputs, trace: Trace, read: List[int]
    ) -> Optional[Stacked]:
        self.gathered.add(steps)
        on_device = stage.on_device = self.table_on_device(steps)
        tensors, numbers = inputs.gather(steps, read, on_device), inputs.numbers(trace, inputs.counts(steps))
        if tensors is None:
            return None
        return self.stack(tensors, numbers, on_device is None and all(each.is_cpu for each in tensors))

    def _on_real_rows(
        self, stage: _Stage, step: Optional[LoaderStep], batch_weights: Optional[BatchWeights], inputs: Inputs
    ) -> Optional[Callable[[], List[StepOutput]]]:
        """Replay a batch as it is now, with a new trace if need be. Returns what ``_replay`` does."""
        batch = inputs.batch
        for trace, values in stage.traces.fitting(inputs, batch_weights, self.skip_guard_check):
            arguments = trace.arguments(inputs, values, batch_weights)
            prepared, count = (
                self._prepared(stage, trace, inputs, arguments, batch_weights is not None),
                len(inputs.tensors),
            )
            stacked = Stacked([arguments[place][None] for place in (*prepared.read, count)])
            finish = self._replay(trace, prepared, Call(stacked, None, arguments[count + 1 :]), [batch], [values])
            if finish is not None:
                if step is not None and not trace.needs_batch and StepInputs.suits(inputs):
                    stage.step_inputs = StepInputs(step.steps, inputs, stage.traces.revisions)
                return finish
        return None

    def _replay(
        self, trace: Trace, prepared: _Prepared, call: Call, batches: Sequence[Batch], values: Sequence[Values]
    ) -> Optional[Callable[[], List[StepOutput]]]:
        """Make a call, and return the host's part of it. If the trace's checks fail, it is undone instead."""
        state, checks = trace.state(), () if prepared.is_known else trace.checks
        with torch.no_grad(), ExitStack() as unless_kept:
            if checks:
                device = call.stacked.tensors[-1].device
                unless_kept.callback(_undoing([state[index] for index in prepared.written], device))
            try:
                outputs, last = prepared.execute(state, call)
            except (RuntimeError, IndexError) as error:
                if not checks:
                    raise
                raise _UndoneError(error) from error
            if not prepared.is_known:
                trace.read(outputs[0], values[0])
            if broken(checks, values[0]):
                return None
            if checks:  # Only now, as a way that the step should not have taken may break a requirement.
                trace.raise_failure(trace.report(outputs[0]))
            unless_kept.pop_all()

        def finish() -> List[StepOutput]:
            gradients = trace.with_parameters(last)
            results = list(map(trace.finish, batches, outputs, values))
            if (checks or trace.optimizer_edits) and trace.settings.differentiate:
                self.end_by_hand(gradients)
            return [StepOutput(result, gradients) for result in results]

        return finish

    def _eagerly(
        self, stage: _Stage, batch: Batch, differentiate: bool, batch_weights: Optional[BatchWeights]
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
            self.end_by_hand(gradients)
        return StepOutput(result, gradients)

    def _prepared(
        self, stage: _Stage, trace: Trace, inputs: Inputs, arguments: List[Tensor], is_scaled: bool
    ) -> _Prepared:
        if trace in stage.by_trace:
            return stage.by_trace[trace]
        # A change often leaves the graph as it was, as `if self.current_epoch < 5` does in most epochs.
        waits = bool(trace.checks), bool(trace.optimizer_edits), *trace.record.leaves.values()
        key = trace.identity, trace.is_rare, waits, *(slot.identity for slot in trace.trained)
        if key not in stage.prepared:
            stage.prepared[key] = self._compile(stage, trace, inputs, arguments, is_scaled)
        if not trace.is_rare:  # Otherwise it may yet be compiled.
            stage.by_trace[trace] = stage.prepared[key]
        return stage.prepared[key]

    def _compile(
        self, stage: _Stage, trace: Trace, inputs: Inputs, arguments: List[Tensor], is_scaled: bool
    ) -> _Prepared:
        upload_constants(trace.graph, arguments[-1].device)
        trace.graph.recompile()
        if trace.identity not in stage.compiled and not trace.is_rare:
            _mark_fixed_inputs(trace, inputs)
            _mark_learned_capacities(trace, inputs)
            how = trace.graph, trace.state() + arguments, len(trace.trained), is_scaled, self.shows_progress
            compiles = self.compile and repays(trace.graph, self.steps_ahead(), self.costs)
            stage.compiled[trace.identity] = trace.graph, compile_graph(*how) if compiles else trace.graph.forward
        graph, compiled = stage.compiled.get(trace.identity, (trace.graph, trace.graph.forward))
        first, count = len(trace.slots), len(arguments) - is_scaled - 1
        nodes, changed = inputs_of(graph), written_in(graph)
        written = [index for index, node in enumerate(nodes[:first]) if node in changed]
        read = [place for place in range(count) if nodes[first + place].users]
        step = _with_own_gradients(trace, _taking_only(compiled, first, read, arguments[:count]))

        def executable(is_checked: bool) -> Executable:
            own = self.enforcing(trace, step, written) if trace.record.requirements and not is_checked else step
            return self.prepare(trace, own, written, is_checked or bool(trace.optimizer_edits))

        prepared = _Prepared(executable(bool(trace.checks)), read, written)
        ahead = Ahead(trace, trace.record.leaves.values()) if self.computes_ahead and trace.record.leaves else None
        if ahead is None or not ahead.is_whole or ahead.rounds:
            return prepared
        known = _Prepared(executable(False) if trace.checks else prepared.execute, read, written, is_known=True)
        return prepared._replace(ahead=(ahead, known))


def _repeats_for(trace: Trace, values: Sequence[Values], is_known: bool) -> bool:
    """Whether ``trace`` holds for further steps with these ``values``, with no work for the host in between."""
    needs_host = (
        trace.record.writes or trace.optimizer_edits or (not is_known and (trace.record.leaves or trace.checks))
    )
    return not needs_host and not any(broken([*trace.conditions, *trace.checks], each) for each in values)


def _taking_only(graph: Step, first: int, read: List[int], examples: List[Tensor]) -> Step:
    """``graph``, but of the batch's tensors, which begin at its input ``first``, it is given only those it reads."""
    unread = [None if place in read else each for place, each in enumerate(examples)]

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        given = iter(inputs[first:])
        return graph(*inputs[:first], *(next(given) if each is None else each for each in unread), *given)

    return run


def _mark_fixed_inputs(trace: Trace, inputs: Inputs) -> None:
    """Of one whole graph, the nodes, the edges and their counts are likely to be the same in every step."""
    padding, nodes = padding_of(inputs.batch), inputs_of(trace.graph)[len(trace.slots) :]
    if padding and padding.seeds and padding.seeds.is_whole:
        for node, own in zip(nodes, map(inputs.fields.get, inputs.names)):
            if own and not any(base_name(extent.axis) == "link" for extent in own.extents):
                node.meta["fixed"] = [None]
        places = [place for place, name in enumerate(trace.record.numbers) if name in inputs.counts]
        nodes[len(inputs.tensors)].meta["fixed"] = places


def _mark_learned_capacities(trace: Trace, inputs: Inputs) -> None:
    """They have a margin that most batches leave empty, unlike those that a loader packs its graphs into."""
    if not any("fixed" in node.meta for node in inputs_of(trace.graph)):
        computed = [guard.capacity for guard in trace.checks if guard.capacity]
        learned = {*computed, *(inputs.capacities.values() if inputs.has_learned_sizes else ())}
        # Edges with self-loops have the slots of both edges and nodes.
        trace.graph.meta["learned"] = {*learned, *map(sum, itertools.combinations(learned, 2))}


def _simplify(trace: Trace) -> None:
    prune(trace.graph.graph)
    drop_spare_masks(trace.graph)
    trace.graph.recompile()


def _undoing(tensors: List[Tensor], device: torch.device) -> Callable[[], None]:
    """The generator is put back too, or a second attempt would favour the draws that fit its trace."""
    with torch.no_grad():
        saved = [tensor.clone() for tensor in tensors]
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    draws = generator.get_state()

    @torch.no_grad()
    def undo() -> None:
        generator.set_state(draws)
        for tensor, old in zip(tensors, saved):
            tensor.copy_(old)

    return undo


def _with_own_gradients(trace: Trace, graph: Step) -> Step:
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
