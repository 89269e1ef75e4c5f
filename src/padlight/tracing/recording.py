"""One run of a step's Python, lowered or eager, that leaves no trace but its record."""

import functools
import gc
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from numbers import Integral
from typing import (
    Any,
    Callable,
    Collection,
    ContextManager,
    Dict,
    Iterator,
    List,
    Optional,
    Sequence,
    SupportsFloat,
    Tuple,
)

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric

from padlight import compat
from padlight.batching.schema.trees import map_leaves
from padlight.compat import patches
from padlight.lowering.context import lowered
from padlight.lowering.counts import host_number
from padlight.lowering.expressions import ANY, Span
from padlight.lowering.frames import on_each_call
from padlight.lowering.requirements import report
from padlight.lowering.state import LOWERING, Lowering, Requirement, refuse, refuse_later, resumed
from padlight.lowering.tensor import map_arguments, slots_of
from padlight.masking.batch_weights import BatchWeights
from padlight.tracing.effects import Effect, InTraceOnly, Pending, on_host, recording
from padlight.tracing.forward import ForwardRecorder
from padlight.tracing.gradients import gradients_of
from padlight.tracing.host_templates import Collector
from padlight.tracing.inputs import Edits, Inputs, symbolic_batch
from padlight.tracing.python_state.objects import set_contents
from padlight.tracing.python_state.slots import Read, Slot, Write, find_slots
from padlight.tracing.python_state.stand_ins import Copies, StandIns, StateUsage
from padlight.tracing.python_state.unseen import SEEDING
from padlight.tracing.python_state.watcher import Watcher, watching

StepFunction = Callable[..., Any]

_SPARE_NUMBERS = 32


@dataclass
class StepSpec:
    """A step function to trace, with what earlier traces have shown of it.

    Attributes:
        step: Takes the batch, then ``arguments``.
        arguments: Numbers by name that change from call to call, such as ``batch_idx``.
        roots: What the step may read that the module does not lead to.
        returns_parts: As in ``BatchWeights.dividing``.
    """

    model: torch.nn.Module
    step: Callable[..., Any]
    arguments: Dict[str, Any] = field(default_factory=dict)
    roots: Tuple[Any, ...] = ()
    state_usage: StateUsage = field(default_factory=StateUsage)
    returns_parts: bool = False

    def eagerly(self, batch: object) -> Any:
        return self.step(batch, *self.arguments.values())


def loss_of(result: object) -> Optional[Tensor]:
    loss = result.get("loss") if isinstance(result, dict) else result
    return loss if isinstance(loss, Tensor) else None


def number_slots(inputs: Inputs) -> int:
    """The length of the vector in which a graph gets counts and Python's numbers."""
    return len(inputs.counts) + _SPARE_NUMBERS


@dataclass
class Record:
    """All that one run of a step has computed, logged and changed.

    What the host is to get, such as ``result``, is a template with a placeholder for each tensor of ``outputs``.

    Attributes:
        leaves: For each computed number that the host needs, its position among the outputs.
        assignments: Its changes to Python's state, each with a label, a setter and the value.
        edits: The step's changes to its batch.
        numbers: The names of the host's numbers that the device needs, in the order of its vector.
        lifted: By name, the slots that some of the host's numbers are read from.
        stores: Tensors of the module, each with the value that it gets at the very end.
        requirements: What torch demands of the step's values. If there are any, the last output is their report.
    """

    watcher: Watcher
    outputs: List[Tensor] = field(default_factory=list)
    leaves: Dict[Any, int] = field(default_factory=dict)
    effects: List[Effect] = field(default_factory=list)
    assignments: List[Tuple[str, Callable[[Any], None], Any]] = field(default_factory=list)
    edits: List[Any] = field(default_factory=list)
    result: Any = None
    gradients: Dict[int, Tensor] = field(default_factory=dict)
    numbers: List[Any] = field(default_factory=list)
    lifted: Dict[str, Slot] = field(default_factory=dict)
    writes: List[Write] = field(default_factory=list)
    stores: List[Tuple[Tensor, Tensor]] = field(default_factory=list)
    requirements: List[Requirement] = field(default_factory=list)

    def store(self) -> None:
        """Write the values of ``stores`` into the module's tensors."""
        with torch.no_grad():
            for tensor, value in self.stores:
                tensor.copy_(value)


def plain_number(value: SupportsFloat) -> float:
    return int(value) if isinstance(value, Integral) else float(value)


class _Numbers:
    """Makes the symbols of what the host knows, and gives those that the device needs a place in ``vector``."""

    def __init__(self, state: Lowering, vector: Optional[Tensor]) -> None:
        self.state = state
        self.vector = vector
        self.sent: List[Any] = []
        self.lifted: Dict[str, Slot] = {}

    def symbol(self, name: str, value: float, span: Span = ANY) -> Any:
        self.state.hints.values[name] = value
        return host_number(name, span, isinstance(value, int), functools.partial(self._tensor, name, value))

    def counts(self, inputs: Inputs) -> Dict[str, Any]:
        # A batch that is all padding is never traced or replayed, so there is a graph.
        spans = {axis: (int(axis == "graph"), slots) for axis, slots in inputs.capacities.items()}
        return {axis: self.symbol(axis, count, spans.get(axis, ANY)) for axis, count in inputs.counts.items()}

    def lift(self, read: Read) -> Any:
        name = read.label + "'" * sum(known.rstrip("'") == read.label for known in self.lifted)
        self.lifted[name] = read.slot
        return self.symbol(name, plain_number(read.value))

    def _tensor(self, name: str, value: float) -> Tensor:
        if self.vector is None:
            return torch.tensor(value, dtype=torch.long if isinstance(value, int) else torch.float64).to(
                self.state.device
            )
        if len(self.sent) == len(self.vector):
            refuse(f"it computes with more than {_SPARE_NUMBERS} of Python's numbers that change", "Use a buffer")
        self.sent.append(name)
        entry = self.vector[len(self.sent) - 1]
        return entry.long() if isinstance(value, int) else entry


def record_step(
    spec: StepSpec,
    inputs: Inputs,
    state: Lowering,
    vector: Optional[Tensor] = None,
    batch_weights: Optional[BatchWeights] = None,
    wanted: Sequence[Tensor] = (),
    copies: Optional[Copies] = None,
    forward: Optional[ForwardRecorder] = None,
) -> Record:
    """Lower the step on ``inputs``, and differentiate its loss by ``wanted``, unless ``forward`` defers that.

    ``vector`` holds the host's numbers, if those are not to be constants. ``copies`` gives what stands in for a
    tensor that the step finds in Python.
    """
    numbers = _Numbers(state, vector)
    stand_ins = StandIns(spec.state_usage, numbers.lift, copies or Copies())
    state.defer = lambda call, /, *args, **kwargs: on_host(InTraceOnly(call), *args, **kwargs)
    with _watched(spec.model, stand_ins) as (record, effects), lowered(state, record.watcher.notice):
        record.watcher.reach(spec.roots, "the function")
        arguments = [numbers.symbol(name, value) for name, value in spec.arguments.items()]
        batch = symbolic_batch(inputs, numbers.counts(inputs))
        edits = Edits(batch)
        dividing = nullcontext() if batch_weights is None else batch_weights.dividing(spec.returns_parts)
        without_new_metrics = patches.NEW_METRICS.attribute(Metric, "__init__", _refusing_new_metrics)
        state.watch_object, state.watch_item = record.watcher.reach, record.watcher.guard_item
        with _indexing_seen(spec.model, state), without_new_metrics, resumed(state), dividing:
            result = spec.step(batch, *arguments)
        loss = result.get("loss") if isinstance(result, dict) else result
        if isinstance(loss, Pending) and wanted:
            loss.refuse_as_loss()
        record.stores = [(tensor, value.detach()) for tensor, value in state.rebound.values()]
        if isinstance(loss, Tensor):
            objective = slots_of(loss) if batch_weights is None else batch_weights.objective(slots_of(loss))
            if wanted and not (forward and forward.defers(objective)):
                with state.watching():  # Hooks and custom functions run Python there too.
                    record.gradients = gradients_of([(objective, None)], wanted)
        for generator, frames in state.generators:
            if id(generator) not in record.watcher.known:
                refuse(*SEEDING, frames)
        for label in record.watcher.changed_tensor_attributes():
            refuse(f"it sets {label}, which is an attribute of a tensor", "Keep the value on the module")
        for known in record.watcher.changed_classes():
            refuse(f"it changes the class of {known.label}", "Do that before the fit, as by calling a lazy layer once")
        _finish(record, Collector(state, record.watcher.known, forward and forward.cut), result, effects, list(edits))
        if state.requirements:
            record.requirements = [each[0] for each in state.requirements]
            record.outputs.append(report())
        record.numbers = numbers.sent
        record.lifted = numbers.lifted
    return record


def _indexing_seen(model: torch.nn.Module, state: Lowering) -> ContextManager[None]:
    is_needed = compat.HAS_EARLY_SYMBOLS and state.has_values
    return compat.indexing_seen_by_modes([group[0].get() for group in find_slots(model)] if is_needed else [])


def record_eagerly(
    spec: StepSpec, batch: object, batch_weights: Optional[BatchWeights], wanted: Sequence[Tensor], copies: Copies
) -> Record:
    """Run the stock step on real rows, and record it as ``record_step`` records a lowered one."""
    with _watched(spec.model, StandIns(spec.state_usage, None, copies)) as (record, effects):
        record.watcher.reach(spec.roots, "the function")
        edits = Edits(batch)
        dividing = nullcontext() if batch_weights is None else batch_weights.dividing(spec.returns_parts)
        with _OnCopies(copies), dividing, on_each_call(record.watcher.notice):
            result = spec.eagerly(batch)
        loss = loss_of(result)
        # The backward pass of a reversible layer frees its tensors.
        result, changes = map_leaves(
            lambda x: x.detach().clone() if isinstance(x, Tensor) else x, (result, list(edits))
        )
        if loss is not None and wanted:
            with on_each_call(record.watcher.notice):
                loss.backward()  # A reentrant checkpoint allows no other way.
            record.gradients = {index: tensor.grad for index, tensor in enumerate(wanted) if tensor.grad is not None}
        _finish(record, Collector(None, record.watcher.known), result, effects, changes)
    return record


class _OnCopies(TorchFunctionMode):
    """Keeps a step from the tensors that it finds in no slot, as in a tuple or a cache."""

    def __init__(self, copies: Copies) -> None:
        super().__init__()
        self.copy = lambda value: copies.made.get(id(value), (value, value))[1]

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Optional[Dict[str, object]] = None,
    ) -> object:
        given = (each if type(each) is torch.Size else map_arguments(self.copy, each) for each in args)
        return func(*given, **map_arguments(self.copy, kwargs or {}))


@contextmanager
def undoing_effects(model: torch.nn.Module, spared: Collection[int] = ()) -> Iterator[List[Effect]]:
    """Run a block so that it leaves no trace.

    Python's state and the module's buffers are put back, and host calls are recorded instead of made. The containers
    whose ids are ``spared`` keep their changes.
    """
    copies = Copies(lambda tensor: tensor if tensor.requires_grad or is_lazy(tensor) else tensor.clone())
    watched = _watched(model, StandIns(StateUsage(defers_metrics=False), None, copies), spared)
    with watched as (record, effects), on_each_call(record.watcher.notice):
        yield effects


@contextmanager
def _watched(
    model: torch.nn.Module, stand_ins: StandIns, spared: Collection[int] = ()
) -> Iterator[Tuple[Record, List[Effect]]]:
    may_defer = stand_ins.state_usage.may_defer
    with without_collecting(), recording(model, may_defer) as effects, watching(model, stand_ins, spared) as watcher:
        yield Record(watcher), effects


def without_collecting() -> ContextManager[None]:
    """Switch the garbage collector off. It calls Python functions at any time, which would pass for the step's."""
    return patches.GARBAGE_COLLECTOR.setting(gc.isenabled, lambda is_on: gc.enable() if is_on else gc.disable(), False)


def _refusing_new_metrics(stock: Callable[..., None]) -> Callable[..., None]:
    def build(metric: Metric, **options: object) -> None:
        if LOWERING.get() is not None:
            problem = f"it builds a {type(metric).__name__}, but Python runs only once in a traced step"
            refuse(problem, "Build it in __init__")
        stock(metric, **options)

    return build


def _finish(record: Record, collect: Collector, result: object, effects: List[Effect], edits: List[Any]) -> None:
    record.writes = list(filter(_is_meant, record.watcher.writes()))
    record.edits = collect(edits)
    record.effects = [Effect(effect.call, *collect(effect[1:])) for effect in effects]
    modules = list(record.watcher.model.modules())
    buffers = {id(compat.tensor_slots(module)[1]) for module in modules}
    fixed = {id(holder) for m in modules for holder in (compat.children_of(m), compat.tensor_slots(m)[0])}
    for write in list(record.writes):
        holder, old = (None, None) if write.slot is None else (id(write.slot.holder), record.watcher.held(write.slot))
        if holder in fixed and collect.state is not None:
            refuse(f"it sets the layer or parameter {write.label}", "Make it in __init__, or use a lazy layer")
        if holder in buffers and _shape_and_dtype(old) == _shape_and_dtype(write.value) and isinstance(old, Tensor):
            record.stores.append((old, slots_of(write.value).detach().clone()))
            record.writes = [other for other in record.writes if other is not write]
        elif write.slot is None:
            record.assignments.append((write.label, functools.partial(set_contents, write.whole), collect(write.value)))
        else:
            record.assignments.append((write.label, write.slot.set, collect(write.value)))
    for guard in collect.state.guards.values() if collect.state else ():
        collect.need(guard.number)
    record.result = collect(result)
    record.outputs = collect.outputs
    record.leaves = collect.leaves
    for key, text in collect.state.texts.items() if collect.state else ():
        if key not in collect.texts:
            problem = "Python uses a string that is made from a value that changes from step to step"
            refuse_later(
                problem, "Such a string can only be printed, logged, returned or kept. Use it in a hook", text.frames
            )


def _shape_and_dtype(value: object) -> Optional[Tuple[Tuple[int, ...], torch.dtype]]:
    is_padded = getattr(value, "padded_axes", ())
    return (tuple(value.shape), value.dtype) if isinstance(value, Tensor) and not is_padded else None


def _is_meant(write: Write) -> bool:
    slot = write.slot
    return slot is None or slot.key not in compat.SCRATCH_ATTRIBUTES
