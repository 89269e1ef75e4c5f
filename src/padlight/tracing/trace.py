"""One step, forward and backward, as a graph of torch operators over flat tensors of fixed sizes."""

import functools
import operator
import traceback
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, Dict, Iterator, List, NoReturn, Optional, Sequence, Tuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from padlight import compat
from padlight.lowering.counts import UNBOUNDED, USE_WHERE, number_of
from padlight.lowering.expressions import ANY, Atom, Expression
from padlight.lowering.requirements import first_failure
from padlight.lowering.state import Guard, Hints, Lowering, NoRuleError, Restart
from padlight.masking.batch_weights import BatchWeights
from padlight.masking.running import running
from padlight.tracing.forward import ForwardRecorder, Pass, differentiate
from padlight.tracing.fx_queries import inputs_of, outputs_of, written_in
from padlight.tracing.host_templates import Filler, filling, refers_to_batch
from padlight.tracing.inputs import Inputs, cloned
from padlight.tracing.prune import following_draws
from padlight.tracing.python_state.guards import Guards
from padlight.tracing.python_state.objects import is_param_groups
from padlight.tracing.python_state.slots import Slot, Write, find_slots, standing_in
from padlight.tracing.python_state.stand_ins import Copies
from padlight.tracing.recording import (
    Record,
    StepSpec,
    number_slots,
    plain_number,
    record_step,
    undoing_effects,
)
from padlight.tracing.source_locations import not_static, user_location
from padlight.tracing.trees import LeafSpec, TraceError, restore_host_notes
from padlight.utils.randomness import keeping_generators

Values = Dict[Any, Any]  # One batch's numbers by name, and what its `HostValue`s stand for.

GRADIENT_HOOK = (
    "A parameter has a gradient hook, which a traced backward pass would skip. Remove it. The static strategy lets "
    "on_after_backward change the gradients instead."
)


class UnregisteredError(TraceError):
    """The step uses a tensor that needs a gradient, and that the trace cannot give one."""


class UnboundedError(TraceError):
    """The step reads a size from values on which no bound is known."""


@dataclass(frozen=True)
class TraceSettings:
    """How a step is traced.

    Attributes:
        differentiate: Whether the graph returns the gradients of the loss.
        grad_enabled: Whether autograd is on even without that.
        stock_ties: Whether sorting may use torch's kernel for the CPU, as in ``Lowering``.
        dtype: The dtype of the vector in which the graph gets counts and Python's numbers.
        guards_strides: Whether the graph will run on Python's own tensors, not on copies, and so needs their layout.
        reports: Whether someone reads a report on the requirements. If not, a bad index makes a kernel raise.
        passes: What rewrites the forward graph, in order, before it is differentiated. They are skipped if the
            backward pass runs the user's Python, as for a hook, a custom ``autograd.Function`` or a checkpoint.
        needs_forward: Whether the device takes the forward graph. Then a checkpoint saves no memory, and other Python
            in the backward pass is refused. Otherwise the passes are left out for a step that one of them refuses.
        learned: As in ``Lowering``, if the step runs on a CPU.
        guards_values: As in ``Lowering``.
        least_rows: The passes are left out unless some axis has so many slots.
    """

    differentiate: bool = False
    grad_enabled: bool = False
    stock_ties: bool = True
    dtype: torch.dtype = torch.float64
    guards_strides: bool = False
    reports: bool = True
    passes: Sequence[Pass] = ()
    needs_forward: bool = False
    least_rows: int = 0
    guards_values: bool = False
    learned: Optional[Dict[str, int]] = None

    def is_too_small(self, inputs: Inputs) -> bool:
        return max(inputs.capacities.values(), default=0) < self.least_rows


@dataclass(eq=False)
class Trace:
    """A traced step, with all that a replay needs.

    ``graph(*state(), *arguments(...))`` returns the step's tensors, then a gradient for each of ``trained``.

    Attributes:
        slots: Where Python holds each tensor that the graph takes first, such as a weight or a buffer.
        trained: The slots of the weights that get a gradient.
        guards: The Python state that the step read, which must be unchanged before a replay.
        conditions: What must hold of the numbers that the host knows before a replay, such as a batch's counts.
        checks: What must hold of the numbers that the step computes, which is tested after a replay.
        leaf_specs: The names, shapes and dtypes of the inputs that it was traced on.
        bounds: The capacities of those inputs, and the bounds on their indices.
        is_rare: As in ``FixedSize``.
        forward: What the passes have made of the forward graph, if any ran. It takes the inputs of ``graph``.
        number_slots: The length of the vector in which it gets numbers.
    """

    model: torch.nn.Module
    graph: GraphModule
    slots: List[Slot]
    trained: List[Slot]
    guards: Guards
    conditions: List[Guard]
    checks: List[Guard]
    record: Record
    hints: Hints
    settings: TraceSettings
    leaf_specs: List[LeafSpec]
    bounds: List[Any]
    is_rare: bool
    forward: Optional[GraphModule]
    number_slots: int

    def state(self) -> List[Tensor]:
        """Return the tensors that the graph takes first, as Python holds them now."""
        holders, keys = self._state_places
        return list(map(operator.getitem, holders, keys))

    @functools.cached_property
    def _state_places(self) -> Tuple[List[Any], List[Any]]:
        return [slot.holder for slot in self.slots], [slot.key for slot in self.slots]

    def with_parameters(self, gradients: Sequence[Tensor]) -> List[Tuple[Tensor, Tensor]]:
        """Pair each of ``trained`` with its gradient."""
        return list(zip(map(operator.getitem, *self._trained_places), gradients))

    @functools.cached_property
    def _trained_places(self) -> Tuple[List[Any], List[Any]]:
        return [slot.holder for slot in self.trained], [slot.key for slot in self.trained]

    def values(self, inputs: Inputs, arguments: Dict[str, Any]) -> Values:
        """Return by name all that the host knows before a replay: fields, counts and Python's numbers."""
        lifted = {name: plain_number(slot.get()) for name, slot in self.record.lifted.items()}
        return {**dict(inputs.leaves), **inputs.counts, **arguments, **lifted}

    def arguments(self, inputs: Inputs, values: Values, batch_weights: Optional[BatchWeights] = None) -> List[Tensor]:
        """Return the tensors that the graph takes after ``state()``."""
        numbers = [values[name] for name in self.record.numbers]
        vector = torch.tensor(numbers + [0] * (number_slots(inputs) - len(numbers)), dtype=self.settings.dtype)
        vector = vector.to(device_of(self.model, inputs), non_blocking=True)
        return [*inputs.tensors, vector, *([] if batch_weights is None else [batch_weights.vector])]

    def read(self, outputs: Sequence[Tensor], values: Values) -> None:
        """Add the numbers that a replay has computed. This waits for the device."""
        values.update({name: outputs[index].item() for name, index in self.record.leaves.items()})

    def report(self, outputs: Sequence[Tensor]) -> Optional[Tensor]:
        """Return the output that tells which requirements failed, if the step has any."""
        return outputs[len(self.record.outputs) - 1] if self.record.requirements else None

    def raise_failure(self, report: Optional[Tensor]) -> None:
        """Raise what torch would have raised for the values of a replay, if anything. This waits for the device."""
        failure = None if report is None else first_failure(self.record.requirements, report.tolist())
        if failure is not None:
            requirement, text = failure
            raise requirement.error(f"{text}, at\n{user_location(requirement.stack)}")

    def finish(self, batch: object, outputs: Sequence[Tensor], values: Values) -> Any:
        """Do on the host what the step did besides computing, and return its result."""
        fill, (effects, result) = Filler(outputs, values), self._fillings
        with running(self.model, batch):
            for call, filled in effects:
                arguments = filled(fill)
                if self.needs_batch:
                    restore_host_notes(batch, arguments)
                fill.returned.append(call(*arguments[0], **arguments[1]))
        for _, assign, value in self.record.assignments:
            assign(fill(value))
        for edit, key, value in fill(self.record.edits) if self.record.edits else ():
            edit(batch, key, value)
        found = result(fill)
        if self.needs_batch:
            restore_host_notes(batch, found)
        return found

    @functools.cached_property
    def _fillings(self) -> Tuple[List[Tuple[Any, Any]], Any]:
        return [(effect.call, filling(effect[1:])) for effect in self.record.effects], filling(self.record.result)

    @functools.cached_property
    def needs_batch(self) -> bool:
        """Whether the host's part edits the batch, or hands on a PyG object or a field that is no tensor."""
        record = self.record
        templates = [effect[1:] for effect in record.effects], record.result, [each[2] for each in record.assignments]
        return bool(record.edits) or refers_to_batch(templates)

    @functools.cached_property
    def identity(self) -> str:
        """A string that is equal for traces that compute the same."""
        literals = [value.tolist() for value in self.graph.buffers()]
        state = [(t.shape, t.stride(), t.dtype) for t in self.state()]
        return repr((self.graph.code, literals, state, self.leaf_specs, self.number_slots))

    @functools.cached_property
    def optimizer_edits(self) -> List[str]:
        """The labels of what the step changes in an optimizer's ``param_groups``. Its own update must see that."""
        changed = written_in(self.graph)
        in_place = (slot for slot, node in zip(self.slots, inputs_of(self.graph)) if node in changed)
        writes = [*self.record.writes, *(Write(slot, None, f"the tensor {slot.key!r}") for slot in in_place)]
        return [w.label for w in writes if is_param_groups(w.whole if w.slot is None else w.slot.holder)]

    def fed_back(self) -> List[str]:
        """The Python state that the step changes, and that its next run on the device depends on."""
        names = {
            *self.record.numbers,
            *(leaf.name for g in (*self.conditions, *self.checks) for leaf in g.number.expression.leaves),
        }
        read = {
            slot.identity for slot in (*self.slots, *(self.record.lifted[n] for n in names & self.record.lifted.keys()))
        }
        return [write.label for write in self.record.writes if write.slot is not None and write.slot.identity in read]


def broken(guards: Sequence[Guard], values: Values) -> Optional[Guard]:
    """Return the first guard that does not hold for ``values``, if any."""
    return next((guard for guard in guards if guard.number.expression.value(values) != guard.expected), None)


def device_of(model: torch.nn.Module, inputs: Inputs) -> torch.device:
    tensor = next((x for x in inputs.tensors if not x.is_cpu), None)
    if tensor is not None:
        return tensor.device
    return torch.device("cpu") if inputs.tensors else next(model.parameters(), torch.empty(0)).device


def hints_for(inputs: Inputs) -> Hints:
    return Hints(may_pin=inputs.capacities.get("graph", 0) <= 2 and not inputs.has_learned_sizes)


def trace_step(
    spec: StepSpec, inputs: Inputs, settings: TraceSettings, batch_weights: Optional[BatchWeights] = None
) -> Trace:
    """Trace ``spec`` on ``inputs``. Any ``batch_weights`` become the graph's last input."""
    is_small, hints, usage = settings.is_too_small(inputs), hints_for(inputs), spec.state_usage
    hints.scopes, hints.needs_values = usage.scopes, usage.needs_values
    trace = _lowered(spec, inputs, replace(settings, passes=()) if is_small else settings, batch_weights, hints)
    usage.needs_values, hints.needs_values = hints.needs_values, False  # A second lowering finds them filled in.
    if trace.forward is None:
        return trace
    arguments = trace.arguments(inputs, trace.values(inputs, spec.arguments), batch_weights)
    try:
        if not settings.needs_forward and compat.SAVED_TENSOR_HOOKS in trace.guards.names:
            raise TraceError("Hooks on saved tensors run only in autograd's own record of the step.")
        _rewrite(trace, trace.forward, inputs, arguments)
        return trace
    except TraceError:
        if settings.needs_forward:
            raise
    return _lowered(spec, inputs, replace(settings, passes=()), batch_weights, hints)


def _rewrite(trace: Trace, forward: GraphModule, inputs: Inputs, arguments: List[Tensor]) -> None:
    """Run the passes, and differentiate what they leave. The graph's ``meta`` is as ``padlight.passes`` describes."""
    has_objective, device = len(outputs_of(forward)) > len(trace.record.outputs), arguments[-1].device
    for node, tensor in zip(inputs_of(forward), trace.state()):
        node.meta.update(is_state=True, is_trained=has_objective and tensor.requires_grad)
    output = next(iter(reversed(forward.graph.nodes)))
    samples = inputs.counts.get("seed", inputs.counts.get("graph", min(inputs.counts.values(), default=1)))
    forward.meta.update(examples=[*trace.state(), *arguments], samples=max(samples, 1))
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        for rewrite in trace.settings.passes:
            rewrite(forward)
        del forward.meta["examples"]
        for count, capacity in output.kwargs.get("needs", ()):
            _check_capacity(trace, output, count, capacity)
        output.kwargs = {}
        forward.recompile()
        if has_objective:
            trace.graph, places = differentiate(forward)
            trace.trained = [trace.slots[place] for place in places]


def _check_capacity(trace: Trace, output: Any, count: Node, capacity: int) -> None:
    """Have the graph return ``count``, before any report, and the host test it after each replay."""
    record, name = trace.record, f"needed rows {len(trace.checks)}"
    place = record.leaves[name] = len(record.outputs) - bool(record.requirements)
    record.outputs.insert(place, count.meta["val"])
    output.args = ([*output.args[0][:place], count, *output.args[0][place:]],)
    operands = Expression({(Atom(0, name, ANY),): 1}), Expression({(): capacity})
    fits = number_of(Expression({(Atom(0, "le", (0, 1), operands),): 1}))
    trace.checks.insert(0, Guard(fits, True, traceback.StackSummary(), capacity=capacity))


def _lowered(
    spec: StepSpec, inputs: Inputs, settings: TraceSettings, batch_weights: Optional[BatchWeights], hints: Hints
) -> Trace:
    while True:
        try:
            with torch.inference_mode(False), torch.no_grad():
                if hints.needs_eager_run:
                    hints.needs_eager_run = False
                    run_eagerly(spec, inputs, settings)
                if hints.needs_values and not _runs_forward(spec, inputs, settings, batch_weights, hints):
                    run_with_values(spec, inputs, settings, batch_weights, hints)
                return _traced(spec, inputs, settings, batch_weights, hints)
        except Restart:
            continue
        except TraceError:
            raise
        except Exception as error:
            if spec.state_usage.relax():
                continue
            if not isinstance(error, NoRuleError) and not compat.needs_values(error):
                run_eagerly(spec, inputs, settings)  # It raises what stock raises.
            is_unbounded = isinstance(error, NoRuleError) and error.problem == UNBOUNDED
            raise (UnboundedError if is_unbounded else TraceError)(not_static(spec.model, error)) from error


def run_eagerly(spec: StepSpec, inputs: Inputs, settings: TraceSettings) -> None:
    """Run the stock step and undo it, but for what it imports or puts into an ``lru_cache``."""
    batch = cloned(inputs.batch)
    device = device_of(spec.model, inputs)
    same_draws = torch.random.fork_rng([device] if device.type == "cuda" else [])
    with torch.inference_mode(False), keeping_generators(), same_draws, _keeping_weights(spec.model):
        with torch.set_grad_enabled(settings.differentiate or settings.grad_enabled), undoing_effects(spec.model):
            result = spec.eagerly(batch)
        if settings.differentiate and isinstance(result, Tensor) and result.requires_grad:
            torch.autograd.grad(result, [x for x in spec.model.parameters() if x.requires_grad], allow_unused=True)


@contextmanager
def _keeping_weights(model: torch.nn.Module) -> Iterator[None]:
    """Undo what a block writes to trained weights, for which nothing may stand in, as a cache could keep it."""
    saved = [(x, x.data, x.detach().clone()) for x in model.parameters() if x.requires_grad and not is_lazy(x)]
    try:
        yield
    finally:
        for weight, data, values in saved:
            weight.data = data.copy_(values)


def _lowering(spec: StepSpec, inputs: Inputs, settings: TraceSettings, hints: Hints, has_values: bool) -> Lowering:
    state = Lowering(hints, device_of(spec.model, inputs), has_values)
    state.stock_ties, state.guards_values = settings.stock_ties, settings.guards_values
    state.learned = settings.learned if state.device.type == "cpu" else None
    state.requirements = [] if settings.reports else None
    return state


def run_with_values(
    spec: StepSpec, inputs: Inputs, settings: TraceSettings, batch_weights: Optional[BatchWeights], hints: Hints
) -> None:
    """Fill in the ``hints`` on computed numbers, with the draws that the replay will make."""
    slots = find_slots(spec.model)
    copies = Copies(lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad))
    state = [copies(group[0].get()) for group in slots]
    copies = Copies(copies.make, zip((group[0].get() for group in slots), state))
    wanted = [tensor for tensor in state if tensor.requires_grad and settings.differentiate]
    lowering = _lowering(spec, inputs, settings, hints, has_values=True)
    same_draws = torch.random.fork_rng([lowering.device] if lowering.device.type == "cuda" else [])
    with same_draws, standing_in(slots, state), torch.set_grad_enabled(settings.differentiate or settings.grad_enabled):
        record_step(spec, inputs, lowering, None, batch_weights, wanted, copies)


def _runs_forward(
    spec: StepSpec, inputs: Inputs, settings: TraceSettings, batch_weights: Optional[BatchWeights], hints: Hints
) -> bool:
    """Try ``run_with_values`` once with nothing saved for a backward pass, as no pass has shrunk its tensors yet."""

    def restart(saved: object) -> NoReturn:
        raise Restart

    if settings.differentiate and not hints.has_run_forward:
        hints.has_run_forward = True
        # `torch.func` refuses such hooks. Any other error comes again in the whole run.
        with suppress(Exception), torch.autograd.graph.saved_tensors_hooks(id, restart):
            forward = replace(settings, differentiate=False, grad_enabled=True)
            run_with_values(spec, inputs, forward, batch_weights, hints)
            return True
    return False


def _traced(
    spec: StepSpec, inputs: Inputs, settings: TraceSettings, batch_weights: Optional[BatchWeights], hints: Hints
) -> Trace:
    slots = find_slots(spec.model)
    originals = [group[0].get() for group in slots]
    lowering = _lowering(spec, inputs, settings, hints, has_values=False)
    vector = torch.zeros(number_slots(inputs), dtype=settings.dtype, device=lowering.device)
    trainable = [index for index, tensor in enumerate(originals) if tensor.requires_grad and settings.differentiate]
    records: List[Record] = []
    recorders: List[Optional[ForwardRecorder]] = []

    def flat_step(*tensors: Tensor) -> List[Tensor]:
        state, fields = tensors[: len(slots)], tensors[len(slots) :]
        given, (numbers, *scales) = inputs.with_tensors(fields[: len(inputs.tensors)]), fields[len(inputs.tensors) :]
        wanted, copies = [state[index] for index in trainable], Copies(known=zip(originals, state))
        weights = next(map(BatchWeights, scales), None)
        # Without passes, autograd's own record of the step gives the same backward pass, and saves a second trace.
        recorder = ForwardRecorder(spec.model, wanted, settings.needs_forward) if settings.passes else None
        recorders.append(recorder)
        has_grad = settings.differentiate or settings.grad_enabled
        with standing_in(slots, state), torch.set_grad_enabled(
            has_grad
        ), recorder.recording() if recorder else nullcontext():
            records.append(record_step(spec, given, lowering, numbers, weights, wanted, copies, recorder))
        if any(map(compat.has_gradient_hook, state)):
            raise TraceError(GRADIENT_HOOK)
        watcher = records[0].watcher
        if spec.state_usage.learn(watcher.reads, watcher.known, watcher.reached(), records[0].writes):
            raise Restart
        if lowering.later_refusals:
            raise lowering.later_refusals[0]
        with recorder or nullcontext():
            records[0].store()
        if recorder and recorder.objective is not None:
            return [*records[0].outputs, recorder.objective]
        return [*records[0].outputs, *records[0].gradients.values()]

    examples = [
        *originals,
        *(x.detach() for x in inputs.tensors),
        vector,
        *([batch_weights.vector] if batch_weights else []),
    ]
    graph = compat.trace_with_fake_tensors(flat_step, examples)  # type: ignore[arg-type]
    (record,), (recorder,) = records, recorders
    _refuse_branches_on_chance(graph, record, lowering)
    graph.meta.update(cut=(recorder and recorder.cut) or [], sized=lowering.sized)
    reads = record.watcher.reads
    found = {id(read.value): read.slot for read in reversed(reads.values()) if isinstance(read.value, Tensor)}
    kept = _tidy(graph, [group[0] for group in slots], found)
    needed = {id(slot.get()) for slot in kept}
    used = {key for key, read in reads.items() if id(read.slot.get()) in needed or id(read.value) in lowering.touched}
    guards = Guards(record.watcher, {*spec.state_usage.lifted, *spec.state_usage.unread}, used, settings.guards_strides)
    trained = [slots[trainable[position]][0] for position in record.gradients]
    conditions = [guard for guard in lowering.guards.values() if guard.number.expression.on_host]
    checks = [guard for guard in lowering.guards.values() if not guard.number.expression.on_host]
    return Trace(
        spec.model,
        graph,
        kept,
        trained,
        guards,
        conditions,
        checks,
        record,
        hints,
        settings,
        inputs.leaf_specs,
        inputs.bounds,
        inputs.is_rare,
        graph if recorder and not recorder.has_gradients else None,
        len(vector),
    )


def _refuse_branches_on_chance(graph: GraphModule, record: Record, lowering: Lowering) -> None:
    """A replay that took the wrong way is made again, and other draws then would favour the likelier way."""
    drawn = following_draws(graph.graph) if lowering.branches else set()
    for name, frames in lowering.branches:
        if outputs_of(graph)[record.leaves[name]] in drawn:
            raise NoRuleError("Python needs the value of a tensor that depends on chance", USE_WHERE, frames)


def materialize(spec: StepSpec, batch: object) -> None:
    """Give lazy parameters their shapes, by one step in evaluation mode whose results are dropped."""
    modules = list(spec.model.modules())
    lazy = list(filter(_awaits_first_call, modules))
    if not lazy:
        return
    spared = {id(holder) for module in lazy for holder in (vars(module), *vars(module).values())}
    modes = [(module, module.training) for module in modules]
    try:
        spec.model.eval()
        with torch.inference_mode(False), torch.no_grad(), undoing_effects(spec.model, spared):
            spec.eagerly(cloned(batch))
    finally:
        for module, mode in modes:
            module.training = mode


def _awaits_first_call(module: torch.nn.Module) -> bool:
    """One of torch's lazy layers changes its class then, even if a checkpoint has given it its weights."""
    return isinstance(module, LazyModuleMixin) or any(map(is_lazy, (*module.parameters(False), *module.buffers(False))))


def _tidy(graph: GraphModule, slots: List[Slot], found: Dict[int, Slot]) -> List[Slot]:
    """Drop unused state from the inputs, and add the tensors that the step ``found`` elsewhere, by their ids."""
    placeholders = inputs_of(graph)
    kept = [slot for slot, node in zip(slots, placeholders) if node.users]
    for node in placeholders[: len(slots)]:
        if not node.users:
            graph.graph.erase_node(node)

    # As constants, a compiler could copy their values and miss a later change in place.
    captured: Dict[int, Any] = {}
    for node in list(graph.graph.nodes):
        value = getattr(graph, node.target, None) if node.op == "get_attr" else None
        if isinstance(value, Tensor) and not all("lift_fresh" in str(user.target) for user in node.users):
            if value.requires_grad:
                raise UnregisteredError(
                    f"The step uses a tensor of shape {list(value.shape)} that requires a gradient, but is no "
                    "parameter of the module. Register it, or its layer, as an attribute or in a ModuleList."
                )
            if id(value) not in captured:
                with graph.graph.inserting_before(next(iter(graph.graph.nodes))):
                    captured[id(value)] = graph.graph.placeholder(f"captured_{len(kept)}")
                captured[id(value)].meta["val"] = node.meta.get("val", value)
                kept.insert(0, found.get(id(value), Slot({"tensor": value}, "tensor")))
            node.replace_all_uses_with(captured[id(value)])
            graph.graph.erase_node(node)
    # The names must not depend on the state that was dropped, or equal graphs would not be recognised.
    for number, node in enumerate(inputs_of(graph)):
        node.name = node.target = f"{'captured' if node in captured.values() else 'input'}_{number}"
    graph.graph.set_codegen(torch.fx.graph.CodeGen())
    graph.recompile()
    return kept
